"""Changes the values in a function's arguments, in place, so that no result can be replayed."""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradmark.tensors.inputs import Inputs

_SPREAD = 2.0**-7  # of the factors: enough to change bfloat16 values
_FIRST_FACTORS = 7 / 8, 3 / 4  # far enough from 1 that a replay of the first call is wrong
_STEPS = (math.sqrt(5) - 1) / 2, math.sqrt(2) - 1  # irrational, so that no factor comes twice
_SAMPLED = 4096


def factors(call_number: int | None) -> Sequence[float]:
    """For the arguments and the cotangents of a call, counted from 0. None: the case's own.

    None is above 1, so probabilities stay probabilities. Signs, zeros and ties stay too.
    """
    if call_number is None:
        return 1.0, 1.0
    return [1 - _SPREAD * (call_number * x % 1) for x in _STEPS] if call_number else _FIRST_FACTORS


def rescalable(inputs: Inputs) -> list[int]:
    """The variables. Whole numbers may be labels, and for inference weights may be packed once."""
    variables = [i for i in inputs.differentiated if inputs.leaves[i].numel()]
    passed = [i for i in variables if i not in fixed_weights(inputs)]
    return [i for i in passed if not _is_whole(inputs.leaves[i])] or passed


def fixed_weights(inputs: Inputs) -> list[int]:
    return inputs.positions_of("parameter") if inputs.is_inference else []


class Rescaler:
    """Sets some leaves, which now hold the case's own values, to multiples of those."""

    def __init__(self, inputs: Inputs, leaves: Sequence[Any], positions: Collection[int]) -> None:
        self._factor = 1.0
        self._in_place: list[Tensor] = []
        self._from_originals: list[tuple[Tensor, Tensor]] = []
        self._bounded = []
        shared = {position for group in inputs.shared for position in group.views}
        for position in positions:
            leaf, original = _aligned(leaves[position], inputs.leaves[position])
            # In place touches no other memory, but would pile up half precision's roundings.
            if leaf.itemsize >= 4 and leaf.is_contiguous() and position not in shared:
                self._in_place.append(leaf)
            else:
                self._from_originals.append((leaf, original.to(leaf.device)))
            if position in inputs.domain:
                self._bounded.append((leaf, inputs.domain[position]))

    def scale(self, factor: float) -> None:
        for leaf in self._in_place:
            leaf.mul_(factor / self._factor)
        for leaf, original in self._from_originals:
            torch.mul(original, factor, out=leaf)
        for leaf, bounds in self._bounded:
            leaf.clamp_(*bounds)
        self._factor = factor

    def note_restored(self) -> None:
        self._factor = 1.0


def load(source: Inputs, leaves: Sequence[Any], positions: Iterable[int]) -> None:
    """Copies values into the leaves. It raises if they do not fit."""
    for position in positions:
        leaf, values = leaves[position], source.leaves[position]
        if isinstance(leaf, Tensor):
            if leaf.shape != values.shape:
                raise ValueError(f"{source.name_of(position)} has another shape")
            Tensor.copy_(*_aligned(leaf, values))
        elif isinstance(leaf, int | float | str) and leaf != values:
            raise ValueError(f"{source.name_of(position)} has another value")


def _aligned(leaf: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Without the repeats of a broadcast. A write to it counts in the leaf's version."""
    once = tuple(slice(None if stride else 1) for stride in leaf.stride())
    return leaf.detach()[once], values[once]


def _is_whole(values: Tensor) -> bool:
    count = values.numel()
    sample = values.take(torch.arange(0, count, count // _SAMPLED | 1))
    return bool((sample == sample.round()).all())
