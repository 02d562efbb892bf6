"""The oracle for the ties family: sort, then weigh the elements that match."""

import torch
from torch import Tensor


def reduce(kind: str, x: Tensor, dim: int | list[int] | None = None, ties: str = "even") -> Tensor:
    dims = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    dims = sorted(each % x.ndim for each in dims)
    kept = [each for each in range(x.ndim) if each not in dims]
    rows = x.permute([*kept, *dims]).reshape([*(x.shape[each] for each in kept), -1])
    ordered = rows.detach().sort().values  # NaN sorts last
    position = {"min": 0, "median": (rows.shape[-1] - 1) // 2, "max": -1}[kind]
    value = torch.where(ordered[..., -1].isnan(), torch.nan, ordered[..., position])
    chosen = torch.isclose(rows, value[..., None], rtol=0, atol=0, equal_nan=True)
    if ties == "first":
        chosen = chosen & (chosen.cumsum(-1) == 1)
    return value + torch.where(chosen, rows - rows.detach(), 0).sum(-1) / chosen.sum(-1)
