"""RMSNorm (Zhang and Sennrich, 2019): y = x · weight / √(mean(x²) + ε), row by row."""

from pathlib import Path

import torch
from torch.autograd.function import once_differentiable

from gradmark import Op, load_extension

EPSILON = 1e-6


def plain(x, weight):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + EPSILON) * weight


rmsnorm = Op(
    "rmsnorm",
    inputs=lambda shape: (torch.randn(shape), torch.randn(shape[-1])),
    reference=plain,
)
rmsnorm.implementation("eager")(plain)


class Fused(torch.autograd.Function):
    """It saves only its inputs. Backward works each row's scale out again."""

    @staticmethod
    def forward(ctx, x, weight, kernels):
        ctx.save_for_backward(x, weight)
        ctx.kernels = kernels
        return kernels.forward(x.contiguous(), weight.contiguous(), EPSILON)

    @staticmethod
    @once_differentiable
    def backward(ctx, g):
        tensors = (each.contiguous() for each in (g, *ctx.saved_tensors))
        return *ctx.kernels.backward(*tensors, EPSILON), None


@rmsnorm.implementation("numba", devices="cpu", dtypes="float32", lazy=True)
def with_numba():
    from . import numba_kernels

    return lambda x, weight: Fused.apply(x, weight, numba_kernels)


@rmsnorm.implementation("cpp", devices="cpu", dtypes="float32", lazy=True)
def with_cpp():
    kernels = load_extension("rmsnorm", Path(__file__).with_name("kernels.cpp"))
    return lambda x, weight: Fused.apply(x, weight, kernels)
