"""The backward in torch alone, from a mask of the elements that match."""

from typing import Any

import torch
from torch import Tensor

from .._common.autograd import Function, needs_graph
from .._common.rows import extreme


def gradient(cotangent: Tensor, rows: Tensor, value: Tensor, first: bool, multiply: bool) -> Tensor:
    """Differentiable unless it multiplies, so every second derivative comes from here."""
    # A row with a NaN has NaN as its value, so a NaN always matches.
    mask = (rows == value.unsqueeze(-1)) | rows.isnan()
    share = cotangent.unsqueeze(-1)
    if first:
        position = torch.arange(rows.shape[-1], device=rows.device)
        mask = position == mask.to(torch.uint8).argmax(-1, keepdim=True)
    else:
        share = share / mask.sum(-1, keepdim=True)
    if not multiply:
        return share.expand_as(mask).masked_fill(~mask, 0)
    # 0 · inf is NaN, so the mask multiplies the share's bits as an integer: 0 · any bits is +0.
    bits = share.view(torch.int64 if share.dtype == torch.float64 else torch.int32)
    return (mask * bits).view(share.dtype)


class Masked(Function):
    @staticmethod
    def forward(rows: Tensor, kind: str, first: bool, multiply: bool) -> Tensor:
        if kind != "median":
            return extreme(rows, kind == "max")
        # torch 2.13 leaves most of the result unset where the reduced dimension has stride 0.
        return rows.contiguous().median(-1).values

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        rows, _, ctx.first, ctx.multiply = inputs
        ctx.save_for_backward(rows, output)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        rows, value = ctx.saved_tensors
        multiply = ctx.multiply and not needs_graph()
        return gradient(cotangent, rows, value, ctx.first, multiply), None, None, None
