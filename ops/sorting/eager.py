"""The projection in torch alone, for any device. csrc/solver.h explains the blocks' sums."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .._common.kernels import empty_like
from .pooling import ANCHOR, ROW, START, columns, solve


def inverse_of(strength: float) -> float:
    """0 for the hard op, whose elements never meet; finite, so that a tie gives 0 and no NaN."""
    return min(1 / strength, 1e290) if strength > 0 else 0.0


def in_solving_order(
    values: Tensor, rank: bool, descending: bool, sort: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The rows, their indices, and which rows hold a NaN. Those are solved as zeros."""
    rows = (-values if descending else values).detach().reshape(-1, values.shape[-1])
    has_nan = rows.isnan().any(1, keepdim=True)
    rows = rows.masked_fill(has_nan, 0)
    if not sort:
        return rows, torch.arange(rows.shape[1], device=rows.device).expand_as(rows), has_nan
    rows, order = rows.sort(dim=1, stable=True)
    return (rows.flip(1), order.flip(1), has_nan) if rank else (rows, order, has_nan)


def forward(
    values: Tensor, strength: float, rank: bool, entropic: bool, descending: bool, sort: bool
) -> tuple[Tensor, Tensor]:
    if values.numel() == 0:
        return empty_like(values), empty_like(values, torch.int32)
    length = values.shape[-1]
    rows, order, has_nan = in_solving_order(values, rank, descending, sort)
    ordered = rows.double().reshape(-1)
    model = (_Entropic if entropic else _Quadratic)(rank, inverse_of(strength), length)
    flat = torch.arange(len(ordered), device=values.device)
    position = (flat % length).double()
    blocks = torch.stack([(flat // length).double(), position, ordered, *model.sums(position)])
    blocks = solve(model, blocks) if strength > 0 else blocks
    is_first = torch.zeros_like(flat, dtype=torch.bool)
    is_first[(blocks[ROW] * length + blocks[START]).long()] = True
    result = model.results(columns(blocks, is_first.cumsum(0) - 1), position, ordered).view_as(rows)
    if rank:
        result = torch.empty_like(result).scatter_(1, order, result)
    elif descending:
        result = -result
    plan = torch.where(is_first.view_as(rows), ~order, order).int()
    result = result.masked_fill(has_nan, math.nan).to(values.dtype)
    return result.contiguous().view(values.shape), plan.contiguous().view(values.shape)


def backward(
    cotangent: Tensor,
    plan: Tensor,
    weights: Tensor | None,
    strength: float,
    rank: bool,
    descending: bool,
) -> Tensor:
    """Differentiable, so every implementation's second derivative comes from here."""
    is_first = plan < 0
    order = torch.where(is_first, ~plan, plan).long()
    block = is_first.cumsum(-1) - 1
    sign = -1 if descending else 1

    def block_sum(terms: Tensor) -> Tensor:
        return torch.zeros_like(terms).scatter_add(-1, block, terms).gather(-1, block)

    incoming = (cotangent.gather(-1, order) if rank else cotangent).double()
    weight = torch.ones_like(incoming) if weights is None else weights.gather(-1, order).double()
    if weights is not None and not rank:
        exponent = -sign * weight
        top = exponent.detach().scatter_reduce(
            -1, block, exponent.detach(), "amax", include_self=False
        )
        top = top.gather(-1, block)
        weight = torch.where(exponent.isinf() & (exponent == top), 0.0, exponent - top).exp()
    share = weight / block_sum(weight)
    if rank:
        gradient = weight * (incoming - block_sum(share * incoming)) * (sign * inverse_of(strength))
    else:
        gradient = share * block_sum(incoming)
    gradient = gradient.to(cotangent.dtype)
    return torch.zeros_like(gradient).scatter(-1, order, gradient)


def _difference(first: Tensor, second: Tensor) -> Tensor:
    """Equal infinities are a tie like any other."""
    return (first - second).nan_to_num_(0.0, math.inf, -math.inf)


def _group_sums(firsts: Tensor, group: Tensor, anchor: Tensor, *terms: Tensor) -> Tensor:
    sums = (torch.zeros_like(anchor).index_add_(0, group, term) for term in terms)
    return torch.stack([firsts[ROW], firsts[START], anchor, *sums])


@dataclass(frozen=True)
class _Quadratic:
    """A block's sums are its count, and the total of its targets less the first."""

    rank: bool
    inverse: float
    length: int

    def sums(self, position: Tensor) -> tuple[Tensor, Tensor]:
        return torch.ones_like(position), torch.zeros_like(position)

    def violates(self, left: Tensor, right: Tensor) -> Tensor:
        return self._total_from(left, right) * left[-2] >= left[-1] * right[-2]

    def pooled(self, blocks: Tensor, group: Tensor, firsts: Tensor) -> Tensor:
        totals = self._total_from(columns(firsts, group), blocks)
        return _group_sums(firsts, group, firsts[ANCHOR], blocks[-2], totals)

    def results(self, blocks: Tensor, position: Tensor, values: Tensor) -> Tensor:
        _, start, first, count, total = blocks.unbind()
        if self.rank:
            return self.length - start - total / count + _difference(values, first) * self.inverse
        base = torch.where(first.isinf(), first, first + total / count)
        return base + (position - start) * self.inverse

    def _total_from(self, origin: Tensor, blocks: Tensor) -> Tensor:
        rise, steps = _difference(blocks[ANCHOR], origin[ANCHOR]), blocks[START] - origin[START]
        gap = rise * self.inverse + steps if self.rank else rise - steps * self.inverse
        return blocks[-1] + gap * blocks[-2]


@dataclass(frozen=True)
class _Entropic:
    """A block's sums are those of exp(z) and exp(w). A sort's anchor is its lowest value."""

    rank: bool
    inverse: float
    length: int

    def sums(self, position: Tensor) -> tuple[Tensor, Tensor]:
        ones = torch.ones_like(position)
        return ones, self.length - position if self.rank else ones

    def violates(self, left: Tensor, right: Tensor) -> Tensor:
        rise = 0 if self.rank else _difference(right[ANCHOR], left[ANCHOR])
        ratio = right[-2] * left[-1] / (left[-2] * right[-1])
        return self._fall(left, right) + rise + ratio.log() >= 0

    def pooled(self, blocks: Tensor, group: Tensor, firsts: Tensor) -> Tensor:
        anchor, w_mass = firsts[ANCHOR], blocks[-1]
        if not self.rank:
            anchor = anchor.scatter_reduce(0, group, blocks[ANCHOR], "amin")
            w_mass = w_mass * _difference(anchor[group], blocks[ANCHOR]).exp()
        z_mass = blocks[-2] * self._fall(columns(firsts, group), blocks).exp()
        return _group_sums(firsts, group, anchor, z_mass, w_mass)

    def results(self, blocks: Tensor, position: Tensor, values: Tensor) -> Tensor:
        _, start, anchor, z_mass, w_mass = blocks.unbind()
        if self.rank:
            return (_difference(values, anchor) * self.inverse).exp() * w_mass / z_mass
        return anchor + (z_mass / w_mass).log() + (position - start) * self.inverse

    def _fall(self, origin: Tensor, blocks: Tensor) -> Tensor:
        """The change in z from the origin's first element to each block's."""
        if self.rank:
            return _difference(blocks[ANCHOR], origin[ANCHOR]) * self.inverse
        return (origin[START] - blocks[START]) * self.inverse
