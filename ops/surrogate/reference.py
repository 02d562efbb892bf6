"""Oracles for the surrogates. Where the backward is some function's gradient, autograd finds it."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Dims = int | list[int]


def min_first(a: Tensor, b: Tensor) -> Tensor:
    return _with_gradient_of(a + 0 * b, torch.minimum(a, b))


def min_both(a: Tensor, b: Tensor) -> Tensor:
    return _with_gradient_of(a + b, torch.minimum(a, b))


def max_split(a: Tensor, b: Tensor) -> Tensor:
    return _with_gradient_of(a / 2 + b / 2, torch.maximum(a, b))


def max_proportional(a: Tensor, b: Tensor) -> Tensor:
    return amax_proportional(torch.stack(torch.broadcast_tensors(a, b)), 0)


def gauss_max(a: Tensor, b: Tensor, sigma: float = 2.0) -> Tensor:
    d = (a - b) / sigma
    density = torch.exp(-d * d / 2) / math.sqrt(2 * math.pi)
    above, below = (torch.erfc(side / math.sqrt(2)) / 2 for side in (-d, d))
    return _with_gradient_of(a * above + b * below + sigma * density, torch.maximum(a, b))


def amin_broadcast(a: Tensor, dim: Dims = -1) -> Tensor:
    return _with_gradient_of(a.sum(dim), a.amin(dim))


def amax_broadcast(a: Tensor, dim: Dims = -1) -> Tensor:
    return _with_gradient_of(a.sum(dim), a.amax(dim))


def amax_proportional(a: Tensor, dim: Dims = -1) -> Tensor:
    def backward(g: Tensor, a: Tensor) -> Tensor:
        total = a.sum(dim, keepdim=True)
        return g.reshape(total.shape) * a / total.clamp(min=1e-9)

    return _with_backward(backward, a, a.amax(dim))


def amax_proportional_unclamped(a: Tensor, dim: Dims = -1) -> Tensor:
    def backward(g: Tensor, a: Tensor) -> Tensor:
        weights = torch.where(a.sum(dim, keepdim=True) == 0, 1, a)
        total = weights.sum(dim, keepdim=True)
        return g.reshape(total.shape) * weights / total

    return _with_backward(backward, a, a.amax(dim))


def normalize_gradient(a: Tensor, dims: Dims = -1, scale: float = 1.0, by: str = "var") -> Tensor:
    def backward(g: Tensor, a: Tensor) -> Tensor:
        if not g.numel() or g.numel() == g.sum(dims).numel():
            return 0 * g
        spread = (torch.std if by == "std" else torch.var)(g, dims, keepdim=True)
        varies = g.amax(dims, keepdim=True) != g.amin(dims, keepdim=True)
        return varies * (g - g.mean(dims, keepdim=True)) / (scale * (spread + 1e-9))

    return _with_backward(backward, a, a)


def _with_gradient_of(potential: Tensor, value: Tensor) -> Tensor:
    return value.detach() + (potential - potential.detach())


def _with_backward(backward: Callable[..., Tensor], a: Tensor, value: Tensor) -> Tensor:
    result: Tensor = _Chosen.apply(backward, a, value.detach())  # type: ignore[no-untyped-call]
    return result


class _Chosen(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backward: Callable[..., Tensor], a: Tensor, value: Tensor) -> Tensor:
        ctx.rule = backward
        ctx.save_for_backward(a)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[None, Tensor, None]:
        return None, ctx.rule(g, *ctx.saved_tensors), None
