"""Differentiating backward must be right, or else raise."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from gradmark.correctness.checker.differences import contradiction
from gradmark.correctness.checker.subject import Subject
from gradmark.correctness.checker.trial import Fault, Trial, in_definition, in_implementation
from gradmark.correctness.oracle import Mismatch, Oracle
from gradmark.correctness.randomness import draw_alike
from gradmark.correctness.reference import Reference, largest
from gradmark.tensors.calls import call_forward, pull_back
from gradmark.tensors.inputs import Callee, Inputs, OnLeaves
from gradmark.tensors.results import Results

_CAUSE = (
    "backward uses values that autograd cannot follow; save inputs or outputs and compute in "
    "torch, or mark it @once_differentiable so that it refuses"
)


def backward_of(function: Callee, inputs: Inputs, floating: list[int]) -> OnLeaves:
    """Backward as a function of the inputs, and then of the floating outputs' cotangents."""
    count = len(inputs.leaves)

    def backward(extended: Inputs, leaves: Sequence[Any]) -> Results:
        outputs = extended.apply(function, leaves[:count]).tensors
        variables = [leaves[position] for position in inputs.differentiated]
        ends = [outputs[index] for index in floating]
        # Copies, since backward may be allowed to overwrite them.
        seeds = tuple(
            seed.to(end.dtype, copy=True) for seed, end in zip(leaves[count:], ends, strict=True)
        )
        gradients = pull_back(ends, variables, seeds, create_graph=True)
        pairs = zip(gradients, variables, strict=True)
        dense = tuple(torch.zeros_like(x) if g is None else g.to_dense() for g, x in pairs)
        return Results(dense, tuple(f"gradient {index}" for index in range(len(dense))))

    return OnLeaves(backward)


def trials(subject: Subject) -> Iterator[Trial]:
    def run(inputs: Inputs) -> Fault | None:
        if not inputs.differentiated:
            return None
        first_order = subject.oracle(inputs).reference
        cotangents, tolerance = first_order.cotangents, 10 * subject.tolerance_for(inputs)
        floating = [index for index, each in enumerate(cotangents) if each is not None]
        extended = inputs.with_more_variables(
            "grad_output", [g for g in cotangents if g is not None]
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
            allowances = [max(1e-5, tolerance) * max(map(largest, reference.answer))] * len(
                reference.answer
            )
            with in_implementation("a second backward"):
                agreement = Oracle(reference, subject.contract, allowances).judge(backward)
            if not (mismatches := [each for each in agreement.mismatches if each.is_gradient]):
                return None
            fault = Fault(mismatches[0], extended)
        if fault and first_order.is_random:
            with in_implementation("forward"):
                fault = fault if draw_alike(subject.function, first_order) else None
        if inputs.dtype == torch.float64 and inputs.device.type == "cpu":
            # The reference's second derivative is unchecked, so finite differences decide.
            with in_implementation("a second backward"):
                own = contradiction(Reference(backward, extended, inputs.seed), tolerance)
            fault = own and (fault or own)
        if fault is None or not isinstance(fault.what, Mismatch):
            return None
        what = (
            f"the derivative of backward with respect to {fault.what.name} {fault.what.description}"
        )
        return Fault(what, inputs, cotangents)

    yield Trial("create_graph=True", run, "warning", _CAUSE, may_refuse=True)
