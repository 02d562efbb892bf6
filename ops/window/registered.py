"""The window family as gradmark ops.

In a suite, each geometry param covers the last dimensions. Any before them are a batch.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradmark import Op

from .._common.registration import register
from . import functions, reference
from .geometry import Padding, Sizes, pooled_axes

NAMES = ("eager", "max_pool", "numba", "cpp")
_EXAMPLES: list[dict[str, Any]] = [
    {"window": [3, 2], "strides": [2, 1], "padding": [[1, 1], [0, 0]]},
    {"window": [2, 2], "padding": "same", "base_dilation": [1, 2], "window_dilation": [2, 1]},
]


def _geometry(
    rank: int,
    window: Sizes = None,
    strides: Sizes = None,
    padding: Padding = None,
    base_dilation: Sizes = None,
    window_dilation: Sizes = None,
) -> dict[str, Any]:
    def filled(given: Sequence[Any] | int | None, neutral: object) -> object:
        if given is None or isinstance(given, str):
            return given
        entries = [given] if isinstance(given, int) else list(given)
        return [neutral] * (rank - len(entries)) + entries

    return {
        "window": filled([2] * min(rank, 2) if window is None else window, 1),
        "strides": filled(strides, 1),
        "padding": filled(padding, (0, 0)),
        "base_dilation": filled(base_dilation, 1),
        "window_dilation": filled(window_dilation, 1),
    }


def _adapted(function: Callable[..., Tensor], **fixed: str) -> Callable[..., Tensor]:
    def call(*tensors: Tensor, **params: Any) -> Tensor:
        others = {name: params.pop(name) for name in ("select", "implementation") if name in params}
        return function(*tensors, **fixed | others, **_geometry(tensors[-1].ndim, **params))

    return call


def _oracle(function: Callable[..., Tensor], **fixed: str) -> Callable[..., Tensor]:
    """A suite's params are checked against the names in a reference's signature."""
    call = _adapted(function, **fixed)
    names = [*list(inspect.signature(_geometry).parameters)[1:], *fixed]
    keywords = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
    call.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    return call


def _source_and_operand(shape: tuple[int, ...], **params: Any) -> tuple[Tensor, Tensor]:
    params.pop("select", None)
    operand = torch.randn(shape)
    axes = pooled_axes(shape, **_geometry(len(shape), **params))
    return torch.randn(functions.pooled_shape(operand, axes)), operand


for select in ("max", "min"):
    op = Op(
        f"window_{select}",
        inputs=lambda shape: (torch.randn(shape),),
        reference=_oracle(partial(reference.pool, select=select)),
        gradient="pinned",
        params=_EXAMPLES,
    )
    register(op, _adapted(getattr(functions, op.name)), functions.LOADERS, *NAMES)

_INPUTS: dict[str, Callable[..., tuple[Tensor, Tensor]]] = {
    "select_and_gather_add": lambda shape: (torch.randn(shape), torch.randn(shape)),
    "select_and_scatter_add": _source_and_operand,
}
for name, inputs in _INPUTS.items():
    op = Op(
        name,
        inputs=inputs,
        reference=_oracle(getattr(reference, name), select="max"),
        gradient="pinned",
        constant=1,
        params=[_EXAMPLES[0], _EXAMPLES[1] | {"select": "min"}],
    )
    register(op, _adapted(getattr(functions, name), select="max"), functions.LOADERS, *NAMES)
