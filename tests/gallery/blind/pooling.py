"""Pooling and packing kernels, each with one fault and a correct twin."""

import torch
from torch.autograd import Function
from torch.autograd.function import once_differentiable
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from gallery.blind.parts import register, store, widen, without_autocast

WINDOW = 4


def single_input(shape):
    return (torch.randn(shape),)


def downsample_reference(values):
    return functional.avg_pool1d(values, WINDOW, ceil_mode=True)


# Fault: backward divides a last, shorter window by the full window size.
# Modelled on pytorch/pytorch#198119.
class AverageDownsample(Function):
    @staticmethod
    @without_autocast
    def forward(context, faulty, values):
        context.faulty, context.length = faulty, values.shape[-1]
        return store(downsample_reference(*widen(values)), values)

    @staticmethod
    @once_differentiable
    @without_autocast
    def backward(context, gradient):
        (gradient,) = widen(gradient)
        windows = torch.arange(context.length) // WINDOW
        sizes = WINDOW if context.faulty else (context.length - windows * WINDOW).clamp_max(WINDOW)
        return None, gradient[..., windows] / sizes


average_downsample = register(
    "average_downsample", AverageDownsample, inputs=single_input, reference=downsample_reference
)


def blur_reference(image):
    return functional.avg_pool2d(image, 3, stride=1, padding=1)


# Fault: the backward path for channels-last images leaves the padding out of its coordinates.
# Modelled on pytorch/pytorch#188344.
class BoxBlur(Function):
    @staticmethod
    @without_autocast
    def forward(context, faulty, image):
        context.faulty = faulty
        context.channels_last = (
            image.is_contiguous(memory_format=torch.channels_last) and not image.is_contiguous()
        )
        return store(blur_reference(*widen(image)), image)

    @staticmethod
    @once_differentiable
    @without_autocast
    def backward(context, gradient):
        (gradient,) = widen(gradient)
        margins = (2, 0, 2, 0) if context.faulty and context.channels_last else (1, 1, 1, 1)
        return None, functional.avg_pool2d(functional.pad(gradient, margins), 3, stride=1)


box_blur = register(
    "box_blur", BoxBlur, inputs=single_input, reference=blur_reference, dims=("N", "C", "H", "W")
)


# Fault: every element that ties for the maximum receives the whole cotangent.
# Modelled on apache/mxnet#18563.
class GlobalMaximumPool(Function):
    @staticmethod
    @without_autocast
    def forward(context, faulty, values):
        context.faulty = faulty
        context.save_for_backward(values)
        return values.amax(-1)

    @staticmethod
    @once_differentiable
    @without_autocast
    def backward(context, gradient):
        values, gradient = widen(*context.saved_tensors, gradient)
        winners = values == values.amax(-1, keepdim=True)
        if not context.faulty:
            gradient = gradient / winners.sum(-1)
        return None, winners * gradient.unsqueeze(-1)


global_maximum_pool = register(
    "global_maximum_pool",
    GlobalMaximumPool,
    inputs=single_input,
    reference=lambda values: values.amax(-1),
)


def segment_inputs(shape):
    return torch.randn(shape), torch.randint(3, (shape[0],)).bincount(minlength=3)


def pack_reference(rows, lengths):
    return pad_sequence(list(rows.split(lengths.tolist())), batch_first=True)


def read_as_dense(tensor):
    """Read from the data pointer, ignoring strides; memory past the storage reads as zero."""
    stored = tensor.untyped_storage().nbytes() // tensor.element_size() - tensor.storage_offset()
    memory = tensor.as_strided((min(stored, tensor.numel()),), (1,))
    return functional.pad(memory, (0, tensor.numel() - len(memory))).view(tensor.shape)


# Fault: backward assumes that the cotangent is contiguous.
# Modelled on pytorch/FBGEMM#3006.
class PackSegments(Function):
    @staticmethod
    @without_autocast
    def forward(context, faulty, rows, lengths):
        context.faulty = faulty
        context.save_for_backward(lengths)
        return store(pack_reference(rows, lengths), rows)

    @staticmethod
    @once_differentiable
    @without_autocast
    def backward(context, gradient):
        (lengths,) = context.saved_tensors
        if not context.faulty:
            gradient = gradient.contiguous()
        filled = torch.arange(gradient.shape[1]) < lengths.unsqueeze(-1)
        return None, read_as_dense(gradient)[filled], None


pack_segments = register(
    "pack_segments", PackSegments, inputs=segment_inputs, reference=pack_reference
)
