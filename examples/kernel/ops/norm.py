"""A bfloat16 RMSNorm module with a hand-written backward."""

import torch
from torch import nn

from gradmark import Op


class FusedNorm(torch.autograd.Function):
    """Your kernel's launches go where these tensor calls are."""

    @staticmethod
    def forward(ctx, x, weight):
        scale = (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale * weight).to(x.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad_output):
        x, weight, scale = ctx.saved_tensors
        unit, weighted = x * scale, grad_output.float() * weight
        along = (weighted * unit).mean(-1, keepdim=True)
        of_weight = (grad_output * unit).reshape(-1, len(weight)).sum(0)
        return (scale * (weighted - unit * along)).to(x.dtype), of_weight.to(weight.dtype)


def inputs(shape, dtype):
    module = nn.RMSNorm(shape[-1], eps=1e-6, dtype=dtype)
    return {"x": torch.randn(shape, dtype=dtype), "module": module}


norm = Op(
    "norm",
    inputs=inputs,
    reference=lambda x, module: module(x),
    dims=("B", "S", "D"),
    shapes=[(2, 8, 64)],
)


@norm.implementation("fused", dtypes=["bfloat16", "float32"])
def fused(x, module):
    return FusedNorm.apply(x, module.weight)
