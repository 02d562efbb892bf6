"""How far rounding alone can take a correct implementation from the reference."""

import math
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

# Always allowed, in units of the dtype's epsilon: 0.4%, 3%, 3e-5 and 9e-13 of the true size.
_FLOOR = {torch.float16: 4, torch.bfloat16: 4, torch.float32: 256, torch.float64: 4096}
_NUDGE = 2.0**-40  # far above float64's rounding, and far too small to cross a kink by chance
_JUMP = 1e-6  # a nudge that moves a result by this share of its size has crossed a kink
_CEILING = 0.25  # however badly conditioned, a result must bear some likeness to the true one
_EPSILON_64 = torch.finfo(torch.float64).eps


@dataclass(frozen=True)
class _Noise:
    conditioning: float = 0.0  # change in the result per relative change in the inputs
    rounding: float = 0.0  # the reference's own error in float64


class Tolerance:
    """Absolute tolerances for each tensor of an answer. The costly parts run only when asked."""

    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        self._format = torch.finfo(reference.inputs.dtype)
        self._floor = _FLOOR[reference.inputs.dtype] * self._format.eps

    def floor(self, index: int) -> float:
        size = largest(self._reference.answer[index])
        return self._floor * (size + self._format.smallest_normal)

    def size(self, index: int) -> float:
        """What an error is relative to: the true size, or for a true zero the size of its terms."""
        size = largest(self._reference.answer[index])
        is_zero = size <= 256 * self._noise[index].rounding
        return max(size, self._size_of_terms(index)) if is_zero else size

    def full(self, index: int) -> Tensor:
        """The floor, widened for conditioning, long sums, and the reference's own rounding."""
        expected = self._reference.answer[index]
        noise, size, epsilon = self._noise[index], self.size(index), self._format.eps
        # Half-precision kernels accumulate in float32, so their long sums earn no allowance.
        slack = 4 if self._format.bits == 16 else 16 + math.sqrt(self._terms(index))
        allowed = max(
            slack * epsilon * max(size, noise.conditioning),
            4 * noise.rounding * epsilon / _EPSILON_64,
        )
        narrow = self._narrow[index] if self._narrow else expected
        own_error = finite_or_zero(narrow - expected).abs()
        allowed = min(allowed, max(_CEILING * size, 4 * largest(own_error)))
        return max(allowed, self._floor * size, self.floor(index)) + 2 * own_error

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
        return flatten(evaluation, self._reference.inputs) if evaluation else None

    @cached_property
    def _noise(self) -> list[_Noise]:
        reference = self._reference
        noises = [_Noise()] * len(reference.answer)
        for seed in range(reference.seed, reference.seed + 3):
            above, below = self._nudged(_NUDGE, seed), self._nudged(-_NUDGE, seed)
            if above is None or below is None:
                continue
            for index, centre in enumerate(reference.answer):
                up, down = above[index] - centre, below[index] - centre
                jump = _JUMP * max(largest(centre), self._size_of_terms(index) * _JUMP)
                smooth = torch.maximum(up.abs(), down.abs()) <= jump
                # The nudge's effect cancels in up + down, which leaves the rounding.
                noises[index] = _Noise(
                    max(noises[index].conditioning, largest((up - down)[smooth]) / _NUDGE),
                    max(noises[index].rounding, largest((up + down)[smooth])),
                )
        return noises

    def _nudged(self, size: float, seed: int) -> Answer | None:
        def nudge(values: Tensor) -> Tensor:
            return nudge_keeping_ties(values, size, seed)

        cotangents = tuple(None if c is None else nudge(c) for c in self._reference.cotangents)
        return self._reference.at(self._reference.wide.map_floating(nudge), cotangents)
