"""The normal distribution, as `gauss_max` needs it."""

import math

import torch
from torch import Tensor


def distance(a: Tensor, b: Tensor, sigma: float) -> Tensor:
    """(a − b)/σ. Equal infinities, as masked scores often are, are a tie like any other."""
    return torch.where(a.isinf() & (a == b), 0.0, a - b) / sigma


def lower_tail(d: Tensor) -> Tensor:
    """Φ(d). Through erf it would be 0 from about −5.5 in float32."""
    return 0.5 * torch.erfc(d * -math.sqrt(0.5))
