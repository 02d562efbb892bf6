"""Attention kernels, each with one fault and a correct twin."""

import torch
from torch.autograd import Function
from torch.autograd.function import once_differentiable
from torch.nn import functional

from gallery.blind.parts import register, store, widen, without_autocast

HEADS = ("B", "H", "S", "D")
KEY_BLOCK = 16


def attention_inputs(shape):
    return torch.randn(shape), torch.randn(shape), torch.randn(shape)


def score(query, key):
    return query @ key.mT * query.shape[-1] ** -0.5


def attend(query, key, value):
    return score(query, key).softmax(-1) @ value


def attention_gradients(query, key, value, weights, gradient, row_gradient=0.0):
    weight_gradient = gradient @ value.mT
    delta = (weights * weight_gradient).sum(-1, keepdim=True)
    score_gradient = weights * (weight_gradient - delta + row_gradient) * query.shape[-1] ** -0.5
    return score_gradient @ key, score_gradient.mT @ query, weights.mT @ gradient


# Fault: the second output is differentiable, but backward discards its cotangent.
# Modelled on Dao-AILab/flash-attention#1137.
class AttentionWithLogSumExp(Function):
    @staticmethod
    @without_autocast
    def forward(context, faulty, *inputs):
        context.faulty = faulty
        context.save_for_backward(*inputs)
        query, key, value = widen(*inputs)
        scores = score(query, key)
        return store(scores.softmax(-1) @ value, *inputs), store(scores.logsumexp(-1), *inputs)

    @staticmethod
    @once_differentiable
    @without_autocast
    def backward(context, gradient, row_gradient):
        query, key, value, gradient, row_gradient = widen(
            *context.saved_tensors, gradient, row_gradient
        )
        weights = score(query, key).softmax(-1)
        row_gradient = 0.0 if context.faulty else row_gradient.unsqueeze(-1)
        return None, *attention_gradients(query, key, value, weights, gradient, row_gradient)


attention_with_log_sum_exp = register(
    "attention_with_log_sum_exp",
    AttentionWithLogSumExp,
    inputs=attention_inputs,
    reference=lambda query, key, value: (
        attend(query, key, value),
        score(query, key).logsumexp(-1),
    ),
    dims=HEADS,
)


def grouped_inputs(shape):
    batch, heads, length, width = shape
    return torch.randn(batch, 2 * heads, length, width), torch.randn(shape), torch.randn(shape)


def grouped_reference(query, key, value):
    owners = torch.arange(query.shape[-3]) % key.shape[-3]
    return attend(query, key.index_select(-3, owners), value.index_select(-3, owners))


# Fault: key and value gradients find their head modulo the group size, not the key head count.
# Modelled on XunhaoLai/native-sparse-attention-triton#27.
class GroupedQueryAttention(Function):
    @staticmethod
    @without_autocast
    def forward(context, faulty, *inputs):
        context.faulty = faulty
        context.save_for_backward(*inputs)
        return store(grouped_reference(*widen(*inputs)), *inputs)

    @staticmethod
    @once_differentiable
    @without_autocast
    def backward(context, gradient):
        query, key, value, gradient = widen(*context.saved_tensors, gradient)
        heads = torch.arange(query.shape[-3])
        owners = heads % key.shape[-3]
        keys, values = key.index_select(-3, owners), value.index_select(-3, owners)
        query_gradient, *per_head = attention_gradients(
            query, keys, values, score(query, keys).softmax(-1), gradient
        )
        if context.faulty:
            owners = heads % (query.shape[-3] // key.shape[-3]) % key.shape[-3]
        shared = [
            part.new_zeros(*part.shape[:-3], *source.shape[-3:]).index_add_(-3, owners, part)
            for part, source in zip(per_head, (key, value), strict=True)
        ]
        return None, query_gradient, *shared


grouped_query_attention = register(
    "grouped_query_attention",
    GroupedQueryAttention,
    inputs=grouped_inputs,
    reference=grouped_reference,
    dims=HEADS,
)


# Fault: backward leaves the zero keys that fill the last block unmasked, so their weights
# overflow when a whole row scores very low. Modelled on ROCm/aiter#3551.
class BlockedAttention(Function):
    @staticmethod
    @without_autocast
    def forward(context, faulty, *inputs):
        context.faulty = faulty
        context.save_for_backward(*inputs)
        return store(attend(*widen(*inputs)), *inputs)

    @staticmethod
    @once_differentiable
    @without_autocast
    def backward(context, gradient):
        query, key, value, gradient = widen(*context.saved_tensors, gradient)
        length = key.shape[-2]
        key, value = (functional.pad(t, (0, 0, 0, -length % KEY_BLOCK)) for t in (key, value))
        scores = score(query, key)
        if not context.faulty:
            scores[..., length:] = -torch.inf
        weights = scores
        if length:
            weights = (scores - scores[..., :length].amax(-1, keepdim=True)).exp()
            weights = weights / weights[..., :length].sum(-1, keepdim=True)
        query_gradient, *padded = attention_gradients(query, key, value, weights, gradient)
        return None, query_gradient, *(part[..., :length, :] for part in padded)


blocked_attention = register(
    "blocked_attention", BlockedAttention, inputs=attention_inputs, reference=attend, dims=HEADS
)


def masked_inputs(shape):
    batch, _, length, _ = shape
    lengths = torch.randint(1, max(length, 1) + 1, (batch, 1, 1, 1))
    return *attention_inputs(shape), torch.arange(length) < lengths


def masked_weights(query, key, visible):
    """A query that sees no key gets all-zero weights."""
    alive = visible.any(-1, keepdim=True)
    return score(query, key).masked_fill(~visible & alive, -torch.inf).softmax(-1) * alive


# Fault: forward handles a query that sees no key; the softmax recomputed in backward does not.
# Modelled on pytorch/pytorch#196170.
class MaskedAttention(Function):
    @staticmethod
    @without_autocast
    def forward(context, faulty, query, key, value, visible):
        context.faulty = faulty
        context.save_for_backward(query, key, value, visible)
        wide_query, wide_key, wide_value = widen(query, key, value)
        return store(masked_weights(wide_query, wide_key, visible) @ wide_value, query, key, value)

    @staticmethod
    @once_differentiable
    @without_autocast
    def backward(context, gradient):
        *inputs, visible = context.saved_tensors
        query, key, value, gradient = widen(*inputs, gradient)
        if context.faulty:
            weights = score(query, key).masked_fill(~visible, -torch.inf).softmax(-1)
        else:
            weights = masked_weights(query, key, visible)
        return None, *attention_gradients(query, key, value, weights, gradient), None


masked_attention = register(
    "masked_attention",
    MaskedAttention,
    inputs=masked_inputs,
    reference=lambda query, key, value, visible: masked_weights(query, key, visible) @ value,
    dims=HEADS,
)
