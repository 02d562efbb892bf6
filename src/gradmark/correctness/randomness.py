"""What a random op can be compared with, which depends on whether both sides draw alike."""

from collections.abc import Iterator
from dataclasses import replace
from enum import Enum

import torch
from torch import Tensor

from gradmark.correctness.reference import Answer, Reference, finite_or_zero, flatten, largest
from gradmark.model.op import Contract
from gradmark.tensors.calls import call_forward
from gradmark.tensors.inputs import Callee

MAX_SEEDS = 48
ENOUGH_ELEMENTS = 256  # that the seed has changed, for a correlation to mean something
ALIKE = 0.99  # the least correlation between the two sides' changes from seed to seed
_OTHER_DRAWS = "it draws other random numbers than the reference, so its values were not compared"


class Basis(Enum):
    """What an implementation is judged against. Each value is the caveat that goes with it."""

    REFERENCE = ""
    NARROW_REFERENCE = None  # in the case's own dtypes, since torch's draws may depend on them
    REFERENCE_GRADIENT = f"{_OTHER_DRAWS}; its gradient, which no draw changes, was"
    OWN_FORWARD = f"{_OTHER_DRAWS}; backward was checked as the derivative of its own forward"
    UNREPEATABLE = f"{_OTHER_DRAWS}; nor was its gradient, since a seed does not repeat its draws"
    NOTHING = f"{_OTHER_DRAWS}, and there is no derivative to check it by"

    @property
    def can_judge(self) -> bool:
        return self not in (Basis.UNREPEATABLE, Basis.NOTHING)


def basis_for(function: Callee, reference: Reference, contract: Contract) -> Basis:
    if not reference.is_random or draw_alike(function, reference):
        return Basis.REFERENCE
    inputs = reference.inputs
    if reference.narrow:
        narrow = Reference(reference.function, inputs, reference.seed, reference.cotangents, False)
        if draw_alike(function, narrow):
            return Basis.NARROW_REFERENCE
    if inputs.is_inference or not inputs.differentiated:
        return Basis.NOTHING
    if _has_fixed_gradient(reference):
        return Basis.REFERENCE_GRADIENT
    if contract == "surrogate":
        return Basis.NOTHING
    first, second = (_joined(_answer(function, reference, inputs.seed), reference) for _ in "12")
    is_repeatable = largest(first - second) <= 0.02 * largest(first)
    return Basis.OWN_FORWARD if is_repeatable else Basis.UNREPEATABLE


def draw_alike(function: Callee, reference: Reference) -> bool:
    """Whether another seed changes both sides in one way. A wrong factor does not hide that."""
    seed, count = reference.inputs.seed, len(reference.evaluation.outputs)
    first = _answer(function, reference, seed)
    ours: list[Answer] = []
    theirs: list[Answer] = []
    for other_seed, change in _changes(reference, slice(count)):
        answer = _answer(function, reference, other_seed)
        if [*map(len, answer)] != [*map(len, change)] or [*map(len, first)] != [*map(len, change)]:
            return False
        ours.append([finite_or_zero(new - old) for new, old in zip(answer, first, strict=True)])
        theirs.append(change)
    # Where no output changes, as for inputs of zero, the gradients may still show the draws.
    for indices in (range(count), range(count, len(first))):
        pairs = [
            [torch.cat([each[i] for each in side]) for side in (ours, theirs)]
            for i in indices
            if ours
        ]
        if varying := [(a, b) for a, b in pairs if a.any() or b.any()]:
            return all(float(a @ b) > ALIKE * float(a.norm() * b.norm()) for a, b in varying)
    return bool(ours)


def _has_fixed_gradient(reference: Reference) -> bool:
    """As under added noise, or a straight-through estimator."""
    count = len(reference.evaluation.outputs)
    return all(
        largest(moved) <= 1e-9 * largest(gradient)
        for _, change in _changes(reference, slice(count))
        for moved, gradient in zip(change[count:], reference.answer[count:], strict=True)
    )


def _changes(reference: Reference, watched: slice) -> Iterator[tuple[int, Answer]]:
    """How other seeds change the answer, until enough of the watched tensors' elements have."""
    changed, first = 0, reference.inputs.seed + 1
    seeds = MAX_SEEDS if sum(map(len, reference.answer)) < 10**5 else 2
    for seed in range(first, first + seeds):
        if answer := reference.at(replace(reference.wide, seed=seed)):
            change = [finite_or_zero(a - b) for a, b in zip(answer, reference.answer, strict=True)]
            yield seed, change
            changed += sum(int(each.count_nonzero()) for each in change[watched])
            if changed >= ENOUGH_ELEMENTS:
                return


def _answer(function: Callee, reference: Reference, seed: int) -> Answer:
    call = call_forward(function, replace(reference.inputs, seed=seed))
    shapes = [output.shape for output in reference.evaluation.outputs]
    fits = [output.shape for output in call.outputs] == shapes
    cotangents = reference.cotangents if fits else (None,) * len(call.outputs)
    return flatten(call.finish(cotangents), reference.inputs)


def _joined(answer: Answer, reference: Reference) -> Tensor:
    return torch.cat(answer[: len(reference.evaluation.outputs)])
