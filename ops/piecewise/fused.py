"""One pass forward and one pass back, saving nothing but the inputs.

The kernels see x as [outer, channels, inner], and each slope as [channels].
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._common.arguments import broadcast_shape
from .._common.autograd import Function, apply, leave_absent_gradients, needs_graph, operator, save
from .._common.kernels import Kernel, declare, empty_like, one_by_one
from .implementations import choose
from .stepwise import gradients, tangent_of


def _batch_forward(kernel: Kernel, info: Any, dims: Any, x: Tensor, *rest: Any) -> Any:
    if dims[1] is None and dims[2] is None:
        return kernel(x.movedim(dims[0], 0), *rest), 0
    return one_by_one(kernel, info, dims, x, *rest)


_FORWARD = declare(
    "piecewise_forward",
    ("cpp", "numba", "triton"),
    "(Tensor x, Tensor negative, Tensor positive, int inner_dims) -> Tensor",
    lambda x, *rest: empty_like(x),
    _batch_forward,
)
_BACKWARD = declare(
    "piecewise_backward",
    ("cpp", "numba", "triton"),
    "(Tensor cotangent, Tensor x, Tensor negative, Tensor positive, int inner_dims)"
    " -> (Tensor, Tensor, Tensor)",
    lambda cotangent, x, negative, positive, _: tuple(map(empty_like, (x, negative, positive))),
    one_by_one,
)


def fused(x: Tensor, negative: Tensor, positive: Tensor, implementation: str) -> Tensor:
    """`x` has the full shape. Slopes are expanded only as far as one run of its dimensions."""
    inner_dims = x.ndim
    if negative.numel() != 1 or positive.numel() != 1:
        shape = broadcast_shape(negative.shape, positive.shape)
        varying = [dim - len(shape) for dim, size in enumerate(shape) if size != 1]
        inner_dims = -1 - varying[-1]
        shape = tuple(
            [
                x.shape[dim] if varying[0] <= dim <= varying[-1] else 1
                for dim in range(-len(shape), 0)
            ]
        )
        negative = negative if negative.shape == shape else negative.expand(shape)
        positive = positive if positive.shape == shape else positive.expand(shape)
    result: Tensor = apply(_Fused, x, negative, positive, inner_dims, implementation)
    return result


@operator(
    "piecewise_linear",
    "(Tensor x, Tensor negative, Tensor positive, int inner_dims, str implementation) -> Tensor",
    lambda x, *rest: empty_like(x),
    choose,
)
class _Fused(Function):
    @staticmethod
    def forward(
        x: Tensor, negative: Tensor, positive: Tensor, inner_dims: int, implementation: str
    ) -> Any:
        return _FORWARD[implementation](x, negative, positive, inner_dims)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, negative, positive, ctx.inner_dims, ctx.implementation = inputs
        save(ctx, x, negative, positive)
        leave_absent_gradients(ctx)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None) -> tuple[Tensor | None, ...]:
        if cotangent is None:
            return None, None, None, None, None
        x, negative, positive = ctx.saved_tensors
        if needs_graph():
            return *gradients(cotangent, x, negative, positive, x >= 0), None, None
        kernel = _BACKWARD[ctx.implementation]
        return *kernel(cotangent, x, negative, positive, ctx.inner_dims), None, None

    @staticmethod
    def tangent(ctx: Any, saved: Sequence[Any], *tangents: Any) -> Any:
        return tangent_of(saved, tangents)
