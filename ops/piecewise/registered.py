"""`piecewise_linear` as a gradmark op."""

import torch
from torch import Tensor

from gradmark import Op

from .._common.arguments import require_option
from .._common.registration import register
from .functions import LOADERS, piecewise_linear


def _inputs(shape: tuple[int, ...], slopes: str = "shared") -> tuple[Tensor, Tensor, Tensor]:
    """One pair of slopes for all elements, or one for each channel, which is dimension 1."""
    require_option("slopes", slopes, ("shared", "channel"))
    sizes = [size if slopes == "channel" and dim == 1 else 1 for dim, size in enumerate(shape)]
    return torch.randn(shape), 0.1 + 0.4 * torch.rand(sizes), 0.8 + torch.rand(sizes)


def _reference(x: Tensor, alpha_neg: Tensor, alpha_pos: Tensor) -> Tensor:
    return torch.where(x < 0, x, 0) * alpha_neg + torch.where(x < 0, 0, x) * alpha_pos


op = Op(
    "piecewise_linear",
    inputs=_inputs,
    reference=_reference,
    gradient="pinned",
    params=[{"slopes": "shared"}, {"slopes": "channel"}],
)
LADDER = ("eager", "autograd", "cpp_aten", "cpp_lean", "cpp", "numba", "compiled", "recompute")
register(op, piecewise_linear, LOADERS, *LADDER, "triton")
