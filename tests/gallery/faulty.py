"""One planted fault each."""

import ctypes
import itertools
import time

import torch
from torch.nn.functional import silu, softplus

from gallery.parts import (
    Exhibit,
    custom,
    exhibit,
    flat_memory,
    function,
    is_row_max,
    matrices,
    normal,
    rms_norm,
    rms_norm_backward,
    row_max,
    silu_slope,
    softmax,
    softmax_backward,
    with_row_vector,
)

FAULTY = {}


def add(kind, name, reference, broken, inputs=None, status=None, **options):
    status = status or ("wrong" if kind <= 13 else "suspect")
    op = exhibit(name, reference, broken, inputs, **options)
    FAULTY[name] = Exhibit(op, status, kind, needs_compile="compile" in name)


def backward(kind, name, reference, rule, inputs=None, **options):
    add(kind, name, reference, custom(reference, rule), inputs, **options)


backward(1, "g_ignored", torch.sin, lambda g, x: x.cos())
backward(1, "g_first_element", silu, lambda g, x: g.flatten()[0] * silu_slope(x))
backward(1, "g_reversed", torch.tanh, lambda g, x: g.flip(-1) / x.cosh() ** 2)
backward(1, "scalar_g_ignored", lambda x: x.square().sum(), lambda g, x: 2 * x)
backward(2, "g_abs", torch.exp, lambda g, x: g.abs() * x.exp())
backward(2, "g_clipped", softmax, lambda g, x: softmax_backward(g.clamp(-50, 50), x))
backward(2, "small_g_dropped", torch.sin, lambda g, x: g * (g.abs() > 1e-6) * x.cos())
backward(3, "far_branch", silu, lambda g, x: g * torch.where(x > 8, 1.01, silu_slope(x)))
backward(3, "narrow_branch", torch.sin, lambda g, x: g * x.cos() * (x.abs() > 1e-4))
backward(3, "term_missing", softmax, lambda g, x: softmax(x) * g)
backward(4, "weight_none", rms_norm, lambda *a: (rms_norm_backward(*a)[0], None), with_row_vector)
backward(4, "tiny_gradient_zero", lambda x: 1e-9 * x.sin(), lambda g, x: 0 * g)


def wrong_flag(ctx, g):
    a, b = ctx.saved_tensors
    return (g * b, g * a) if ctx.needs_input_grad[0] else (None, None)


def saving(forward):
    return lambda ctx, *inputs: ctx.save_for_backward(*inputs) or forward(*inputs)


add(4, "wrong_flag", torch.mul, function(forward=saving(torch.mul), backward=wrong_flag), normal(2))
backward(5, "bias_axis", torch.add, lambda g, x, b: (g, g.sum(1)), with_row_vector)
backward(
    5,
    "axis_guessed_from_size",
    torch.add,
    lambda g, x, b: (g, g.sum(1 if len(g) == len(b) else 0)),
    with_row_vector,
)
backward(6, "small_factor", torch.tanh, lambda g, x: 1.0005 * g / x.cosh() ** 2)
backward(6, "tiny_factor", torch.mm, lambda g, a, b: (g @ b.T, 1.000001 * a.T @ g), matrices)
backward(7, "downcast", softmax, lambda g, x: softmax_backward(g.float(), x.float()).to(x.dtype))
add(7, "output_dtype", torch.sin, lambda x: x.double().sin())
backward(8, "input_strides", torch.sin, lambda g, x: g * flat_memory(x).cos())
backward(8, "g_strides", silu, lambda g, x: flat_memory(g) * silu_slope(x))
backward(
    8,
    "weight_strides",
    rms_norm,
    lambda g, x, weight: rms_norm_backward(g, x, flat_memory(weight)),
    with_row_vector,
)
backward(9, "g_overwritten", torch.sin, lambda g, x: g.contiguous().mul_(x.cos()))
backward(9, "input_overwritten", torch.sin, lambda g, x: g * x.data.cos_())


def keeps_slope(ctx, x):
    ctx.slope = x.cos()
    return x.sin()


def spoils_slope(ctx, g):
    return ctx.slope.mul_(g).clone()


