"""Ops that are no flat tuple of real tensors of one dtype. `bad_` ones have a fault."""

import dataclasses
from collections import namedtuple

import torch
from torch import nn
from torch.nn import functional

from gallery.parts import custom, function, normal
from gradmark import Op

FORMS = {}


def add(name, inputs, reference, implementations=None, **options):
    """The reference is an implementation too. A pair gives one with its declarations."""
    FORMS[name] = op = Op(name, inputs=inputs, reference=reference, **options)
    for label, each in {"good_itself": reference, **(implementations or {})}.items():
        implementation, declared = each if isinstance(each, tuple) else (each, {})
        op.implementation(label, **declared)(implementation)


def gradient_times(x, factor):
    return function(forward=lambda ctx, x: x.clone(), backward=lambda ctx, g: factor * g)(x)


@dataclasses.dataclass(frozen=True)
class Batch:
    values: torch.Tensor
    power: int


Pair = namedtuple("Pair", "gain rest")


def nested(batch, pair, sine=torch.sin, count=3):
    y = batch.values**batch.power * pair.gain
    return {"y": y, "aux": (sine(pair.rest[0]), count, None), "best": batch.values.argmax(-1)}


add(
    "nested",
    lambda s: {"batch": Batch(torch.randn(s), 2), "pair": Pair(torch.randn(s), [torch.randn(s)])},
    nested,
    {
        "good_other_order": lambda **given: dict(reversed(nested(**given).items())),
        "bad_inner_leaf": lambda **given: nested(**given, sine=lambda x: x.detach().sin()),
        "bad_integer": lambda **given: nested(**given, count=4),
        "bad_key_missing": lambda **given: {"y": nested(**given)["y"]},
    },
)
add(
    "module",
    lambda s: {"x": torch.randn(s), "layer": nn.Linear(s[-1], 5)},
    lambda x, layer: layer(x),
    {"bad_weight": lambda x, layer: functional.linear(x, layer.weight.detach(), layer.bias)},
)


def running_statistics(shape):
    return torch.randn(shape), nn.BatchNorm1d(shape[-1])


add(
    "batch_norm",
    running_statistics,
    lambda x, norm: (norm(x), norm.running_mean.clone()),
    {"bad_updated_twice": lambda x, norm: (norm(x.detach()), norm(x), norm.running_mean + 0)[1:]},
)
add(
    "complex_result",
    normal(1),
    torch.fft.rfft,
    {"bad_cut": lambda x: torch.fft.rfft(x.detach() + 0 * x)},
)
add(
    "complex_product",
    lambda s: tuple(torch.randn(s, dtype=torch.cfloat) for _ in "ab"),
    torch.mul,
    {
        "good_conjugate": custom(torch.mul, lambda g, a, b: (g * b.conj(), g * a.conj())),
        "bad_no_conjugate": custom(torch.mul, lambda g, a, b: (g * b, g * a)),
    },
)
add("detached_result", normal(1), lambda x: (x.softmax(-1), x.logsumexp(-1).detach()))
add("absent_result", normal(1), lambda x: (x.logsumexp(-1), None))


def unit_rows(x):
    return x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + 1e-6)


add(
    "float32_weight",
    lambda s, dtype: (torch.randn(s, dtype=dtype), torch.ones(s[-1])),
    lambda x, w: (unit_rows(x) * w).to(x.dtype),
    {
        "good_rounds_first": lambda x, w: (w * unit_rows(x).to(x.dtype)).to(x.dtype),
        "bad_3_percent": lambda x, w: (unit_rows(x) * gradient_times(w, 1.03)).to(x.dtype),
    },
)
add(
    "reference_needs_float32",
    lambda s, dtype: (torch.randn(s, dtype=dtype), nn.LayerNorm(s[-1])),
    lambda x, norm: norm(x.float()).to(x.dtype),
    {"bad_cut": lambda x, norm: norm(x.float().detach()).to(x.dtype)},
)
add(
    "float32_loss",
    lambda s: (torch.randn(s), torch.randint(s[1], s[:1])),
    lambda x, y: functional.cross_entropy(x.float(), y),
    {
        "good_by_hand": lambda x, y: -x.float().log_softmax(-1).gather(1, y[:, None]).mean(),
        "bad_by_a_thousandth": lambda x, y: 1.001 * functional.cross_entropy(x.float(), y),
    },
)


def seeded_dropout(seed_offset=0, is_rescaled=True):
    def kept(x, seed):
        return torch.rand(x.shape, generator=torch.Generator().manual_seed(seed)) >= 0.25

    def forward(ctx, x):
        ctx.seed = int(torch.randint(2**31, ()))
        return x * kept(x, ctx.seed) / 0.75

    def backward(ctx, g):
        return g * kept(g, ctx.seed + seed_offset) / (0.75 if is_rescaled else 1)

    return function(forward=forward, backward=backward)


add(
    "dropout",
    normal(1),
    lambda x: functional.dropout(x, 0.25),
    {
        "good_own_stream": seeded_dropout(),
        "good_contiguous_first": lambda x: functional.dropout(x.contiguous(), 0.25),
        "bad_other_mask": seeded_dropout(seed_offset=1),
        "bad_not_rescaled": seeded_dropout(is_rescaled=False),
        "bad_same_mask_other_values": lambda x: functional.dropout(x.tanh(), 0.25),
    },
)
add(
    "added_noise",
    normal(1),
    lambda x: x.tanh() + torch.randn_like(x),
    {
        "good_uniform_first": lambda x: x.tanh() + (torch.rand(3), torch.randn_like(x))[1],
        "bad_gradient": lambda x: gradient_times(x, 1.5).tanh() + torch.randn_like(x),
    },
)
add(
    "sample_without_gradient",
    lambda s: (torch.randn(s), torch.rand(s) + 0.1),
    torch.normal,
)


def relu_in_grad_output(ctx, g):
    return g.mul_(ctx.saved_tensors[0] > 0)


def saving_relu(ctx, x):
    ctx.save_for_backward(x)
    return x.relu()


in_grad_output = function(forward=saving_relu, backward=relu_in_grad_output)
add("reference_in_place", normal(1), torch.relu_, {"good_out_of_place": torch.relu})
add(
    "in_place",
    normal(1),
    lambda x: x.relu(),
    {
        "good_declared": (torch.relu_, {"mutates": "x"}),
        "good_in_grad_output": (in_grad_output, {"mutates": "grad_output"}),
        "bad_undeclared": torch.relu_,
        "bad_behind_autograd": lambda x: (x.relu(), x.data.zero_())[0],
        "bad_in_grad_output": in_grad_output,
    },
)


def tanh_gelu(x):
    return functional.gelu(x, approximate="tanh")


add(
    "approximation",
    normal(1),
    functional.gelu,
    {
        "good_declared": (tanh_gelu, {"tolerance": 5e-3}),
        "bad_by_a_tenth": (lambda x: tanh_gelu(gradient_times(x, 1.1)), {"tolerance": 5e-3}),
    },
)


def needs_one_buffer(a, b):
    assert a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
    return a * b.sin()


add("given_twice", lambda s: (torch.randn(s),) * 2, needs_one_buffer)
add(
    "overlapping_views",
    lambda s: ((x := torch.randn(s[0] + 1, *s[1:]))[1:], x[:-1]),
    lambda a, b: a * b.sin(),
    {"bad_second_cut": lambda a, b: a * b.detach().sin()},
)
