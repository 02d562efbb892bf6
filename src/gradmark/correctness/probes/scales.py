"""Other ranges of input: for a branch with a wrong formula, and for overflow and cancellation."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from gradmark.correctness.checker.evidence import is_accurate_in_own_dtype
from gradmark.correctness.checker.subject import ExtraTolerance, Subject
from gradmark.correctness.checker.trial import Fault, NoEvidenceError, Trial
from gradmark.correctness.oracle import Mismatch
from gradmark.tensors.inputs import Inputs
from gradmark.tensors.leaves import coarsest

_OVERFLOW = "an intermediate overflows or cancels, which the reference avoids in the same dtype"


def is_non_finite(fault: Fault) -> bool:
    what = fault.what
    if not isinstance(what, Mismatch) or what.actual is None:
        return False
    return not what.actual[what.off].isfinite().any()


def _is_in_few_elements(fault: Fault) -> bool:
    off = fault.what.off if isinstance(fault.what, Mismatch) else None
    return off is not None and float(off.double().mean()) < 0.1


def trials(subject: Subject) -> Iterator[Trial]:
    """In the most precise dtype, where rounding cannot be mistaken for a wrong formula."""
    is_double = (
        coarsest([subject.usual.inputs.coarsest_dtype, subject.usual.precision]) == torch.float64
    )

    def run(factor: float, positions: tuple[int, ...], inputs: Inputs) -> Fault | None:
        for position in positions:
            inputs = inputs.with_leaf(position, inputs.leaves[position] * factor)
        # Room for a series that is cut short, and for a guard such as 1e-12 in a denominator.
        extra = ExtraTolerance(1e-6, 1e-7, 1e-7) if is_double else ExtraTolerance(1e-3, 1e-4, 1e-4)
        if inputs.dtype.itemsize == 2:  # the rounding of a large exponent is a factor in the result
            extra = replace(extra, relative=2 * factor * torch.finfo(inputs.dtype).eps)
        fault = subject.judge(inputs, extra=extra)
        if fault and is_non_finite(fault):
            return None  # left to the stability probe
        if fault and inputs.dtype.itemsize == 2 and factor < 1 and _is_in_few_elements(fault):
            raise NoEvidenceError("values this close together round to ties on the way")
        return fault

    every = subject.usual.inputs.differentiated
    for factor in (3, 10, 0.1, 30, 0.01, 100):
        yield Trial(f"inputs times {factor:g}", partial(run, factor, every))
    for position in every[:4] if len(every) > 1 else ():
        for factor in (10, 0.1):
            label = f"{subject.name_of(position)} times {factor:g}"
            yield Trial(label, partial(run, factor, (position,)))
    for factor in (1e-3, 1e3):
        yield Trial(f"inputs times {factor:g}", partial(run, factor, every), "warning")


def stability_trials(subject: Subject) -> Iterator[Trial]:
    """In float32, or its only dtype. A gross error counts, if the reference is accurate there."""
    dtype = subject.training_dtype

    accurate = max(1e-3, 2 * torch.finfo(dtype).eps)

    def run(factor: float, shift: float, moved: tuple[int, ...], inputs: Inputs) -> Fault | None:
        for position in moved:
            values = inputs.leaves[position]
            if shift < 0 and (values >= 0).all():
                raise NoEvidenceError("an input that is never negative may have that as its domain")
            inputs = inputs.with_leaf(position, values * factor + shift)
        # A gradient that saturates keeps the rounding of its terms, which grow with the inputs.
        extra = ExtraTolerance(
            1e-2, 1e-4 * min(factor, 1), max(1e-2, 1e-4 * factor**2, 1e-5 * shift)
        )
        oracle = subject.oracle(inputs, extra=extra)
        fault = subject.compare(oracle, subject.forward(inputs))
        is_gradient = fault and isinstance(fault.what, Mismatch) and fault.what.is_gradient
        if is_gradient and shift and len(moved) > 1:
            raise NoEvidenceError("products of shifted inputs swamp the gradient of a sound op")
        if fault and (dtype.itemsize == 2 or not subject.has_oracle) and not is_non_finite(fault):
            raise NoEvidenceError("rounding may explain it, or nothing shows a better formula")
        if fault and not is_accurate_in_own_dtype(oracle.reference, subject.usual, accurate):
            raise NoEvidenceError("the reference fails in this dtype too")
        return fault and replace(fault, cause=_OVERFLOW)

    def opposed(shift: float, inputs: Inputs) -> Fault | None:
        """Every product of the two is then very negative, as a whole row of scores may be."""
        second = inputs.leaves[every[1]]
        if (second >= 0).all():
            raise NoEvidenceError("an input that is never negative may have that as its domain")
        fault = run(1, shift, every[:1], inputs.with_leaf(every[1], second - shift))
        return fault if fault and is_non_finite(fault) else None

    if not subject.usual.inputs.differentiated:
        return
    every = subject.usual.inputs.differentiated
    for factor in (30, 100, 1e3, 1e-3, 1e-6):
        label = f"inputs times {factor:g}"
        yield Trial(label, partial(run, factor, 0, every), "warning", dtype=dtype)
    for moved in dict.fromkeys([every[:1], every]):
        for shift in (100, -100, 1e3, 1e4):
            label = f"{'inputs' if moved[1:] else subject.name_of(moved[0])} plus {shift:g}"
            yield Trial(label, partial(run, 1, shift, moved), "warning", dtype=dtype)
    if len(every) > 1:
        label = f"{subject.name_of(every[0])} plus 6 and {subject.name_of(every[1])} minus 6"
        yield Trial(label, partial(opposed, 6), "warning", dtype=dtype)
