"""Finite differences with an estimate of their own error, which report nothing at a kink."""

import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from gradmark.correctness.checker.precision import single_precision_part
from gradmark.correctness.checker.trial import Fault
from gradmark.correctness.checker.wide_differences import (
    weighted_outputs,
    wide_contradiction,
    wide_power,
)
from gradmark.correctness.fine.slope import LEAST
from gradmark.correctness.oracle import Mismatch, distinct
from gradmark.correctness.reference import Reference, finite_or_zero, largest, nudge_keeping_ties
from gradmark.tensors.calls import call_forward

_FINE_STEPS = (1e-5, 1e-6, 1e-7, 1e-8, 1e-9)
_COARSE_STEPS = (1e-2, 3e-3, 1e-3, 3e-4, 1e-4)
_MARGIN = 8  # times a slope's own uncertainty
_MAX_ELEMENTS = 64  # differenced one by one, to show where a gradient is off


@dataclass(frozen=True)
class _Slope:
    value: float
    uncertainty: float

    def rules_out(self, claimed: float, size: float) -> bool:
        allowed = _MARGIN * self.uncertainty + 1e-7 * max(size, abs(self.value))
        return math.isfinite(allowed) and not abs(claimed - self.value) <= allowed


def contradiction(reference: Reference, tolerance: float = 0.0) -> Fault | None:
    """Compares a function's gradient with the finite differences of its own values."""
    if reference.inputs.is_inference:
        return None
    is_coarse = reference.precision.itemsize <= 2
    needs_wide_steps = reference.precision != torch.float64 or reference.is_random
    if needs_wide_steps and (fault := wide_contradiction(reference, tolerance)):
        return fault
    return None if is_coarse else _contradiction(reference, reference.precision, tolerance)


def power_of_differences(reference: Reference, tolerance: float) -> float | None:
    """For a random function, or one in half precision: what `contradiction` would have found."""
    generator, powers = torch.Generator().manual_seed(reference.seed), []
    for index, gradient in enumerate(reference.answer[len(reference.evaluation.outputs) :]):
        if not largest(gradient):
            continue
        powers.append(min(wide_power(reference, index, tolerance), 1.0))
        if reference.precision.itemsize > 2:
            line = _Line(reference, [index], reference.precision == torch.float64, tolerance)
            powers[-1] = min(powers[-1], line.power(line.random_direction(generator)))
    return max(powers, default=None)


def _contradiction(reference: Reference, precision: torch.dtype, tolerance: float) -> Fault | None:
    generator = torch.Generator().manual_seed(reference.seed)
    every = list(range(len(reference.wide.variables)))
    # Last, all together, which keeps the ties between one input and another.
    for moved in [[index] for index in every] + ([every] if len(every) > 1 else []):
        line = _Line(reference, moved, precision == torch.float64, tolerance)
        values = line.values
        for keeps_ties in (False, True):
            first, second = (
                finite_or_zero(
                    nudge_keeping_ties(values * math.pi, 1, reference.seed + seed) / math.pi
                    - values
                )
                if keeps_ties
                else line.random_direction(generator)
                for seed in (1, 2)
            )
            if line.is_contradicted(first, second):
                if line.is_fine and single_precision_part(reference) is not None:
                    return _contradiction(reference, torch.float32, tolerance)
                text = line.describe(first)
                if len(moved) > 1:
                    text = f"together with the others {text}"
                position = reference.inputs.differentiated[moved[0]]
                mismatch = Mismatch(True, position, reference.inputs.name_of(position), text)
                return Fault(mismatch, reference.inputs, reference.cotangents)
    return None


