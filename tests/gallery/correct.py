"""Right, however much they tempt a checker."""

import math

import numpy as np
import torch
from torch.autograd.function import once_differentiable
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from gallery.parts import (
    Exhibit,
    custom,
    exhibit,
    function,
    matrices,
    normal,
    positive,
    rms_norm,
    rms_norm_backward,
    row_max,
    softmax,
    softmax_backward,
    with_row_vector,
)

CORRECT = {}


def add(name, reference, awkward=None, inputs=None, **options):
    CORRECT[name] = Exhibit(exhibit(name, reference, awkward or reference, inputs, **options))


add("softplus_cut_off", lambda x: torch.logaddexp(x, torch.zeros_like(x)), functional.softplus)
add("saturating", lambda x: 1 / (1 + (-x).exp()), torch.sigmoid)
add("gelu_by_erf", functional.gelu, lambda x: x * (1 + torch.erf(x / math.sqrt(2))) / 2)
add("log_domain", torch.log, custom(torch.log, lambda g, x: g / x), positive)
add("sqrt_domain", torch.sqrt, lambda x: x**0.5, positive)
add(
    "unit_interval",
    torch.logit,
    lambda p: p.log() - (-p).log1p(),
    lambda s: (torch.rand(s) * 0.9 + 0.05,),
)
add("near_poles", torch.tan, lambda x: x.sin() / x.cos())
add("division", torch.div, lambda a, b: a * b.reciprocal(), normal(2))
add("fast_oscillation", lambda x: (300 * x).sin(), lambda x: (100 * x * 3).sin())
add("long_sum", torch.sum, lambda x: x.flatten().flip(0).cumsum(0)[-1:].sum())
add("reversed_matmul", torch.mm, lambda a, b: a.flip(1) @ b.flip(0), matrices)
add(
    "running_sum_by_matrix",
    lambda x: x.cumsum(-1),
    lambda x: x @ x.new_ones(x.shape[-1], x.shape[-1]).triu(),
)
add("product", lambda x: x.prod(-1), lambda x: x.cumprod(-1)[..., -1])
add("first_of_ties", row_max, lambda x: x.max(-1).values)
add("last_of_ties", torch.max, lambda x: x.flatten().flip(0).max(0).values)
add(
    "median_by_sort",
    lambda x: x.median(-1).values,
    lambda x: x.sort(descending=True).values[:, x.shape[1] // 2],
)
add(
    "sort_other_order",
    lambda x: x.sort(stable=True).values,
    lambda x: x.flip(-1).sort(stable=True).values,
)
add(
    "values_and_indices",
    lambda x: tuple(x.topk(2)),
    lambda x: tuple(y[:, :2] for y in x.sort(descending=True)),
)
add(
    "pool_by_unfold", lambda x: functional.max_pool1d(x, 3, 1), lambda x: x.unfold(1, 3, 1).amax(-1)
)
add("relu_half_at_zero", torch.relu, lambda x: (x + x.abs()) / 2)
add("clamp_open", lambda x: x.clamp(-1, 1), functional.hardtanh)
add("maximum_to_first", torch.maximum, lambda a, b: torch.where(a >= b, a, b), normal(2))
add(
    "l1_distance",
    lambda a, b: (a - b).abs().sum(-1),
    lambda a, b: torch.where(a > b, a - b, b - a).sum(-1),
    normal(2),
)
add(
    "picked_by_argmax",
    lambda a, b: b.gather(1, a.argmax(1, True)),
    lambda a, b: b.flip(1).gather(1, a.flip(1).argmax(1, True)),
    normal(2),
)
add("tiny_gradient", lambda x: 1e-12 * x.tanh(), lambda x: (x.tanh() * 1e-6) * 1e-6)
add("zero_by_cancelling", lambda x: softmax(x).sum(-1), lambda x: x.log_softmax(-1).exp().sum(-1))
add("zero_everywhere", torch.floor, lambda x: x.detach().floor())
add("unused_input", lambda a, b: a.sin() + 0 * b, lambda a, b: a.sin(), normal(2))
add("softmax_by_hand", softmax, custom(softmax, softmax_backward))
add("rms_norm_by_hand", rms_norm, custom(rms_norm, rms_norm_backward), with_row_vector)
add(
    "checkpointed",
    rms_norm,
    lambda *a: checkpoint(rms_norm, *a, use_reentrant=False),
    with_row_vector,
)
add("dropout", lambda x: x * (torch.rand(x.shape, dtype=torch.float32) > 0.3))


def layer_norm(x):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt()


add("layer_norm", layer_norm, lambda x: functional.layer_norm(x, x.shape[-1:]))
add(
    "attention",
    lambda q, k, v: softmax(q @ k.T / math.sqrt(q.shape[-1])) @ v,
    lambda *qkv: functional.scaled_dot_product_attention(*(x[None, None] for x in qkv))[0, 0],
    normal(3),
)
add(
    "integer_targets",
    lambda x, y: (x.logsumexp(-1) - x.gather(1, y[:, None])[:, 0]).mean(),
    functional.cross_entropy,
    lambda shape: (torch.randn(shape), torch.randint(shape[1], shape[:1])),
)
add(
    "constant_mask",
    lambda x, mask: (x * mask).sum(-1),
    lambda x, mask: torch.where(mask > 0, x, 0).sum(-1),
    lambda shape: (torch.randn(shape), (torch.rand(shape) > 0.5).float()),
    constant=1,
)
add(
    "ill_conditioned_solve",
    lambda a, b: torch.linalg.inv(a) @ b,
    torch.linalg.solve,
    lambda shape: (torch.randn(shape[0], shape[0]), torch.randn(shape)),
)
add(
    "convolution",
    lambda x, w: torch.einsum("bcik,ock->boi", x.unfold(2, 3, 1), w),
    functional.conv1d,
    lambda shape: (torch.randn(shape), torch.randn(2, shape[1], 3)),
    shapes=[(2, 3, 10)],
)


def in_numpy(ctx, x):
    ctx.save_for_backward(x)
    return torch.from_numpy(np.sin(x.detach().numpy()))


@once_differentiable
def numpy_backward(ctx, g):
    return torch.from_numpy(g.numpy() * np.cos(ctx.saved_tensors[0].detach().numpy()))


add("once_differentiable", torch.sin, function(forward=in_numpy, backward=numpy_backward))


def choosy(x):
    if x.dtype != torch.float32 or not x.is_contiguous() or x.shape[-1] % 8:
        raise RuntimeError("contiguous float32 rows in whole vectors, please")
    return x.tanh()


add("refuses_cleanly", torch.tanh, choosy)
recent = []


def with_bounded_cache(x):
    recent[:] = [*recent[-63:], x.detach().clone()]
    return x.sin()


add("bounded_cache", torch.sin, with_bounded_cache)
add(
    "straight_through",
    lambda x: x + (x.round() - x).detach(),
    custom(torch.round, lambda g, x: g),
    gradient="surrogate",
)
add(
    "clipped_on_purpose",
    custom(torch.clone, lambda g, x: g.clamp(-1, 1)),
    custom(torch.clone, lambda g, x: g / g.abs().clamp(min=1)),
    gradient="surrogate",
)
