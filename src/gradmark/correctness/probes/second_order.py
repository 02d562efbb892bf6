"""Differentiating backward must be right, or else raise."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gradmark.correctness.checker.differences import contradiction
from gradmark.correctness.checker.subject import Subject
from gradmark.correctness.checker.trial import Fault, Trial, in_definition, in_implementation
from gradmark.correctness.oracle import Mismatch, Oracle
from gradmark.correctness.reference import Reference, largest
from gradmark.model.op import Function
from gradmark.tensors.inputs import Inputs, as_outputs, call_forward, pull_back

_CAUSE = (
    "backward uses values that autograd cannot follow; save inputs or outputs and compute in "
    "torch, or mark it @once_differentiable so that it refuses"
)


def backward_of(function: Function, inputs: Inputs, floating: list[int]) -> Function:
    """Backward as a function of the inputs, and then of the floating outputs' cotangents."""
    count = len(inputs.arguments)

    def backward(*arguments: Any) -> tuple[Tensor, ...]:
        outputs = as_outputs(function(*arguments[:count]))
        variables = [arguments[position] for position in inputs.differentiated]
        ends = [outputs[index] for index in floating]
        gradients = pull_back(ends, variables, arguments[count:], create_graph=True)
        pairs = zip(gradients, variables, strict=True)
        return tuple(torch.zeros_like(x) if gradient is None else gradient for gradient, x in pairs)

    return backward


def trials(subject: Subject) -> Iterator[Trial]:
    def run(inputs: Inputs) -> Fault | None:
        cotangents = subject.cotangents(inputs)
        floating = [index for index, each in enumerate(cotangents) if each is not None]
        count = len(inputs.arguments)
        extended = replace(
            inputs,
            arguments=(*inputs.arguments, *(cotangents[index] for index in floating)),
            differentiated=(*inputs.differentiated, *range(count, count + len(floating))),
        )
        backward = backward_of(subject.function, inputs, floating)
        with in_implementation("a second backward"):
            # once_differentiable raises only where every leaf's gradient is asked for.
            outputs = call_forward(backward, extended).outputs
            if connected := [output.sum() for output in outputs if output.requires_grad]:
                torch.autograd.backward(connected)
        fault = None
        if subject.has_oracle:
            with in_definition("the reference"):
                oracle = backward_of(subject.reference, inputs, floating)
                reference = Reference(oracle, extended, inputs.seed)
            allowances = [1e-5 * max(map(largest, reference.answer))] * len(reference.answer)
            with in_implementation("a second backward"):
                agreement = Oracle(reference, subject.contract, allowances).judge(backward)
            if not (mismatches := [each for each in agreement.mismatches if each.is_gradient]):
                return None
            fault = Fault(mismatches[0], extended)
        if inputs.dtype == torch.float64 and inputs.device.type == "cpu":
            # The reference's second derivative is unchecked, so finite differences decide.
            with in_implementation("a second backward"):
                own = contradiction(Reference(backward, extended, inputs.seed))
            fault = own and (fault or own)
        if fault is None or not isinstance(fault.what, Mismatch):
            return None
        position = fault.what.position
        name = subject.name_of(position) if position < count else "grad_output"
        what = f"the derivative of backward with respect to {name} {fault.what.description}"
        return Fault(what, inputs, cotangents)

    yield Trial("create_graph=True", run, "warning", _CAUSE, may_refuse=True)
