"""Reductions see their input as rows: the reduced dimensions, moved last and joined."""

import math
from collections.abc import Sequence

from torch import Tensor

from .arguments import from_the_end

Dims = int | Sequence[int] | None


def reduced_dims(dims: Dims, tensor: Tensor) -> list[int]:
    """Negative indices, in order. None stands for all."""
    if dims is None:
        return list(range(-tensor.ndim, 0))
    listed = dims if isinstance(dims, tuple | list) else [dims]
    chosen = sorted([from_the_end(dim, tensor) for dim in listed])  # type: ignore[arg-type]
    if not chosen or len(set(chosen)) < len(chosen):
        raise ValueError(f"name at least one dimension, and each only once, not {dims}")
    return chosen if tensor.ndim else []


def as_rows(tensor: Tensor, dims: list[int]) -> Tensor:
    last = list(range(-len(dims), 0))
    moved = tensor if dims == last else tensor.movedim(dims, last)
    return moved.flatten(-len(dims)) if dims else moved.unsqueeze(-1)


def from_rows(rows: Tensor, dims: list[int], like: Tensor) -> Tensor:
    """Undoes `as_rows(like, dims)`."""
    last = list(range(-len(dims), 0))
    if len(dims) != 1:
        rows = rows.reshape([*rows.shape[:-1], *[like.shape[dim] for dim in dims]])
    return rows if dims == last else rows.movedim(last, dims)


def extreme(rows: Tensor, is_max: bool) -> Tensor:
    """The largest or smallest of each row. That of no elements is the identity, ∓inf."""
    if rows.shape[-1] == 0:
        return rows.sum(-1) + (-math.inf if is_max else math.inf)
    return rows.amax(-1) if is_max else rows.amin(-1)


def scale_below(rows: Tensor, limit: float) -> Tensor:
    """For each row, the power of two, at most 1, that takes it to about `limit` or below."""
    largest = extreme(rows.detach().abs(), is_max=True).unsqueeze(-1)
    excess = (largest / limit).nan_to_num(1.0, 1.0, 1.0).clamp(min=1)
    return (-excess.log2().floor()).exp2()
