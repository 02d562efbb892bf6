"""Surrogates in plain torch: the exact value, detached, plus a zero that carries the gradient."""

import math

import torch
from torch import Tensor

from .._common.rows import extreme
from .normal import distance, lower_tail

_FAR = 40.0  # the normal tail beyond this is 0, even in float64


def unless_exporting(implementation: str) -> str:
    """Export's decompositions drop every `detach`, which would leave the hard op's gradient."""
    is_at_risk = implementation == "straight_through" and torch.compiler.is_exporting()
    return "eager" if is_at_risk else implementation


def binary(a: Tensor, b: Tensor, op: str, sigma: float) -> Tensor:
    if op in ("min_first", "min_both"):
        second = _carrier(b) if op == "min_both" else _carrier(b)[None][:0].sum()
        return torch.minimum(a, b).detach() + _carrier(a) + second
    exact = torch.maximum(a, b).detach()
    if op == "max_split":
        return exact + (_carrier(a) + _carrier(b)) / 2
    # aΦ(d) + bΦ(−d) + σφ(d) as the larger operand plus a small excess, which keeps the tail.
    leads = a >= b
    d = distance(a, b, sigma)
    # In float64, because the terms of its derivative cancel: in float32 they leave 3 digits.
    gap = torch.where(leads, d, -d).clamp(max=_FAR).double()
    density = torch.exp(-0.5 * gap * gap) / math.sqrt(2 * math.pi)
    excess = sigma * (density - gap * lower_tail(-gap))
    return exact + torch.where(leads, _carrier(a), _carrier(b)) + _carrier(excess).to(a.dtype)


def broadcast(rows: Tensor, is_max: bool) -> Tensor:
    return extreme(rows.detach(), is_max) + _carrier(rows).sum(-1)


def _carrier(tensor: Tensor) -> Tensor:
    """Zeros with the tensor's gradient. The usual `tensor - tensor.detach()` is NaN at inf."""
    zeros = tensor - tensor.detach()
    zeros.detach().zero_()
    return zeros
