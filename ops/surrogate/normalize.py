"""The identity, with a normalised gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._common.arguments import (
    cast,
    require_floating,
    require_option,
    require_width,
    widened,
)
from .._common.autograd import Function, apply, compiled, needs_graph, operator
from .._common.kernels import declare, empty_like
from .._common.rows import Dims, as_rows, from_rows, reduced_dims, scale_below
from .implementations import CHOOSERS, FLOOR, load


def normalize_gradient(
    a: Tensor, dims: Dims, scale: float = 1.0, by: str = "var", *, implementation: str | None = None
) -> Tensor:
    """A copy of `a`, with the gradient (g − mean) / (scale · (var + 1e-9)) over `dims`.

    The variance is unbiased. `by="std"` puts the standard deviation in its place. One element, or
    a constant g, gives 0. This backward is not linear in g, so there is no forward mode.

    Domain: any values, and a scale from 1e-37 to 1e36, or in float64 from 1e-300 to 1e300.

    >>> a = torch.zeros(3, requires_grad=True)
    >>> torch.autograd.grad(normalize_gradient(a, 0, 1.0), a, torch.tensor([0.0, 2.0, 4.0]))
    (tensor([-0.5000,  0.0000,  0.5000]),)
    """
    require_floating("a", a)
    require_option("by", by, ("var", "std"))
    scale = require_width("scale", scale, a.dtype)
    arguments = (a, tuple(reduced_dims(dims, a)), scale, by == "std")
    name = CHOOSERS["normalize_gradient"](implementation, a.is_cpu)
    result: Tensor = (
        _compiled(*arguments) if name == "compiled" else apply(_Normalize, *arguments, name)
    )
    return result


_BACKWARD = declare(
    "surrogate_normalize_backward",
    ("cpp",),
    "(Tensor cotangent, float scale, bool by_std) -> Tensor",
    lambda cotangent, *rest: empty_like(cotangent),
)["cpp"]


def _normalized(rows: Tensor, scale: float, by_std: bool) -> Tensor:
    factor = scale_below(rows, 2.0**32)  # or the squares might overflow
    rows = rows * factor
    # A mean that is off by one rounding, over a variance of 0, would be a huge gradient.
    shifted = rows - rows[..., :1]
    centred = shifted - shifted.mean(-1, keepdim=True)
    spread = (centred * centred).sum(-1, keepdim=True) / max(rows.shape[-1] - 1, 1)
    if by_std:
        spread = torch.where(spread == 0, 0.0, torch.where(spread == 0, 1.0, spread).sqrt())
    divisor = spread + FLOOR * (factor if by_std else factor * factor)
    quotient = centred / torch.where(divisor == 0, 1.0, divisor) / scale
    return quotient if by_std else quotient * factor


@operator(
    "normalize_gradient",
    "(Tensor a, int[] dims, float scale, bool by_std, str implementation) -> Tensor",
    lambda a, *options: empty_like(a),
    load,
)
class _Normalize(Function):
    @staticmethod
    def forward(a: Tensor, dims: tuple[int, ...], scale: float, by_std: bool, name: str) -> Tensor:
        return a.clone()  # a view could not be changed in place afterwards

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, ctx.dims, ctx.scale, ctx.by_std, ctx.implementation = inputs

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        kernel = _normalized if ctx.implementation == "eager" or needs_graph() else _BACKWARD
        rows = kernel(as_rows(widened(cotangent), list(ctx.dims)), ctx.scale, ctx.by_std)
        gradient = from_rows(cast(rows, cotangent.dtype), list(ctx.dims), cotangent)
        return gradient, None, None, None, None

    @staticmethod
    def tangent(ctx: Any, saved: Sequence[Any], *tangents: Any) -> Any:
        raise NotImplementedError(
            "normalize_gradient has no forward mode: its backward is not linear in the cotangent, "
            "so it has no transpose"
        )


@compiled
def _compiled(a: Tensor, dims: tuple[int, ...], scale: float, by_std: bool) -> Any:
    return apply(_Normalize, a, dims, scale, by_std, "eager")
