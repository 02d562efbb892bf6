"""`window_max`, `window_min`, and their JVP and VJP as ops of their own."""

import math

import torch
from torch import Tensor

from .._common.arguments import cast, require_floating, require_option, widened
from .._common.autograd import apply
from . import eager, max_pool, routing
from .geometry import Axis, Padding, Sizes, flattened, pooled_axes
from .implementations import LOADERS as LOADERS
from .implementations import choose

_SCALAR = [Axis(1, 1, 1, 0, 0, 1, 1)]  # a 0-d tensor is pooled as one element


def window_max(
    x: Tensor,
    window: Sizes,
    strides: Sizes = None,
    padding: Padding = None,
    base_dilation: Sizes = None,
    window_dilation: Sizes = None,
    *,
    implementation: str | None = None,
) -> Tensor:
    """The maximum of each window, with the geometry of XLA's ReduceWindow.

    Every argument has one entry for each dimension of x. Along each, output o is the maximum over
    k < window of x[(o · stride + k · window_dilation − low) / base_dilation], wherever that is
    an element. `padding` is (low, high) pairs, negative to crop, or "valid" or "same".

    The window's winner gets its gradient: the first in row-major order, or else the last NaN.

    Domain: any values. A window of nothing but padding gives −inf, and drops its cotangent.

    >>> window_max(torch.tensor([1.0, 5.0, 2.0, 4.0]), (2,), window_dilation=(2,))
    tensor([2., 5.])
    """
    require_floating("x", x)
    axes = pooled_axes(x.shape, window, strides, padding, base_dilation, window_dilation)
    return _pool(x, axes, True, implementation)


def window_min(
    x: Tensor,
    window: Sizes,
    strides: Sizes = None,
    padding: Padding = None,
    base_dilation: Sizes = None,
    window_dilation: Sizes = None,
    *,
    implementation: str | None = None,
) -> Tensor:
    """The minimum of each window: −window_max(−x), with the same arguments.

    Domain: any values. A window of nothing but padding gives inf, and drops its cotangent.

    >>> window_min(torch.tensor([1.0, 5.0, 2.0, 4.0]), (2,), padding="same")
    tensor([1., 2., 2., 4.])
    """
    require_floating("x", x)
    axes = pooled_axes(x.shape, window, strides, padding, base_dilation, window_dilation)
    return _pool(x, axes, False, implementation)


def select_and_gather_add(
    tangents: Tensor,
    operand: Tensor,
    select: str,
    window: Sizes,
    strides: Sizes = None,
    padding: Padding = None,
    base_dilation: Sizes = None,
    window_dilation: Sizes = None,
    *,
    implementation: str | None = None,
) -> Tensor:
    """result[o] = tangents[winner of window o]: the JVP of `window_max` or `window_min`.

    `select` is "max" or "min". `operand` decides the winners, and gets no gradient.

    Domain: any values; `tangents` has the operand's shape. An empty window gives 0.

    >>> operand = torch.tensor([1.0, 5.0, 2.0, 4.0])
    >>> select_and_gather_add(torch.tensor([10.0, 20.0, 30.0, 40.0]), operand, "max", (2,))
    tensor([20., 20., 40.])
    """
    require_floating("operand", operand)
    axes = pooled_axes(operand.shape, window, strides, padding, base_dilation, window_dilation)
    _require_fit("tangents", tangents, list(operand.shape), operand)
    return _route(tangents, operand, select, axes, False, implementation)


def select_and_scatter_add(
    source: Tensor,
    operand: Tensor,
    select: str,
    window: Sizes,
    strides: Sizes = None,
    padding: Padding = None,
    base_dilation: Sizes = None,
    window_dilation: Sizes = None,
    *,
    implementation: str | None = None,
) -> Tensor:
    """result[winner of window o] += source[o]: the VJP of `window_max` or `window_min`.

    `select` is "max" or "min". `operand` decides the winners, and gets no gradient.

    Domain: any values; `source` has the pooled shape. An empty window's source is dropped.

    >>> operand = torch.tensor([1.0, 5.0, 2.0, 4.0])
    >>> select_and_scatter_add(torch.tensor([1.0, 10.0, 100.0]), operand, "max", (2,))
    tensor([  0.,  11.,   0., 100.])
    """
    require_floating("operand", operand)
    axes = pooled_axes(operand.shape, window, strides, padding, base_dilation, window_dilation)
    _require_fit("source", source, pooled_shape(operand, axes), operand)
    return _route(source, operand, select, axes, True, implementation)


def pooled_shape(x: Tensor, axes: list[Axis]) -> list[int]:
    return [*x.shape[: x.ndim - len(axes)], *[axis.outputs for axis in axes]]


def _require_fit(name: str, values: Tensor, shape: list[int], operand: Tensor) -> None:
    require_floating(name, values)
    if list(values.shape) != shape:
        raise ValueError(f"{name} must have shape {shape}, not {list(values.shape)}")
    if values.device != operand.device:
        raise ValueError(f"{name} and operand must be on one device")


def _no_winners(x: Tensor, axes: list[Axis]) -> Tensor | None:
    """The winner map, if there is nothing to choose from or nothing to choose for."""
    shape = pooled_shape(x, axes)
    if x.numel() and math.prod(shape):
        return None
    return torch.full(shape, -1, device=x.device)


def _pool(x: Tensor, axes: list[Axis], is_max: bool, implementation: str | None) -> Tensor:
    if x.ndim == 0:
        return _pool(x[None], _SCALAR, is_max, implementation)[0]
    name = choose(implementation, x.is_cpu)
    if (winners := _no_winners(x, axes)) is not None:
        return eager.gather(x, winners, len(axes)) + (-math.inf if is_max else math.inf)
    if name == "max_pool":
        values, _ = max_pool.pool(widened(x), axes, is_max)
    else:
        values, _ = apply(routing.Pool, widened(x), flattened(axes), is_max, name)
    return cast(values, x.dtype)


def _route(
    values: Tensor,
    operand: Tensor,
    select: str,
    axes: list[Axis],
    scatters: bool,
    implementation: str | None,
) -> Tensor:
    require_option("select", select, ("max", "min"))
    if operand.ndim == 0:
        return _route(values[None], operand[None], select, _SCALAR, scatters, implementation)[0]
    name = choose(implementation, operand.is_cpu)
    x, is_max = widened(operand.detach()), select == "max"
    if (winners := _no_winners(x, axes)) is not None:
        name = "eager"
    elif name == "max_pool":
        _, winners = max_pool.pool(x, axes, is_max)
    else:
        _, winners = apply(routing.Pool, x, flattened(axes), is_max, name)
    sizes = [axis.size for axis in axes]
    return cast(apply(routing.Route, widened(values), winners, sizes, scatters, name), values.dtype)
