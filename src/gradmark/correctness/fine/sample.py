"""What a fine judgement looks at, and what it finds."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

MAX_SORTED = 2**16  # elements; a quantile of more is estimated from so many
SLOPE_POINTS = 4096
_MAX_CONDITION = 8  # an element that moves this many times as far as the inputs is at a jump


@dataclass(frozen=True)
class Sample:
    """One output or gradient from one call, flat and in float64."""

    actual: Tensor
    expected: Tensor  # both are 0 where the reference is out of the dtype's range
    shape: torch.Size
    precision: torch.dtype  # the coarsest that it goes through
    declared: float  # the absolute error that the implementation's `tolerance` allows
    # These two take more calls of the reference, and are zero until there is a suspicion.
    sensitivity: Tensor  # how far two roundings of the inputs move each element
    own_error: Tensor  # the reference's, in the case's dtype
    # For a part of a large tensor, what is known of the whole.
    known_typical: float | None = None
    known_weighty: Tensor | None = None

    @property
    def epsilon(self) -> float:
        return torch.finfo(self.precision).eps

    @property
    def underflow(self) -> float:
        """Below this size, values have lost most of their digits."""
        share = 1 / 16 if self.precision == torch.float16 else 2**10  # kernels flush the others
        return share * torch.finfo(self.precision).smallest_normal

    @cached_property
    def error(self) -> Tensor:
        """Zero at a tie or a kink, where the reference jumps and another choice is as good."""
        error = self.actual - self.expected
        return error.masked_fill_(self.is_at_a_jump, 0) if self.is_informed else error

    @property
    def is_informed(self) -> bool:
        """Until then, the sensitivity and the reference's own error are one zero, broadcast."""
        return self.sensitivity.stride() != (0,)

    @cached_property
    def is_at_a_jump(self) -> Tensor:
        if not self.is_informed or not self.sensitivity.any():
            return torch.zeros(len(self.expected), dtype=torch.bool)
        smooth = _MAX_CONDITION * 2 * self.epsilon * self.expected.abs().clamp(min=self.typical)
        return self.sensitivity > smooth

    @cached_property
    def typical(self) -> float:
        """The size of the larger true values, but for outliers."""
        return self.known_typical or self.quantile(self.expected, 0.9)

    @cached_property
    def weighty(self) -> Tensor:
        if self.known_weighty is not None:
            return self.known_weighty
        return weighty_places(self.expected, self.size)

    @cached_property
    def size(self) -> float:
        return float(self.expected.abs().max())

    @cached_property
    def nonzero(self) -> Tensor:
        """The places of the true values that are not zero, or of a random choice of them."""
        places = self.expected.nonzero().flatten()
        if len(places) <= MAX_SORTED:
            return places
        generator = torch.Generator().manual_seed(0)
        return places[torch.randint(len(places), (MAX_SORTED,), generator=generator)]

    def on_cpu(self) -> "Sample":
        """For one that is not informed."""
        zeros = torch.zeros((), dtype=torch.float64).expand(len(self.expected))
        actual, expected = self.actual.cpu(), self.expected.cpu()
        return replace(self, actual=actual, expected=expected, sensitivity=zeros, own_error=zeros)

    def quantile(self, values: Tensor, share: float) -> float:
        """Of the magnitudes of these values, where the true ones are not zero."""
        return float(values[self.nonzero].abs().quantile(share)) if len(self.nonzero) else 0.0


def weighty_places(values: Tensor, size: float) -> Tensor:
    """Places in order, each as often as least squares would weigh it."""
    parts = values.split(MAX_SORTED * 4)
    scratch = torch.empty_like(parts[0])

    def squares(part: Tensor) -> Tensor:
        return torch.div(part, size, out=scratch[: len(part)]).square_()

    ends = torch.stack([squares(part).sum() for part in parts]).cumsum(0)
    steps = torch.arange(SLOPE_POINTS, dtype=torch.float64, device=values.device) + 0.5
    marks = steps * (ends[-1] / SLOPE_POINTS)
    counts = torch.bincount(torch.searchsorted(ends, marks), minlength=len(parts)).tolist()
    places = []
    for index, (part, own) in enumerate(zip(parts, marks.split(counts), strict=True)):
        weights = squares(part).cumsum_(0)
        found = torch.searchsorted(weights, own - (ends[index - 1] if index else 0))
        places.append(found.clamp_(max=len(part) - 1) + index * len(parts[0]))
    return torch.cat(places)


@dataclass(frozen=True)
class Flaw:
    description: str  # completes a sentence about the tensor
    cause: str
    off: Tensor


# Takes a sample, and samples on rescaled inputs, each of which must show the same flaw.
Judgement = Callable[[Sample, Iterable[Sample]], Flaw | None]
