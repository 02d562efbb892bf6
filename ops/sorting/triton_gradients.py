"""The backward: a scan sums each block, and the sums are shared out. Short rows take one launch.

No atomics are used, so results repeat exactly. eager.py has the same formulas.
"""

import triton.language as tl

from .._common.triton_launch import jit
from .triton_blocks import difference, finite_or_zero, from_bits


@jit
def _element(
    cotangent: tl.tensor,
    plan: tl.tensor,
    weights: tl.tensor,
    row: tl.tensor,
    position: tl.tensor,
    exists: tl.tensor,
    rank: tl.constexpr,
    entropic: tl.constexpr,
) -> tl.tensor:
    """Whether it starts a block, its index, its cotangent, and for kl its rank or its value."""
    entry = tl.load(plan + row + position, exists, -1)
    index = tl.where(entry < 0, -1 - entry, entry)
    incoming = tl.load(cotangent + row + (index if rank else position), exists, 0.0)
    weight = (
        tl.load(weights + row + index, exists, 1.0)
        if entropic
        else tl.full(index.shape, 1.0, tl.float64)
    )
    return entry < 0, index, incoming.to(tl.float64), weight.to(tl.float64)


@jit
def _add(
    start: tl.tensor,
    lowest: tl.tensor,
    mass: tl.tensor,
    total: tl.tensor,
    next_start: tl.tensor,
    next_lowest: tl.tensor,
    next_mass: tl.tensor,
    next_total: tl.tensor,
) -> tl.tensor:
    """Joins two stretches. The start of one is −1, unless a block starts in it."""
    restarts = next_start >= 0
    return (
        tl.where(restarts, next_start, start),
        next_lowest,
        tl.where(restarts, next_mass, mass + next_mass),
        tl.where(restarts, next_total, total + next_total),
    )


@jit
def _add_softly(
    start: tl.tensor,
    lowest: tl.tensor,
    mass: tl.tensor,
    total: tl.tensor,
    next_start: tl.tensor,
    next_lowest: tl.tensor,
    next_mass: tl.tensor,
    next_total: tl.tensor,
) -> tl.tensor:
    """As `_add`, where each mass is a sum of exp(lowest − value)."""
    least = tl.where(next_start >= 0, next_lowest, tl.minimum(lowest, next_lowest))
    mass *= tl.exp(difference(least, lowest))
    next_mass *= tl.exp(difference(least, next_lowest))
    return _add(start, least, mass, total, next_start, least, next_mass, next_total)


@jit
def _last(values: tl.tensor, run: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, run) == run - 1, values, 0), 0)


@jit
def sum_blocks(
    cotangent: tl.tensor,
    plan: tl.tensor,
    weights: tl.tensor,
    starts: tl.tensor,
    lowests: tl.tensor,
    masses: tl.tensor,
    totals: tl.tensor,
    length: tl.tensor,
    rank: tl.constexpr,
    entropic: tl.constexpr,
    sign: tl.constexpr,
    run: tl.constexpr,
) -> None:
    """A program for each row. It notes each element's block, and each block's sums at its start."""
    row = tl.program_id(0).to(tl.int64) * length
    begin, held_start = tl.zeros((), tl.int64), tl.zeros((), tl.int64)
    held_lowest = tl.zeros((), tl.float64)
    held_mass, held_total = tl.zeros((), tl.float64), tl.zeros((), tl.float64)
    while begin < length:
        position = begin + tl.arange(0, run)
        exists = position < length
        is_first, _, incoming, weight = _element(
            cotangent, plan, weights, row, position, exists, rank, entropic
        )
        start = tl.where(is_first, position, -1)
        if entropic and not rank:
            terms = start, sign * weight, tl.full((run,), 1.0, tl.float64), incoming
            start, lowest, mass, total = tl.associative_scan(terms, 0, _add_softly)
            start, lowest, mass, total = _add_softly(
                held_start, held_lowest, held_mass, held_total, start, lowest, mass, total
            )
        else:
            terms = start, weight, weight, weight * incoming
            start, lowest, mass, total = tl.associative_scan(terms, 0, _add)
            start, lowest, mass, total = _add(
                held_start, held_lowest, held_mass, held_total, start, lowest, mass, total
            )
        is_last = exists & (tl.load(plan + row + position + 1, position + 1 < length, -1) < 0)
        tl.store(starts + row + position, start.to(tl.int32), exists)
        tl.store(lowests + row + start, lowest, is_last)
        tl.store(masses + row + start, mass, is_last)
        tl.store(totals + row + start, total, is_last)
        held_start, held_lowest = _last(start, run), _last(lowest, run)
        held_mass, held_total = _last(mass, run), _last(total, run)
        begin += run


