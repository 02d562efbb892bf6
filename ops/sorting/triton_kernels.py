"""The projection on a GPU: torch's sort, then the solver and the gradient in Triton."""

import torch
from torch import Tensor

from .._common.kernels import empty_like
from .._common.triton_launch import block_for, launch, scalar, supplies_on_gpu
from . import triton_gradients, triton_solver
from .eager import in_solving_order, inverse_of

LANES = 128  # one for each thread, since each follows a loop of its own
RUN = 1024  # the most elements that a program holds at a time


@supplies_on_gpu("projection_forward_triton")
def forward(
    values: Tensor, strength: float, rank: bool, entropic: bool, descending: bool, sort: bool
) -> tuple[Tensor, Tensor]:
    output, plan = empty_like(values), empty_like(values, torch.int32)
    if not values.numel():
        return output, plan
    ordered, order, has_nan = map(
        Tensor.contiguous, in_solving_order(values, rank, descending, sort)
    )
    rows, length = ordered.shape
    inverse = scalar(inverse_of(strength), values, torch.float64)
    blocks = (
        *ordered.new_empty(3, rows, length, dtype=torch.float64),
        *plan.new_empty(2, rows, length),
    )
    model = {"rank": rank, "entropic": entropic}
    count = rows * length
    launch(
        triton_solver.start_alone,
        -(-count // RUN),
        ordered,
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
            inverse,
            *blocks,
            *sizes,
            **model,
            lanes=LANES,
        )
        width *= 2
    launch(
        triton_solver.write_results,
        rows,
        inverse,
        *blocks[:4],
        ordered,
        order,
        has_nan,
        output,
        plan,
        length,
        **model,
        descending=descending,
        run=block_for(length, RUN),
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
    length, count = plan.shape[-1], plan.numel()
    saved = cotangent if weights is None else weights
    inputs = cotangent.contiguous(), plan.contiguous(), saved.contiguous()
    sums = (empty_like(plan), *cotangent.new_empty(3, count, dtype=torch.float64))
    model = {"rank": rank, "entropic": weights is not None, "sign": -1 if descending else 1}
    inverse = scalar(inverse_of(strength), cotangent, torch.float64)
    launch(
        triton_gradients.sum_blocks,
        count // length,
        *inputs,
        *sums,
        length,
        **model,
        run=block_for(length, RUN),
    )
    launch(
        triton_gradients.share_out,
        -(-count // RUN),
        *inputs,
        *sums,
        inverse,
        gradient,
        count,
        length,
        **model,
        run=RUN,
    )
    return gradient
