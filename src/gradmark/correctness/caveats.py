"""What a check cannot cover, in the same words for `run` and for `check`."""

from collections.abc import Sequence

from torch import Tensor

from gradmark.correctness.randomness import NO_DRAWS, Basis, ignores_the_seed
from gradmark.correctness.reference import Reference
from gradmark.model.findings import Finding, not_checked
from gradmark.model.records import Status
from gradmark.model.shapes import shape_text
from gradmark.tensors.calls import Call
from gradmark.tensors.inputs import Callee

MAX_POWER = 0.05  # a check that would miss a scale error of this size has not judged the result


def caveats_of(
    function: Callee, call: Call, reference: Reference, basis: Basis, power: float | None
) -> list[Finding]:
    """`reference` is the op's own, whatever the basis."""
    unchecked = [*reference.inputs.unchecked, *reference.results.unchecked]
    if basis.value and ignores_the_seed(function, reference):
        unchecked.append(NO_DRAWS)
    status = Status.OK if basis.can_judge else Status.SUSPECT
    of_basis = [Finding("agreement", status, basis.value, is_caveat=True)] if basis.value else []
    return [*of_basis, *caveats_from(unchecked, call.captured(), power)]


def caveats_from(
    unchecked: Sequence[str], captured: Sequence[Tensor], power: float | None
) -> list[Finding]:
    found = [
        (Status.SUSPECT, not_checked(unchecked)),
        (Status.SUSPECT, _too_weak(power)),
        (Status.OK, _captured(captured)),
    ]
    return [Finding("agreement", status, text, is_caveat=True) for status, text in found if text]


def _too_weak(power: float | None) -> str | None:
    if power is None or power <= MAX_POWER:
        return None
    size = f"under {power:.0%}" if power < 1 else "of any size"
    return f"could not judge: rounding would hide a scale error {size} on these inputs"


def _captured(tensors: Sequence[Tensor]) -> str | None:
    shapes = sorted(shape_text(tuple(each.shape)) or "a scalar" for each in tensors)
    if not shapes:
        return None
    listed = ", ".join(shapes[:4]) + (", ..." if shapes[4:] else "")
    return (
        f"the gradients of tensors that it holds itself ({listed}) were not checked; "
        "give them, or their module, among the inputs"
    )
