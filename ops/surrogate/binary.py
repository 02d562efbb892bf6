"""The minimum or maximum of two tensors, which broadcast."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._common.arguments import broadcast_shape, cast, promoted, require_width
from .._common.autograd import Function, apply, compiled, needs_graph, operator, save
from .._common.kernels import declare, empty_like
from . import straight_through
from .implementations import CHOOSERS, FLOOR, load
from .normal import distance, lower_tail

Operand = Tensor | float


def min_first(a: Operand, b: Operand, *, implementation: str | None = None) -> Tensor:
    """min(a, b), with the gradient (g, 0) whichever is smaller.

    Domain: any values.

    >>> a, b = torch.tensor(3.0, requires_grad=True), torch.tensor(1.0, requires_grad=True)
    >>> torch.autograd.grad(min_first(a, b), (a, b))
    (tensor(1.), tensor(0.))
    """
    return _call(a, b, "min_first", 1.0, implementation)


def min_both(a: Operand, b: Operand, *, implementation: str | None = None) -> Tensor:
    """min(a, b), with the gradient (g, g).

    Domain: any values.

    >>> a, b = torch.tensor(3.0, requires_grad=True), torch.tensor(1.0, requires_grad=True)
    >>> torch.autograd.grad(min_both(a, b), (a, b))
    (tensor(1.), tensor(1.))
    """
    return _call(a, b, "min_both", 1.0, implementation)


def max_split(a: Operand, b: Operand, *, implementation: str | None = None) -> Tensor:
    """max(a, b), with the gradient (g/2, g/2).

    Domain: any values.

    >>> a, b = torch.tensor(3.0, requires_grad=True), torch.tensor(1.0, requires_grad=True)
    >>> torch.autograd.grad(max_split(a, b), (a, b))
    (tensor(0.5000), tensor(0.5000))
    """
    return _call(a, b, "max_split", 1.0, implementation)


def max_proportional(a: Operand, b: Operand, *, implementation: str | None = None) -> Tensor:
    """max(a, b), with the gradient g · (a, b) / max(a + b, 1e-9).

    Domain: a, b ≥ 0, such as fuzzy truth values. A negative sum gives a huge gradient.

    >>> a, b = torch.tensor(3.0, requires_grad=True), torch.tensor(1.0, requires_grad=True)
    >>> torch.autograd.grad(max_proportional(a, b), (a, b))
    (tensor(0.7500), tensor(0.2500))
    """
    return _call(a, b, "max_proportional", 1.0, implementation)


def gauss_max(
    a: Operand, b: Operand, sigma: float = 2.0, *, implementation: str | None = None
) -> Tensor:
    """max(a, b), with the gradient (g Φ(d), g Φ(−d)), where d = (a − b)/σ.

    That is the gradient of the expected maximum when a − b carries normal noise of deviation σ.

    Domain: any values, and σ from 1e-37 to 1e36, or in float64 from 1e-300 to 1e300.

    >>> a, b = torch.tensor(3.0, requires_grad=True), torch.tensor(1.0, requires_grad=True)
    >>> torch.autograd.grad(gauss_max(a, b), (a, b))
    (tensor(0.8413), tensor(0.1587))
    """
    return _call(a, b, "gauss_max", sigma, implementation)


def _call(a: Operand, b: Operand, op: str, sigma: float, implementation: str | None) -> Tensor:
    dtype, (first, second) = promoted(a=a, b=b)
    sigma = require_width("sigma", sigma, first.dtype) if op == "gauss_max" else sigma
    if first.shape != second.shape:
        shape = broadcast_shape(first.shape, second.shape)
        first, second = first.expand(shape), second.expand(shape)
    elif first is second:
        second = second.view_as(second)  # torch.compile refuses one tensor twice in a Function
    name = CHOOSERS[op](implementation, first.is_cpu)
    name = straight_through.unless_exporting(name)
    if name == "straight_through":
        return cast(straight_through.binary(first, second, op, sigma), dtype)
    if name == "compiled":
        return cast(_compiled(first, second, op, sigma), dtype)
    return cast(apply(_Binary, first, second, op, sigma, name), dtype)


# `a` and `b` are None for max_split, which needs neither.
_BACKWARD = declare(
    "surrogate_binary_backward",
    ("cpp", "triton"),
    "(Tensor cotangent, Tensor? a, Tensor? b, str op, float sigma) -> (Tensor, Tensor)",
    lambda cotangent, *rest: (empty_like(cotangent), empty_like(cotangent)),
)


def _gradients(g: Tensor, a: Tensor, b: Tensor, op: str, sigma: float) -> tuple[Tensor, Tensor]:
    if op == "min_first":
        return g, torch.zeros_like(g)
    if op == "min_both":
        return g, g.view_as(g)
    if op == "max_split":
        return g / 2, g / 2
    if op == "max_proportional":
        factor = torch.where((a + b).isinf(), 0.5, 1.0)  # halves add up without overflow
        a, b = a * factor, b * factor
        total = (a + b).clamp(min=FLOOR)
        return g * (a / total), g * (b / total)
    d = distance(a, b, sigma)
    return g * lower_tail(d), g * lower_tail(-d)


@operator(
    "surrogate_binary",
    "(Tensor a, Tensor b, str op, float sigma, str implementation) -> Tensor",
    lambda a, *rest: empty_like(a),
    load,
)
class _Binary(Function):
    @staticmethod
    def forward(a: Tensor, b: Tensor, op: str, sigma: float, implementation: str) -> Tensor:
        return torch.minimum(a, b) if op.startswith("min") else torch.maximum(a, b)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        a, b, ctx.op, ctx.sigma, ctx.implementation = inputs
        reads_operands = ctx.op in ("max_proportional", "gauss_max")
        save(ctx, *((a, b) if reads_operands else (None, None)))

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        in_torch = ctx.implementation == "eager" or needs_graph()
        kernel = _gradients if in_torch else _BACKWARD[ctx.implementation]
        a, b = ctx.saved_tensors
        return *kernel(cotangent, a, b, ctx.op, ctx.sigma), None, None, None

    @staticmethod
    def tangent(ctx: Any, saved: Sequence[Any], *tangents: Any) -> Any:
        # Backward multiplies by a diagonal, which is its own transpose.
        first, second = (_gradients(x, saved[0], saved[1], ctx.op, ctx.sigma) for x in tangents[:2])
        return first[0] + second[1]


@compiled
def _compiled(a: Tensor, b: Tensor, op: str, sigma: float) -> Any:
    return apply(_Binary, a, b, op, sigma, "eager")
