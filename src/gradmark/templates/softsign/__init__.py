"""softsign(x) = x / (1 + |x|), three ways. Copy this folder to start an op of your own."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from gradmark import Op, load_extension

softsign = Op(
    "softsign",
    inputs=lambda shape: (torch.randn(shape),),
    # The oracle, run in float64. Keep it too plain to be wrong.
    reference=torch.nn.functional.softsign,
)


@softsign.implementation("eager")
def eager(x: Tensor) -> Tensor:
    return x / (1 + x.abs())


class Fused(torch.autograd.Function):
    """Joins a forward and a backward kernel. Those take contiguous tensors."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, kernels: Any) -> Any:
        ctx.save_for_backward(x)
        ctx.kernels = kernels
        return kernels.forward(x.contiguous())

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None]:
        (x,) = ctx.saved_tensors
        return ctx.kernels.backward(cotangent.contiguous(), x.contiguous()), None


# A lazy implementation returns its function. Imports and builds go there, and are never timed.
@softsign.implementation("numba", devices="cpu", dtypes=["float32", "float64"], lazy=True)
def with_numba() -> Callable[[Tensor], Tensor]:
    from . import numba_kernels

    return lambda x: Fused.apply(x, numba_kernels)


@softsign.implementation("cpp", devices="cpu", dtypes=["float32", "float64"], lazy=True)
def with_cpp() -> Callable[[Tensor], Tensor]:
    kernels = load_extension("softsign", Path(__file__).with_name("kernels.cpp"))
    return lambda x: Fused.apply(x, kernels)
