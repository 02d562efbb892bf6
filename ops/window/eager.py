"""The winner map and its two uses, in torch alone. routing.py describes their arguments."""

import math

import torch
from torch import Tensor

from .geometry import Axis


def pool(x: Tensor, axes: list[Axis], is_max: bool) -> tuple[Tensor, Tensor]:
    size = math.prod([axis.size for axis in axes])
    identity = -math.inf if is_max else math.inf
    positions = torch.arange(size, device=x.device).view([axis.size for axis in axes])
    values, positions = _windows(x, axes, identity), _windows(positions, axes, -1)
    best = values.amax(-1, keepdim=True) if is_max else values.amin(-1, keepdim=True)
    # Positions rise in row-major order within a window, so the least is the first.
    first = torch.where((values == best) & (positions >= 0), positions, size).amin(-1)
    last_nan = torch.where(values.isnan(), positions, -1).amax(-1)
    return best.squeeze(-1), torch.where(first < size, first, last_nan)


def gather(values: Tensor, winners: Tensor, dims: int) -> Tensor:
    flat, index = values.flatten(-dims), winners.flatten(-dims).long()
    # An empty window reads a zero that is put in front.
    return torch.nn.functional.pad(flat, (1, 0)).gather(-1, index + 1).reshape(winners.shape)


def scatter(source: Tensor, winners: Tensor, sizes: list[int]) -> Tensor:
    flat, index = source.flatten(-len(sizes)), winners.flatten(-len(sizes)).long()
    batch = list(flat.shape[:-1])
    sums = flat.new_zeros([*batch, math.prod(sizes) + 1]).scatter_add(-1, index + 1, flat)
    return sums[..., 1:].reshape([*batch, *sizes])


def _windows(tensor: Tensor, axes: list[Axis], filler: float) -> Tensor:
    """[..., outputs of each axis, taps]."""
    for dim, axis in enumerate(axes, tensor.ndim - len(axes)):
        if axis.is_padded:
            place = torch.arange(axis.padded_size, device=tensor.device) - axis.low
            source = place // axis.base_dilation
            is_real = (place >= 0) & (place % axis.base_dilation == 0) & (source < axis.size)
            ends = [0, 0] * (tensor.ndim - dim - 1) + [0, 1]
            tensor = torch.nn.functional.pad(tensor, ends, value=filler)
            tensor = tensor.index_select(dim, torch.where(is_real, source, axis.size))
        tensor = tensor.unfold(dim, axis.span, axis.stride)[..., :: axis.window_dilation]
    return tensor.flatten(-len(axes))
