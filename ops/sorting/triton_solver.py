"""Pool adjacent violators as a merge tree. eager.py has the same formulas for the blocks.

Violators may be pooled in any order. So each launch joins solved runs of one width in pairs, and
a lane works outwards from one seam. A block's anchor, sums and end are stored at its first
position, and its start at its last. `ends` is 0 where no block starts.
"""

import triton.language as tl

from .._common.triton_launch import jit


@jit
def difference(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """Equal infinities are a tie like any other."""
    return tl.where(first == second, 0.0, first - second)


@jit
def start_alone(
    ordered: tl.tensor,
    anchors: tl.tensor,
    masses: tl.tensor,
    totals: tl.tensor,
    ends: tl.tensor,
    starts: tl.tensor,
    count: tl.tensor,
    length: tl.tensor,
    rank: tl.constexpr,
    entropic: tl.constexpr,
    run: tl.constexpr,
) -> None:
    """l2 sums are a count and a total of targets; kl sums are those of exp(z) and exp(w)."""
    at = tl.program_id(0).to(tl.int64) * run + tl.arange(0, run)
    exists, position = at < count, at % length
    tl.store(anchors + at, tl.load(ordered + at, exists, 0.0).to(tl.float64), exists)
    tl.store(masses + at, 1.0, exists)
    if entropic and rank:
        tl.store(totals + at, (length - position).to(tl.float64), exists)
    else:
        tl.store(totals + at, 1.0 if entropic else 0.0, exists)
    tl.store(ends + at, (position + 1).to(tl.int32), exists)
    tl.store(starts + at, position.to(tl.int32), exists)


@jit
def _pool(
    left_anchor: tl.tensor,
    left_mass: tl.tensor,
    left_total: tl.tensor,
    anchor: tl.tensor,
    mass: tl.tensor,
    total: tl.tensor,
    left_count: tl.tensor,
    inverse: tl.tensor,
    rank: tl.constexpr,
    entropic: tl.constexpr,
) -> tl.tensor:
    """Whether two neighbours must pool, and the block that they would make."""
    rise = difference(anchor, left_anchor)
    if entropic:
        fall = rise * inverse if rank else -left_count * inverse
        level = fall + tl.log(mass * left_total / (left_mass * total))
        mass = left_mass + mass * tl.exp(fall)
        if rank:
            violates, anchor, total = level >= 0, left_anchor, left_total + total
        else:
            fade = tl.exp(-tl.abs(rise))
            total = tl.where(rise >= 0, left_total + total * fade, left_total * fade + total)
            violates, anchor = level + rise >= 0, tl.minimum(left_anchor, anchor)
    else:
        total += (rise * inverse + left_count if rank else rise - left_count * inverse) * mass
        violates = total * left_mass >= left_total * mass
        anchor, mass, total = left_anchor, left_mass + mass, left_total + total
    return violates, anchor, mass, total


@jit
def _block_at(
    anchors: tl.tensor, masses: tl.tensor, totals: tl.tensor, at: tl.tensor, exists: tl.tensor
) -> tl.tensor:
    anchor = tl.load(anchors + at, exists, 0.0)
    return anchor, tl.load(masses + at, exists, 1.0), tl.load(totals + at, exists, 1.0)


@jit
def join(
    inverse_strength: tl.tensor,
    anchors: tl.tensor,
    masses: tl.tensor,
    totals: tl.tensor,
    ends: tl.tensor,
    starts: tl.tensor,
    seams: tl.tensor,
    seams_in_a_row: tl.tensor,
    width: tl.tensor,
    length: tl.tensor,
    rank: tl.constexpr,
    entropic: tl.constexpr,
    lanes: tl.constexpr,
) -> None:
    """A lane keeps its growing block in registers, and never reads back what it has written."""
    inverse = tl.load(inverse_strength)
    lane = tl.program_id(0).to(tl.int64) * lanes + tl.arange(0, lanes)
    exists, row = lane < seams, lane // seams_in_a_row * length
    seam = (lane % seams_in_a_row * 2 + 1) * width
    first, stop = seam - width, tl.minimum(seam + width, length)
    start, end = seam, tl.load(ends + row + seam, exists, 0).to(tl.int64)
    anchor, mass, total = _block_at(anchors, masses, totals, row + seam, exists)
    is_growing = exists
    while tl.max(is_growing.to(tl.int32), 0) > 0:
        has_left = is_growing & (start > first)
        before = tl.load(starts + row + start - 1, has_left, 0).to(tl.int64)
        other_anchor, other_mass, other_total = _block_at(
            anchors, masses, totals, row + before, has_left
        )
        violates, new_anchor, new_mass, new_total = _pool(
            other_anchor,
            other_mass,
            other_total,
            anchor,
            mass,
            total,
            (start - before).to(tl.float64),
            inverse,
            rank,
            entropic,
        )
        leftward = has_left & violates
        anchor = tl.where(leftward, new_anchor, anchor)
        mass, total = tl.where(leftward, new_mass, mass), tl.where(leftward, new_total, total)
        tl.debug_barrier()  # threads that share a lane must all have read what it now clears
        tl.store(ends + row + start, 0, leftward)
        start = tl.where(leftward, before, start)

        has_right = is_growing & (start < seam) & (end < stop)
        after = tl.load(ends + row + end, has_right, 0).to(tl.int64)
        other_anchor, other_mass, other_total = _block_at(
            anchors, masses, totals, row + end, has_right
        )
        violates, new_anchor, new_mass, new_total = _pool(
            anchor,
            mass,
            total,
            other_anchor,
            other_mass,
            other_total,
            (end - start).to(tl.float64),
            inverse,
            rank,
            entropic,
        )
        rightward = has_right & violates
        anchor = tl.where(rightward, new_anchor, anchor)
        mass, total = tl.where(rightward, new_mass, mass), tl.where(rightward, new_total, total)
        tl.debug_barrier()
        tl.store(ends + row + end, 0, rightward)
        end = tl.where(rightward, after, end)
        is_growing = leftward | rightward
    tl.debug_barrier()
    has_grown = exists & (start < seam)
    tl.store(anchors + row + start, anchor, has_grown)
    tl.store(masses + row + start, mass, has_grown)
    tl.store(totals + row + start, total, has_grown)
    tl.store(ends + row + start, end.to(tl.int32), has_grown)
    tl.store(starts + row + end - 1, start.to(tl.int32), has_grown)


@jit
def _later(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.maximum(first, second)


@jit
def write_results(
    inverse_strength: tl.tensor,
    anchors: tl.tensor,
    masses: tl.tensor,
    totals: tl.tensor,
    ends: tl.tensor,
    ordered: tl.tensor,
    order: tl.tensor,
    has_nan: tl.tensor,
    output: tl.tensor,
    plan: tl.tensor,
    length: tl.tensor,
    rank: tl.constexpr,
    entropic: tl.constexpr,
    descending: tl.constexpr,
    run: tl.constexpr,
) -> None:
    """A program for each row."""
    inverse, is_spoilt = tl.load(inverse_strength), tl.load(has_nan + tl.program_id(0))
    row = tl.program_id(0).to(tl.int64) * length
    latest_start, begin = tl.zeros((), tl.int64), tl.zeros((), tl.int64)
    while begin < length:
        position = begin + tl.arange(0, run)
        exists = position < length
        is_first = tl.load(ends + row + position, exists, 0) > 0
        start = tl.associative_scan(tl.where(is_first, position, latest_start), 0, _later)
        latest_start, begin = tl.max(start, 0), begin + run
        anchor, mass, total = _block_at(anchors, masses, totals, row + start, exists)
        index = tl.load(order + row + position, exists, 0)
        if rank:
            value = tl.load(ordered + row + position, exists, 0.0).to(tl.float64)
            offset = difference(value, anchor) * inverse
            if entropic:
                result = tl.exp(offset) * total / mass
            else:
                result = (length - start).to(tl.float64) - total / mass + offset
        else:
            level = tl.log(mass / total) if entropic else total / mass
            result = tl.where(tl.abs(anchor) == float("inf"), anchor, anchor + level)
            result += (position - start).to(tl.float64) * inverse
            result = -result if descending else result
        result = tl.where(is_spoilt, float("nan"), result).to(output.dtype.element_ty)
        tl.store(output + row + (index if rank else position), result, exists)
        tl.store(plan + row + position, tl.where(is_first, -1 - index, index).to(tl.int32), exists)