@jit
def share_out(
    cotangent: tl.tensor,
    plan: tl.tensor,
    weights: tl.tensor,
    starts: tl.tensor,
    lowests: tl.tensor,
    masses: tl.tensor,
    totals: tl.tensor,
    gradient: tl.tensor,
    inverse_bits: tl.tensor,
    count: tl.tensor,
    length: tl.tensor,
    rank: tl.constexpr,
    entropic: tl.constexpr,
    sign: tl.constexpr,
    run: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * run + tl.arange(0, run)
    exists, position = at < count, at % length
    row = at - position
    _, index, incoming, weight = _element(
        cotangent, plan, weights, row, position, exists, rank, entropic
    )
    block = row + tl.load(starts + at, exists, 0)
    mass = tl.load(masses + block, exists, 1.0)
    sums = tl.load(lowests + block, exists, 0.0), mass, tl.load(totals + block, exists, 0.0)
    result = _share(incoming, weight, sums, from_bits(inverse_bits), rank, entropic, sign)
    tl.store(gradient + row + index, result.to(gradient.dtype.element_ty), exists)


@jit
def _share(
    incoming: tl.tensor,
    weight: tl.tensor,
    sums: tl.tensor,
    inverse: tl.tensor,
    rank: tl.constexpr,
    entropic: tl.constexpr,
    sign: tl.constexpr,
) -> tl.tensor:
    """`sums` are the block's: its lowest value, its mass and its total."""
    result = sums[2] / sums[1]
    if rank:
        # r g / r may round, and a lone element must get exactly 0.
        result = tl.where(weight == sums[1], 0.0, weight) * (incoming - result) * (sign * inverse)
    elif entropic:
        result *= tl.exp(difference(sums[0], sign * weight))
    return result


@jit
def _from_the_end(
    later_is_last: tl.tensor,
    later_lowest: tl.tensor,
    later_mass: tl.tensor,
    later_total: tl.tensor,
    is_last: tl.tensor,
    lowest: tl.tensor,
    mass: tl.tensor,
    total: tl.tensor,
) -> tl.tensor:
    """In a reverse scan, hands the sums at each block's last element to the others."""
    return (
        later_is_last | is_last,
        tl.where(is_last > 0, lowest, later_lowest),
        tl.where(is_last > 0, mass, later_mass),
        tl.where(is_last > 0, total, later_total),
    )


@jit
def pull_back(
    cotangent: tl.tensor,
    plan: tl.tensor,
    weights: tl.tensor,
    gradient: tl.tensor,
    inverse_bits: tl.tensor,
    row_count: tl.tensor,
    length: tl.tensor,
    rank: tl.constexpr,
    entropic: tl.constexpr,
    sign: tl.constexpr,
    rows: tl.constexpr,
    padded: tl.constexpr,
) -> None:
    """A program holds several whole rows, each padded to a power of two."""
    row = tl.program_id(0).to(tl.int64) * rows + tl.arange(0, rows)[:, None]
    position = tl.broadcast_to(tl.arange(0, padded)[None, :], (rows, padded))
    exists, base = (row < row_count) & (position < length), row * length
    is_first, index, incoming, weight = _element(
        cotangent, plan, weights, base, position, exists, rank, entropic
    )
    exponent = tl.max(tl.abs(finite_or_zero(incoming)), 1)[:, None].to(tl.int64, bitcast=True) >> 52
    factor = tl.where(exponent > 1023 + 940, 2.0**-84, 1.0).to(tl.float64)  # or sums might overflow
    incoming *= factor
    start = tl.where(is_first, position, -1)
    if entropic and not rank:
        terms = start, sign * weight, tl.full((rows, padded), 1.0, tl.float64), incoming
        _, lowest, mass, total = tl.associative_scan(terms, 1, _add_softly)
    else:
        _, lowest, mass, total = tl.associative_scan(
            (start, weight, weight, weight * incoming), 1, _add
        )
    is_last = tl.load(plan + base + position + 1, exists & (position + 1 < length), -1) < 0
    terms = is_last.to(tl.int32), lowest, mass, total
    _, lowest, mass, total = tl.associative_scan(terms, 1, _from_the_end, reverse=True)
    sums = lowest, mass, total
    result = _share(incoming, weight, sums, from_bits(inverse_bits), rank, entropic, sign) / factor
    tl.store(gradient + base + index, result.to(gradient.dtype.element_ty), exists)
