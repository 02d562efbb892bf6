"""torch's and Liger-Kernel's layers."""

from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from gradmark import Op


def logits(shape: tuple[int, ...], dtype: torch.dtype, device: str) -> tuple[Tensor, Tensor]:
    labels = torch.randint(shape[1], shape[:1], device=device)
    return torch.randn(shape, dtype=dtype, device=device), labels


cross_entropy = Op("cross_entropy", inputs=logits, reference=functional.cross_entropy)
cross_entropy.implementation("torch")(functional.cross_entropy)


@cross_entropy.implementation("liger", requires=["liger_kernel"], mutates=[0])
def liger_cross_entropy(x: Tensor, labels: Tensor) -> Tensor:
    from liger_kernel.transformers.functional import liger_cross_entropy

    return cast(Tensor, liger_cross_entropy(x, labels))


def unit_rows(x: Tensor, weight: Tensor) -> Tensor:
    return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt() * weight


rms_norm = Op(
    "rms_norm",
    inputs=lambda shape: (torch.randn(shape), torch.rand(shape[-1]) + 0.5),
    reference=unit_rows,
)


@rms_norm.implementation("liger", requires=["liger_kernel"], mutates=["grad_output"])
def liger_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    from liger_kernel.transformers.functional import liger_rms_norm

    return cast(Tensor, liger_rms_norm(x, weight, 1e-6))


def causal_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    positions = torch.arange(q.shape[-2], device=q.device)
    scores: Tensor = q @ k.mT * q.shape[-1] ** -0.5
    return scores.where(positions <= positions[:, None], -torch.inf).softmax(-1) @ v


attention = Op(
    "attention",
    inputs=lambda shape, device: tuple(torch.randn(shape, device=device) for _ in "qkv"),
    reference=causal_attention,
    dims=("B", "H", "S", "D"),
)


@attention.implementation("torch")
def fused_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True)


convolution = Op(
    "convolution",
    inputs=lambda shape: (torch.randn(shape), torch.randn(shape[1], shape[1], 3, 3)),
    reference=functional.conv2d,
    dims=("B", "C", "H", "W"),
)
convolution.implementation("torch")(functional.conv2d)


@convolution.implementation("bad_by_3_percent")
def too_steep(x: Tensor, weight: Tensor) -> Tensor:
    return functional.conv2d(x + 0.03 * (x - x.detach()), weight)