class _Line:
    """⟨cotangent, outputs⟩ as some of the variables move, taken as one flat vector."""

    def __init__(
        self, reference: Reference, moved: list[int], is_fine: bool, tolerance: float
    ) -> None:
        self._tolerance = tolerance
        self.is_fine = is_fine
        self._reference = reference
        self._positions = [reference.inputs.differentiated[index] for index in moved]
        self._variables = [reference.wide.variables[index] for index in moved]
        self.values = torch.cat([variable.reshape(-1) for variable in self._variables])
        self._reach = torch.where(self.values == 0, largest(self.values) or 1, self.values.abs())
        gradients = reference.answer[len(reference.evaluation.outputs) :]
        self._gradient = torch.cat([gradients[index] for index in moved])
        self._centre = weighted_outputs(reference, reference.evaluation.outputs)

    def random_direction(self, generator: torch.Generator) -> Tensor:
        uniform = torch.rand(len(self.values), generator=generator).double()
        return finite_or_zero(self._reach * (2 * uniform - 1))

    def power(self, direction: Tensor) -> float:
        claimed, size = self._claim(direction)
        gap = _MARGIN * self._slope(direction).uncertainty + 4 * self._tolerance * size
        return max(gap / abs(claimed), LEAST) if claimed else math.inf

    def is_contradicted(self, direction: Tensor, other: Tensor) -> bool:
        claimed, size = self._claim(direction)
        slope = self._slope(direction)
        if (
            not slope.rules_out(claimed, size)
            or abs(claimed - slope.value) < 4 * self._tolerance * size
        ):
            return False
        # At a median's tie both sides agree, and yet slopes do not add up as a derivative's do.
        second, both = self._slope(other), self._slope(direction + other)
        surplus = abs(both.value - slope.value - second.value)
        return _MARGIN * surplus < abs(claimed - slope.value) or math.isnan(claimed)

    def describe(self, direction: Tensor) -> str:
        count = len(self.values) if len(self._variables) == 1 else 0
        chosen = torch.linspace(0, count - 1, min(count, _MAX_ELEMENTS)).round().long().tolist()
        off = []
        for element in chosen:
            step = torch.zeros(count, dtype=torch.float64)
            step[element] = length = float(self._reach[element])
            slope, (claimed, size) = self._slope(step), self._claim(step)
            if slope.rules_out(claimed, size):
                off.append(
                    (abs(claimed - slope.value), element, claimed / length, slope.value / length)
                )
        if not off:
            got, wanted = distinct(self._claim(direction)[0], self._slope(direction).value)
            return f"gives the slope {got} in one direction, and finite differences give {wanted}"
        _, element, claimed, true = max(off)
        place = [
            int(each)
            for each in torch.unravel_index(torch.tensor(element), self._variables[0].shape or (1,))
        ]
        got, wanted = distinct(claimed, true)
        return (
            f"differs from finite differences in {len(off)} of {len(chosen)} elements tried: "
            f"at {place} expected {wanted}, got {got}"
        )

    def _claim(self, direction: Tensor) -> tuple[float, float]:
        terms = self._gradient * direction
        return float(terms.sum()), float(terms.norm())

    def _slope(self, direction: Tensor) -> _Slope:
        """The step with the least error. Stops at once where a step confirms the gradient."""
        claimed, size = self._claim(direction)
        epsilon = torch.finfo(torch.float64 if self.is_fine else torch.float32).eps
        rounding = epsilon * float(self._centre.norm() + size)
        slopes = []
        for step in _FINE_STEPS if self.is_fine else _COARSE_STEPS:
            above, below = (self._at(sign * step * direction) - self._centre for sign in (1, -1))
            value = float((above - below).sum()) / (2 * step)
            if abs(value - claimed) <= 1e-7 * size:
                return _Slope(value, 1e-7 * size)
            bend = float((above + below).abs().sum()) / (2 * step)  # stays large at a kink
            slopes.append(_Slope(value, bend + rounding / step))
        checked = [
            _Slope(slope.value, slope.uncertainty + abs(slope.value - finer.value))
            for slope, finer in itertools.pairwise(slopes)
            if math.isfinite(slope.value + finer.value)
        ]
        return min(checked, key=lambda slope: slope.uncertainty, default=_Slope(0, math.inf))

    def _at(self, step: Tensor) -> Tensor:
        moved = self._reference.wide
        parts = (self.values + step).split([variable.numel() for variable in self._variables])
        for position, part, variable in zip(self._positions, parts, self._variables, strict=True):
            moved = moved.with_leaf(position, part.view(variable.shape))
        try:
            return weighted_outputs(
                self._reference, call_forward(self._reference.function, moved).outputs
            )
        except Exception:
            return torch.full_like(self._centre, math.nan)
