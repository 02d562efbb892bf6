"""Names the likely cause of a wrong result, from its pattern and a few more calls."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from gradmark.correctness.checker.subject import Subject
from gradmark.correctness.checker.trial import Fault, NoEvidenceError, RaisedError
from gradmark.correctness.oracle import Mismatch
from gradmark.correctness.randomness import Basis
from gradmark.correctness.reference import flatten, largest
from gradmark.tensors.calls import map_cotangents
from gradmark.tensors.leaves import coarsest


@dataclass(frozen=True)
class _Clues:
    subject: Subject
    fault: Fault
    mismatch: Mismatch

    @property
    def rounding(self) -> float:
        """The share of its size by which two right results may differ."""
        dtype = coarsest([self.fault.inputs.coarsest_dtype, self.mismatch.dtype])
        return max(1e-4, 4 * torch.finfo(dtype).eps)

    def again(self, change: Callable[[Tensor], Tensor] = torch.clone) -> Tensor:
        """The tensor at fault, from another call with changed cotangents."""
        inputs = self.fault.inputs
        evaluation = self.subject.evaluate(inputs, map_cotangents(change, self.fault.cotangents))
        return flatten(evaluation, inputs)[self.mismatch.index_in(evaluation, inputs)]


def diagnose(subject: Subject, fault: Fault) -> str | None:
    if not isinstance(fault.what, Mismatch):
        return None
    if not fault.cotangents:
        return "forward casts, moves or reshapes its result"
    if subject.basis is Basis.OWN_FORWARD and fault.what.is_gradient:
        return "backward does not use the random numbers that forward drew, or has a wrong formula"
    clues = _Clues(subject, fault, fault.what)
    for suspect in (
        _unrepeatable,
        _not_finite,
        _cotangent_misused,
        _from_the_values,
        _from_the_places,
    ):
        try:
            if cause := suspect(clues):
                return cause
        except (NoEvidenceError, RaisedError):
            continue
    cause = f"a wrong formula in {'backward' if fault.what.is_gradient else 'forward'}"
    is_small = 0 < max(map(largest, fault.inputs.variables), default=0) < 0.1
    if is_small:
        cause += "; at inputs this small, perhaps a missing or misplaced epsilon"
    return cause


def _are_close(first: Tensor, second: Tensor, share: float) -> bool:
    return torch.allclose(first, second, 0, share * largest(second), equal_nan=True)


def _unrepeatable(clues: _Clues) -> str | None:
    actual = clues.mismatch.actual
    first = clues.again() if actual is None else actual.reshape(-1)
    if not all(_are_close(clues.again(), first, clues.rounding) for _ in range(2)):
        return "the result changes from call to call: uninitialised memory, a race or kept state"
    return None


def _not_finite(clues: _Clues) -> str | None:
    actual, expected = clues.mismatch.actual, clues.mismatch.expected
    if actual is None or expected is None or actual[expected.isfinite()].isfinite().all():
        return None
    return "an overflow, a 0/0 or a 0 · inf on the way"


def _cotangent_misused(clues: _Clues) -> str | None:
    if not clues.mismatch.is_gradient:
        return None
    gradient, scaled = clues.again(), clues.again(lambda g: -3 * g)
    if not gradient.any():
        return "backward returns nothing for this input, or the graph is cut by a detach"
    if _are_close(scaled, gradient, clues.rounding):
        return "backward does not depend on grad_output"
    # A gradient that has cancelled to rounding noise is not linear either, and that says nothing.
    is_noise = clues.mismatch.expected is not None and largest(gradient) < 1e-6 * largest(
        clues.mismatch.expected
    )
    is_linear = is_noise or _are_close(scaled, -3 * gradient, clues.rounding)
    if clues.subject.contract != "surrogate" and not is_linear:
        return "backward is not linear in grad_output, as if it took abs or clipped"
    uniform = map_cotangents(torch.ones_like, clues.fault.cotangents)
    inputs = clues.fault.inputs
    is_rare = clues.mismatch.off is not None and clues.mismatch.off.double().mean() < 0.01
    if is_rare or inputs.structure.leaves[clues.mismatch.position].is_complex:
        return None  # a uniform cotangent can hide a tie, or a missing conjugate, too
    if clues.again(torch.ones_like).any() and not clues.subject.judge(inputs, uniform):
        return "backward is right only for a uniform grad_output, which it reduces or misroutes"
    return None


def _from_the_values(clues: _Clues) -> str | None:
    actual, expected = clues.mismatch.actual, clues.mismatch.expected
    if actual is None or expected is None:
        return None
    factor = float((actual * expected).sum() / (expected * expected).sum())
    miss = largest(actual - expected)
    if clues.mismatch.dtype == torch.float64 and miss < 1e-6 * largest(expected):
        return (
            "a step or a constant is only as precise as float32; if it is not meant for float64, "
            "list its dtypes"
        )
    is_a_multiple = actual.numel() > 1 and largest(actual - factor * expected) < 1e-3 * miss
    if is_a_multiple and 1e-6 < abs(factor) < 1e6:  # beyond that, terms have cancelled
        return f"it is {factor:.6g} times the true one: a wrong constant or sign"
    if _are_close(actual.flatten().sort().values, expected.flatten().sort().values, 1e-6):
        return "the right values are in the wrong places: two axes or indices are mixed up"
    return None


def _from_the_places(clues: _Clues) -> str | None:
    off = clues.mismatch.off
    if off is None or off.all() or off.numel() < 8:
        return None
    for dim, size in enumerate(off.shape):
        first = int(off.nonzero()[:, dim].min())
        if first and off.narrow(dim, first, size - first).double().mean() > 0.9:
            return f"only indices from {first} in dimension {dim} are off: a tail block or a limit"
    first = int(off.flatten().nonzero().min())
    if first >= off.numel() // 4 and off.flatten()[first:].double().mean() > 0.9:
        return f"only the last {off.numel() - first:,} elements are off: a tail block or a limit"
    inputs = clues.fault.inputs
    for position, values in zip(inputs.differentiated, inputs.variables, strict=True):
        for name, seen in (("{}", values), ("|{}|", values.abs())):
            if values.shape != off.shape:
                break
            low, high = float(seen[off].min()), float(seen[off].max())
            is_within = (seen >= low) & (seen <= high)
            if off[is_within].double().mean() > 0.9 and is_within.double().mean() < 0.95:
                name = name.format(inputs.name_of(position))
                return f"one branch is wrong: it is off where {name} is {low:.3g} to {high:.3g}"
    return None
