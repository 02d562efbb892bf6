"""The surrogates as gradmark ops."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradmark import Op

from .._common.registration import register
from . import binary, normalize, reductions, reference
from .implementations import LOADERS

_ORDER = ("eager", "straight_through", "compiled", "cpp", "triton")


def _add(function: Callable[..., Tensor], operands: int, **defaults: Any) -> None:
    name = function.__name__
    draw = torch.rand if "proportional" in name else torch.randn
    op = Op(
        name,
        inputs=lambda shape: tuple(draw(shape) for _ in range(operands)),
        reference=getattr(reference, name),
        gradient="surrogate",
        params=[{keyword: dim} for keyword in defaults for dim in (-1, 0)],
    )
    names = [each for each in _ORDER if each in LOADERS[name]]
    register(op, partial(function, **defaults), LOADERS[name], *names)


_add(binary.min_first, 2)
_add(binary.min_both, 2)
_add(binary.max_split, 2)
_add(binary.max_proportional, 2)
_add(binary.gauss_max, 2)
_add(reductions.amin_broadcast, 1, dim=-1)
_add(reductions.amax_broadcast, 1, dim=-1)
_add(reductions.amax_proportional, 1, dim=-1)
_add(reductions.amax_proportional_unclamped, 1, dim=-1)
_add(normalize.normalize_gradient, 1, dims=-1)
