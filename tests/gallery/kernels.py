"""Faults that real kernels have, each beside its correct twin. `bad_` ones have the fault."""

import torch
from torch.autograd.function import once_differentiable
from torch.nn import functional

from gallery.parts import (
    flat_memory,
    function,
    normal,
    rms_norm,
    rms_norm_backward,
    silu_slope,
    softmax,
    softmax_backward,
    with_row_vector,
)
from gradmark import Op

KERNELS = {}
PROBE_FOR = {}  # the probe that finds each fault


def add(name, inputs, reference, probe, implementations, dtypes=None, **options):
    KERNELS[name] = op = Op(name, inputs=inputs, reference=reference, **options)
    PROBE_FOR[name] = probe
    for label, implementation in implementations.items():
        op.implementation(label, dtypes=dtypes)(implementation)


def widened(tensor):
    is_floating = tensor.is_floating_point()
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32)) if is_floating else tensor


def kernel(forward, backward, saved=lambda ctx: ctx.saved_tensors, load=widened):
    """Both passes load their tensors in float32 or wider, and round once."""

    def push(ctx, *inputs):
        ctx.save_for_backward(*inputs)
        with torch.autocast("cpu", enabled=False):
            return forward(*map(load, inputs)).to(inputs[0].dtype)

    @once_differentiable
    def pull(ctx, g):
        return backward(load(g), *map(load, saved(ctx)))

    return function(forward=push, backward=pull)


def silu(change):
    return kernel(functional.silu, lambda g, x: change(g * silu_slope(x)))


add(
    "silu_in_bfloat16",
    normal(1),
    functional.silu,
    "agreement half_precision",
    {
        "good_fused": silu(lambda d: d),
        "good_unfused": lambda x: x * x.sigmoid(),
        "bad_by_one_percent": silu(lambda d: 1.01 * d),
        "bad_by_a_fifth": silu(lambda d: 0.8 * d),
        "bad_flushed": silu(lambda d: d * (d.abs() > 0.05)),
    },
    "bfloat16",
)


def labelled(shape, ignored=0.0):
    rows, classes = shape
    labels = torch.randint(classes, (rows,)).masked_fill(torch.rand(rows) < ignored, -100)
    return torch.randn(shape), labels


def cross_entropy(softmax_share=1.0, least_count=1):
    def backward(g, x, labels):
        is_kept = labels[:, None] != -100
        slope = softmax_share * softmax(x) - (torch.arange(x.shape[1]) == labels[:, None]).float()
        return slope * is_kept * (g / is_kept.sum().clamp(min=least_count)), None

    return kernel(functional.cross_entropy, backward)


add(
    "loss_in_bfloat16",
    labelled,
    functional.cross_entropy,
    "agreement",
    {"good": cross_entropy(), "bad_no_softmax_term": cross_entropy(softmax_share=0)},
    "bfloat16",
)
add(
    "ignored_labels",
    lambda shape: labelled(shape, ignored=0.1),
    functional.cross_entropy,
    "indices",
    {"good": cross_entropy(), "bad_count_of_zero": cross_entropy(least_count=0)},
)


def summing_rows(is_widened):
    def backward(g, x, weight):
        wide = [widened(each) for each in (g, x, weight)]
        total = torch.zeros_like(wide[2] if is_widened else weight)
        for rows in (wide[0] * rms_norm(wide[1], 1)).reshape(-1, len(weight)).split(16):
            total += rows.sum(0)
        return rms_norm_backward(*wide)[0], total

    return kernel(lambda x, w: rms_norm(widened(x), w), backward, load=lambda tensor: tensor)


add(
    "accumulator",
    with_row_vector,
    rms_norm,
    "half_precision",
    {"good": summing_rows(True), "bad_narrow": summing_rows(False)},
)


def linear(is_cast):
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @once_differentiable
    def backward(ctx, g):
        x, weight = (each.to(g.dtype) if is_cast else each for each in ctx.saved_tensors)
        return g @ weight.T, x.T @ g

    return function(forward=forward, backward=backward)


add(
    "under_autocast",
    lambda shape: (torch.randn(shape), torch.randn(shape[-1], 16)),
    torch.matmul,
    "autocast",
    {"good": linear(True), "bad_two_dtypes": linear(False)},
)
add(
    "under_checkpointing",
    with_row_vector,
    rms_norm,
    "checkpoint",
    {
        "good": kernel(rms_norm, rms_norm_backward),
        "bad_unpacked_twice": kernel(
            rms_norm, rms_norm_backward, lambda ctx: [ctx.saved_tensors[i] for i in (0, 1)]
        ),
    },
)


def by_offsets(dtype):
    def load(x):
        steps = zip(x.shape, x.stride(), strict=True)
        grids = torch.meshgrid([torch.arange(n, dtype=dtype) * s for n, s in steps], indexing="ij")
        memory = x.as_strided((x.untyped_storage().nbytes() // x.itemsize,), (1,), 0)
        return widened(memory[x.storage_offset() + sum(grids).long()])

    return kernel(torch.sin, lambda g, x: g * x.cos(), load=load)


add(
    "far_offsets",
    normal(1),
    torch.sin,
    "offsets",
    {"good": by_offsets(torch.int64), "bad_32_bits": by_offsets(torch.int32)},
)


def twice_differentiable_sine(load):
    def save(ctx, g, x):
        ctx.save_for_backward(g, x)
        return g * x.cos()

    def second(ctx, u):
        g, x = ctx.saved_tensors
        return u * x.cos(), -u * g * load(x).sin()

    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    first = function(forward=save, backward=second)
    return function(forward=forward, backward=lambda ctx, g: first(g, *ctx.saved_tensors))


add(
    "strided_second_order",
    normal(1),
    torch.sin,
    "second_order",
    {
        "good": twice_differentiable_sine(torch.clone),
        "bad_as_if_dense": twice_differentiable_sine(flat_memory),
    },
)
add(
    "other_ranks",
    normal(1),
    softmax,
    "sizes",
    {
        "good": kernel(softmax, softmax_backward),
        "bad_second_dimension": kernel(
            softmax, lambda g, x: softmax(x) * (g - (g * softmax(x)).sum(1, keepdim=True))
        ),
    },
)


def exponential(is_saved):
    def forward(ctx, x):
        y = x.exp()
        ctx.save_for_backward(y)
        ctx.kept = y.detach()
        return y

    @once_differentiable
    def backward(ctx, g):
        return g * (ctx.saved_tensors[0] if is_saved else ctx.kept)

    return function(forward=forward, backward=backward)


add(
    "result_used_again",
    normal(1),
    torch.exp,
    "reuse",
    {"good": exponential(True), "bad_kept_on_ctx": exponential(False)},
)
