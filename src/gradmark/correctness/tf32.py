"""Judges a float32 case on a card, whose products may have been rounded to TF32."""

from collections.abc import Callable
from dataclasses import replace

from gradmark.model.findings import CaseCheck
from gradmark.model.op import Implementation
from gradmark.model.records import Status
from gradmark.tensors.observations import Observation
from gradmark.tensors.tf32 import is_tf32_allowed, tf32

SHARE = 4 * 2.0**-10  # as for float16, which has as many bits
_FLOAT32_ERROR = 2e-5
_SWITCHED = "it uses TF32, so it was held to 0.4%, and to float32 with TF32 switched off"
_UNSWITCHED = (
    "it is within 0.4%, as with TF32 products that torch's switches do not reach, such as "
    "Triton's tl.dot; if that is meant, say so with tolerance="
)


def judge_with_tf32(
    judge: Callable[[Observation, Implementation], CaseCheck],
    observe: Callable[[], Observation],
    flops: Callable[[], int | None],
    seen: Observation,
    declared: Implementation,
) -> CaseCheck:
    """`seen` was made with torch's switches as they stand. The reference never meets them."""
    share = max(SHARE, declared.tolerance.get("float32", 0))
    lenient = replace(declared, tolerance={**declared.tolerance, "float32": share})
    was_allowed = is_tf32_allowed()
    seen = seen.copy()
    with tf32(is_allowed=False):
        precise = observe() if was_allowed else seen
        is_same = precise.checksum == seen.checksum
        strict = judge(seen if is_same else precise, declared)
        is_excusable = strict.status is Status.WRONG and flops()
        if not is_excusable and (is_same or not strict.status.is_correct):
            return strict
        timed = judge(seen, lenient)
    if not timed.status.is_correct:
        return timed
    if is_excusable:
        return replace(timed, uses_tf32=True).noting(_UNSWITCHED, Status.SUSPECT)
    if max(timed.value_error or 0, timed.grad_error or 0) <= _FLOAT32_ERROR:
        return strict  # only the order of its sums has changed
    found = replace(strict, value_error=timed.value_error, grad_error=timed.grad_error)
    return replace(found, uses_tf32=True).noting(_SWITCHED)
