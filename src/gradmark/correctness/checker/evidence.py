"""Tells when the reference is too unreliable on a derived input to accuse an implementation."""

import itertools
from contextlib import suppress

import torch
from torch import Tensor

from gradmark.correctness.checker.trial import NoEvidenceError
from gradmark.correctness.oracle import Mismatch
from gradmark.correctness.reference import Reference, flatten, largest, nudge_keeping_ties
from gradmark.tensors.calls import call_forward, map_cotangents
from gradmark.tensors.inputs import Callee
from gradmark.tensors.leaves import coarsest


def require_finite(reference: Reference, usual: Reference) -> None:
    """An op whose own inputs give an infinity somewhere is judged on its other elements."""
    if reference.is_uninformative:
        raise NoEvidenceError("the reference's gradient is not finite")
    limit = torch.finfo(reference.inputs.dtype).max
    if not _is_within(reference.answer, limit) and _is_within(usual.answer, limit):
        raise NoEvidenceError("the reference is not finite")


def is_unstable(reference: Reference, mismatch: Mismatch) -> bool:
    """Whether a few roundings of the input move the reference as far as the disagreement."""
    if mismatch.off is None or mismatch.actual is None or mismatch.expected is None:
        return False
    index = mismatch.index_in(reference.evaluation, reference.inputs)
    own = mismatch.dtype if mismatch.dtype.is_floating_point else reference.inputs.dtype
    size = 4 * torch.finfo(coarsest([own, reference.precision])).eps
    moved = torch.zeros_like(reference.answer[index])
    for seed in range(3):
        nudged = reference.wide.map_variables(lambda x, s=seed: nudge_keeping_ties(x, size, s))  # type: ignore[misc]
        if answer := reference.at(nudged):
            moved = torch.fmax(moved, (answer[index] - reference.answer[index]).abs())
    error = (mismatch.actual - mismatch.expected).abs()[mismatch.off]
    return float((4 * moved[mismatch.off.reshape(-1)] >= error).double().mean()) > 0.75


def is_accurate_in_own_dtype(reference: Reference, usual: Reference, share: float) -> bool:
    """Whether the reference is right to this share in the case's dtype, if it runs in that."""
    if reference.narrow is None:
        return True
    narrow = flatten(reference.narrow, reference.inputs)
    return all(
        ((rounded - true).abs() <= share * (max(largest(true), largest(there)) or 1))[
            true.isfinite()
        ].all()
        for rounded, true, there in zip(narrow, reference.answer, usual.answer, strict=False)
    )


def is_at_a_pole(reference: Reference, usual: Reference) -> bool:
    """Whether the answer is huge and mostly rounding, as for a matrix that ties made singular."""
    pairs = zip(reference.answer, usual.answer, strict=False)
    return any(largest(here) > 1e6 * (largest(there) or 1) for here, there in pairs)


def is_singular(reference: Reference, usual: Reference) -> bool:
    """Whether moving values onto each other has put the op at a pole or a jump."""
    if is_at_a_pole(reference, usual):
        return True
    generator = torch.Generator().manual_seed(reference.seed)

    size = 1e-12 if reference.precision == torch.float64 else 1e-6

    def shaken(values: Tensor) -> Tensor:
        noise = torch.randn(values.shape, generator=generator, dtype=values.dtype)
        return values + size * (largest(values) or 1) * noise

    for _ in range(3):
        answer = reference.at(reference.wide.map_floating(shaken)) or reference.answer
        for index, output in enumerate(reference.evaluation.outputs):
            scale = max(largest(output.double()), largest(usual.answer[index]))
            jump = largest(answer[index] - reference.answer[index])
            if output.is_floating_point() and jump > 1e-4 * scale:
                return True
    return False


def _is_within(tensors: list[Tensor], limit: float) -> bool:
    return all(not each.numel() or float(each.abs().max()) <= limit for each in tensors)


def is_cancellation(function: Callee, reference: Reference, mismatch: Mismatch) -> bool:
    """Whether an error in half precision is the rounding of large terms that nearly cancel.

    That points another way when the inputs move a little, and a fault does not.
    """
    if mismatch.off is None or mismatch.actual is None or mismatch.expected is None:
        return False
    index, off = mismatch.index_in(reference.evaluation, reference.inputs), mismatch.off.reshape(-1)
    first = (mismatch.actual - mismatch.expected).reshape(-1)[off]

    def share_that_recurs(size: float, seed: int) -> float:
        def nudge(values: Tensor) -> Tensor:
            return nudge_keeping_ties(values, size, seed).to(values.dtype)

        inputs = reference.inputs.map_variables(nudge)
        cotangents = map_cotangents(nudge, reference.cotangents)
        expected = reference.at(reference.like_wide(inputs), cotangents)
        with suppress(Exception):
            actual = flatten(call_forward(function, inputs).finish(cotangents), inputs)
            error = (actual[index] - (expected or [])[index])[off]
            return float((error @ first / (first @ first)).nan_to_num(1.0))
        return 1.0

    if not first.isfinite().all() or abs(share_that_recurs(0, 0) - 1) > 0.01:
        return False  # an overflow, or a result that changes from call to call
    misses = (seed for seed in range(8) if share_that_recurs(0.04, seed) < 1 / 3)
    return len([*itertools.islice(misses, 2)]) == 2
