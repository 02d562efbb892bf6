"""Ops with an exact forward and a backward that is chosen."""

from . import registered  # noqa: F401
from .binary import (
    gauss_max,
    max_proportional,
    max_split,
    min_both,
    min_first,
)
from .normalize import normalize_gradient
from .reductions import (
    amax_broadcast,
    amax_proportional,
    amax_proportional_unclamped,
    amin_broadcast,
)

__all__ = [
    "amax_broadcast",
    "amax_proportional",
    "amax_proportional_unclamped",
    "amin_broadcast",
    "gauss_max",
    "max_proportional",
    "max_split",
    "min_both",
    "min_first",
    "normalize_gradient",
]
