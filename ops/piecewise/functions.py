"""`piecewise_linear`, and the rungs of its ladder that are plain torch."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .._common.arguments import broadcast_shape, cast, promoted
from .._common.autograd import apply, compiled, is_transformed
from .fused import fused
from .implementations import LOADERS as LOADERS
from .implementations import choose
from .stepwise import Stepwise


def piecewise_linear(
    x: Tensor,
    alpha_neg: Tensor | float,
    alpha_pos: Tensor | float,
    *,
    implementation: str | None = None,
) -> Tensor:
    """x · (alpha_pos where x ≥ 0, else alpha_neg), with broadcasting.

    The gradient of x is g times its slope. Each slope's is the sum of g · x over its side.

    Domain: any values. At x = 0 the slope is alpha_pos.

    >>> piecewise_linear(torch.tensor([-2.0, 3.0]), torch.tensor(0.5), torch.tensor(2.0))
    tensor([-1.,  6.])
    """
    dtype, operands = promoted(x=x, alpha_neg=alpha_neg, alpha_pos=alpha_pos)
    x, negative, positive = operands
    shape = broadcast_shape(x.shape, negative.shape, positive.shape)
    name = choose(implementation, x.is_cpu)
    if x.shape != shape:
        x = x.expand(shape)
    if name in ("cpp", "numba", "triton"):
        result = fused(x, negative, positive, name)
    elif name in ("eager", "cpp_aten", "cpp_lean"):
        result, _ = apply(Stepwise, x, negative, positive, name)
    elif name == "compiled":
        result = _compiled(x, negative, positive)
    elif name == "recompute" and not is_transformed():
        result = checkpoint(_plain, x, negative, positive, use_reentrant=False)
    else:
        result = _plain(x, negative, positive)
    return cast(result, dtype)


def _plain(x: Tensor, negative: Tensor, positive: Tensor) -> Tensor:
    return x * torch.where(x >= 0, positive, negative)


_compiled = compiled(_plain)
