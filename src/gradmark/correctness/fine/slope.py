"""The slope of actual on expected. Rounding averages out over many elements, and a factor stays."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

from gradmark.correctness.fine.sample import SLOPE_POINTS, Flaw, Sample

LEAST = 1e-3  # a long sum in float32 can be biased by nearly this much
_MAX_DEVIATION = 0.4  # a ratio further from 1 comes from a tie, or is for the largest error to find


@dataclass(frozen=True)
class Slope:
    bias: float  # the slope less 1
    noise: float  # its standard error
    allowed: float

    @property
    def power(self) -> float:
        return self.allowed + abs(self.bias) + 4 * self.noise


def slope_of(sample: Sample, error: Tensor) -> Slope | None:
    """The median of the ratios, weighted as least squares would weigh them. None if few count."""
    if sample.size <= sample.underflow:
        return None
    places = sample.weighty
    true = sample.expected[places]
    biases = error[places] / true
    counts = (
        ~sample.is_at_a_jump[places]
        & (biases.abs() < _MAX_DEVIATION)
        & (true.abs() > sample.underflow)
    )
    if int(counts.sum()) < SLOPE_POINTS / 8:
        return None
    biases, repeats = biases[counts], places[counts].unique_consecutive(return_counts=True)[1]
    bias = float(biases.median())
    spread = max(1.48 * float((biases - bias).abs().median()), sample.epsilon / 4)
    independent = len(biases) ** 2 / float(repeats.square().sum())
    # A constant that is rounded to the dtype is off by up to half an epsilon, in every call.
    allowed = max(0.75 * sample.epsilon, LEAST) + sample.declared / float(true.abs().median())
    return Slope(bias, 1.25 * spread / math.sqrt(independent), allowed)


def wrong_factor(first: Sample, others: Iterable[Sample]) -> Flaw | None:
    slope = slope_of(first, first.error)
    if slope is None or abs(slope.bias) <= slope.allowed:
        return None
    own = slope_of(first, first.own_error)
    if own and abs(slope.bias - own.bias) <= slope.allowed / 2:
        return None
    # A rounded value that all elements share looks like a factor, but changes with the inputs.
    biases = [slope.bias]
    for other in others:
        again = slope_of(other, other.error)
        if again is None or again.bias * math.copysign(1, slope.bias) <= slope.allowed:
            return None
        biases.append(again.bias)
    bias = statistics.fmean(biases)
    if abs(bias) <= slope.allowed + 2.5 * statistics.pstdev(biases):
        return None
    return Flaw(
        f"is {1 + bias:.4g} times the true one, where rounding explains {slope.allowed:.2%}",
        "a wrong constant or count, or a small term that is missing",
        first.error * first.expected * bias > 0,
    )
