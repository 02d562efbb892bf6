"""Nothing that the caller holds may change: inputs, outputs, cotangents, or what was saved."""

from collections.abc import Iterator

import torch

from gradmark.correctness.checker.subject import Subject
from gradmark.correctness.checker.trial import (
    Fault,
    NoEvidenceError,
    RaisedError,
    Trial,
    in_implementation,
)
from gradmark.correctness.overwrites import finish_watched
from gradmark.correctness.reference import largest
from gradmark.tensors.inputs import Inputs
from gradmark.tensors.leaves import coarsest, have_equal_values, is_floating


def trials(subject: Subject) -> Iterator[Trial]:
    def snapshots(inputs: Inputs) -> Fault | None:
        cotangents, call = subject.cotangents(inputs), subject.forward(inputs)
        with in_implementation("backward"):
            _, overwritten = finish_watched(call, cotangents)
        return Fault(overwritten, inputs) if overwritten else None

    def buffers(inputs: Inputs) -> Fault | None:
        reference, call = subject.oracle(inputs).reference, subject.forward(inputs)
        for position in inputs.positions_of("buffer"):
            before = inputs.leaves[position]
            # A counter of batches is bookkeeping, which a functional form leaves out.
            if not before.is_floating_point() or reference.is_random:
                continue
            expected = reference.final_leaves.get(position, before).double()
            actual = call.leaves[position].cpu().double()
            rounding = (
                4
                * torch.finfo(coarsest([before.dtype, reference.precision])).eps
                * largest(expected)
            )
            # Of the update, which may have come from half-precision activations.
            share = max(
                1e-3, 4 * torch.finfo(inputs.coarsest_dtype).eps, subject.tolerance_for(inputs)
            )
            if actual.shape != expected.shape or largest(
                actual - expected
            ) > rounding + share * largest(expected - before):
                name = inputs.name_of(position)
                return Fault(f"forward leaves other values in {name} than the reference", inputs)
        return None

    def twice(inputs: Inputs) -> Fault | None:
        oracle, call = subject.oracle(inputs), subject.forward(inputs)
        before = {i: call.leaves[i].clone() for i in inputs.writable if is_floating(call.leaves[i])}
        with in_implementation("backward"):
            call.finish(oracle.reference.cotangents, retain_graph=True)
        if not all(have_equal_values(old, call.leaves[i]) for i, old in before.items()):
            raise NoEvidenceError("backward works in an input, as it is allowed to")
        try:
            return subject.compare(oracle, call)
        except RaisedError as raised:
            if "modified by an inplace operation" not in str(raised.error):
                raise
            return Fault("the second raises, because a saved tensor has changed", inputs)

    yield Trial("", snapshots, cause="an in-place operation on a tensor that it does not own")
    if subject.has_oracle and subject.usual.inputs.positions_of("buffer"):
        yield Trial(
            "", buffers, "warning", "running statistics are updated in another way, or not at all"
        )
    cause = "backward overwrites what forward saved"
    yield Trial("backward run twice", twice, cause=cause, may_refuse=True)
