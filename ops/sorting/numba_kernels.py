"""The projection in Numba: NumPy's sort, the solver, and the backward."""

import math

import numpy as np
import torch
from torch import Tensor

from .._common.kernels import empty_like, supplies
from .._common.numba_rows import Array, array, jit, jit_reordering_sums, over_rows
from .._common.rows import scale_below
from .eager import LARGE, inverse_of
from .numba_solver import difference, solve

SORT_BATCH = 2**14  # elements sorted by one NumPy call: enough to amortise it, and still in cache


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
            solve(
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
        is_large = cotangent.dtype == torch.float64 and not cotangent.abs().max() <= LARGE
        factor = scale_below(cotangent, LARGE) if is_large else None
        cotangent = cotangent if factor is None else cotangent * factor
        tensors = (cotangent, plan, cotangent if weights is None else weights, gradient)
        arrays = [array(tensor, -1, plan.shape[-1]) for tensor in tensors]
        options = (-1.0 if descending else 1.0, inverse_of(strength), rank)
        kernel = _pull_back_quadratic if weights is None else _pull_back_entropic
        over_rows(kernel, len(arrays[0]), 2 * plan.numel(), *arrays, *options)
        gradient = gradient if factor is None else gradient.div_(factor)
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
                weights[position] = math.exp(difference(lowest, sign * weights[position]))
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
