"""One pass over memory forward, and one back.

Forward returns each row's value and its tally: how many elements match it, or with `first` the
position of the first that does.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._common.autograd import Function, leave_absent_gradients, needs_graph, operator, save
from .._common.kernels import declare, empty_like
from . import masked
from .implementations import choose


def results_for(rows: Tensor, *options: object) -> tuple[Tensor, Tensor]:
    return rows.new_empty(rows.shape[:-1]), rows.new_empty(rows.shape[:-1], dtype=torch.int64)


_FORWARD = declare(
    "ties_forward",
    ("cpp", "numba"),
    "(Tensor rows, str kind, bool first) -> (Tensor, Tensor)",
    results_for,
)
_BACKWARD = declare(
    "ties_backward",
    ("cpp", "numba"),
    "(Tensor cotangent, Tensor rows, Tensor value, Tensor tally, bool first) -> Tensor",
    lambda cotangent, rows, *rest: empty_like(rows),
)


@operator(
    "reduce",
    "(Tensor rows, str kind, bool first, str implementation) -> (Tensor, Tensor)",
    results_for,
    choose,
)
class Fused(Function):
    @staticmethod
    def forward(rows: Tensor, kind: str, first: bool, implementation: str) -> Any:
        return _FORWARD[implementation](rows, kind, first)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        rows, _, ctx.first, ctx.implementation = inputs
        save(ctx, rows, *output)
        leave_absent_gradients(ctx)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if cotangent is None:
            return None, None, None, None
        rows, value, tally = ctx.saved_tensors
        if needs_graph():
            return masked.gradient(cotangent, rows, value, ctx.first, False), None, None, None
        kernel = _BACKWARD[ctx.implementation]
        return kernel(cotangent, rows, value, tally, ctx.first), None, None, None

    @staticmethod
    def tangent(ctx: Any, saved: Sequence[Any], *tangents: Any) -> Any:
        return masked.tangent_of(tangents[0], saved[0], saved[1], ctx.first), None
