"""Differentiable sorting and ranking."""

from . import registered  # noqa: F401
from .by_column import soft_permute_by_column, soft_sort_by_column
from .functions import isotonic_regression, soft_rank, soft_sort

__all__ = [
    "isotonic_regression",
    "soft_permute_by_column",
    "soft_rank",
    "soft_sort",
    "soft_sort_by_column",
]
