"""Judges an implementation that is called in some way that should change nothing."""

from collections.abc import Callable

from gradmark.correctness.checker.subject import Subject
from gradmark.correctness.checker.trial import Fault, NoEvidenceError
from gradmark.correctness.reference import Reference, flatten, largest
from gradmark.tensors.calls import call_forward
from gradmark.tensors.inputs import Callee, Inputs

Wrapper = Callable[[Callee], Callee]


def judge_wrapped(subject: Subject, wrap: Wrapper, inputs: Inputs) -> Fault | None:
    """There is no evidence where the reference, called in that way, changes too."""
    oracle = subject.oracle(inputs)
    fault = subject.compare(oracle, subject.through(wrap(subject.function)).forward(inputs))
    if fault and subject.has_oracle and _changes(oracle.reference, wrap):
        raise NoEvidenceError("the reference changes too")
    return fault


def _changes(reference: Reference, wrap: Wrapper) -> bool:
    try:
        call = call_forward(wrap(reference.function), reference.wide)
        answer = flatten(call.finish(reference.cotangents), reference.wide)
    except Exception:
        return False  # it refuses, which the implementation could have done too
    pairs = zip(answer, reference.answer, strict=True)
    return any(largest(new - old) > 1e-3 * largest(old) for new, old in pairs)
