"""Pool adjacent violators on all rows at once, in torch alone.

Blocks are the columns of a float64 matrix. Each round pools every violating pair. One block may
have to swallow a whole row, one neighbour a round, so every few rounds it gallops, ever further.
"""

import itertools
from typing import Protocol

import torch
from torch import Tensor

ROW, START, COUNT = range(3)  # a block's first fields; a model adds two of its own
ROUNDS_PER_GALLOP = 4


class Model(Protocol):
    def violates(self, left: Tensor, right: Tensor) -> Tensor:
        """Whether each left block's level is at or below the right one's."""

    def pooled(self, blocks: Tensor, group: Tensor, firsts: Tensor) -> Tensor:
        """One block for each group of neighbours, given the first member of each."""


def solve(model: Model, blocks: Tensor) -> Tensor:
    for round_number in itertools.count(1):
        same_row = blocks[ROW, :-1] == blocks[ROW, 1:]
        joins = same_row & model.violates(blocks[:, :-1], blocks[:, 1:])
        if not joins.any():
            break
        if round_number % ROUNDS_PER_GALLOP == 0:
            limit = min(4 ** (round_number // ROUNDS_PER_GALLOP), len(joins))
            joins |= same_row & _gallop(model, blocks, joins, limit)
        blocks = _join(model, blocks, joins)
    return blocks


def columns(blocks: Tensor, index: Tensor) -> Tensor:
    """`blocks[:, index]`, three times as fast."""
    return blocks.gather(1, index.expand(len(blocks), -1))


def _join(model: Model, blocks: Tensor, joins: Tensor) -> Tensor:
    """After the first rounds few blocks join, so only those are pooled."""
    no = joins.new_zeros(1)
    joins_left, joins_right = torch.cat([no, joins]), torch.cat([joins, no])
    members = (joins_left | joins_right).nonzero()[:, 0]
    leads = ~joins_left[members]
    leaders = members[leads]
    pooled = model.pooled(columns(blocks, members), leads.cumsum(0) - 1, columns(blocks, leaders))
    blocks.scatter_(1, leaders.expand_as(pooled), pooled)
    return columns(blocks, (~joins_left).nonzero()[:, 0])


def _gallop(model: Model, blocks: Tensor, joins: Tensor, limit: int) -> Tensor:
    """The joins that follow if each violator swallows up to `limit` blocks on either side."""
    no = joins.new_zeros(1)
    behind = _reach(torch.cat([joins, no]), blocks[ROW], limit)
    ahead = _reach(torch.cat([no, joins]).flip(0), blocks[ROW].flip(0), limit).flip(0)
    prefixes, suffixes = _scan(model, blocks, behind, -1), _scan(model, blocks, ahead, 1)
    rightward = model.violates(prefixes[:, :-1], blocks[:, 1:])
    return rightward | model.violates(blocks[:, :-1], suffixes[:, 1:])


def _reach(is_violator: Tensor, row: Tensor, limit: int) -> Tensor:
    """How far each block is past the last violator of its row; 0 if there is none nearby."""
    index = torch.arange(len(row), device=row.device)
    violator = (index * is_violator).cummax(0).values
    distance = index - violator
    return distance * (is_violator[violator] & (row[violator] == row) & (distance <= limit))


def _scan(model: Model, blocks: Tensor, reach: Tensor, direction: int) -> Tensor:
    """Each block pooled with the `reach` blocks beside it, by doubling."""
    blocks, distance = blocks.clone(), 1
    while len(targets := (reach >= distance).nonzero()[:, 0]):
        partners = targets + direction * distance
        left, right = (partners, targets) if direction < 0 else (targets, partners)
        group = torch.arange(len(targets), device=blocks.device).repeat(2)
        pooled = model.pooled(
            columns(blocks, torch.cat([left, right])), group, columns(blocks, left)
        )
        blocks.scatter_(1, targets.expand_as(pooled), pooled)
        distance *= 2
    return blocks
