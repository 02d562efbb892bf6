"""Max pooling in any number of dimensions, and its two linear maps."""

from . import registered  # noqa: F401
from .functions import (
    select_and_gather_add,
    select_and_scatter_add,
    window_max,
    window_min,
)

__all__ = ["select_and_gather_add", "select_and_scatter_add", "window_max", "window_min"]
