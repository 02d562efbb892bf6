"""What a block holds, when two must pool, and what its elements become, for each kind of op.

The Numba, Triton and C++ solvers have the same formulas. Each keeps its sums in the form that
stays accurate for its op. `inverse` is 1/ε, which is the step between a sort's pooled results.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .pooling import COUNT, ROW, START, columns

SHRINK = 2.0**-32  # a row's values times this add up without overflow


def difference(first: Tensor, second: Tensor) -> Tensor:
    """Equal infinities are a tie like any other."""
    return (first - second).nan_to_num_(0.0, math.inf, -math.inf)


def quanta_of(rows: Tensor) -> Tensor:
    """For each float64 row, a power of two whose multiples add up exactly, at the row's size."""
    largest = rows.nan_to_num(0.0, 0.0, 0.0).abs().amax(-1, keepdim=True)
    exponent = (largest.view(torch.int64) >> 52) + rows.shape[-1].bit_length() - 52
    return (exponent.clamp(min=123) << 52).view(torch.float64)


def _sums(group: Tensor, like: Tensor, terms: Tensor) -> Tensor:
    return torch.zeros_like(like[ROW]).index_add_(0, group, terms)


def _blocks(blocks: Tensor, group: Tensor, firsts: Tensor, *own: Tensor) -> Tensor:
    return torch.stack([firsts[ROW], firsts[START], _sums(group, firsts, blocks[COUNT]), *own])


@dataclass(frozen=True)
class QuadraticSort:
    """Holds the sum of its values, in two parts: an exact one (shrunk), and the small rest.

    So large values that cancel leave the small ones whole (Rump, Ogita and Oishi, 2008).
    """

    inverse: float

    def singles(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        quanta = quanta_of(rows)
        exact = (rows.nan_to_num(0.0, 0.0, 0.0) / quanta).trunc() * quanta
        return exact * SHRINK, rows - exact

    def violates(self, left: Tensor, right: Tensor) -> Tensor:
        rise = difference(self._mean(right), self._mean(left))
        return rise >= (left[COUNT] + right[COUNT]) / 2 * self.inverse

    def pooled(self, blocks: Tensor, group: Tensor, firsts: Tensor) -> Tensor:
        return _blocks(blocks, group, firsts, *(_sums(group, firsts, x) for x in blocks[-2:]))

    def results(self, blocks: Tensor, offset: Tensor, values: Tensor) -> Tensor:
        return self._mean(blocks) + (offset - (blocks[COUNT] - 1) / 2) * self.inverse

    def _mean(self, blocks: Tensor) -> Tensor:
        return blocks[-2] / blocks[COUNT] / SHRINK + blocks[-1] / blocks[COUNT]


@dataclass(frozen=True)
class EntropicSort:
    """Holds its lowest value, and the log of the mean of exp(lowest − value).

    Unlike a sum of exponentials, that keeps gaps which are far below 1.
    """

    inverse: float

    def singles(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        return rows, torch.zeros_like(rows)

    def violates(self, left: Tensor, right: Tensor) -> Tensor:
        rise = difference(right[-2], left[-2]) + (self._lift(right) - self._lift(left))
        return rise >= left[COUNT] * self.inverse

    def pooled(self, blocks: Tensor, group: Tensor, firsts: Tensor) -> Tensor:
        lowest = firsts[-2].scatter_reduce(0, group, blocks[-2], "amin")
        exponent, count = blocks[-1] + difference(lowest[group], blocks[-2]), blocks[COUNT]
        total = _sums(group, firsts, count)
        deficit = _sums(group, firsts, count * exponent.expm1()) / total
        mean = _sums(group, firsts, count * exponent.exp()) / total
        log_mean = torch.where(deficit > -0.5, deficit.log1p(), mean.log())
        return _blocks(blocks, group, firsts, lowest, log_mean)

    def results(self, blocks: Tensor, offset: Tensor, values: Tensor) -> Tensor:
        return blocks[-2] + self._lift(blocks) + offset * self.inverse

    def _lift(self, blocks: Tensor) -> Tensor:
        """From its lowest value to its first result: the log mean of exp(−i/ε), less its own."""
        count, step = blocks[COUNT], self.inverse
        series = _log_mean_decay(count * step) - _log_mean_decay(count.new_full((), step))
        direct = ((count * -step).expm1() / (count * math.expm1(-step))).log()
        return torch.where(count == 1, 0.0, series.where(count * step < 0.1, direct) - blocks[-1])


def _log_mean_decay(t: Tensor) -> Tensor:
    """log((1 − exp(−t)) / t), for t < 0.1."""
    square = t * t
    return (
        square * (1 / 24 - square * (1 / 2880 - square * (1 / 181440 - square / 9676800))) - t / 2
    )


@dataclass(frozen=True)
class QuadraticRank:
    """Holds its first value, and the total of its targets less the first: offsets never cancel."""

    inverse: float
    length: int

    def singles(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        return rows, torch.zeros_like(rows)

    def violates(self, left: Tensor, right: Tensor) -> Tensor:
        excess = self._total_from(left, right) * left[COUNT] - left[-1] * right[COUNT]
        return (excess >= 0) & left[-1].isfinite()  # a gallop may have pooled across any gap

    def pooled(self, blocks: Tensor, group: Tensor, firsts: Tensor) -> Tensor:
        totals = self._total_from(columns(firsts, group), blocks)
        return _blocks(blocks, group, firsts, firsts[-2], _sums(group, firsts, totals))

    def results(self, blocks: Tensor, offset: Tensor, values: Tensor) -> Tensor:
        _, start, count, first, total = blocks.unbind()
        return self.length - start - total / count + difference(values, first) * self.inverse

    def _total_from(self, origin: Tensor, blocks: Tensor) -> Tensor:
        gap = difference(blocks[-2], origin[-2]) * self.inverse + (blocks[START] - origin[START])
        return blocks[-1] + gap * blocks[COUNT]


@dataclass(frozen=True)
class EntropicRank:
    """Holds its first value, and the sum of exp((value − first)/ε)."""

    inverse: float
    length: int

    def singles(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        return rows, torch.ones_like(rows)

    def violates(self, left: Tensor, right: Tensor) -> Tensor:
        return self._mass_from(left, right) * self._ranks(left) >= left[-1] * self._ranks(right)

    def pooled(self, blocks: Tensor, group: Tensor, firsts: Tensor) -> Tensor:
        masses = self._mass_from(columns(firsts, group), blocks)
        return _blocks(blocks, group, firsts, firsts[-2], _sums(group, firsts, masses))

    def results(self, blocks: Tensor, offset: Tensor, values: Tensor) -> Tensor:
        fade = (difference(values, blocks[-2]) * self.inverse).exp()
        return fade * self._ranks(blocks) / blocks[-1]

    def _mass_from(self, origin: Tensor, blocks: Tensor) -> Tensor:
        return blocks[-1] * (difference(blocks[-2], origin[-2]) * self.inverse).exp()

    def _ranks(self, blocks: Tensor) -> Tensor:
        return blocks[COUNT] * (self.length - blocks[START] - (blocks[COUNT] - 1) / 2)


def model_for(
    rank: bool, entropic: bool, inverse: float, length: int
) -> QuadraticSort | EntropicSort | QuadraticRank | EntropicRank:
    if rank:
        return (EntropicRank if entropic else QuadraticRank)(inverse, length)
    return (EntropicSort if entropic else QuadraticSort)(inverse)
