"""Sequence kernels, each with one fault and a correct twin."""

import torch
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from gallery.blind.parts import register, store, widen, without_autocast

TAPS = 4


def convolution_inputs(shape):
    channels = shape[0]
    return torch.randn(shape), torch.randn(channels, TAPS) / 2, torch.randn(channels, TAPS - 1)


def convolution_reference(signal, weight, state):
    length = signal.shape[-1]
    history = torch.cat([state, signal], -1)
    output = sum(
        history[..., tap : tap + length] * weight[..., tap, None] for tap in range(weight.shape[-1])
    )
    return output, history[..., length:]


# Fault: the final state's cotangent goes to the wrong places when the chunk is shorter than
# the state. Modelled on fla-org/flash-linear-attention#1140.
class StreamingConvolution(Function):
    @staticmethod
    @without_autocast
    def forward(context, faulty, signal, weight, state):
        context.faulty = faulty
        context.save_for_backward(signal, weight, state)
        output, final = convolution_reference(*widen(signal, weight, state))
        return store(output, signal, weight, state), store(final, signal, state)

    @staticmethod
    @once_differentiable
    @without_autocast
    def backward(context, gradient, final_gradient):
        signal, weight, state, gradient, final_gradient = widen(
            *context.saved_tensors, gradient, final_gradient
        )
        length, kept = signal.shape[-1], state.shape[-1]
        history = torch.cat([state, signal], -1)
        total, weight_gradient = torch.zeros_like(history), []
        for tap in range(weight.shape[-1]):
            total[..., tap : tap + length] += gradient * weight[..., tap, None]
            weight_gradient.append((gradient * history[..., tap : tap + length]).sum(-1))
        start = max(length, kept) if context.faulty else length
        total[..., start:] += final_gradient[..., : length + kept - start]
        return None, total[..., kept:], torch.stack(weight_gradient, -1), total[..., :kept]


streaming_convolution = register(
    "streaming_convolution",
    StreamingConvolution,
    inputs=convolution_inputs,
    reference=convolution_reference,
)


# Fault: backward divides by each gate, and answers zero where a gate is exactly zero.
# Modelled on tensorflow/tensorflow#119430.
class CumulativeDecay(Function):
    @staticmethod
    @without_autocast
    def forward(context, faulty, gates):
        context.faulty = faulty
        context.save_for_backward(gates)
        return store(gates.double().cumprod(-1), gates)

    @staticmethod
    @once_differentiable
    @without_autocast
    def backward(context, gradient):
        gates, gradient = context.saved_tensors[0].double(), gradient.double()
        products = gates.cumprod(-1)
        if context.faulty:
            later = (gradient * products).flip(-1).cumsum(-1).flip(-1)
            return None, torch.where(gates == 0, 0.0, later / gates)
        result = gradient.clone(memory_format=torch.contiguous_format)
        for step in reversed(range(1, gates.shape[-1])):
            result[..., step - 1] += gates[..., step] * result[..., step]
        result[..., 1:] *= products[..., :-1]
        return None, result


cumulative_decay = register(
    "cumulative_decay",
    CumulativeDecay,
    inputs=lambda shape: ((torch.randn(shape) + 3).sigmoid(),),
    reference=lambda gates: gates.cumprod(-1),
)


def rotary_inputs(shape):
    length, pairs = shape
    angles = torch.outer(torch.arange(length), 10000 ** (-torch.arange(pairs) / max(pairs, 1)))
    angles = torch.cat([angles, angles], -1)
    return torch.randn(length, 2 * pairs), angles.cos(), angles.sin()


def rotate(values, split):
    return torch.cat([-values[..., split:], values[..., :split]], -1)


def rotary_reference(values, cosine, sine):
    return values * cosine + rotate(values, values.shape[-1] // 2) * sine


# Fault: backward applies the sine after rotating back rather than before, which holds only if
# the table's two halves are equal. Modelled on PaddlePaddle/Paddle#74716.
class RotaryEmbedding(Function):
    @staticmethod
    @without_autocast
    def forward(context, faulty, *inputs):
        context.faulty = faulty
        context.save_for_backward(*inputs)
        return store(rotary_reference(*widen(*inputs)), *inputs)

    @staticmethod
    @once_differentiable
    @without_autocast
    def backward(context, gradient):
        values, cosine, sine, gradient = widen(*context.saved_tensors, gradient)
        half = values.shape[-1] // 2
        rest = values.shape[-1] - half
        turned = rotate(gradient, rest) * sine if context.faulty else rotate(gradient * sine, rest)
        return None, gradient * cosine - turned, gradient * values, gradient * rotate(values, half)


rotary_embedding = register(
    "rotary_embedding",
    RotaryEmbedding,
    inputs=rotary_inputs,
    reference=rotary_reference,
    constant=[1, 2],
)
