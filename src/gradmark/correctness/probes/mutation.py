"""Nothing that the caller holds may change: inputs, outputs, cotangents, or what was saved."""

from collections.abc import Iterator

from gradmark.correctness.checker.subject import Subject
from gradmark.correctness.checker.trial import (
    Fault,
    NoEvidenceError,
    RaisedError,
    Trial,
    in_implementation,
)
from gradmark.correctness.overwrites import finish_watched, left_differently
from gradmark.tensors.inputs import Inputs
from gradmark.tensors.leaves import have_equal_values, is_floating


def trials(subject: Subject) -> Iterator[Trial]:
    def snapshots(inputs: Inputs) -> Fault | None:
        cotangents, call = subject.cotangents(inputs), subject.forward(inputs)
        with in_implementation("backward"):
            _, overwritten = finish_watched(call, cotangents)
        return Fault(overwritten, inputs) if overwritten else None

    def side_effects(inputs: Inputs) -> Fault | None:
        reference, call = subject.oracle(inputs).reference, subject.forward(inputs)
        difference = left_differently(reference, call, subject.tolerance_for(inputs))
        return Fault(difference, inputs) if difference else None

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
    if subject.has_oracle and (subject.overwritten or subject.usual.inputs.positions_of("buffer")):
        cause = (
            "a cache, a residual or running statistics are updated in another way, or not at all; "
            'if no caller reads them, say so with waive={"mutation": ...}'
        )
        yield Trial("", side_effects, "warning", cause)
    cause = "backward overwrites what forward saved"
    yield Trial("backward run twice", twice, cause=cause, may_refuse=True)
