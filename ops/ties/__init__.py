"""Max, min and median, with a choice of who gets the gradient when the value repeats."""

from . import registered  # noqa: F401
from .functions import reduce_max, reduce_median, reduce_min

__all__ = ["reduce_max", "reduce_median", "reduce_min"]
