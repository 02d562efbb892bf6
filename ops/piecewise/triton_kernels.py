"""The fused passes on a GPU. x is [outer, channels, inner], and each slope is [channels].

The kernels see x as a matrix. Where inner > 1, a row has one pair of slopes; otherwise a column
has. Each tile leaves its own sums, and no atomics are used, so results repeat exactly.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from .._common.kernels import empty_like
from .._common.triton_launch import block_for, jit, launch, supplies_on_gpu

TILE = 2048  # elements: 16 for each thread, which keeps enough loads in flight


@dataclass(frozen=True)
class _Tiling:
    rows: int
    columns: int
    channels: int
    by_row: bool

    @classmethod
    def of(cls, x: Tensor, slopes: Tensor, inner_dims: int) -> "_Tiling":
        inner = math.prod(x.shape[x.ndim - inner_dims :])
        columns = inner if inner > 1 else slopes.numel()
        return cls(x.numel() // columns, columns, slopes.numel(), inner > 1)

    @property
    def tile(self) -> tuple[int, int]:
        """As long as it can be in the direction of the sums, while whole cache lines are read."""
        width = block_for(self.columns, TILE if self.by_row else 32)
        return TILE // width, width

    @property
    def grid(self) -> tuple[int, int]:
        return -(-self.rows // self.tile[0]), -(-self.columns // self.tile[1])

    def launch(self, kernel: Any, *tensors: Tensor) -> None:
        sizes = self.rows, self.columns, self.channels
        height, width = self.tile
        programs = math.prod(self.grid)
        launch(kernel, programs, *tensors, *sizes, by_row=self.by_row, height=height, width=width)


@supplies_on_gpu("piecewise_forward_triton")
def forward(x: Tensor, negative: Tensor, positive: Tensor, inner_dims: int) -> Tensor:
    output = empty_like(x)
    if x.numel():
        inputs = map(Tensor.contiguous, (x, negative, positive))
        _Tiling.of(x, negative, inner_dims).launch(_forward, *inputs, output)
    return output


@supplies_on_gpu("piecewise_backward_triton")
def backward(
    cotangent: Tensor, x: Tensor, negative: Tensor, positive: Tensor, inner_dims: int
) -> tuple[Tensor, Tensor, Tensor]:
    gradient = empty_like(x)
    if not x.numel():
        return gradient, x.new_zeros(negative.shape), x.new_zeros(positive.shape)
    tiling = _Tiling.of(x, negative, inner_dims)
    down, across = tiling.grid
    shape = (-1, tiling.channels, across if tiling.by_row else 1)
    sums = x.new_empty(2, tiling.rows * across if tiling.by_row else down * tiling.columns)
    inputs = map(Tensor.contiguous, (cotangent, x, negative, positive))
    tiling.launch(_backward, *inputs, gradient, sums[0], sums[1])
    totals = sums.view(2, *shape).sum((1, 3), dtype=torch.float64).view(2, *negative.shape)
    return gradient, totals[0].to(x.dtype, copy=True), totals[1].to(x.dtype, copy=True)


@jit
def _tile(
    rows: tl.tensor, columns: tl.tensor, height: tl.constexpr, width: tl.constexpr
) -> tl.tensor:
    """This program's rows and columns, and which of its elements exist."""
    program, across = tl.program_id(0).to(tl.int64), (columns + width - 1) // width
    row = program // across * height + tl.arange(0, height)[:, None]
    column = program % across * width + tl.arange(0, width)[None, :]
    return row, column, (row < rows) & (column < columns)


@jit
def _slope(
    value: tl.tensor, negative: tl.tensor, positive: tl.tensor, channel: tl.tensor
) -> tl.tensor:
    return tl.where(value >= 0, tl.load(positive + channel), tl.load(negative + channel))


@jit
def _forward(
    x: tl.tensor,
    negative: tl.tensor,
    positive: tl.tensor,
    output: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    channels: tl.tensor,
    by_row: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
) -> None:
    row, column, exists = _tile(rows, columns, height, width)
    value = tl.load(x + row * columns + column, exists, 0.0)
    slope = _slope(value, negative, positive, (row if by_row else column) % channels)
    tl.store(output + row * columns + column, value * slope, exists)


@jit
def _backward(
    cotangent: tl.tensor,
    x: tl.tensor,
    negative: tl.tensor,
    positive: tl.tensor,
    gradient: tl.tensor,
    below: tl.tensor,
    above: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    channels: tl.tensor,
    by_row: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
) -> None:
    row, column, exists = _tile(rows, columns, height, width)
    value = tl.load(x + row * columns + column, exists, 0.0)
    incoming = tl.load(cotangent + row * columns + column, exists, 0.0)
    slope = _slope(value, negative, positive, (row if by_row else column) % channels)
    tl.store(gradient + row * columns + column, incoming * slope, exists)
    program, across = tl.program_id(0).to(tl.int64), (columns + width - 1) // width
    if by_row:
        at, is_wanted = row * across + program % across, row < rows
    else:
        at, is_wanted = program // across * columns + column, column < columns
    axis: tl.constexpr = 1 if by_row else 0
    product = incoming * value
    tl.store(below + at, tl.sum(tl.where(value >= 0, 0.0, product), axis, True), is_wanted)
    tl.store(above + at, tl.sum(tl.where(value >= 0, product, 0.0), axis, True), is_wanted)
