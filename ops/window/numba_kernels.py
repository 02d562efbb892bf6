"""The winner map and its two uses, in Numba."""

import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from .._common.kernels import empty_like, supplies
from .._common.numba_rows import Array, array, jit, over_rows
from .geometry import Axis, unflattened
from .routing import pool_results, scatter_result


@supplies("window_pool_numba")
def pool(x: Tensor, geometry: Sequence[int], is_max: bool) -> tuple[Tensor, Tensor]:
    values, winners = pool_results(x, geometry, is_max)
    *outer, last = axes = unflattened(geometry)
    items = array(x, -1, math.prod(axis.size for axis in axes))
    results = [array(tensor, -1, last.outputs) for tensor in (values, winners)]
    sign = items.dtype.type(1 if is_max else -1)
    arguments = (items, _line_starts(outer, last.size), _sources(last), sign, *results)
    over_rows(_pool_lines, len(results[0]), x.numel(), *arguments)
    return values, winners


@supplies("window_gather_numba")
def gather(values: Tensor, winners: Tensor, dims: int) -> Tensor:
    result = empty_like(winners, values.dtype)
    items = math.prod(values.shape[:-dims])
    arrays = (array(tensor, items, -1) for tensor in (values, winners, result))
    over_rows(_gather, items, result.numel(), *arrays)
    return result


@supplies("window_scatter_numba")
def scatter(source: Tensor, winners: Tensor, sizes: Sequence[int]) -> Tensor:
    result = scatter_result(source, winners, sizes)
    items = math.prod(source.shape[: -len(sizes)])
    arrays = (array(tensor, items, -1) for tensor in (source, winners, result))
    over_rows(_scatter, items, result.numel(), *arrays)
    return result


def _sources(axis: Axis) -> Array:
    """[outputs, taps]: the element under each tap, or −1."""
    starts = np.arange(axis.outputs) * axis.stride - axis.low
    place = starts[:, None] + np.arange(axis.window) * axis.window_dilation
    source, remainder = np.divmod(place, axis.base_dilation)
    return np.where((place >= 0) & (remainder == 0) & (source < axis.size), source, -1)


def _line_starts(outer: list[Axis], length: int) -> Array:
    """[output lines, taps of the outer axes]: where the line under each tap starts, or −1."""
    starts = np.zeros((1, 1), np.int64)
    for axis in outer:
        before, here = starts[:, None, :, None], _sources(axis)[None, :, None, :]
        joined = np.where((before < 0) | (here < 0), -1, before * axis.size + here * length)
        starts = joined.reshape(len(starts) * axis.outputs, -1)
    return starts


@jit
def _pool_lines(
    begin: int,
    end: int,
    items: Array,
    starts: Array,
    sources: Array,
    sign: float,
    values: Array,
    winners: Array,
) -> None:
    lowest = items.dtype.type(-np.inf)
    for line in range(begin, end):
        item, line_starts = items[line // len(starts)], starts[line % len(starts)]
        for output in range(len(sources)):
            best, winner = lowest, -1
            for start in line_starts:
                for tap in range(sources.shape[1] if start >= 0 else 0):
                    if sources[output, tap] >= 0:
                        position = start + sources[output, tap]
                        value = sign * item[np.uint64(position)]
                        # Selects, because a branch on random data is missed half the time.
                        wins = (value > best) | (value != value) | (winner < 0)
                        best = value if wins else best
                        winner = position if wins else winner
            values[line, output], winners[line, output] = sign * best, winner


@jit
def _gather(begin: int, end: int, values: Array, winners: Array, results: Array) -> None:
    for item in range(begin, end):
        for output, winner in enumerate(winners[item]):
            results[item, output] = values[item, winner] if winner >= 0 else 0


@jit
def _scatter(begin: int, end: int, source: Array, winners: Array, results: Array) -> None:
    for item in range(begin, end):
        results[item] = 0
        for output, winner in enumerate(winners[item]):
            if winner >= 0:
                results[item, winner] += source[item, output]
