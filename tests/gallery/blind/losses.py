"""Fused losses, each with one fault and a correct twin."""

import math

import torch
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from gallery.blind.parts import register, store, widen, without_autocast

VOCABULARY = 37
IGNORED = -100
SMOOTHING = 0.1


def head_inputs(shape):
    weight = torch.randn(VOCABULARY, shape[-1]) / max(shape[-1], 1) ** 0.5
    return torch.randn(shape), weight, torch.randint(VOCABULARY, tuple(shape[:-1]))


def pick(values, target):
    return values.gather(-1, target.unsqueeze(-1)).squeeze(-1)


def one_hot(target, like):
    return torch.zeros_like(like).scatter_(-1, target.unsqueeze(-1), 1.0)


def as_rows(tensor):
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def target_log_probability(hidden, weight, target):
    return pick((hidden @ weight.T).log_softmax(-1), target)


# Fault: the loss is per token, but backward scales every token by the first cotangent entry.
# Modelled on linkedin/Liger-Kernel#1298.
class TokenCrossEntropy(Function):
    @staticmethod
    @without_autocast
    def forward(context, faulty, hidden, weight, target):
        context.faulty = faulty
        context.save_for_backward(hidden, weight, target)
        return store(-target_log_probability(*widen(hidden, weight), target), hidden, weight)

    @staticmethod
    @once_differentiable
    @without_autocast
    def backward(context, gradient):
        hidden, weight, target = context.saved_tensors
        hidden, weight, gradient = widen(hidden, weight, gradient)
        probabilities = (hidden @ weight.T).softmax(-1)
        scale = gradient.flatten()[:1] if context.faulty else gradient
        logit_gradient = (probabilities - one_hot(target, probabilities)) * scale.unsqueeze(-1)
        return None, logit_gradient @ weight, as_rows(logit_gradient).T @ as_rows(hidden), None


token_cross_entropy = register(
    "token_cross_entropy",
    TokenCrossEntropy,
    inputs=head_inputs,
    reference=lambda hidden, weight, target: -target_log_probability(hidden, weight, target),
)


# Fault: asks the flattened activations whether they need a gradient; where flattening copies,
# they say no and get none. Modelled on verl-project/verl#6913.
class SequenceLogProbability(Function):
    @staticmethod
    @without_autocast
    def forward(context, faulty, hidden, weight, target):
        rows = as_rows(hidden)
        context.hidden_needed = rows.requires_grad if faulty else context.needs_input_grad[1]
        context.save_for_backward(hidden, weight, target)
        result = target_log_probability(*widen(rows, weight), target.flatten())
        return store(result.reshape(target.shape), hidden, weight)

    @staticmethod
    @once_differentiable
    @without_autocast
    def backward(context, gradient):
        hidden, weight, target = context.saved_tensors
        hidden, weight, gradient = widen(hidden, weight, gradient)
        probabilities = (hidden @ weight.T).softmax(-1)
        logit_gradient = (one_hot(target, probabilities) - probabilities) * gradient.unsqueeze(-1)
        hidden_gradient = logit_gradient @ weight if context.hidden_needed else None
        return None, hidden_gradient, as_rows(logit_gradient).T @ as_rows(hidden), None


sequence_log_probability = register(
    "sequence_log_probability",
    SequenceLogProbability,
    inputs=head_inputs,
    reference=target_log_probability,
    dims=("B", "S", "D"),
)


def smoothed_inputs(shape):
    rows, classes = shape
    target = torch.randint(max(classes, 1), (rows,))
    return torch.randn(shape), target.masked_fill(torch.rand(rows) < 0.1, IGNORED)


def smoothed_reference(logits, target):
    kept = target != IGNORED
    logarithms = logits.log_softmax(-1)
    losses = (SMOOTHING - 1) * pick(logarithms, target * kept) - SMOOTHING * logarithms.mean(-1)
    return (torch.where(kept, losses, 0.0) / kept.sum().clamp_min(1)).sum()


# Fault: ignored rows still receive the uniform part of the smoothed gradient.
# Modelled on pytorch/pytorch#73205.
class SmoothedCrossEntropy(Function):
    @staticmethod
    @without_autocast
    def forward(context, faulty, logits, target):
        context.faulty = faulty
        context.save_for_backward(logits, target)
        return store(smoothed_reference(*widen(logits), target), logits)

    @staticmethod
    @once_differentiable
    @without_autocast
    def backward(context, gradient):
        logits, target = context.saved_tensors
        logits, gradient = widen(logits, gradient)
        kept = target != IGNORED
        probabilities = logits.softmax(-1)
        sharp = (probabilities - one_hot(target * kept, logits)) * kept.unsqueeze(-1)
        uniform = probabilities - 1 / logits.shape[-1]
        if not context.faulty:
            uniform = uniform * kept.unsqueeze(-1)
        mixed = (1 - SMOOTHING) * sharp + SMOOTHING * uniform
        return None, mixed * (gradient / kept.sum().clamp_min(1)), None


smoothed_cross_entropy = register(
    "smoothed_cross_entropy",
    SmoothedCrossEntropy,
    inputs=smoothed_inputs,
    reference=smoothed_reference,
)


def divergence_terms(student, teacher, faulty=False):
    first, second = student.log_softmax(-1), teacher.log_softmax(-1)
    total = (first.exp() + second.exp()).log() if faulty else torch.logaddexp(first, second)
    return [side.exp() * (side - total + math.log(2)) / 2 for side in (first, second)]


# Fault: the mixture is formed from probabilities, so a class that underflows on both sides
# gives NaN. Modelled on linkedin/Liger-Kernel#1453.
class JensenShannonDivergence(Function):
    @staticmethod
    @without_autocast
    def forward(context, faulty, *inputs):
        context.faulty = faulty
        context.save_for_backward(*inputs)
        return store(sum(divergence_terms(*widen(*inputs), faulty)).sum(-1), *inputs)

    @staticmethod
    @once_differentiable
    @without_autocast
    def backward(context, gradient):
        *inputs, gradient = widen(*context.saved_tensors, gradient)
        return None, *(
            (terms - logits.softmax(-1) * terms.sum(-1, keepdim=True)) * gradient.unsqueeze(-1)
            for logits, terms in zip(inputs, divergence_terms(*inputs, context.faulty), strict=True)
        )


jensen_shannon_divergence = register(
    "jensen_shannon_divergence",
    JensenShannonDivergence,
    inputs=lambda shape: (torch.randn(shape), torch.randn(shape)),
    reference=lambda student, teacher: sum(divergence_terms(student, teacher)).sum(-1),
)
