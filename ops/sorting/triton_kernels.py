"""The projection on a GPU: one launch each way for a short row, and several for a long one."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._common.kernels import empty_like
from .._common.rows import scale_below
from .._common.triton_launch import block_for, launch, supplies_on_gpu
from . import triton_gradients, triton_short_rows, triton_solver
from .blocks import quanta_of
from .eager import LARGE, in_solving_order, inverse_of

SHORT_ROW = 4096
TILE = 512  # elements that a program takes, where its rows are shorter than that
LANES = 128  # one for each thread, since each follows a loop of its own
RUN = 1024  # the most elements of a long row that a program holds at a time


@supplies_on_gpu("projection_forward_triton")
def forward(
    values: Tensor, strength: float, rank: bool, entropic: bool, descending: bool, sort: bool
) -> tuple[Tensor, Tensor]:
    output, plan = empty_like(values), empty_like(values, torch.int32)
    if not values.numel():
        return output, plan
    length, inverse = values.shape[-1], _bits_of(inverse_of(strength))
    rows, model = values.numel() // length, {"rank": rank, "entropic": entropic}
    if length <= SHORT_ROW:
        programs, tiling = _tiling(rows, length)
        options = {**model, "descending": descending, "sort": sort, "is_hard": strength == 0}
        scratch = values.new_empty(triton_short_rows.SCRATCH, rows, length, dtype=torch.float64)
        arguments = (
            values.contiguous(),
            output,
            plan,
            scratch,
            inverse,
            rows,
            length,
            length.bit_length(),
        )
        launch(triton_short_rows.project, programs, *arguments, **options, **tiling)
        return output, plan

    ordered, order, has_nan = map(
        Tensor.contiguous, in_solving_order(values, rank, descending, sort)
    )
    ordered, count = ordered.double(), values.numel()
    blocks = *ordered.new_empty(2, count), *plan.new_empty(2, count)
    given = ordered, quanta_of(ordered)
    launch(
        triton_solver.start_alone,
        -(-count // RUN),
        *given,
        *blocks,
        count,
        length,
        **model,
        run=RUN,
    )
    width = 1
    while strength > 0 and width < length:
        seams = (length + width - 1) // (2 * width)  # in a row
        sizes = rows * seams, seams, width, length
        launch(
            triton_solver.join,
            -(-rows * seams // LANES),
            *blocks,
            inverse,
            *sizes,
            **model,
            lanes=LANES,
        )
        width *= 2
    tensors = *blocks[:3], ordered, order, has_nan, output, plan
    launch(
        triton_solver.write_results,
        rows,
        *tensors,
        inverse,
        length,
        **model,
        descending=descending,
        run=RUN,
    )
    return output, plan


@supplies_on_gpu("projection_backward_triton")
def backward(
    cotangent: Tensor,
    plan: Tensor,
    weights: Tensor | None,
    strength: float,
    rank: bool,
    descending: bool,
) -> Tensor:
    gradient = empty_like(cotangent)
    if not gradient.numel():
        return gradient
    length, count, inverse = plan.shape[-1], plan.numel(), _bits_of(inverse_of(strength))
    cotangent = cotangent.contiguous()
    saved = plan.contiguous(), cotangent if weights is None else weights.contiguous()
    model = {"rank": rank, "entropic": weights is not None, "sign": -1 if descending else 1}
    if length <= SHORT_ROW:
        programs, tiling = _tiling(count // length, length)
        arguments = cotangent, *saved, gradient, inverse, count // length, length
        launch(triton_gradients.pull_back, programs, *arguments, **model, **tiling)
        return gradient

    factor = scale_below(cotangent, LARGE) if cotangent.dtype == torch.float64 else None
    sums = empty_like(plan), *cotangent.new_empty(3, count, dtype=torch.float64)
    tensors = cotangent if factor is None else cotangent * factor, *saved, *sums
    launch(triton_gradients.sum_blocks, count // length, *tensors, length, **model, run=RUN)
    launch(
        triton_gradients.share_out,
        -(-count // RUN),
        *tensors,
        gradient,
        inverse,
        count,
        length,
        **model,
        run=RUN,
    )
    return gradient if factor is None else gradient.div_(factor)


def _tiling(rows: int, length: int) -> tuple[int, dict[str, Any]]:
    """The number of programs, and what each holds."""
    padded = max(block_for(length, SHORT_ROW), 2)
    held = block_for(rows, max(TILE // padded, 1))
    warps = min(max(held * padded // 128, 1), 16)
    return -(-rows // held), {"rows": held, "padded": padded, "num_warps": warps}


def _bits_of(value: float) -> int:
    """A tensor that held it would take a launch of its own."""
    return int(np.float64(value).view(np.int64))
