"""Expert and lookup kernels, each with one fault and a correct twin."""

import math

import torch
from torch.autograd import Function
from torch.autograd.function import once_differentiable
from torch.nn import functional

from gallery.blind.parts import register, store, widen, without_autocast

EXPERTS = 4
FEATURES = 8
VOCABULARY = 32


def projection(*shape):
    return torch.randn(shape) / max(shape[-1], 1) ** 0.5


def as_rows(tensor):
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def expert_inputs(shape):
    rows, width = shape
    return torch.randn(shape), projection(EXPERTS, FEATURES, width), torch.randint(EXPERTS, (rows,))


def expert_reference(tokens, weights, choices):
    return torch.einsum("tw,efw->tef", tokens, weights)[torch.arange(len(tokens)), choices]


# Fault: the weight gradient of an expert that received no token is left uninitialised.
# Modelled on pytorch/pytorch#172439.
class GroupedLinear(Function):
    @staticmethod
    @without_autocast
    def forward(context, faulty, tokens, weights, choices):
        context.faulty = faulty
        context.save_for_backward(tokens, weights, choices)
        return store(expert_reference(*widen(tokens, weights), choices), tokens, weights)

    @staticmethod
    @once_differentiable
    @without_autocast
    def backward(context, gradient):
        tokens, weights, choices = context.saved_tensors
        tokens, weights, gradient = widen(tokens, weights, gradient)
        choices = choices % len(weights)
        token_gradient = torch.zeros_like(tokens)
        weight_gradient = (torch.empty_like if context.faulty else torch.zeros_like)(weights)
        for expert in choices.unique().tolist():
            chosen = choices == expert
            token_gradient[chosen] = gradient[chosen] @ weights[expert]
            weight_gradient[expert] = gradient[chosen].T @ tokens[chosen]
        return None, token_gradient, weight_gradient, None


grouped_linear = register(
    "grouped_linear", GroupedLinear, inputs=expert_inputs, reference=expert_reference
)


# Fault: backward multiplies the cotangent with the saved operands uncast, and under autocast
# their dtypes differ. Modelled on linkedin/Liger-Kernel#305.
class RouterLogits(Function):
    @staticmethod
    def forward(context, faulty, tokens, weight):
        context.faulty = faulty
        context.save_for_backward(tokens, weight)
        return (tokens @ weight.T).clone()

    @staticmethod
    @once_differentiable
    def backward(context, gradient):
        def products(tokens, weight, gradient):
            return None, gradient @ weight, as_rows(gradient).T @ as_rows(tokens)

        if context.faulty:
            return products(*context.saved_tensors, gradient)
        return without_autocast(products)(*widen(*context.saved_tensors, gradient))


router_logits = register(
    "router_logits",
    RouterLogits,
    inputs=lambda shape: (torch.randn(shape), projection(FEATURES, shape[-1])),
    reference=lambda tokens, weight: tokens @ weight.T,
)


def gate_halves(projected):
    gate, linear = projected.chunk(2, -1)
    return functional.silu(gate) * linear


# Fault: backward reuses the saved projection as its scratch space, unseen by the version
# counter, so a second backward is wrong. Modelled on axolotl-ai-cloud/axolotl#3892.
class GatedExpert(Function):
    @staticmethod
    @without_autocast
    def forward(context, faulty, *inputs):
        context.faulty = faulty
        tokens, weight = widen(*inputs)
        projected = tokens @ weight.T
        context.save_for_backward(*inputs, projected)
        return store(gate_halves(projected), *inputs)

    @staticmethod
    @once_differentiable
    @without_autocast
    def backward(context, gradient):
        tokens, weight, projected, gradient = widen(*context.saved_tensors, gradient)
        gate, linear = projected.chunk(2, -1)
        slope = gate.sigmoid() * (1 + gate * (-gate).sigmoid())
        scratch = projected.data if context.faulty else torch.empty_like(projected)
        scratch.copy_(torch.cat([gradient * linear * slope, gradient * functional.silu(gate)], -1))
        return None, scratch @ weight, as_rows(scratch).T @ as_rows(tokens)


gated_expert = register(
    "gated_expert",
    GatedExpert,
    inputs=lambda shape: (torch.randn(shape), projection(2 * FEATURES, shape[-1])),
    reference=lambda tokens, weight: gate_halves(tokens @ weight.T),
)


def embedding_inputs(shape):
    rows, width = shape
    return torch.randn(VOCABULARY, width), torch.randint(VOCABULARY, (rows,))


# Fault: repeated tokens are accumulated in the table's own dtype, however narrow.
# Modelled on apache/mxnet#17703.
class TokenEmbedding(Function):
    @staticmethod
    @without_autocast
    def forward(context, faulty, table, tokens):
        context.faulty, context.shape = faulty, table.shape
        context.save_for_backward(tokens)
        return store(functional.embedding(tokens, table), table)

    @staticmethod
    @once_differentiable
    @without_autocast
    def backward(context, gradient):
        (tokens,) = context.saved_tensors
        if not context.faulty:
            (gradient,) = widen(gradient)
        total = gradient.new_zeros(context.shape)
        return None, total.index_put_((tokens,), gradient, accumulate=True), None


token_embedding = register(
    "token_embedding",
    TokenEmbedding,
    inputs=embedding_inputs,
    reference=lambda table, tokens: functional.embedding(tokens, table),
)


def selection_inputs(shape):
    return torch.randn(shape), torch.randint(max(shape[0], 1), (shape[0],))


# Fault: forward counts negative positions from the end; backward skips them as out of range.
# Modelled on microsoft/onnxruntime#7752.
class SelectRows(Function):
    @staticmethod
    @without_autocast
    def forward(context, faulty, rows, positions):
        context.faulty, context.shape = faulty, rows.shape
        context.save_for_backward(positions)
        return store(rows[positions], rows)

    @staticmethod
    @once_differentiable
    @without_autocast
    def backward(context, gradient):
        (positions,) = context.saved_tensors
        (gradient,) = widen(gradient)
        if not context.faulty:
            positions = torch.arange(context.shape[0])[positions]
        inside = positions >= 0
        total = gradient.new_zeros(context.shape)
        return None, total.index_put_((positions[inside],), gradient[inside], accumulate=True), None


select_rows = register(
    "select_rows",
    SelectRows,
    inputs=selection_inputs,
    reference=lambda rows, positions: rows[positions],
)
