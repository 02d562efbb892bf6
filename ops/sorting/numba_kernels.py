"""The projection's solver in Numba, after NumPy's sort. csrc/solver.h explains the sums."""

import math

import numpy as np
import torch
from torch import Tensor

from .._common.kernels import empty_like, supplies
from .._common.numba_rows import Array, array, jit, jit_reordering_sums, over_rows
from .eager import inverse_of

SORT_BATCH = 2**14  # elements sorted by one NumPy call: enough to amortise it, and still in cache
Block = tuple[float, float, float, float]  # start, anchor and two sums


@supplies("projection_forward_numba")
def forward(
    values: Tensor, strength: float, rank: bool, entropic: bool, descending: bool, sort: bool
) -> tuple[Tensor, Tensor]:
    output, plan = empty_like(values), empty_like(values, torch.int32)
    if values.numel() == 0:
        return output, plan
    length = values.shape[-1]
    rows, results, plans = (array(tensor, -1, length) for tensor in (values, output, plan))
    sign, inverse = -1.0 if descending else 1.0, inverse_of(strength)

    def project(begin: int, end: int) -> None:
        step = max(1, SORT_BATCH // length)
        for first in range(begin, end, step):
            part = slice(first, min(first + step, end))
            order = _argsort(rows[part], descending) if sort else np.arange(length)
            plans[part] = order[..., ::-1] if rank else order
            _solve(
                rows[part], sign, inverse, strength == 0, rank, entropic, results[part], plans[part]
            )

    over_rows(project, len(rows), 8 * rows.size)
    return output, plan


@supplies("projection_backward_numba")
def backward(
    cotangent: Tensor,
    plan: Tensor,
    weights: Tensor | None,
    strength: float,
    rank: bool,
    descending: bool,
) -> Tensor:
    gradient = empty_like(cotangent)
    if gradient.numel():
        tensors = (cotangent, plan, cotangent if weights is None else weights, gradient)
        arrays = [array(tensor, -1, plan.shape[-1]) for tensor in tensors]
        options = (-1.0 if descending else 1.0, inverse_of(strength), rank)
        kernel = _pull_back_quadratic if weights is None else _pull_back_entropic
        over_rows(kernel, len(arrays[0]), 2 * plan.numel(), *arrays, *options)
    return gradient


def _argsort(rows: Array, descending: bool) -> Array:
    """Stable. With key and index packed in one word, NumPy's vectorised sort does it."""
    signed = -rows if descending else rows
    if rows.dtype != np.float32:
        return np.argsort(signed, axis=1, kind="stable")
    words = _pack(signed.view(np.int32))
    words.sort(axis=1)
    return words.astype(np.int32)


@jit
def _pack(bits: Array) -> Array:
    words = np.empty(bits.shape, np.int64)
    for row in range(bits.shape[0]):
        for index in range(bits.shape[1]):
            magnitude = np.int64(bits[row, index] & 0x7FFFFFFF)
            words[row, index] = (-magnitude if bits[row, index] < 0 else magnitude) << 32 | index
    return words


@jit
def _difference(first: float, second: float) -> float:
    return 0.0 if first == second else first - second


@jit
def _pool_quadratic(left: Block, right: Block, inverse: float, rank: bool) -> tuple[bool, Block]:
    start, first, count, left_total = left
    rise = _difference(right[1], first)
    gap = rise * inverse + count if rank else rise - count * inverse
    total = right[3] + gap * right[2]
    pools = total * count >= left_total * right[2]
    return pools, (start, first, count + right[2], left_total + total)


@jit
def _pool_entropic(left: Block, right: Block, inverse: float, rank: bool) -> tuple[bool, Block]:
    start, anchor, z_mass, w_mass = left
    rise = _difference(right[1], anchor)
    if rank:
        mass = right[2] * math.exp(rise * inverse)
        return mass * w_mass >= z_mass * right[3], (start, anchor, z_mass + mass, w_mass + right[3])
    fall = (start - right[0]) * inverse
    if not fall + rise + math.log(right[2] * w_mass / (z_mass * right[3])) >= 0:
        return False, right
    fade = math.exp(-abs(rise))
    w_mass = w_mass + right[3] * fade if rise >= 0 else w_mass * fade + right[3]
    return True, (start, min(anchor, right[1]), z_mass + right[2] * math.exp(fall), w_mass)


@jit
def _find_blocks(
    ordered: Array, inverse: float, is_hard: bool, rank: bool, entropic: bool, blocks: Array
) -> int:
    length, count = len(ordered), 0
    for position in range(length):
        w_mass = float(length - position) if rank else 1.0
        block = (float(position), ordered[position], 1.0, w_mass if entropic else 0.0)
        while count > 0 and not is_hard:
            top = count - 1
            left = (blocks[top, 0], blocks[top, 1], blocks[top, 2], blocks[top, 3])
            if entropic:
                pools, pooled = _pool_entropic(left, block, inverse, rank)
            else:
                pools, pooled = _pool_quadratic(left, block, inverse, rank)
            if not pools:
                break
            block, count = pooled, top
        blocks[count, 0], blocks[count, 1], blocks[count, 2], blocks[count, 3] = block
        count += 1
    blocks[count, 0] = length
    return count


@jit
def _solve(
    rows: Array,
    sign: float,
    inverse: float,
    is_hard: bool,
    rank: bool,
    entropic: bool,
    results: Array,
    plans: Array,
) -> None:
    length = rows.shape[1]
    ordered, blocks = np.empty(length), np.empty((length + 1, 4))
    for row in range(len(rows)):
        values, result, plan = rows[row], results[row], plans[row]
        has_nan = False
        for position in range(length):
            ordered[position] = sign * values[np.uint32(plan[position])]
            has_nan |= math.isnan(ordered[position])
        if has_nan:
            result[:] = np.nan
            plan[0] = ~plan[0]
            continue
        for block in range(_find_blocks(ordered, inverse, is_hard, rank, entropic, blocks)):
            begin, end, anchor = int(blocks[block, 0]), int(blocks[block + 1, 0]), blocks[block, 1]
            ratio = blocks[block, 3] / blocks[block, 2]  # l2: the mean; kl: w's mass over z's
            if rank:
                for position in range(begin, end):
                    fall = _difference(ordered[position], anchor) * inverse
                    value = ratio * math.exp(fall) if entropic else length - begin - ratio + fall
                    result[np.uint32(plan[position])] = value
            else:
                shift = -math.log(ratio) if entropic else ratio
                base = anchor if math.isinf(anchor) else anchor + shift
                for position in range(begin, end):
                    result[position] = sign * (base + (position - begin) * inverse)
            plan[begin] = ~plan[begin]


@jit
def _index_of(entry: int) -> np.uint32:
    return np.uint32(entry ^ (entry >> 31))  # unsigned, which spares Numba's wraparound check


@jit
def _pull_back_quadratic(
    first_row: int,
    last_row: int,
    cotangents: Array,
    plans: Array,
    unused: Array,
    gradients: Array,
    sign: float,
    inverse: float,
    rank: bool,
) -> None:
    """Blocks are followed by a counter, because a loop for each would mispredict its every end."""
    length, scale = plans.shape[1], sign * inverse
    totals, ends = np.empty(length + 1), np.zeros(length + 1)
    for row in range(first_row, last_row):
        cotangent, plan, gradient = cotangents[row], plans[row], gradients[row]
        blocks = 0
        for position in range(length):
            blocks += plan[position] < 0
        if blocks == 1:  # order does not matter
            mean = _sum(cotangent) / length
            for index in range(length):
                gradient[index] = (cotangent[index] - mean) * scale if rank else mean
            continue
        totals[: blocks + 1], block = 0, np.uint32(0)
        for position in range(length):
            block = np.uint32(block + (plan[position] < 0))
            totals[block] += cotangent[_index_of(plan[position]) if rank else np.uint32(position)]
            ends[block] = position + 1
        for each in range(blocks):
            totals[each + 1] /= ends[each + 1] - ends[each]
        block = np.uint32(0)
        for position in range(length):
            block, at = np.uint32(block + (plan[position] < 0)), _index_of(plan[position])
            gradient[at] = (cotangent[at] - totals[block]) * scale if rank else totals[block]


@jit_reordering_sums
def _sum(values: Array) -> float:
    total = 0.0
    for index in range(len(values)):
        total += values[index]
    return total


@jit
def _pull_back_entropic(
    first_row: int,
    last_row: int,
    cotangents: Array,
    plans: Array,
    saved: Array,
    gradients: Array,
    sign: float,
    inverse: float,
    rank: bool,
) -> None:
    length = plans.shape[1]
    weights = np.ones(length)
    for row in range(first_row, last_row):
        cotangent, plan, gradient, end = cotangents[row], plans[row], gradients[row], 0
        while end < length:
            begin, end = end, end + 1
            while end < length and plan[end] >= 0:
                end += 1
            lowest = math.inf
            for position in range(begin, end):
                weights[position] = saved[row, _index_of(plan[position])]
                lowest = min(lowest, sign * weights[position])
            for position in range(begin, begin if rank else end):
                weights[position] = math.exp(_difference(lowest, sign * weights[position]))
            # A rank's mean is relative to the first cotangent, so that a lone element gets 0.
            first = np.float64(cotangent[_index_of(plan[begin])])
            total = mass = 0.0
            for position in range(begin, end):
                mass += weights[position]
                if rank:
                    total += weights[position] * (cotangent[_index_of(plan[position])] - first)
                else:
                    total += cotangent[position]
            mean = total / mass
            for position in range(begin, end):
                index = _index_of(plan[position])
                share = (cotangent[index] - first - mean) * sign * inverse if rank else mean
                gradient[index] = weights[position] * share
