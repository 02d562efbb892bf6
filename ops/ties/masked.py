"""The backward in torch alone, from a mask of the elements that match."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._common.autograd import Function, needs_graph, operator, save
from .._common.rows import extreme


def _matches(rows: Tensor, value: Tensor, first: bool) -> Tensor:
    # A row with a NaN has NaN as its value, so a NaN always matches.
    mask = (rows == value.unsqueeze(-1)) | rows.isnan()
    if not first:
        return mask
    position = torch.arange(rows.shape[-1], device=rows.device)
    return position == mask.to(torch.uint8).argmax(-1, keepdim=True)


def tangent_of(tangent: Tensor, rows: Tensor, value: Tensor, first: bool) -> Tensor:
    mask = _matches(rows, value, first)
    return (tangent.where(mask, 0) / mask.sum(-1, keepdim=True)).sum(-1)


def gradient(cotangent: Tensor, rows: Tensor, value: Tensor, first: bool, multiply: bool) -> Tensor:
    """Differentiable unless it multiplies, so every second derivative comes from here."""
    mask, share = _matches(rows, value, first), cotangent.unsqueeze(-1)
    if not first:
        share = share / mask.sum(-1, keepdim=True)
    if not multiply:
        return share.expand_as(mask).masked_fill(~mask, 0)
    # 0 · inf is NaN, so the mask multiplies the share's bits as an integer: 0 · any bits is +0.
    bits = share.view(torch.int64 if share.dtype == torch.float64 else torch.int32)
    return (mask * bits).view(share.dtype)


@operator(
    "reduce_masked",
    "(Tensor rows, str kind, bool first, bool multiply) -> Tensor",
    lambda rows, *options: rows.new_empty(rows.shape[:-1]),
)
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
        save(ctx, rows, output)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        rows, value = ctx.saved_tensors
        multiply = ctx.multiply and not needs_graph()
        return gradient(cotangent, rows, value, ctx.first, multiply), None, None, None

    @staticmethod
    def tangent(ctx: Any, saved: Sequence[Any], *tangents: Any) -> Any:
        return tangent_of(tangents[0], saved[0], saved[1], ctx.first)
