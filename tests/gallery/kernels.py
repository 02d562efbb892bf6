"""Faults that real kernels have, each beside its correct twin. `bad_` ones have the fault."""

import math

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


def distinct_columns(shape):
    return torch.randn(shape), torch.rand(shape).argsort(-1)[..., : (shape[-1] + 1) // 2]


def gather(scatter):
    return kernel(
        lambda x, at: x.gather(-1, at),
        lambda g, x, at: (scatter(torch.zeros_like(x), -1, at, g), None),
    )


add(
    "repeated_indices",
    distinct_columns,
    lambda x, at: x.gather(-1, at),
    "indices",
    {"good": gather(torch.scatter_add), "bad_last_write_wins": gather(torch.scatter)},
)


def tokens(shape):
    return torch.randn(500, shape[1]), torch.randint(500, shape[:1])


def lookup(kept=lambda at: at >= 0):
    def backward(g, table, at):
        return torch.zeros_like(table).index_add(0, at, g * kept(at)[:, None]), None

    return kernel(lambda table, at: table[at], backward)


add(
    "extreme_indices",
    tokens,
    lambda table, at: functional.embedding(at, table),
    "agreement indices",
    {
        "good": lookup(),
        "bad_first": lookup(lambda at: at > 0),
        "bad_last": lookup(lambda at: at < 499),
    },
)


def masked_softmax(x, mask):
    return softmax(x.masked_fill(~mask, -1e30)) * mask


def by_infinity(x, mask):
    return softmax(x.masked_fill(~mask, -math.inf))


def masked(forward):
    def backward(g, x, mask):
        y = forward(x, mask)
        return y * (g - (g * y).sum(-1, keepdim=True)), None

    return kernel(forward, backward)


add(
    "masked_rows",
    lambda shape: (torch.randn(shape), (torch.rand(shape) < 0.8) | (torch.arange(shape[-1]) < 1)),
    masked_softmax,
    "indices",
    {
        "good": masked(lambda x, mask: by_infinity(x, mask).where(mask, 0)),
        "bad_empty_row": masked(by_infinity),
    },
)


def online_logsumexp(least):
    def forward(x):
        peak, total = x.new_full(x.shape[:-1], least(x.dtype)), 0
        for block in x.split(64, -1):
            higher = torch.maximum(peak, block.amax(-1))
            total = total * (peak - higher).exp() + (block - higher[..., None]).exp().sum(-1)
            peak = higher
        return torch.where(x.isneginf().all(-1), -math.inf, peak + total.log())

    return kernel(forward, lambda g, x: g[..., None] * softmax(x))


add(
    "masked_block",
    normal(1),
    lambda x: x.logsumexp(-1),
    "filled",
    {
        "good": online_logsumexp(lambda dtype: torch.finfo(dtype).min),
        "bad_first_block": online_logsumexp(lambda dtype: -math.inf),
    },
)


def pooling(lost):
    def backward(g, x):
        best, at = x.unfold(-1, 3, 3).flip(-1).max(-1)
        at = 3 * torch.arange(g.shape[-1]) + 2 - at
        return torch.zeros_like(x).scatter_add(-1, at.masked_fill(lost(best), 0), g)

    return kernel(lambda x: x.unfold(-1, 3, 3).amax(-1), backward)


add(
    "infinite_window",
    normal(1),
    lambda x: functional.max_pool1d(x, 3),
    "filled",
    {"good_last_of_ties": pooling(torch.isnan), "bad_no_index": pooling(torch.isneginf)},
)


def length(guard):
    def backward(g, x):
        return g[..., None] * x / x.norm(dim=-1, keepdim=True).clamp(min=guard)

    return kernel(lambda x: x.norm(dim=-1), backward)


add(
    "zero_row",
    normal(1),
    lambda x: x.norm(dim=-1),
    "filled",
    {"good": length(1e-30), "bad_unguarded": length(0)},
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
