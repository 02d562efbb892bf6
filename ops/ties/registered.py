"""The ties family as gradmark ops."""

from functools import partial

import torch
from torch import Tensor

from gradmark import Op

from .._common.registration import register
from . import functions, reference

NAMES = ("masked_fill", "mask_multiply", "torch", "numba", "cpp")
_TIED_VALUE = {"max": 1.0, "min": -1.0, "median": 0.0}


def _inputs(kind: str, shape: tuple[int, ...], tied_share: float = 0.0) -> tuple[Tensor]:
    """Values between −1 and 1, of which about `tied_share` equal the one that is sought."""
    if not 0 <= tied_share <= 1:
        raise ValueError(f"tied_share must be between 0 and 1, not {tied_share}")
    values = 2 * torch.rand(shape) - 1
    return (values.masked_fill(torch.rand(shape) < tied_share, _TIED_VALUE[kind]),)


for kind in _TIED_VALUE:
    op = Op(
        f"reduce_{kind}",
        inputs=partial(_inputs, kind),
        reference=partial(reference.reduce, kind),
        gradient="pinned",
        params=[
            {"tied_share": 0.3},
            {"dim": -1, "tied_share": 0.3},
            {"dim": 0, "ties": "first", "tied_share": 0.3},
        ],
    )
    register(op, getattr(functions, op.name), functions.LOADERS, *NAMES)
