"""Orders the rows of a table by one of its columns."""

from contextlib import nullcontext

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .._common import choice
from .._common.arguments import as_integer, cast, require_floating, require_width, widened
from .._common.autograd import is_transformed
from .functions import is_entropic, project

PERMUTE_LOADERS: dict[str, choice.Loader] = {"eager": None, "recompute": None}
_choose_permute = choice.chooser(PERMUTE_LOADERS)


def soft_sort_by_column(
    values: Tensor,
    regularization: str = "l2",
    regularization_strength: float = 1.0,
    column: int = 0,
    *,
    implementation: str | None = None,
) -> Tensor:
    """Orders the rows of `[..., rows, columns]` by a key column, and smooths every column.

    Each column h, in that order and not sorted, gets `soft_sort`'s projection: v − z, with
    z = (n, ..., 1)/ε and w = −h. The key column therefore equals `soft_sort` of it.

    The other columns give the key no gradient, and they jump where two keys swap.
    `soft_permute_by_column` has that gradient.

    Domain: any values, and ε as for `soft_sort`. A NaN makes its own column NaN.

    >>> soft_sort_by_column(torch.tensor([[2.0, 7.0], [1.0, 3.0]]), regularization_strength=0.5)
    tensor([[1., 4.],
            [2., 6.]])
    """
    entropic = is_entropic(regularization, regularization_strength)
    order = _key(values, column).argsort(dim=-1, stable=True)
    ordered = values.gather(-2, order.unsqueeze(-1).expand_as(values))
    strength = float(regularization_strength)
    return project(ordered, -2, strength, False, entropic, False, False, implementation)


def soft_permute_by_column(
    values: Tensor, temperature: float, column: int = 0, *, implementation: str | None = None
) -> Tensor:
    """Mixes the rows of `[..., rows, columns]` towards their order by a key column.

    The result is P @ values, with P[i, j] the softmax over j of −|sort(key)ᵢ − keyⱼ| / τ
    (Prillo and Eisenschlos, 2020). Every column gives the key a gradient. Time and memory grow
    with the square of the rows.

    Domain: finite values, and τ from 1e-37 to 1e36, or in float64 from 1e-300 to 1e300.

    >>> soft_permute_by_column(torch.tensor([[2.0, 7.0], [1.0, 3.0]]), 0.5)
    tensor([[1.1192, 3.4768],
            [1.8808, 6.5232]])
    """
    _key(values, column)
    arguments = (widened(values), require_width("temperature", temperature, values.dtype), column)
    if _choose_permute(implementation, values.is_cpu) == "recompute" and not is_transformed():
        return cast(checkpoint(_permute, *arguments, use_reentrant=False), values.dtype)
    return cast(_permute(*arguments), values.dtype)


def _key(values: Tensor, column: int) -> Tensor:
    require_floating("values", values)
    if values.ndim < 2:
        raise ValueError(f"values must be [..., rows, columns], not of shape {list(values.shape)}")
    column, count = (
        column if isinstance(column, int) else as_integer("column", column),
        values.shape[-1],
    )
    if not -max(count, 1) <= column < max(count, 1):
        raise ValueError(f"column {column} is out of range for {count} columns")
    return values[..., column] if count else values.sum(-1)


def _permute(values: Tensor, temperature: float, column: int) -> Tensor:
    key = _key(values, column)
    gaps = key.sort(stable=True).values.unsqueeze(-1) - key.unsqueeze(-2)
    # Autocast would round the values to half precision, and return that dtype.
    with nullcontext() if values.is_meta else torch.autocast(values.device.type, enabled=False):
        return torch.softmax(gaps.abs() / -temperature, -1) @ values
