"""The identity, with a normalised gradient."""

from typing import Any

import torch
from torch import Tensor

from .._common.arguments import (
    cast,
    require_floating,
    require_option,
    require_positive,
    widened,
)
from .._common.autograd import Function, apply, compiled, needs_graph
from .._common.kernels import declare, empty_like
from .._common.rows import Dims, as_rows, from_rows, reduced_dims
from .implementations import CHOOSERS, FLOOR


def normalize_gradient(
    a: Tensor, dims: Dims, scale: float = 1.0, by: str = "var", *, implementation: str | None = None
) -> Tensor:
    """A copy of `a`, with the gradient (g − mean) / (scale · (var + 1e-9)) over `dims`.

    The variance is unbiased. `by="std"` puts the standard deviation in its place. One element, or
    a constant g, gives 0. This backward is not linear in g.

    Domain: any values, and scale > 0.

    >>> a = torch.zeros(3, requires_grad=True)
    >>> torch.autograd.grad(normalize_gradient(a, 0, 1.0), a, torch.tensor([0.0, 2.0, 4.0]))
    (tensor([-0.5000,  0.0000,  0.5000]),)
    """
    require_floating("a", a)
    require_option("by", by, ("var", "std"))
    arguments = (a, tuple(reduced_dims(dims, a)), require_positive("scale", scale), by == "std")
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
    # A mean that is off by one rounding, over a variance of 0, would be a huge gradient.
    shifted = rows - rows[..., :1]
    centred = shifted - shifted.mean(-1, keepdim=True)
    spread = (centred * centred).sum(-1, keepdim=True) / max(rows.shape[-1] - 1, 1)
    if by_std:
        spread = torch.where(spread == 0, 0.0, torch.where(spread == 0, 1.0, spread).sqrt())
    return centred / (spread + FLOOR) / scale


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


@compiled
def _compiled(a: Tensor, dims: tuple[int, ...], scale: float, by_std: bool) -> Any:
    return apply(_Normalize, a, dims, scale, by_std, "eager")
