"""One winner map routes values both ways, which makes the two linear maps exact transposes.

A winner is a flat position within the pooled dimensions of its batch item, or −1 for an empty
window. Kernels keep it in 32 bits wherever it fits.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._common.autograd import Function, leave_absent_gradients, needs_graph, operator, save
from .._common.kernels import declare, empty_like
from . import eager
from .geometry import LARGEST, Axis, unflattened
from .implementations import choose

NATIVE = ("cpp", "numba")


def pool_results(x: Tensor, geometry: Sequence[int], is_max: bool) -> tuple[Tensor, Tensor]:
    axes = unflattened(geometry)
    shape = [*x.shape[: -len(axes)], *(axis.outputs for axis in axes)]
    fits = math.prod([axis.size for axis in axes]) < LARGEST
    return x.new_empty(shape), x.new_empty(shape, dtype=torch.int32 if fits else torch.int64)


def scatter_result(source: Tensor, winners: Tensor, sizes: Sequence[int]) -> Tensor:
    return source.new_empty([*source.shape[: -len(sizes)], *sizes])


_POOL = declare(
    "window_pool",
    NATIVE,
    "(Tensor x, SymInt[] geometry, bool is_max) -> (Tensor, Tensor)",
    pool_results,
)
_GATHER = declare(
    "window_gather",
    NATIVE,
    "(Tensor values, Tensor winners, int dims) -> Tensor",
    lambda values, winners, dims: empty_like(winners, values.dtype),
)
_SCATTER = declare(
    "window_scatter",
    NATIVE,
    "(Tensor source, Tensor winners, SymInt[] sizes) -> Tensor",
    scatter_result,
)


def pool(x: Tensor, geometry: Sequence[int], is_max: bool, implementation: str) -> Any:
    if implementation in NATIVE:
        return _POOL[implementation](x, geometry, is_max)
    return eager.pool(x, unflattened(geometry), is_max)


def _results_of_pool(x: Tensor, geometry: Sequence[int], is_max: bool, name: str) -> Any:
    values, winners = pool_results(x, geometry, is_max)
    return values, winners if name in NATIVE else empty_like(winners, torch.int64)


def _result_of_route(
    values: Tensor, winners: Tensor, sizes: Sequence[int], scatters: bool, implementation: str
) -> Tensor:
    return scatter_result(values, winners, sizes) if scatters else empty_like(winners, values.dtype)


def _route(
    values: Tensor, winners: Tensor, sizes: Sequence[int], scatters: bool, implementation: str
) -> Any:
    in_torch = implementation not in NATIVE or needs_graph()
    if scatters:
        return (eager.scatter if in_torch else _SCATTER[implementation])(values, winners, [*sizes])
    return (eager.gather if in_torch else _GATHER[implementation])(values, winners, len(sizes))


@operator(
    "window_extreme",
    "(Tensor x, SymInt[] geometry, bool is_max, str implementation) -> (Tensor, Tensor)",
    _results_of_pool,
    choose,
)
class Pool(Function):
    @staticmethod
    def forward(x: Tensor, geometry: Sequence[int], is_max: bool, implementation: str) -> Any:
        sizes = [*geometry[:: len(Axis._fields)]]
        if [*x.shape[-len(sizes) :]] != sizes:
            raise ValueError(f"these windows were traced for sizes {sizes}, not {[*x.shape]}")
        return pool(x, geometry, is_max, implementation)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        _, geometry, _, ctx.implementation = inputs
        ctx.sizes = [axis.size for axis in unflattened(geometry)]
        save(ctx, output[1])
        leave_absent_gradients(ctx)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if cotangent is None:
            return None, None, None, None
        (winners,) = ctx.saved_tensors
        return _route(cotangent, winners, ctx.sizes, True, ctx.implementation), None, None, None

    @staticmethod
    def tangent(ctx: Any, saved: Sequence[Any], *tangents: Any) -> Any:
        return eager.gather(tangents[0], saved[0], len(ctx.sizes)), None


@operator(
    "window_route",
    "(Tensor values, Tensor winners, SymInt[] sizes, bool scatters, str implementation) -> Tensor",
    _result_of_route,
    choose,
)
class Route(Function):
    """Scatters or gathers. Its backward does the other."""

    @staticmethod
    def forward(
        values: Tensor, winners: Tensor, sizes: Sequence[int], scatters: bool, implementation: str
    ) -> Any:
        return _route(values, winners, sizes, scatters, implementation)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, winners, ctx.sizes, ctx.scatters, ctx.implementation = inputs
        save(ctx, winners)
        leave_absent_gradients(ctx)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None) -> tuple[Tensor | None, ...]:
        gradient = None
        if cotangent is not None:
            (winners,) = ctx.saved_tensors
            gradient = _route(cotangent, winners, ctx.sizes, not ctx.scatters, ctx.implementation)
        return gradient, None, None, None, None

    @staticmethod
    def tangent(ctx: Any, saved: Sequence[Any], *tangents: Any) -> Any:
        return _route(tangents[0], saved[0], ctx.sizes, ctx.scatters, "eager")
