"""Errors that are small beside the largest value, and gross for a whole group of elements."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial

import torch
from torch import Tensor

from gradmark.correctness.fine.sample import Flaw, Sample

MIN_GROUP = 8  # elements
BLOCK = 16  # elements of a row
_CAUSE = (
    "a small term is dropped or wrong, or small values are flushed to zero or rounded too coarsely"
)


def _bands(sample: Sample) -> Tensor:
    """Half an octave each. Zeros have the first."""
    return (2 * sample.expected.abs().log2() + 2200).clamp_(min=0).long()


def _rows(sample: Sample) -> Tensor:
    return torch.arange(len(sample.expected)) // sample.shape[-1]


def _columns(sample: Sample) -> Tensor:
    return torch.arange(len(sample.expected)) % sample.shape[-1]


def _blocks(sample: Sample) -> Tensor:
    return _rows(sample) * (sample.shape[-1] // BLOCK + 1) + _columns(sample) // BLOCK


_GROUPINGS: dict[str, Callable[[Sample], Tensor]] = {
    "band of magnitude": _bands,
    "row": _rows,
    "column": _columns,
    "block": _blocks,
}


def wrong_small_values(first: Sample, others: Iterable[Sample]) -> Flaw | None:
    return _in_groups(_GROUPINGS, partial(_off, 12), "far off", first, others)


def wrong_small_factor(sign: int, first: Sample, others: Iterable[Sample]) -> Flaw | None:
    """A factor on the small values alone. A row's share one rounding, and a band's do not."""

    def off(sample: Sample) -> Tensor:
        return _off(3, sample) & (sign * sample.error * sample.expected > 0)

    words = "too large" if sign > 0 else "too small"
    return _in_groups({"band of magnitude": _bands}, off, words, first, others)


def has_suspect_groups(sample: Sample) -> bool:
    """Whether any judgement here would look further. Most samples are cleared in one pass."""
    if 2 * int(_off(3, sample).count_nonzero()) <= MIN_GROUP:
        return False
    sample = sample.on_cpu()
    factors = (wrong_small_factor(sign, sample, ()) for sign in (1, -1))
    return bool(wrong_small_values(sample, ())) or any(factors)


def _in_groups(
    groupings: Mapping[str, Callable[[Sample], Tensor]],
    off_in: Callable[[Sample], Tensor],
    words: str,
    first: Sample,
    others: Iterable[Sample],
) -> Flaw | None:
    off = off_in(first)
    if 2 * int(off.sum()) <= MIN_GROUP or len(off) < MIN_GROUP:
        return None
    groups = {name: grouping(first) for name, grouping in groupings.items()}
    faulty = {name: _shares(each, off, 0) > 1 / 2 for name, each in groups.items()}
    if not any(map(Tensor.any, faulty.values())):
        return None
    for other in others:
        other_off = off_in(other)
        for name, ours in groups.items():
            count = len(faulty[name])
            theirs = groupings[name](other)
            is_off = _shares(theirs, other_off, count)[:count] > 1 / 3
            # Rounding points another way in each call. A band has other elements in each.
            is_alike = _cosines(ours[off], first.error[off], other.error[off], count) > 0.3
            is_alike |= _shrinks(first, ours, off, count) & _shrinks(
                other, theirs, other_off, count
            )
            faulty[name] &= is_off & is_alike
        if not any(map(Tensor.any, faulty.values())):
            return None
    name = next(name for name, each in faulty.items() if each.any())
    off &= faulty[name][groups[name]]
    count, largest = int(faulty[name].sum()), float(first.expected[off].abs().max())
    where = f"one {name}" if count == 1 else f"each of {count:,} groups by {name}"
    text = f"is {words} in most elements of {where}, whose true values reach {largest:.2g}"
    return Flaw(text, _CAUSE, off)


def _off(roundings: int, sample: Sample) -> Tensor:
    """Terms that cancel leave the rounding of a typical value, however small the result is."""
    typical = sample.epsilon * sample.typical
    if sample.precision.itemsize > 2:  # there, fast exponentials and long sums are many roundings
        typical = max(256 * typical, 8 * sample.epsilon * sample.size)
    allowed = sample.expected.abs().mul_(max(roundings * sample.epsilon, 1e-3))
    allowed += max(typical, sample.declared, sample.underflow / 16)
    if sample.is_informed:
        allowed += sample.sensitivity
        allowed += 2 * sample.own_error.abs()
    return sample.error.abs() > allowed


def _shares(groups: Tensor, off: Tensor, at_least: int) -> Tensor:
    sizes = torch.bincount(groups, minlength=at_least)
    shares = torch.bincount(groups[off], minlength=len(sizes)) / sizes
    return shares.masked_fill_(sizes < (MIN_GROUP // 2 if at_least else MIN_GROUP), 0)


def _cosines(groups: Tensor, first: Tensor, second: Tensor, count: int) -> Tensor:
    product, ours, theirs = (
        torch.bincount(groups, a * b, count)
        for a, b in ((first, second), (first, first), (second, second))
    )
    return product / (ours.sqrt() * theirs.sqrt())


def _shrinks(sample: Sample, groups: Tensor, off: Tensor, count: int) -> Tensor:
    """For each group, whether every element that is off has gone towards zero."""
    others = off & ~(sample.error * sample.expected < 0)
    return torch.bincount(groups[others], minlength=count)[:count] == 0
