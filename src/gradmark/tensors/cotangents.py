"""The cotangents that backward is given. A large one repeats a block, so it is cheap to fill."""

from collections.abc import Sequence

import torch
from torch import Tensor

# One for each output; None for an output that is not floating.
Cotangents = tuple[Tensor | None, ...]
BLOCK = 65_521  # elements: a prime, so that no row or tile of a kernel lines up with it


def make_cotangents(outputs: Sequence[Tensor], dtype: torch.dtype, seed: int) -> Cotangents:
    """Signed, non-uniform, away from 0, and exact in `dtype`."""
    return tuple(
        None if block is None else fill(torch.empty(output.shape, dtype=dtype), block)
        for output, block in zip(outputs, draw_blocks(outputs, dtype, seed), strict=True)
    )


def draw_blocks(outputs: Sequence[Tensor], dtype: torch.dtype, seed: int) -> Cotangents:
    generator = torch.Generator().manual_seed(seed + 1)

    def draw(count: int) -> Tensor:
        uniform = torch.rand(count, generator=generator, dtype=torch.float64) * 2 - 1
        # Even a scalar must show a backward that ignores the cotangent's sign or size.
        uniform[:1] = -0.6 - 0.4 * uniform[:1].abs()
        uniform[1:2] = uniform[1:2].abs()
        return (1.75 * uniform + torch.copysign(torch.tensor(0.25), uniform)).to(dtype)

    return tuple(draw(min(x.numel(), BLOCK)) if x.is_floating_point() else None for x in outputs)


def fill(cotangent: Tensor, block: Tensor) -> Tensor:
    """Writes the block over a contiguous tensor, as often as it fits."""
    flat = cotangent.view(-1)
    if len(flat) == len(block):
        flat.copy_(block)
        return cotangent
    block = block.to(flat.device, flat.dtype)
    repeats, rest = divmod(len(flat), len(block))
    flat[: len(flat) - rest].view(repeats, -1).copy_(block)
    flat[len(flat) - rest :].copy_(block[:rest])
    return cotangent
