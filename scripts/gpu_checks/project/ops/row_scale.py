"""A Triton op whose weight's gradient is summed by atomics, and a twin that stores too much."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from gradmark import Op

BLOCK = 256


@triton.jit  # type: ignore[untyped-decorator]
def gradients(
    g: tl.tensor,
    x: tl.tensor,
    w: tl.tensor,
    x_gradient: tl.tensor,
    w_gradient: tl.tensor,
    width: tl.tensor,
    count: tl.tensor,
    stored: tl.tensor,
    block: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    cotangent = tl.load(g + at, at < count, other=0.0)
    tl.store(x_gradient + at, cotangent * tl.load(w + at % width), at < stored)
    tl.atomic_add(w_gradient + at % width, cotangent * tl.load(x + at, at < count), at < count)


class RowScale(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, overrun: int) -> Tensor:
        ctx.save_for_backward(x.contiguous(), w.contiguous())
        ctx.overrun = overrun
        return x * w

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor, Tensor, None]:
        x, w = ctx.saved_tensors
        found, count = (torch.empty_like(x), torch.zeros_like(w)), x.numel()
        launch = gradients[(triton.cdiv(count, BLOCK),)]
        launch(g.contiguous(), x, w, *found, len(w), count, count + ctx.overrun, BLOCK)
        return *found, None


scale: Any = RowScale.apply
row_scale = Op(
    "row_scale",
    inputs=lambda shape: (torch.randn(shape), torch.randn(shape[-1])),
    reference=torch.mul,
)
row_scale.implementation("atomics", dtypes=["float32"])(lambda x, w: scale(x, w, 0))
row_scale.implementation("bad_overrun", dtypes=["float32"])(lambda x, w: scale(x, w, 1))
