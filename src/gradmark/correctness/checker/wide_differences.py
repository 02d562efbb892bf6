"""Finite differences with wide steps, for half precision and for large random ops.

Along a random direction, rounding drowns the slope. Along the signs of the claimed gradient, the
slope grows with the number of elements and the rounding only with its root.
"""

import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from gradmark.correctness.checker.trial import Fault
from gradmark.correctness.oracle import Mismatch, distinct
from gradmark.correctness.reference import Reference, finite_or_zero, largest
from gradmark.tensors.calls import call_forward
from gradmark.tensors.inputs import OnLeaves

_LARGEST_STEPS = {torch.float64: 2.0**-12, torch.float32: 2.0**-8, torch.float16: 2.0**-4}
_FOR_COARSER_DTYPES = 2.0**-2  # each step is a share of the element's size
_MAX_BEND = 0.3  # beyond this share of the change, the steps are too wide for the op


@dataclass(frozen=True)
class _Slopes:
    claimed: float
    actual: float
    uncertainty: float


def wide_contradiction(reference: Reference, tolerance: float) -> Fault | None:
    variables = enumerate(reference.inputs.differentiated)
    # The zeros are also moved alone, since a gradient that is wrongly dropped claims no slope.
    for (index, position), only_zeros in itertools.product(variables, (False, True)):
        slopes = _slopes(reference, index, only_zeros)
        allowed = slopes.uncertainty + _allowed_share(reference, tolerance) * abs(slopes.claimed)
        if abs(slopes.actual - slopes.claimed) > allowed:
            got, wanted = distinct(slopes.claimed, slopes.actual)
            text = (
                f"is zero in elements along which finite differences give the slope {wanted}"
                if only_zeros
                else f"gives the slope {got} along its own signs, and finite differences {wanted}"
            )
            mismatch = Mismatch(True, position, reference.inputs.name_of(position), text)
            return Fault(mismatch, reference.inputs, reference.cotangents)
    return None


def wide_power(reference: Reference, index: int, tolerance: float) -> float:
    """The smallest scale error in this variable's gradient that `wide_contradiction` would find."""
    slopes = _slopes(reference, index)
    gap = slopes.uncertainty + abs(slopes.actual - slopes.claimed)
    return (
        _allowed_share(reference, tolerance) + gap / abs(slopes.claimed)
        if slopes.claimed
        else math.inf
    )


def _allowed_share(reference: Reference, tolerance: float) -> float:
    return max(0.02 if reference.precision.itemsize <= 2 else 0.003, 4 * tolerance)


def weighted_outputs(reference: Reference, outputs: tuple[Tensor, ...]) -> Tensor:
    """The terms of ⟨cotangent, outputs⟩. A result that is detached beside others is left out."""
    is_any_attached = any(reference.is_attached)
    centres, cotangents = reference.evaluation.outputs, reference.cotangents
    terms = [
        torch.where(centre.isfinite().cpu(), output.detach().cpu().double() * cotangent.double(), 0)
        for output, centre, cotangent, is_attached in zip(
            outputs, centres, cotangents, reference.is_attached, strict=True
        )
        if cotangent is not None and (is_attached or not is_any_attached)
    ]
    return torch.cat([torch.zeros(1), *(term.reshape(-1) for term in terms)])


def _slopes(reference: Reference, index: int, only_zeros: bool = False) -> _Slopes:
    position, values = (
        reference.inputs.differentiated[index],
        reference.wide.variables[index].double(),
    )
    gradient = reference.answer[len(reference.evaluation.outputs) + index].view(values.shape)
    generator = torch.Generator().manual_seed(reference.seed)
    uniform = 2 * torch.rand(values.shape, generator=generator, dtype=torch.float64) - 1
    signs = torch.where(gradient == 0, uniform, gradient).sign()
    reach = torch.where(values == 0, largest(values) or 1, values.abs())
    direction = finite_or_zero(signs * reach * (1 + uniform.abs()) / 2)
    if only_zeros:
        direction = direction.where(gradient == 0, 0)
    if not direction.any():
        return _Slopes(0, 0, math.inf)
    centre = weighted_outputs(reference, reference.evaluation.outputs)

    # A function that is its own reference gets its leaves in the case's dtypes.
    given = reference.inputs if isinstance(reference.function, OnLeaves) else reference.wide

    def move(step: float) -> tuple[Tensor, float]:
        """The terms' change, and what the gradient claims for the step as it was rounded."""
        exact = (values + step * direction).to(given.leaves[position].dtype)
        moved = reference.wide.with_leaf(position, exact)
        change = (
            weighted_outputs(reference, call_forward(reference.function, moved).outputs) - centre
        )
        return change, float((gradient * finite_or_zero(moved.leaves[position] - values)).sum())

    largest_step = _LARGEST_STEPS.get(reference.precision, _FOR_COARSER_DTYPES)
    changes, gaps = [], []
    for step in (largest_step, largest_step / 2, largest_step / 4):
        try:
            (up, claimed_up), (down, claimed_down) = move(step), move(-step)
        except Exception:  # the step has left the op's domain
            return _Slopes(0, 0, math.inf)
        changes.append((up - down) / (2 * step))
        claimed = (claimed_up - claimed_down) / (2 * step)
        gaps.append(float(changes[-1].sum()) - claimed)
    bend = (up + down) / (2 * step)  # stays large at a kink
    if not max((changes[-1] - changes[-2]).norm(), bend.norm()) <= _MAX_BEND * changes[-1].norm():
        return _Slopes(0, 0, math.inf)
    terms = centre[(up != 0) | (down != 0)].norm() + finite_or_zero(gradient * direction).norm()
    epsilon = torch.finfo(reference.precision).eps
    # A gradient may be zero because it is too small to matter, as in a saturated softmax.
    # Outputs beyond 1 do not raise that floor, since they may be a mask's fill.
    scale = max(float(finite_or_zero(gradient * reach).norm()), min(largest(centre), 1))
    rounding = epsilon * (float(terms) / step + scale)
    true_bend = (bend.abs() - epsilon * centre.abs() / step).clamp(min=0)
    uncertainty = 2 * (max(gaps) - min(gaps)) + float(true_bend.sum()) + rounding
    return _Slopes(claimed, claimed + gaps[-1], uncertainty)
