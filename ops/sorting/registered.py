"""The sorting family as gradmark ops."""

from collections.abc import Callable
from functools import partial

import torch
from gradmark.ops._common.registration import register
from gradmark.ops.sorting import functions, reference
from gradmark.ops.sorting.projection import LOADERS
from torch import Tensor

from gradmark import Op

NAMES = ("eager", "numba", "cpp")


def _normal(shape: tuple[int, ...]) -> tuple[Tensor]:
    return (torch.randn(shape),)


def _strengths(strength: float) -> list[dict[str, object]]:
    return [{"regularization": each, "regularization_strength": strength} for each in ("l2", "kl")]


def _torchsort(name: str) -> Callable[..., Tensor]:
    import torchsort

    function: Callable[..., Tensor] = getattr(torchsort, name)
    return function


# The example strengths give short rows a mixture of pooled and lone elements.
soft_sort = Op("soft_sort", inputs=_normal, reference=reference.soft_sort, params=_strengths(3.0))
soft_rank = Op("soft_rank", inputs=_normal, reference=reference.soft_rank, params=_strengths(0.3))
isotonic_regression = Op(
    "isotonic_regression",
    inputs=_normal,
    reference=reference.isotonic_regression,
    params=[{"increasing": True}, {"increasing": False}],
)

for op in (soft_sort, soft_rank, isotonic_regression):
    register(op, getattr(functions, op.name), LOADERS, *NAMES)

for op in (soft_sort, soft_rank):
    op.implementation(
        "torchsort",
        dtypes=("float32", "float64"),
        requires="torchsort",
        lazy=True,
        third_party=True,
    )(partial(_torchsort, op.name))
