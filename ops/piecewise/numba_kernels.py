"""The fused passes in Numba. csrc/bindings.cpp explains the tiles."""

import math

import numpy as np
import torch
from torch import Tensor

from .._common.kernels import empty_like, supplies
from .._common.numba_rows import Array, array, jit, jit_reordering_sums, over_rows

RUN = 2048
BAND = 128


@supplies("piecewise_forward_numba")
def forward(x: Tensor, negative: Tensor, positive: Tensor, inner_dims: int) -> Tensor:
    output = empty_like(x)
    if x.numel():
        inner = math.prod(x.shape[x.ndim - inner_dims :])
        width = inner if inner > 1 else negative.numel()
        tensors = (array(x, -1, width), array(negative, -1), array(positive, -1))
        kernel = _forward_runs if inner > 1 else _forward_bands
        over_rows(kernel, _tiles(x, inner, width), x.numel(), *tensors, array(output, -1, width))
    return output


@supplies("piecewise_backward_numba")
def backward(
    cotangent: Tensor, x: Tensor, negative: Tensor, positive: Tensor, inner_dims: int
) -> tuple[Tensor, Tensor, Tensor]:
    gradient = empty_like(x)
    if x.numel() == 0:
        return gradient, negative.new_zeros(negative.shape), positive.new_zeros(positive.shape)
    inner, channels = math.prod(x.shape[x.ndim - inner_dims :]), negative.numel()
    width = inner if inner > 1 else channels
    tiles = _tiles(x, inner, width)
    lines = [array(tensor, -1, width) for tensor in (cotangent, x, gradient)]
    sums = np.zeros((2, tiles) if inner > 1 else (2, tiles, channels))
    kernel = _backward_runs if inner > 1 else _backward_bands
    over_rows(kernel, tiles, x.numel(), *lines, array(negative, -1), array(positive, -1), sums)
    totals = sums.reshape(2, -1, channels, math.ceil(inner / RUN)).sum((1, 3))
    below, above = (total.astype(lines[0].dtype) for total in totals)
    return (
        gradient,
        torch.from_numpy(below.reshape(negative.shape)),
        torch.from_numpy(above.reshape(positive.shape)),
    )


def _tiles(x: Tensor, inner: int, width: int) -> int:
    lines = x.numel() // width
    return lines * math.ceil(inner / RUN) if inner > 1 else math.ceil(lines / BAND)


@jit
def _run(tile: int, width: int) -> tuple[int, int, int]:
    line, part = divmod(tile, (width + RUN - 1) // RUN)
    return line, part * RUN, min((part + 1) * RUN, width)


@jit
def _forward_runs(
    first: int, last: int, x: Array, negative: Array, positive: Array, output: Array
) -> None:
    for tile in range(first, last):
        line, begin, end = _run(tile, x.shape[1])
        values, results = x[line, begin:end], output[line, begin:end]
        below, above = negative[line % len(negative)], positive[line % len(positive)]
        for i in range(len(values)):
            results[i] = values[i] * (above if values[i] >= 0 else below)


@jit
def _forward_bands(
    first: int, last: int, x: Array, negative: Array, positive: Array, output: Array
) -> None:
    for line in range(first * BAND, min(last * BAND, len(x))):
        values, results = x[line], output[line]
        for i in range(len(values)):
            below, above = negative[i], positive[i]
            results[i] = values[i] * (above if values[i] >= 0 else below)


@jit_reordering_sums
def _backward_runs(
    first: int,
    last: int,
    cotangent: Array,
    x: Array,
    gradient: Array,
    negative: Array,
    positive: Array,
    sums: Array,
) -> None:
    zero = x.dtype.type(0)
    for tile in range(first, last):
        line, begin, end = _run(tile, x.shape[1])
        incoming, values = cotangent[line, begin:end], x[line, begin:end]
        results = gradient[line, begin:end]
        below, above = negative[line % len(negative)], positive[line % len(positive)]
        for i in range(len(values)):
            results[i] = incoming[i] * (above if values[i] >= 0 else below)
        # A loop of its own: with a store in it, the order of the sums would depend on addresses.
        sum_below = sum_above = zero
        for i in range(len(values)):
            is_above, product = values[i] >= 0, incoming[i] * values[i]
            sum_below += zero if is_above else product
            sum_above += product if is_above else zero
        sums[0, tile], sums[1, tile] = sum_below, sum_above


@jit
def _backward_bands(
    first: int,
    last: int,
    cotangent: Array,
    x: Array,
    gradient: Array,
    negative: Array,
    positive: Array,
    sums: Array,
) -> None:
    for line in range(first * BAND, min(last * BAND, len(x))):
        incoming, values, results = cotangent[line], x[line], gradient[line]
        sums_below, sums_above = sums[0, line // BAND], sums[1, line // BAND]
        for i in range(len(values)):
            is_above, product = values[i] >= 0, np.float64(incoming[i] * values[i])
            below, above = negative[i], positive[i]
            results[i] = incoming[i] * (above if is_above else below)
            sums_below[i] += 0.0 if is_above else product
            sums_above[i] += product if is_above else 0.0
