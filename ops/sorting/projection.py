"""The one differentiable step behind soft sort, soft rank and isotonic regression.

The forward kernel works along the last dimension. It returns the result and a plan: each row's
indices in solving order as int32, with the first of each block complemented (~index).
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._common import choice
from .._common.autograd import Function, leave_absent_gradients, needs_graph, operator, save
from .._common.kernels import declare, empty_like, supplies
from . import eager

LOADERS: dict[str, choice.Loader] = {
    "cpp": choice.cpp(__file__),
    "numba": choice.numba("sorting"),
    "eager": None,
    "triton": choice.Triton("sorting"),
}
choose = choice.chooser(LOADERS)

_FORWARD = declare(
    "projection_forward",
    LOADERS,
    "(Tensor values, float strength, bool rank, bool entropic, bool descending, bool sort)"
    " -> (Tensor, Tensor)",
    lambda values, *options: (empty_like(values), empty_like(values, torch.int32)),
)
# `weights` is None for l2. For kl it is the ranks, or for a sort the values.
_BACKWARD = declare(
    "projection_backward",
    ("cpp", "numba", "triton"),
    "(Tensor cotangent, Tensor plan, Tensor? weights, float strength, bool rank, bool descending)"
    " -> Tensor",
    lambda cotangent, *rest: empty_like(cotangent),
)
# An operator too, because the number of its rounds depends on the data.
supplies("projection_forward_eager", "CompositeExplicitAutograd")(eager.forward)


@operator(
    "projection",
    "(Tensor values, float strength, bool rank, bool entropic, bool descending, bool sort,"
    " str implementation) -> (Tensor, Tensor)",
    lambda values, *options: (empty_like(values), empty_like(values, torch.int32)),
    choose,
)
class Projection(Function):
    @staticmethod
    def forward(
        values: Tensor,
        strength: float,
        rank: bool,
        entropic: bool,
        descending: bool,
        sort: bool,
        implementation: str,
    ) -> Any:
        return _FORWARD[implementation](values, strength, rank, entropic, descending, sort)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        values, ctx.strength, ctx.rank, entropic, ctx.descending, _, ctx.implementation = inputs
        result, plan = output
        save(ctx, plan, (result if ctx.rank else values) if entropic else None)
        leave_absent_gradients(ctx)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        gradient = None
        if cotangent is not None:
            in_torch = ctx.implementation == "eager" or needs_graph()
            kernel = eager.backward if in_torch else _BACKWARD[ctx.implementation]
            plan, weights = ctx.saved_tensors
            gradient = kernel(cotangent, plan, weights, ctx.strength, ctx.rank, ctx.descending)
        return gradient, None, None, None, None, None, None

    @staticmethod
    def tangent(ctx: Any, saved: Sequence[Any], *tangents: Any) -> Any:
        # A rank's Jacobian is symmetric.
        if ctx.rank:
            return eager.backward(
                tangents[0], saved[0], saved[1], ctx.strength, True, ctx.descending
            ), None
        return eager.sort_tangent(tangents[0], saved[0], saved[1], ctx.descending), None
