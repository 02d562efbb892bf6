"""A hand-written backward, one tensor call a step: from Python, or from C++."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._common.autograd import Function, leave_absent_gradients, needs_graph, operator, save
from .._common.kernels import declare, empty_like, one_by_one
from .implementations import choose

Gradients = tuple[Tensor, Tensor, Tensor]

_FORWARD = declare(
    "piecewise_forward",
    ("cpp_aten", "cpp_lean"),
    "(Tensor x, Tensor negative, Tensor positive) -> (Tensor, Tensor)",
    lambda x, negative, positive: (empty_like(x), empty_like(x, torch.bool)),
    one_by_one,
)
_BACKWARD = declare(
    "piecewise_backward",
    ("cpp_aten", "cpp_lean"),
    "(Tensor cotangent, Tensor x, Tensor negative, Tensor positive, Tensor mask)"
    " -> (Tensor, Tensor, Tensor)",
    lambda cotangent, x, negative, positive, mask: tuple(map(empty_like, (x, negative, positive))),
    one_by_one,
)


def gradients(
    cotangent: Tensor, x: Tensor, negative: Tensor, positive: Tensor, mask: Tensor
) -> Gradients:
    """Differentiable, so every hand-written rung's second derivative comes from here."""
    product = cotangent * x
    return (
        cotangent * torch.where(mask, positive, negative),
        torch.where(mask, 0.0, product).sum_to_size(negative.shape),
        torch.where(mask, product, 0.0).sum_to_size(positive.shape),
    )


def tangent_of(saved: Sequence[Tensor], tangents: Sequence[Tensor | None]) -> Tensor:
    """The transpose of `gradients`. A slope with no tangent adds nothing, even where x is inf."""
    x, negative, positive = saved[:3]
    along_x, along_negative, along_positive = tangents[:3]
    mask = x >= 0
    total = torch.zeros_like(x) if along_x is None else along_x * positive.where(mask, negative)
    if along_negative is not None:
        total = total + torch.where(mask, 0.0, x * along_negative)
    if along_positive is not None:
        total = total + torch.where(mask, x * along_positive, 0.0)
    return total


@operator(
    "piecewise_linear_stepwise",
    "(Tensor x, Tensor negative, Tensor positive, str implementation) -> (Tensor, Tensor)",
    lambda x, *rest: (empty_like(x), empty_like(x, torch.bool)),
    choose,
)
class Stepwise(Function):
    """Saves the mask and the slopes. `x` has the full, broadcast shape."""

    @staticmethod
    def forward(x: Tensor, negative: Tensor, positive: Tensor, implementation: str) -> Any:
        if implementation != "eager":
            return _FORWARD[implementation](x, negative, positive)
        mask = x >= 0
        return x * torch.where(mask, positive, negative), mask

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        x, negative, positive, ctx.implementation = inputs
        save(ctx, x, negative, positive, output[1])
        leave_absent_gradients(ctx)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if cotangent is None:
            return None, None, None, None
        in_torch = ctx.implementation == "eager" or needs_graph()
        kernel = gradients if in_torch else _BACKWARD[ctx.implementation]
        return *kernel(cotangent, *ctx.saved_tensors), None

    @staticmethod
    def tangent(ctx: Any, saved: Sequence[Any], *tangents: Any) -> Any:
        return tangent_of(saved, tangents), None
