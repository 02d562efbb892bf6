"""Ratios and their intervals. The observation is a process, or a pair of them."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from scipy.special import stdtrit

from gradmark.vocabulary.records import Interval, Phase, ProcessSamples

# A few observations can agree by luck. No two processes are really more alike than this.
MIN_SPREAD = 0.005


@dataclass(frozen=True)
class Estimate:
    """A log-ratio with its uncertainty."""

    centre: float
    standard_error: float
    degrees_of_freedom: float

    def half_width(self, alpha: float) -> float:
        if self.degrees_of_freedom <= 0:
            return math.inf
        return -float(stdtrit(self.degrees_of_freedom, alpha / 2)) * self.standard_error

    def interval(self, alpha: float) -> Interval:
        width = min(self.half_width(alpha), 50)
        return Interval(*map(math.exp, (self.centre, self.centre - width, self.centre + width)))


def paired_log_ratio(new: ProcessSamples, old: ProcessSamples, phase: Phase) -> float:
    """One pair's observation: the median over neighbouring turns, which met the same machine."""
    return statistics.median(
        math.log(
            max(statistics.median(new_turn.samples_ns(phase)), 1)
            / max(statistics.median(old_turn.samples_ns(phase)), 1)
        )
        for new_turn, old_turn in zip(new.turns, old.turns, strict=False)
    )


def estimate_mean(observations: Sequence[float]) -> Estimate:
    count = len(observations)
    spread = max(statistics.stdev(observations), MIN_SPREAD) if count > 1 else math.inf
    return Estimate(statistics.fmean(observations), spread / math.sqrt(count), count - 1)


def estimate_paired(
    new: Sequence[ProcessSamples], old: Sequence[ProcessSamples], phase: Phase
) -> Estimate:
    """New ÷ old, from processes that took turns, round by round."""
    return estimate_mean([paired_log_ratio(*pair, phase) for pair in zip(new, old, strict=True)])
