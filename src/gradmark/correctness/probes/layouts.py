"""The same values in other memory layouts must give the same results."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradmark.correctness.checker.differences import contradiction
from gradmark.correctness.checker.subject import Subject
from gradmark.correctness.checker.trial import Fault, NoEvidenceError, Trial, in_implementation
from gradmark.correctness.randomness import Basis
from gradmark.correctness.reference import Reference, own_reference
from gradmark.tensors.calls import map_cotangents
from gradmark.tensors.inputs import Inputs, OnLeaves
from gradmark.tensors.results import Results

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
        # No caller can hand over repeated rows to be written to.
        unwritable = inputs.writable if layout is _expanded else ()
        positions = [position for position in positions if position not in unwritable]
        # A new layout takes a leaf out of the buffer that it shared.
        kept = tuple(group for group in inputs.shared if group.views.keys().isdisjoint(positions))
        laid_out = {i: inputs.in_layout(i, layout, inputs.leaves[i]) for i in positions}
        strided = replace(inputs, shared=kept).with_leaves(laid_out)
        plain = strided.with_leaves({i: x.contiguous() for i, x in laid_out.items()})
        oracle = subject.oracle(plain)
        fault = subject.compare(oracle, subject.forward(strided))
        if fault and oracle.reference.is_random:
            return by_its_own_forward(layout, positions, plain)
        if fault and subject.compare(oracle, subject.forward(plain)):
            raise NoEvidenceError("the values are to blame, not their layout")
        return fault

    def by_its_own_forward(layout: Layout, positions: list[int], plain: Inputs) -> Fault | None:
        """Random numbers are drawn in the order of memory, so a layout changes the values."""

        def call(inputs: Inputs, leaves: Sequence[Any]) -> Results:
            laid_out = [
                inputs.in_layout(i, layout, x) if i in positions else x
                for i, x in enumerate(leaves)
            ]
            return inputs.apply(subject.function, laid_out)

        if subject.contract == "surrogate" or subject.basis is Basis.REFERENCE_GRADIENT:
            raise NoEvidenceError("its gradient need not be the derivative of its forward")
        with in_implementation("backward"):
            own = Reference(own_reference(OnLeaves(call), widens=False), plain, plain.seed)
        gradients = own.answer[len(own.evaluation.outputs) :]
        return (
            contradiction(own, subject.tolerance_for(plain))
            if any(map(Tensor.any, gradients))
            else None
        )

    def of_cotangents(layout: Layout, inputs: Inputs) -> Fault | None:
        strided = map_cotangents(layout, subject.cotangents(inputs))
        oracle = subject.oracle(inputs, map_cotangents(Tensor.contiguous, strided))
        fault = subject.compare_results(oracle, subject.evaluate(inputs, strided))
        if fault and subject.compare(oracle, subject.forward(inputs)):
            raise NoEvidenceError("the values are to blame, not their layout")
        return fault

    # A module's own tensors are always dense.
    usual = subject.usual.inputs
    tensors = [i for i in usual.positions_of("plain") if isinstance(usual.leaves[i], Tensor)]
    cause = "it reads memory as if the input were contiguous"
    for name, layout in _LAYOUTS.items():
        yield Trial(f"{name} inputs", partial(of_inputs, layout, tensors), cause=cause)
    for position in tensors[:6] if len(tensors) > 1 else ():
        label = f"{subject.name_of(position)} transposed"
        yield Trial(label, partial(of_inputs, _transposed, [position]), cause=cause)
    cause = "backward reads memory as if grad_output were contiguous"
    for name, layout in (_LAYOUTS | {"from a sum": _uniform}).items():
        # torch refuses to write to repeated elements, which is loud enough.
        may_refuse = usual.may_overwrite_cotangents and layout in (_expanded, _uniform)
        run = partial(of_cotangents, layout)
        yield Trial(f"grad_output {name}", run, cause=cause, may_refuse=may_refuse)
