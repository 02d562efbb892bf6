"""Oracles for the sorting family: the textbook solver in Python, and autograd for the gradient."""

import math

import torch
from torch import Tensor


def soft_sort(
    values: Tensor,
    regularization: str = "l2",
    regularization_strength: float = 1.0,
    dim: int = -1,
    descending: bool = False,
) -> Tensor:
    sign = -1 if descending else 1
    ordered = (sign * values.transpose(dim, -1)).sort(stable=True).values
    return sign * _smooth(ordered, regularization, regularization_strength).transpose(dim, -1)


def soft_rank(
    values: Tensor,
    regularization: str = "l2",
    regularization_strength: float = 1.0,
    dim: int = -1,
    descending: bool = False,
) -> Tensor:
    signed = (-values if descending else values).transpose(dim, -1)
    ordered, order = (each.flip(-1) for each in signed.sort(stable=True))
    rho = _countdown(ordered)
    if regularization_strength == 0:
        ranks = rho + 0 * ordered
    else:
        z = ordered / regularization_strength
        w = rho.log() if regularization == "kl" else rho
        block = _blocks(z, w, regularization)
        ranks = _centred(z, block, regularization) + (w - _centred(w, block, regularization))
        ranks = ranks.exp() if regularization == "kl" else ranks
    return ranks.gather(-1, order.argsort()).transpose(dim, -1)


def isotonic_regression(values: Tensor, increasing: bool = True, dim: int = -1) -> Tensor:
    rows = values.transpose(dim, -1)
    block = _blocks(-rows if increasing else rows, torch.zeros_like(rows), "l2")
    return (rows - _centred(rows, block, "l2")).transpose(dim, -1)


def soft_sort_by_column(
    values: Tensor,
    regularization: str = "l2",
    regularization_strength: float = 1.0,
    column: int = 0,
) -> Tensor:
    order = values[..., column].sort(stable=True).indices
    columns = values.take_along_dim(order[..., None], -2).mT
    return _smooth(columns, regularization, regularization_strength).mT


def soft_permute_by_column(values: Tensor, temperature: float = 1.0, column: int = 0) -> Tensor:
    key = values[..., column]
    weights = torch.exp(
        -(key.sort(stable=True).values[..., None] - key[..., None, :]).abs() / temperature
    )
    return torch.einsum("...ij,...jk->...ik", weights, values) / weights.sum(-1, keepdim=True)


def _smooth(ordered: Tensor, regularization: str, strength: float) -> Tensor:
    if strength == 0:
        return ordered
    z, w = _countdown(ordered) / strength, -ordered
    block = _blocks(z, w, regularization)
    return _centred(w, block, regularization) - w - _centred(z, block, regularization)


def _countdown(like: Tensor) -> Tensor:
    return torch.arange(like.shape[-1], 0, -1).to(like).expand_as(like)


def _centred(terms: Tensor, block: Tensor, regularization: str) -> Tensor:
    """Each term less its block's mean, or for kl less its block's logsumexp."""

    def reduced(parts: Tensor, how: str) -> Tensor:
        result = torch.zeros_like(parts).scatter_reduce(-1, block, parts, how, include_self=False)
        return result.gather(-1, block)

    shifted = terms - reduced(terms.detach(), "amax")
    if regularization == "kl":
        return shifted - reduced(shifted.exp(), "sum").log()
    return shifted - reduced(shifted, "mean")


def _blocks(z: Tensor, w: Tensor, regularization: str) -> Tensor:
    """Each element's block number within its row."""
    if z.numel() == 0:
        return torch.zeros_like(z, dtype=torch.int64)
    rows = zip(*(each.reshape(-1, z.shape[-1]).tolist() for each in (z, w)), strict=True)
    pool = _pool_entropic if regularization == "kl" else _pool_quadratic
    sizes = torch.tensor([size for row in rows for size in pool(*row)])
    block = torch.repeat_interleave(sizes).reshape(z.shape)
    return block - block[..., :1]


def _pool_quadratic(z: list[float], w: list[float]) -> list[int]:
    stack: list[tuple[float, int]] = []
    for z_term, w_term in zip(z, w, strict=True):
        total, size = z_term - w_term, 1
        while stack and stack[-1][0] / stack[-1][1] <= total / size:
            left_total, left_size = stack.pop()
            total, size = total + left_total, size + left_size
        stack.append((total, size))
    return [size for _, size in stack]


def _pool_entropic(z: list[float], w: list[float]) -> list[int]:
    stack: list[tuple[float, float, int]] = []
    for z_sum, w_sum in zip(z, w, strict=True):
        size = 1
        while stack and stack[-1][0] - stack[-1][1] <= z_sum - w_sum:
            left_z, left_w, left_size = stack.pop()
            z_sum, w_sum, size = _log_add(left_z, z_sum), _log_add(left_w, w_sum), size + left_size
        stack.append((z_sum, w_sum, size))
    return [size for *_, size in stack]


def _log_add(first: float, second: float) -> float:
    return max(first, second) + math.log1p(math.exp(-abs(first - second)))
