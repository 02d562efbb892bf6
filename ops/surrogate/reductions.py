"""The minimum or maximum along dimensions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._common.arguments import cast, require_floating, widened
from .._common.autograd import Function, apply, compiled, needs_graph, operator, save
from .._common.kernels import declare, empty_like
from .._common.rows import Dims, as_rows, extreme, reduced_dims, scale_below
from . import straight_through
from .implementations import CHOOSERS, FLOOR, load


def amin_broadcast(a: Tensor, dim: Dims, *, implementation: str | None = None) -> Tensor:
    """The minimum along `dim`. Every element gets the gradient g.

    Domain: any values. The minimum of no elements is inf.

    >>> a = torch.tensor([3.0, 1.0], requires_grad=True)
    >>> torch.autograd.grad(amin_broadcast(a, 0), a)
    (tensor([1., 1.]),)
    """
    return _call(a, dim, "amin_broadcast", implementation)


def amax_broadcast(a: Tensor, dim: Dims, *, implementation: str | None = None) -> Tensor:
    """The maximum along `dim`. Every element gets the gradient g.

    Domain: any values. The maximum of no elements is −inf.

    >>> a = torch.tensor([3.0, 1.0], requires_grad=True)
    >>> torch.autograd.grad(amax_broadcast(a, 0), a)
    (tensor([1., 1.]),)
    """
    return _call(a, dim, "amax_broadcast", implementation)


def amax_proportional(a: Tensor, dim: Dims, *, implementation: str | None = None) -> Tensor:
    """The maximum along `dim`, with the gradient g · a / max(Σa, 1e-9).

    Domain: a ≥ 0, such as fuzzy truth values. A negative sum gives a huge gradient.

    >>> a = torch.tensor([3.0, 1.0], requires_grad=True)
    >>> torch.autograd.grad(amax_proportional(a, 0), a)
    (tensor([0.7500, 0.2500]),)
    """
    return _call(a, dim, "amax_proportional", implementation)


def amax_proportional_unclamped(
    a: Tensor, dim: Dims, *, implementation: str | None = None
) -> Tensor:
    """The maximum along `dim`, with the gradient g · a / Σa, or equal shares where Σa = 0.

    Domain: a ≥ 0, such as fuzzy truth values.

    >>> a = torch.zeros(2, requires_grad=True)
    >>> torch.autograd.grad(amax_proportional_unclamped(a, 0), a)
    (tensor([0.5000, 0.5000]),)
    """
    return _call(a, dim, "amax_proportional_unclamped", implementation)


def _call(a: Tensor, dim: Dims, op: str, implementation: str | None) -> Tensor:
    require_floating("a", a)
    rows = as_rows(widened(a), reduced_dims(dim, a))
    name = CHOOSERS[op](implementation, a.is_cpu)
    name = straight_through.unless_exporting(name)
    if name == "straight_through":
        return cast(straight_through.broadcast(rows, op == "amax_broadcast"), a.dtype)
    if name == "compiled":
        return cast(_compiled(rows, op), a.dtype)
    return cast(apply(_Reduction, rows, op, name), a.dtype)


_BACKWARD = declare(
    "surrogate_proportional_backward",
    ("cpp",),
    "(Tensor cotangent, Tensor rows, bool clamped) -> Tensor",
    lambda cotangent, rows, clamped: empty_like(rows),
)["cpp"]


def _shares(rows: Tensor, clamped: bool) -> Tensor:
    factor = scale_below(rows, 2.0**64)
    rows = rows * factor
    total = rows.sum(-1, keepdim=True)
    if clamped:
        return rows / total.clamp(min=FLOOR * factor)
    is_zero = total == 0
    return torch.where(is_zero, 1.0, rows) / torch.where(is_zero, rows.shape[-1], total)


def _in_proportion(cotangent: Tensor, rows: Tensor, clamped: bool) -> Tensor:
    return cotangent.unsqueeze(-1) * _shares(rows, clamped)


@operator(
    "surrogate_reduction",
    "(Tensor rows, str op, str implementation) -> Tensor",
    lambda rows, *options: rows.new_empty(rows.shape[:-1]),
    load,
)
class _Reduction(Function):
    @staticmethod
    def forward(rows: Tensor, op: str, implementation: str) -> Tensor:
        return extreme(rows, op.startswith("amax"))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        rows, ctx.op, ctx.implementation = inputs
        ctx.length = rows.shape[-1]
        save(ctx, None if ctx.op.endswith("broadcast") else rows)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        (rows,) = ctx.saved_tensors
        if rows is None:
            return cotangent.unsqueeze(-1).expand(*cotangent.shape, ctx.length), None, None
        kernel = _in_proportion if ctx.implementation == "eager" or needs_graph() else _BACKWARD
        return kernel(cotangent, rows, ctx.op == "amax_proportional"), None, None

    @staticmethod
    def tangent(ctx: Any, saved: Sequence[Any], *tangents: Any) -> Any:
        (rows,) = saved
        shares = 1 if rows is None else _shares(rows, ctx.op == "amax_proportional")
        return (tangents[0] * shares).sum(-1)


@compiled
def _compiled(rows: Tensor, op: str) -> Any:
    return apply(_Reduction, rows, op, "eager")
