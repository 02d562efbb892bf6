"""Normalisation kernels, each with one fault and a correct twin."""

import math

import torch
from torch.autograd import Function
from torch.autograd.function import once_differentiable
from torch.nn import functional

from gallery.blind.parts import register, store, widen, without_autocast

EPSILON = 1e-5


def scaled_inputs(shape):
    return torch.randn(shape), 1 + 0.1 * torch.randn(shape[-1])


def affine_inputs(shape):
    return *scaled_inputs(shape), 0.1 * torch.randn(shape[-1])


def inverse_root(values, axis=-1):
    return (values.square().mean(axis, keepdim=True) + EPSILON).rsqrt()


def center(values, axis):
    centered = values - values.mean(axis, keepdim=True)
    return centered - centered.mean(axis, keepdim=True)


def standardized_gradient(scaled, normalized, inverse, axis):
    projection = (scaled * normalized).mean(axis, keepdim=True)
    return inverse * (scaled - scaled.mean(axis, keepdim=True) - normalized * projection)


def root_mean_square_reference(values, weight):
    return values * inverse_root(values) * weight


# Fault: the input gradient is written over the incoming cotangent, which others may share.
# Modelled on linkedin/Liger-Kernel#376.
class RootMeanSquareNorm(Function):
    @staticmethod
    @without_autocast
    def forward(context, faulty, *inputs):
        context.faulty = faulty
        context.save_for_backward(*inputs)
        return store(root_mean_square_reference(*widen(*inputs)), *inputs)

    @staticmethod
    @once_differentiable
    @without_autocast
    def backward(context, incoming):
        values, weight, gradient = widen(*context.saved_tensors, incoming)
        inverse = inverse_root(values)
        normalized, scaled = values * inverse, gradient * weight
        weight_gradient = gradient * normalized
        result = inverse * (scaled - normalized * (scaled * normalized).mean(-1, keepdim=True))
        if context.faulty:
            result = incoming.contiguous().data.copy_(result)
        return None, result, weight_gradient


root_mean_square_norm = register(
    "root_mean_square_norm",
    RootMeanSquareNorm,
    inputs=scaled_inputs,
    reference=root_mean_square_reference,
)


# Fault: the variance term of the input gradient is multiplied by the gain a second time.
# Modelled on NVIDIA/Megatron-LM#6859.
class ZeroCenteredNorm(Function):
    @staticmethod
    @without_autocast
    def forward(context, faulty, *inputs):
        context.faulty = faulty
        context.save_for_backward(*inputs)
        values, offset = widen(*inputs)
        return store(root_mean_square_reference(values, 1 + offset), *inputs)

    @staticmethod
    @once_differentiable
    @without_autocast
    def backward(context, gradient):
        values, offset, gradient = widen(*context.saved_tensors, gradient)
        inverse = inverse_root(values)
        normalized, scaled = values * inverse, gradient * (1 + offset)
        correction = normalized * (scaled * normalized).mean(-1, keepdim=True)
        if context.faulty:
            correction = correction * (1 + offset)
        return None, inverse * (scaled - correction), gradient * normalized


zero_centered_norm = register(
    "zero_centered_norm",
    ZeroCenteredNorm,
    inputs=lambda shape: (torch.randn(shape), 0.02 * torch.randn(shape[-1])),
    reference=lambda values, offset: root_mean_square_reference(values, 1 + offset),
)


def sum_by_program(contributions, faulty):
    """Sum over rows; with many narrow rows each program takes several of them."""
    rows, width = math.prod(contributions.shape[:-1]), contributions.shape[-1]
    block = 2 ** (rows // 1024).bit_length() if width < 64 else 1
    programs = rows // block if faulty else math.ceil(rows / block)
    covered = functional.pad(contributions.reshape(rows, width), (0, 0, 0, block))
    return covered[: programs * block].reshape(programs, block, width).sum(1).sum(0)


# Fault: the count of partial sums is rounded down, so a last, incomplete block of rows is
# missing from the parameter gradients. Modelled on BobMcDear/attorch#18.
class LayerNorm(Function):
    @staticmethod
    @without_autocast
    def forward(context, faulty, *inputs):
        context.faulty = faulty
        context.save_for_backward(*inputs[:2])
        values, weight, bias = widen(*inputs)
        centered = center(values, -1)
        return store(centered * inverse_root(centered) * weight + bias, inputs[0])

    @staticmethod
    @once_differentiable
    @without_autocast
    def backward(context, gradient):
        values, weight, gradient = widen(*context.saved_tensors, gradient)
        centered = center(values, -1)
        inverse = inverse_root(centered)
        normalized = centered * inverse
        return (
            None,
            standardized_gradient(gradient * weight, normalized, inverse, -1),
            sum_by_program(gradient * normalized, context.faulty),
            sum_by_program(gradient, context.faulty),
        )


layer_norm = register(
    "layer_norm",
    LayerNorm,
    inputs=affine_inputs,
    reference=lambda values, weight, bias: functional.layer_norm(
        values, values.shape[-1:], weight, bias, EPSILON
    ),
)


def batch_reference(values, weight, bias):
    centered = values - values.mean(0, keepdim=True)
    return centered * inverse_root(centered, 0) * weight + bias


def batch_statistics(values, faulty):
    centered = center(values, 0)
    if faulty:
        variance = (values.square().mean(0) - values.mean(0).square()).clamp_min(0)
    else:
        variance = centered.square().mean(0)
    inverse = (variance + EPSILON).rsqrt()
    return centered * inverse, inverse


# Fault: the variance is a difference of two raw moments, which cancels when the mean is large.
# Modelled on tenstorrent/tt-metal#45968.
class BatchNorm(Function):
    @staticmethod
    @without_autocast
    def forward(context, faulty, *inputs):
        context.faulty = faulty
        context.save_for_backward(*inputs[:2])
        values, weight, bias = widen(*inputs)
        return store(batch_statistics(values, faulty)[0] * weight + bias, *inputs)

    @staticmethod
    @once_differentiable
    @without_autocast
    def backward(context, gradient):
        values, weight, gradient = widen(*context.saved_tensors, gradient)
        normalized, inverse = batch_statistics(values, context.faulty)
        result = standardized_gradient(gradient * weight, normalized, inverse, 0)
        return None, result, gradient * normalized, gradient


batch_norm = register("batch_norm", BatchNorm, inputs=affine_inputs, reference=batch_reference)


def inverse_length(values):
    return (values.square().sum(-1, keepdim=True) + EPSILON).rsqrt()


# Fault: a differentiable backward reuses a length saved outside the graph, so second
# derivatives treat it as a constant. Modelled on pytorch/pytorch#58509.
class UnitLength(Function):
    @staticmethod
    @without_autocast
    def forward(context, faulty, values):
        context.faulty = faulty
        (wide,) = widen(values)
        inverse = inverse_length(wide)
        context.save_for_backward(values, inverse)
        return store(wide * inverse, values)

    @staticmethod
    @without_autocast
    def backward(context, gradient):
        values, inverse, gradient = widen(*context.saved_tensors, gradient)
        if not context.faulty:
            inverse = inverse_length(values)
        unit = values * inverse
        return None, inverse * (gradient - unit * (gradient * unit).sum(-1, keepdim=True))


unit_length = register(
    "unit_length",
    UnitLength,
    inputs=lambda shape: (torch.randn(shape),),
    reference=lambda values: values * inverse_length(values),
)
