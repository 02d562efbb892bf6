"""How far rounding alone can take a correct implementation from the reference."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from gradmark.correctness.reference import (
    Answer,
    Reference,
    finite_or_zero,
    flatten,
    largest,
    nudge_keeping_ties,
)
from gradmark.tensors.inputs import Inputs
from gradmark.tensors.leaves import coarsest

# Always allowed, in units of the dtype's epsilon: 0.4%, 3%, 3e-5 and 9e-13 of the true size.
_FLOOR = {torch.float16: 4, torch.bfloat16: 4, torch.float32: 256, torch.float64: 4096}
# By the reference's precision: a nudge far above its rounding and too small to cross a kink by
# chance, and the share of its size that a result must move by to have crossed one.
_NUDGE_AND_JUMP = {torch.float64: (2.0**-40, 1e-6), torch.float32: (2.0**-16, 1e-3)}
_CEILING = 0.25  # however badly conditioned, a result must bear some likeness to the true one


@dataclass(frozen=True)
class _Noise:
    conditioning: float = 0.0  # change in the result per relative change in the inputs
    rounding: float = 0.0  # the reference's own error, at its own precision


class Tolerance:
    """Absolute tolerances for each tensor of an answer. The costly parts run only when asked."""

    def __init__(self, reference: Reference, outputs: Sequence[Tensor] | None = None) -> None:
        """`outputs` are the implementation's. Each tensor is judged by its own dtype."""
        self._reference = reference
        tensors = [*(outputs or reference.evaluation.outputs), *reference.inputs.variables]
        self.dtypes = [x.dtype if x.is_floating_point() else torch.float64 for x in tensors]

    def floor(self, index: int) -> float:
        dtype, size = self.dtypes[index], largest(self._reference.answer[index])
        return _floor(dtype) * (size + torch.finfo(dtype).smallest_normal)

    def precision(self, index: int) -> torch.dtype:
        """Its own dtype, or a coarser one that it cannot avoid going through."""
        reference, inputs = self._reference, self._reference.inputs
        count = len(reference.evaluation.outputs)
        if self.dtypes[index] == torch.bfloat16:
            return torch.bfloat16  # none is coarser, so the reference need not be watched
        if index < count:
            inside = [reference.rounding[index], reference.narrow_rounding[index]]
        else:
            inside = [*reference.rounding, *reference.narrow_rounding]
        return coarsest([evident_precision(inputs, self.dtypes, count, index), *inside])

    def is_wider_than_its_terms(self, index: int) -> bool:
        """Such as a float32 weight's gradient, which sums products of bfloat16 activations."""
        is_oracle_precise = self._reference.precision.itemsize > 2
        return (
            is_oracle_precise and self.precision(index).itemsize <= 2 < self.dtypes[index].itemsize
        )

    def size(self, index: int) -> float:
        """What an error is relative to: the true size, or for a true zero the size of its terms."""
        size = largest(self._reference.answer[index])
        is_zero = size <= 256 * self._noise[index].rounding
        return max(size, self._size_of_terms(index)) if is_zero else size

    def full(self, index: int) -> Tensor:
        """The floor, widened for conditioning, long sums, and the reference's own rounding."""
        noise, size, precision = self._noise[index], self.size(index), self.precision(index)
        epsilon, floor = torch.finfo(precision).eps, _floor(precision)
        own_error = self.own_error(index).abs()
        if self.is_wider_than_its_terms(index):
            allowed = max(epsilon * max(size, noise.conditioning / 2), 3 * largest(own_error))
            floor = epsilon
        else:
            # Half-precision kernels accumulate in float32, so their long sums earn no allowance.
            slack = 4 if precision.itemsize <= 2 else 16 + math.sqrt(self._terms(index))
            allowed = max(
                slack * epsilon * max(size, noise.conditioning),
                4 * noise.rounding * epsilon / torch.finfo(self._reference.precision).eps,
            )
        allowed = min(allowed, max(_CEILING * size, 4 * largest(own_error)))
        return max(allowed, floor * size, self.floor(index)) + 2 * own_error

    def own_error(self, index: int) -> Tensor:
        """The reference's, when it runs in the case's dtypes. Zero if it cannot."""
        expected = self._reference.answer[index]
        return finite_or_zero((self._narrow[index] if self._narrow else expected) - expected)

    def _size_of_terms(self, index: int) -> float:
        reference = self._reference
        is_output = index < len(reference.evaluation.outputs)
        terms = reference.inputs.variables if is_output else reference.cotangents
        return max((largest(term) for term in terms if term is not None), default=0.0) or 1.0

    def _terms(self, index: int) -> float:
        """A guess at the longest sum behind one element."""
        tensors = (*self._reference.inputs.variables, *self._reference.evaluation.outputs)
        reduction = max(map(Tensor.numel, tensors)) / max(len(self._reference.answer[index]), 1)
        return max([reduction, *(size for tensor in tensors for size in tensor.shape)])

    @cached_property
    def _narrow(self) -> Answer | None:
        evaluation = self._reference.narrow
        narrow = flatten(evaluation, self._reference.inputs) if evaluation else []
        answer = self._reference.answer
        if [*map(len, narrow)] != [*map(len, answer)]:
            return None
        # torch may draw other numbers in another dtype, and that difference is no rounding.
        is_far = any(
            largest(a - b) > _CEILING * largest(b) for a, b in zip(narrow, answer, strict=True)
        )
        return None if is_far and self._reference.is_random else narrow

    @cached_property
    def _noise(self) -> list[_Noise]:
        reference = self._reference
        noises = [_Noise()] * len(reference.answer)
        if reference.precision not in _NUDGE_AND_JUMP:
            return noises
        nudge, share = _NUDGE_AND_JUMP[reference.precision]
        for seed in range(reference.seed, reference.seed + 3):
            above, below = self._nudged(nudge, seed), self._nudged(-nudge, seed)
            if above is None or below is None:
                continue
            for index, centre in enumerate(reference.answer):
                up, down = above[index] - centre, below[index] - centre
                jump = share * max(largest(centre), self._size_of_terms(index) * share)
                smooth = torch.maximum(up.abs(), down.abs()) <= jump
                # The nudge's effect cancels in up + down, which leaves the rounding.
                noises[index] = _Noise(
                    max(noises[index].conditioning, largest((up - down)[smooth]) / nudge),
                    max(noises[index].rounding, largest((up + down)[smooth])),
                )
        return noises

    def _nudged(self, size: float, seed: int) -> Answer | None:
        def nudge(values: Tensor) -> Tensor:
            return nudge_keeping_ties(values, size, seed)

        cotangents = tuple(None if c is None else nudge(c) for c in self._reference.cotangents)
        return self._reference.at(self._reference.wide.map_floating(nudge), cotangents)


def evident_precision(
    inputs: Inputs, dtypes: Sequence[torch.dtype], output_count: int, index: int
) -> torch.dtype:
    """As far as the dtypes of an answer's tensors show it. The reference may round further."""
    if index >= output_count:
        return coarsest([dtypes[index], inputs.coarsest_dtype, *dtypes[:output_count]])
    # Half-precision inputs are exact, and a kernel can read them in float32.
    given = torch.promote_types(inputs.coarsest_dtype, torch.float32)
    return coarsest([dtypes[index], given, inputs.autocast])


def least_share(dtype: torch.dtype, precision: torch.dtype) -> float:
    """An error of this share of the true size is within `Tolerance.full`, whatever else holds."""
    is_wider = precision.itemsize <= 2 < dtype.itemsize
    return torch.finfo(precision).eps if is_wider else _floor(precision)


def _floor(dtype: torch.dtype) -> float:
    return _FLOOR.get(dtype, 1) * torch.finfo(dtype).eps
