"""A piecewise-linear activation with learned slopes."""

from gradmark.ops.piecewise import registered  # noqa: F401
from gradmark.ops.piecewise.functions import piecewise_linear

__all__ = ["piecewise_linear"]
