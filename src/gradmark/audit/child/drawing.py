"""The source of a draw that resembles a tensor. It gives away two digits of a few statistics."""

from collections.abc import Mapping

import torch
from torch import Tensor


def resembling(tensor: Tensor, shape: str, sizes: Mapping[int, str]) -> str:
    """`shape` is source too, and `sizes` has the names of the sizes that may change."""
    values = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double()
    finite = values[values.isfinite()]
    if not finite.numel():
        return f"torch.zeros({shape})"
    if tensor.dtype == torch.bool:
        return f"(torch.rand({shape}) < {float(finite.mean()):.2g})"
    if not tensor.is_floating_point() and not tensor.is_complex():
        return _integers(finite, shape, sizes)
    drawn = _floats(finite, shape, tensor.is_complex())
    if not (is_masked := values == -torch.inf).any():
        return drawn
    if tensor.ndim > 1 and torch.equal(is_masked, torch.ones_like(is_masked).triu(1)):
        return f"({drawn} + torch.full({shape}, -torch.inf).triu(1))"
    return f"{drawn}.masked_fill(torch.rand({shape}) < 0.1, -torch.inf)"


def _integers(values: Tensor, shape: str, sizes: Mapping[int, str]) -> str:
    # One negative value among others, such as -100, marks a label that is ignored.
    marks = values[values < 0].unique()
    has_mark = len(marks) == 1 and bool((values >= 0).any())
    low, high = 0 if has_mark else int(values.min()), int(values.max())
    larger = [size for size in sizes if size > high >= size / 2 and low >= 0]
    drawn = (
        f"torch.randint({f'0, {sizes[min(larger)]}' if larger else f'{low}, {high + 1}'}, {shape})"
    )
    if not has_mark:
        return drawn
    every_third = f"torch.arange(torch.Size({shape}).numel()).view({shape}) % 3 == 1"
    return f"{drawn}.masked_fill({every_third}, {int(marks[0])})"


def _floats(values: Tensor, shape: str, is_complex: bool) -> str:
    low, high = float(values.min()), float(values.max())
    if values.numel() == 1:
        return f"torch.full({shape}, {float(f'{low:.3g}')})"
    if low == high:  # a weight that is still one would hide the terms that it multiplies
        return f"({low:.2g} + 0.1 * torch.rand({shape}))"
    if low >= 0:
        return f"torch.empty({shape}).uniform_({low:.2g}, {high:.2g})"
    kind, mean, spread = ", dtype=torch.cfloat" if is_complex else "", values.mean(), values.std()
    return f"torch.empty({shape}{kind}).normal_({float(mean):.2g}, {float(spread):.2g})"
