"""`gauss_max`'s backward on a GPU, in one pass. Its forward, `torch.maximum`, is one already."""

import triton.language as tl
from torch import Tensor

from .._common.kernels import empty_like
from .._common.triton_launch import jit, launch, scalar, supplies_on_gpu

BLOCK = 1024


@supplies_on_gpu("surrogate_binary_backward_triton")
def backward(
    cotangent: Tensor, a: Tensor, b: Tensor, op: str, sigma: float
) -> tuple[Tensor, Tensor]:
    gradients, count = (empty_like(cotangent), empty_like(cotangent)), cotangent.numel()
    inverse = scalar(1 / sigma, a)
    inputs = map(Tensor.contiguous, (a, b))
    launch(
        _share_out,
        -(-count // BLOCK),
        cotangent.contiguous(),
        *inputs,
        inverse,
        *gradients,
        count,
        block=BLOCK,
    )
    return gradients


@jit
def _share_out(
    cotangent: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    inverse_sigma: tl.tensor,
    a_gradient: tl.tensor,
    b_gradient: tl.tensor,
    count: tl.tensor,
    block: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    exists = at < count
    first, second = tl.load(a + at, exists, 0.0), tl.load(b + at, exists, 0.0)
    gap = tl.where(first == second, 0.0, tl.abs(first - second))  # equal infinities tie
    t = gap * tl.load(inverse_sigma)
    tail = _tail_in_double(t) if t.dtype == tl.float64 else _tail_in_single(t)
    incoming = tl.load(cotangent + at, exists, 0.0)
    tl.store(a_gradient + at, incoming * tl.where(first > second, 1 - tail, tail), exists)
    tl.store(b_gradient + at, incoming * tl.where(first > second, tail, 1 - tail), exists)


@jit
def _tail_in_single(t: tl.tensor) -> tl.tensor:
    """Φ(−t), by the fit of csrc/normal.h. Triton has no erfc, and 1 − erf loses the far tail."""
    u = 1 / (1 + 0.25 * t)
    fit = (((0.0189811904 * u - 0.0754055902) * u + 0.0803238302) * u - 0.00851908419) * u
    fit = (((fit + 0.0424247347) * u + 0.0712271184) * u + 0.0771672279) * u
    fit = ((fit + 0.0944404304) * u + 0.0996186063) * u + 0.0997415632
    return fit * u * tl.exp(-0.5 * t * t)


@jit
def _tail_in_double(t: tl.tensor) -> tl.tensor:
    """From 2.5 on, the density over Laplace's continued fraction t + 1/(t + 2/(t + ...))."""
    fraction = t
    for step in range(70):
        fraction = t + (70 - step) / fraction
    far = 0.3989422804014327 * tl.exp(-0.5 * t * t) / fraction
    return tl.where(t < 2.5, 0.5 - 0.5 * tl.erf(t * 0.7071067811865476), far)
