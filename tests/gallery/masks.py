"""More of the kernels: faults at indices, under masks, and in rows of zeros or -inf."""

import math

import torch
from torch.nn import functional

from gallery.kernels import add, kernel
from gallery.parts import normal, softmax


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
