"""Whether a reference's backward is the derivative of its forward."""

from dataclasses import replace

from gradmark.correctness.checker.differences import contradiction
from gradmark.correctness.checker.trial import Fault
from gradmark.correctness.oracle import Mismatch
from gradmark.correctness.randomness import draws_of
from gradmark.correctness.reference import Reference

UNSOUND_REFERENCE = (
    "the reference's backward is not its derivative, so it can vouch for no implementation; "
    'if that is on purpose, as with an embedding\'s padding_idx, say gradient="surrogate"'
)


def own_contradiction(reference: Reference, tolerance: float = 0.0) -> Fault | None:
    fault = contradiction(reference, tolerance)
    if fault is None or not isinstance(fault.what, Mismatch):
        return None
    # torch.normal, say, draws a sample that has no gradient by definition.
    gradients = reference.answer[len(reference.evaluation.outputs) :]
    is_zero = not gradients[reference.inputs.differentiated.index(fault.what.position)].any()
    if is_zero and draws_of(reference.function, reference.wide):
        return None
    return replace(fault, what=f"in the reference {fault.what}")
