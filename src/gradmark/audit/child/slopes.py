"""What a forward does under small changes, where plain finite differences would mislead.

A rounding is flat, a gradient reversal is the identity, and a bisection is a fine staircase.
"""

import itertools
import math

import torch
from torch import Tensor

from gradmark.correctness.checker.wide_differences import weighted_outputs
from gradmark.correctness.oracle import distinct
from gradmark.correctness.reference import Reference, finite_or_zero
from gradmark.tensors.calls import call_forward, map_cotangents
from gradmark.tensors.leaves import have_equal_values

_STEP = 1e-3  # of a tensor's size: far below an 8-bit grid, and far above a solver's tolerance
_TRIED = 24  # elements, each moved alone
_MAX_MOVING = 4  # of those. A quantiser's largest elements set its scale, and some cross a step
_WIDE_STEPS = (1e-1, 3e-2, 1e-2, 3e-3, 1e-3, 3e-4, 1e-4, 3e-5, 1e-5)


class Slopes:
    """With respect to one differentiated input."""

    def __init__(self, reference: Reference, index: int) -> None:
        self._reference, self._position = reference, reference.inputs.differentiated[index]
        self._name = reference.inputs.name_of(self._position)
        self._values = reference.wide.variables[index].double()
        self._slot = len(reference.evaluation.outputs) + index
        self.gradient = finite_or_zero(reference.answer[self._slot]).view(self._values.shape)
        self._centre = weighted_outputs(reference, reference.evaluation.outputs)
        self._epsilon = torch.finfo(reference.precision).eps
        self._size = float(finite_or_zero(self._values).square().mean().sqrt().nan_to_num()) or 1
        self._generator = torch.Generator().manual_seed(reference.seed)

    def evidence_of_a_surrogate(self) -> str | None:
        """Why the gradient cannot have been meant as the derivative, if it cannot."""
        outputs = self._reference.evaluation.outputs
        same = (i for i, x in enumerate(outputs) if have_equal_values(x.double(), self._values))
        if (output := next(same, None)) is not None and self._values.any():
            return self._evidence_of_identity(output)
        if not self.gradient.any():
            return None
        return self._evidence_of_flatness() or self._evidence_of_straight_through()

    def is_a_staircase(self) -> bool:
        """Whether the results follow a small change in one way, and a tiny one in another."""
        direction = self._reach() * self._random_numbers()
        tiny, small = (self._change(step * direction) / step for step in (1e-10, _STEP))
        is_exact = self._reference.precision == torch.float64
        return is_exact and bool((tiny - small).norm() > 0.3 * small.norm())

    def is_matched_by_wide_steps(self) -> bool:
        """Whether two steps in a row confirm the gradient, along each of three directions."""
        for _ in range(3):
            direction = self._reach() * self._random_numbers()
            terms = self.gradient * direction
            errors = (abs(self._slope(direction, x) - float(terms.sum())) for x in _WIDE_STEPS)
            allowed = 3e-3 * float(terms.norm())
            if not any(a <= allowed and b <= allowed for a, b in itertools.pairwise(errors)):
                return False
        return True

    def contradiction_by_wide_steps(self) -> str | None:
        """Three steps in a row must give one slope, with no sign of a kink."""
        # Tied values stay put: at a median's tie both sides agree on a slope that is no derivative.
        _, kinds, counts = self._values.unique(return_inverse=True, return_counts=True)
        direction = self._reach() * self.gradient.sign() * (counts[kinds] == 1)
        claimed, slopes = float((self.gradient * direction).sum()), []
        for step in _WIDE_STEPS[2:] if claimed and self._epsilon < 1e-6 else ():
            above, below = self._change(step * direction), self._change(-step * direction)
            slopes.append(float((above - below).sum()) / (2 * step))
            last, bend = slopes[-3:], float((above + below).abs().sum()) / (2 * step)
            if (gap := abs(slopes[-1] - claimed)) <= 0.005 * claimed:
                break
            if len(last) == 3 and gap > 8 * (max(last) - min(last) + bend):
                got, wanted = distinct(claimed, slopes[-1])
                return f"gives the slope {got} along its own signs, and finite differences {wanted}"
        return None

    def sides_with(self, other: Tensor) -> bool | None:
        """Whether finite differences take the side of another gradient, where the two differ."""
        gap = finite_or_zero(other.view(self._values.shape) - self.gradient)
        direction = self._reach() * gap / (gap.abs().max() or 1)
        ours, width = float((self.gradient * direction).sum()), float((gap * direction).sum())
        steps = [self._epsilon ** (1 / 3) * factor for factor in (1, 0.5, 0.25)]
        shares = [(self._slope(direction, step) - ours) / (width or math.nan) for step in steps]
        if all(abs(share - 1) < 0.25 for share in shares):
            return True
        return False if all(abs(share) < 0.25 for share in shares) else None

    def _evidence_of_identity(self, output: int) -> str | None:
        # Large and small cotangents too, for a backward that clips or thresholds.
        for factor in (1, 256, 1 / 256):
            alone = (g if i == output else None for i, g in enumerate(self._reference.cotangents))
            cotangents = map_cotangents(lambda g, by=factor: g.double() * by, tuple(alone))  # type: ignore[misc]
            given, answer = cotangents[output], self._reference.at(self._reference.wide, cotangents)
            if given is None or answer is None:
                return None
            returned, given = answer[self._slot], given.reshape(-1)
            if (returned - given).norm() > max(4 * self._epsilon, 1e-6) * given.norm():
                ratio = float(returned @ given / (given @ given))
                is_multiple = (returned - ratio * given).norm() <= 0.01 * returned.norm()
                what = f"{ratio:.3g} times" if is_multiple else "something other than"
                return f"forward returns {self._name} unchanged, and backward {what} grad_output"
        return None

    def _evidence_of_flatness(self) -> str | None:
        step = max(_STEP, 4 * self._epsilon) * self._size
        claim = "and backward gives it a gradient"
        if self._is_visible(self.gradient.abs().sum() * step):
            changed = self._change(step * self._random_numbers().sign()).count_nonzero()
            if self._epsilon < _STEP and changed <= 0.1 * self._centre.count_nonzero():
                return f"forward is flat in {self._name}, as a rounding is, {claim}"
        visible = self._is_visible(self.gradient.abs() * step).reshape(-1).nonzero()[:, 0]
        if 2 * len(visible) < self._values.numel():
            return None
        chosen, moving = self._some_of(visible), 0
        for element in chosen:
            moving += bool(self._change(self._alone(element, step)).any())
            if moving > _MAX_MOVING * len(chosen) // _TRIED:
                return None
        flat = f"{len(chosen) - moving} of {len(chosen)} elements of {self._name} that were tried"
        return f"forward is flat in {flat}, {claim}"

    def _evidence_of_straight_through(self) -> str | None:
        """A clamp whose backward ignores it: each element is either kept or flat."""
        output, cotangent = self._reference.evaluation.outputs[0], self._reference.cotangents[0]
        if cotangent is None or not have_equal_values(cotangent.double(), self.gradient):
            return None
        clamped = output.double() != self._values
        step = max(_STEP, 4 * self._epsilon) * self._size
        outwards = step * (self._values - output.double()).sign()
        if not clamped.any() or self._change(outwards).any():
            return None
        return f"forward clamps {self._name}, and backward returns grad_output unchanged"

    def _is_visible(self, change: Tensor) -> Tensor:
        """Whether rounding would leave some of a change of this size in a typical term."""
        terms = self._centre[self._centre != 0].abs()
        return change > 4 * self._epsilon * (terms.median() if len(terms) else 0)

    def _some_of(self, elements: Tensor) -> list[int]:
        chosen = torch.randperm(len(elements), generator=self._generator)[:_TRIED]
        return elements[chosen].tolist()

    def _alone(self, element: int, step: float) -> Tensor:
        moved = torch.zeros(self._values.shape, dtype=torch.float64)
        moved.view(-1)[element] = step
        return moved

    def _random_numbers(self) -> Tensor:
        return 2 * torch.rand(self._values.shape, generator=self._generator).double() - 1

    def _reach(self) -> Tensor:
        return finite_or_zero(self._values.abs().where(self._values != 0, self._size))

    def _slope(self, direction: Tensor, step: float) -> float:
        above, below = self._change(step * direction), self._change(-step * direction)
        return float((above - below).sum()) / (2 * step)

    def _change(self, step: Tensor) -> Tensor:
        """In the terms of ⟨cotangent, outputs⟩."""
        moved = self._reference.wide.with_leaf(self._position, self._values + step)
        try:
            outputs = call_forward(self._reference.function, moved).outputs
            return weighted_outputs(self._reference, outputs) - self._centre
        except Exception:  # the step has left the function's domain
            return torch.full_like(self._centre, math.nan)
