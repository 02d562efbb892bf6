"""The same values in other memory layouts must give the same results."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from gradmark.correctness.checker.subject import Subject, map_cotangents
from gradmark.correctness.checker.trial import Fault, NoEvidenceError, Trial
from gradmark.tensors.inputs import Inputs

Layout = Callable[[Tensor], Tensor]


def _transposed(tensor: Tensor) -> Tensor:
    order = list(reversed(range(tensor.ndim)))
    return tensor.permute(order).contiguous().permute(order)


def _sliced(tensor: Tensor) -> Tensor:
    """Every second element of a larger tensor, whose others are valid but different."""
    return torch.stack([tensor.flatten().roll(1).view(tensor.shape), tensor], -1)[..., 1]


def _padded(tensor: Tensor) -> Tensor:
    """Rows with gaps between them, which start off the usual alignment."""
    return torch.cat([tensor[..., -1:], tensor], -1)[..., 1:] if tensor.ndim else tensor


def _expanded(tensor: Tensor) -> Tensor:
    """Equal rows, stored once. Integers are left alone, since they may have to be distinct."""
    return tensor[:1].expand_as(tensor) if tensor.ndim and tensor.is_floating_point() else tensor


def _uniform(tensor: Tensor) -> Tensor:
    """What `.sum().backward()` sends."""
    return tensor.new_ones(()).expand_as(tensor)


_LAYOUTS = {"transposed": _transposed, "sliced": _sliced, "padded": _padded, "expanded": _expanded}


def trials(subject: Subject) -> Iterator[Trial]:
    def of_inputs(layout: Layout, positions: list[int], inputs: Inputs) -> Fault | None:
        plain = inputs
        for position in positions:
            inputs = inputs.with_argument(position, layout(inputs.arguments[position]))
            plain = plain.with_argument(position, inputs.arguments[position].contiguous())
        oracle = subject.oracle(plain)
        fault = subject.compare(oracle, subject.forward(inputs))
        if fault and subject.compare(oracle, subject.forward(plain)):
            raise NoEvidenceError("the values are to blame, not their layout")
        return fault

    def of_cotangents(layout: Layout, inputs: Inputs) -> Fault | None:
        strided = map_cotangents(layout, subject.cotangents(inputs))
        oracle = subject.oracle(inputs, map_cotangents(Tensor.contiguous, strided))
        fault = subject.compare_results(oracle, subject.evaluate(inputs, strided))
        if fault and subject.compare(oracle, subject.forward(inputs)):
            raise NoEvidenceError("the values are to blame, not their layout")
        return fault

    arguments = subject.usual.inputs.arguments
    tensors = [position for position, value in enumerate(arguments) if isinstance(value, Tensor)]
    cause = "it reads memory as if the input were contiguous"
    for name, layout in _LAYOUTS.items():
        yield Trial(f"{name} inputs", partial(of_inputs, layout, tensors), cause=cause)
    for position in tensors[:6] if len(tensors) > 1 else ():
        label = f"{subject.name_of(position)} transposed"
        yield Trial(label, partial(of_inputs, _transposed, [position]), cause=cause)
    cause = "backward reads memory as if grad_output were contiguous"
    for name, layout in (_LAYOUTS | {"from a sum": _uniform}).items():
        yield Trial(f"grad_output {name}", partial(of_cotangents, layout), cause=cause)
