"""Differentiable sorting and ranking."""

from gradmark.ops.sorting import registered  # noqa: F401
from gradmark.ops.sorting.functions import isotonic_regression, soft_rank, soft_sort

__all__ = ["isotonic_regression", "soft_rank", "soft_sort"]