add(9, "saved_overwritten", torch.sin, function(forward=keeps_slope, backward=spoils_slope))
shared = {}
add(
    10,
    "global_state",
    softmax,
    function(
        forward=lambda ctx, x: shared.update(x=x) or softmax(x),
        backward=lambda ctx, g: softmax_backward(g, shared["x"]),
    ),
)
buffers = {}
backward(
    10,
    "reused_buffer",
    torch.sin,
    lambda g, x: buffers.setdefault((x.shape, x.dtype), torch.empty_like(x)).copy_(g * x.cos()),
)


def in_blocks(g, x):
    length = x.shape[-1]
    return g * x.cos() * (torch.arange(length) < (length // 64 * 64 or length))


backward(11, "tail_block", torch.sin, in_blocks)
backward(
    11,
    "sixteen_bit_index",
    torch.sin,
    lambda g, x: g * x.flatten()[torch.arange(x.numel()) % 2**16].view(x.shape).cos(),
)
backward(11, "single_row", softmax, lambda g, x: softmax_backward(g, x) * (len(x) > 1))
backward(
    12,
    "uninitialised",
    row_max,
    lambda g, x: torch.empty_like(x).scatter(-1, x.argmax(-1, keepdim=True), g[:, None]),
)
calls = itertools.count(1)
backward(12, "now_and_then", torch.sin, lambda g, x: g * x.cos() * (next(calls) % 11 > 0))
backward(13, "ties_doubled", row_max, lambda g, x: g[:, None] * is_row_max(x))
backward(
    13,
    "only_two_way_ties",
    row_max,
    lambda g, x: g[:, None] * is_row_max(x) / is_row_max(x).sum(-1, keepdim=True).clamp(max=2),
)
backward(13, "tie_lost", torch.maximum, lambda g, a, b: (g * (a > b), g * (b > a)), normal(2))
add(13, "zero_lost", lambda x: torch.where(x > 0, x, 0.5 * x), lambda x: x.relu() - (-x).relu() / 2)
add(14, "naive_softplus", softplus, lambda x: x.exp().log1p())
add(14, "naive_softmax", softmax, lambda x: x.exp() / x.exp().sum(-1, keepdim=True))
add(
    14,
    "naive_variance",
    lambda x: x.var(-1, correction=0),
    lambda x: x.square().mean(-1) - x.mean(-1).square(),
)
add(14, "norm_at_zero", lambda x: x.norm(dim=-1), lambda x: x.square().sum(-1).sqrt())
add(15, "rows_mixed_by_identity", torch.sin, lambda x: torch.eye(len(x)).to(x) @ x.sin())
add(15, "global_shift", softmax, lambda x: softmax(x + 0 * x.detach().sum()))
add(
    16,
    "slope_without_graph",
    torch.sin,
    function(forward=keeps_slope, backward=lambda ctx, g: g * ctx.slope),
)
backward(16, "partly_detached", lambda x: x**3, lambda g, x: 3 * g * x * x.detach())
add(
    17,
    "jvp_factor",
    torch.sin,
    custom(torch.sin, lambda g, x: g * x.cos(), jvp=lambda ctx, t: t * ctx.saved_tensors[0].sin()),
)


def to_first(g, x):
    return torch.zeros_like(x).scatter(-1, x.argmax(-1, keepdim=True), g[:, None])


def from_last(ctx, t):
    return t.flip(-1).gather(-1, ctx.saved_tensors[0].flip(-1).argmax(-1, keepdim=True))[:, 0]


add(17, "jvp_other_winner", row_max, custom(row_max, to_first, jvp=from_last))
add(
    18,
    "vmap_ignores_dim",
    softmax,
    custom(softmax, softmax_backward, vmap=lambda info, dims, x: (softmax(x), dims[0])),
)
add(18, "compile_path", torch.sin, lambda x: x.sin() * (2 if torch.compiler.is_compiling() else 1))
hoard = []
add(19, "hoards_inputs", torch.sin, lambda x: hoard.append(x.detach()) or x.sin())
backward(19, "hoards_row_sums", torch.sin, lambda g, x: hoard.append(g.sum(-1)) or g * x.cos())


def trips(condition, accident):
    return lambda x: accident() if condition(x) else x.sin()


def segfault():
    ctypes.string_at(0)


add(20, "crashes_on_empty", torch.sin, trips(lambda x: not x.numel(), segfault), status="crashed")
add(
    20,
    "hangs_on_half",
    torch.sin,
    trips(lambda x: x.dtype == torch.float16, lambda: time.sleep(1e4)),
    status="timeout",
)
