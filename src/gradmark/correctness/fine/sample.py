"""What a fine judgement looks at, and what it finds."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

MAX_SORTED = 2**16  # elements; a quantile of more is estimated from so many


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
        return self.actual - self.expected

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

    def quantile(self, values: Tensor, share: float) -> float:
        """Of the magnitudes of these values, where the true ones are not zero."""
        return float(values[self.nonzero].abs().quantile(share)) if len(self.nonzero) else 0.0


@dataclass(frozen=True)
class Flaw:
    description: str  # completes a sentence about the tensor
    cause: str
    off: Tensor


# Takes a sample, and samples on rescaled inputs, each of which must show the same flaw.
Judgement = Callable[[Sample, Iterable[Sample]], Flaw | None]
