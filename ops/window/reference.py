"""Oracles for the window family: lay the padded array out in full, and scan it tap by tap."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


def pool(x: Tensor, select: str, **geometry: Any) -> Tensor:
    index = winners(x, select, **geometry)
    return _take(x, index, -math.inf if select == "max" else math.inf)


def select_and_gather_add(
    tangents: Tensor, operand: Tensor, select: str, **geometry: Any
) -> Tensor:
    return _take(tangents, winners(operand, select, **geometry), 0)


def select_and_scatter_add(source: Tensor, operand: Tensor, select: str, **geometry: Any) -> Tensor:
    index = winners(operand, select, **geometry)
    sums = source.new_zeros(operand.numel()).index_add(0, index[index >= 0], source[index >= 0])
    return sums.reshape(operand.shape)


def winners(
    x: Tensor,
    select: str,
    window: Sequence[int],
    strides: Sequence[int] | None = None,
    padding: Sequence[Sequence[int]] | str | None = None,
    base_dilation: Sequence[int] | None = None,
    window_dilation: Sequence[int] | None = None,
) -> Tensor:
    """For each window, its winner's position in the flattened x, or −1."""
    ones = [1] * x.ndim
    strides, bases, spacings = strides or ones, base_dilation or ones, window_dilation or ones
    grid, starts = np.arange(x.numel()).reshape(x.shape), []
    for dim, size in enumerate(x.shape):
        span = (window[dim] - 1) * spacings[dim] + 1
        if padding == "same":
            missing = max((math.ceil(size / strides[dim]) - 1) * strides[dim] + span - size, 0)
            low, high = (missing // 2, missing - missing // 2) if size else (0, 0)
        else:
            low, high = (0, 0) if padding is None or isinstance(padding, str) else padding[dim]
        dilated = [entry for index in range(size) for entry in [-1] * (bases[dim] - 1) + [index]]
        line = [-1] * low + dilated[bases[dim] - 1 :] + [-1] * high
        line = line[max(-low, 0) : max(len(line) + min(high, 0), 0)]
        # Index −1 takes the layer of −1 that is appended.
        ends = [(0, int(each == dim)) for each in range(x.ndim)]
        grid = np.pad(grid, ends, constant_values=-1).take(np.array(line, int), dim)
        starts.append(np.arange(0, len(line) - span + 1, strides[dim]))
    values = np.append(x.detach().double().numpy(), -np.inf) * (1 if select == "max" else -1)
    best = np.full([len(each) for each in starts], -1)
    for taps in itertools.product(*map(range, window)):
        places = (start + tap * gap for start, tap, gap in zip(starts, taps, spacings, strict=True))
        offered = grid[np.ix_(*places)]
        beats = (best < 0) | (values[offered] > values[best]) | np.isnan(values[offered])
        best = np.where((offered >= 0) & beats, offered, best)
    return torch.from_numpy(best)


def _take(values: Tensor, index: Tensor, filler: float) -> Tensor:
    return torch.cat([values.reshape(-1), values.new_full((1,), filler)])[index]
