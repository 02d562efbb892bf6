"""The whole forward in one launch, for rows that fit in a program's registers.

A program holds several rows, each padded to a power of two. It sorts them, and then joins solved
runs in pairs. Two runs join in one new block across their seam, whose two ends are found by
bisection. So a row of n takes log n levels of at most 2 log n steps, whatever its values are.
"""

import triton.language as tl

from .._common.triton_launch import jit
from .triton_blocks import (
    either,
    finite_or_zero,
    from_bits,
    own_fields,
    pooled,
    result_of,
    violates,
)


@jit
def project(
    values: tl.tensor,
    output: tl.tensor,
    plan: tl.tensor,
    inverse_bits: tl.tensor,
    row_count: tl.tensor,
    length: tl.tensor,
    length_bits: tl.tensor,
    rank: tl.constexpr,
    entropic: tl.constexpr,
    descending: tl.constexpr,
    sort: tl.constexpr,
    is_hard: tl.constexpr,
    rows: tl.constexpr,
    padded: tl.constexpr,
) -> None:
    inverse = from_bits(inverse_bits)
    row = tl.program_id(0).to(tl.int64) * rows + tl.arange(0, rows)[:, None]
    position = tl.broadcast_to(tl.arange(0, padded)[None, :], (rows, padded))
    exists, base = (row < row_count) & (position < length), row * length
    given = tl.load(values + base + position, exists, 0.0)
    has_nan = tl.max((given != given).to(tl.int32), 1)[:, None] > 0
    given = tl.where(has_nan, 0.0, -given if descending else given)
    index = _argsort(given, position, exists) if sort else position
    if rank:
        index = tl.gather(index, tl.where(position < length, length - 1 - position, position), 1)
    ordered = tl.gather(given, index, 1).to(tl.float64)

    largest = tl.max(tl.abs(finite_or_zero(ordered)), 1)[:, None].to(tl.int64, bitcast=True)
    quantum = from_bits(tl.maximum((largest >> 52) + length_bits - 52, 123) << 52)
    first, second = own_fields(ordered, quantum, rank, entropic)
    block = position.to(tl.float64), tl.full((rows, padded), 1.0, tl.float64), first, second
    if not is_hard:
        block = _solve(block, position, inverse, length, rank, entropic, padded)

    result = result_of(block, position, ordered, inverse, length, rank, entropic)
    result = tl.where(has_nan, float("nan"), -result if descending and not rank else result)
    tl.store(
        output + base + (index if rank else position), result.to(output.dtype.element_ty), exists
    )
    tl.store(plan + base + position, tl.where(block[0] == position, -1 - index, index), exists)


@jit
def _argsort(values: tl.tensor, position: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """Stable, with the padding last. A word holds 32 bits of key, so float64 takes two sorts."""
    if values.dtype == tl.float64:
        bits = values.to(tl.int64, bitcast=True)
        size = bits & 0x7FFFFFFFFFFFFFFF
        key = tl.where(exists, tl.where(bits < 0, -size, size), 0x7FFFFFFFFFFFFFFF)
        by_low_half = _order_of((key << 32 >> 32) ^ -0x80000000, position)
        order = tl.gather(by_low_half, _order_of(tl.gather(key >> 32, by_low_half, 1), position), 1)
    else:
        bits = values.to(tl.int32, bitcast=True)
        size = bits & 0x7FFFFFFF
        key = tl.where(exists, tl.where(bits < 0, -size, size), 0x7FFFFFFF)
        order = _order_of(key.to(tl.int64), position)
    return order


@jit
def _order_of(key: tl.tensor, position: tl.tensor) -> tl.tensor:
    return tl.sort((key << 32) | position.to(tl.int64), 1).to(tl.int32)


@jit
def _at(blocks: tl.tensor, position: tl.tensor) -> tl.tensor:
    return (
        tl.gather(blocks[0], position, 1),
        tl.gather(blocks[1], position, 1),
        tl.gather(blocks[2], position, 1),
        tl.gather(blocks[3], position, 1),
    )


@jit
def _solve(
    block: tl.tensor,
    position: tl.tensor,
    inverse: tl.tensor,
    length: tl.tensor,
    rank: tl.constexpr,
    entropic: tl.constexpr,
    padded: tl.constexpr,
) -> tl.tensor:
    """Each position holds its block, and the pools of its run up to itself and from itself on."""
    prefix, suffix = block, block
    width = tl.full((), 1, tl.int32)
    while width < length:
        first = position // (2 * width) * (2 * width)
        has_pair = first + width < length
        seam = tl.minimum(first + width, padded - 1)
        block = _join(
            block,
            prefix,
            suffix,
            position,
            first,
            seam,
            has_pair,
            width,
            inverse,
            length,
            rank,
            entropic,
            padded,
        )
        whole_left, whole_right = _at(suffix, first), _at(suffix, seam)
        prefix = either(
            has_pair & (position >= seam),
            pooled(whole_left, prefix, inverse, rank, entropic),
            prefix,
        )
        suffix = either(
            has_pair & (position < seam),
            pooled(suffix, whole_right, inverse, rank, entropic),
            suffix,
        )
        width *= 2
    return block


@jit
def _join(
    block: tl.tensor,
    prefix: tl.tensor,
    suffix: tl.tensor,
    position: tl.tensor,
    first: tl.tensor,
    seam: tl.tensor,
    has_pair: tl.tensor,
    width: tl.tensor,
    inverse: tl.tensor,
    length: tl.tensor,
    rank: tl.constexpr,
    entropic: tl.constexpr,
    padded: tl.constexpr,
) -> tl.tensor:
    """Each block on the left finds how far the new block would reach, if it began with this one."""
    start = block[0].to(tl.int32)
    own, before = _at(suffix, start), _at(prefix, tl.maximum(start - 1, 0))
    stop, end, step = tl.minimum(seam + width, length), seam, width
    while step > 0:
        last = tl.minimum(end + step, stop) - 1
        candidate = _at(block, last)
        grown = either(
            candidate[0] > seam, pooled(own, _at(before, last), inverse, rank, entropic), own
        )
        is_absorbed = has_pair & violates(grown, candidate, inverse, length, rank, entropic)
        end = tl.where(is_absorbed, (candidate[0] + candidate[1]).to(tl.int32), end)
        step //= 2
    joined = pooled(
        own, _at(prefix, tl.minimum(tl.maximum(end, 1), padded) - 1), inverse, rank, entropic
    )

    # A block belongs to the new one if it violates the pool that begins just after it.
    following = tl.minimum(start + block[1].to(tl.int32), padded - 1)
    rest = _at(joined, following)
    is_member = tl.where(
        following == seam,
        end > seam,
        (tl.gather(end, following, 1) > seam)
        & violates(block, rest, inverse, length, rank, entropic),
    )
    begin, step = seam, width
    while step > 0:
        earlier = tl.maximum(begin - step, first)
        begin = tl.where(tl.gather(is_member.to(tl.int32), earlier, 1) > 0, earlier, begin)
        step //= 2
    new = _at(joined, begin)
    is_within = (position >= new[0]) & (position < new[0] + new[1])
    return either(has_pair & (begin < seam) & is_within, new, block)
