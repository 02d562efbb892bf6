"""A piecewise-linear activation with learned slopes."""

from . import registered  # noqa: F401
from .functions import piecewise_linear

__all__ = ["piecewise_linear"]
