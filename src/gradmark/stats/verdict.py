"""The one function that turns a ratio's interval into a verdict, and the levels that it needs."""

import math

from gradmark.model.comparisons import Verdict
from gradmark.model.records import Interval

FALSE_ALARMS_PER_RUN = 0.02  # bounds the chance of any false verdict, over all of a run's timings
# Memory layout alone can make identical code differ by this share of the threshold.
LAYOUT_NOISE_SHARE = 1 / 3
# Sampling may stop after these numbers of pairs. Each such look uses up a share of the level.
LOOKS = (3, 5, 7, 10, 16, 26, 42)
SCREENING_LEVEL = 0.05  # for each look at the first sample, which only picks out suspects


def verdict(interval: Interval, threshold: float) -> Verdict:
    """A change must be both large enough to matter and too large to be noise."""
    limit, guard = 1 + threshold, (1 + threshold) ** LAYOUT_NOISE_SHARE
    if interval.ratio > limit and interval.low > guard:
        return Verdict.REGRESSED
    if interval.ratio < 1 / limit and interval.high < 1 / guard:
        return Verdict.IMPROVED
    if 1 / limit <= interval.low and interval.high <= limit:
        return Verdict.UNCHANGED
    return Verdict.INCONCLUSIVE


def detectable(interval: Interval, threshold: float) -> float:
    """The smallest slowdown that an interval of this width would have called regressed."""
    width = math.sqrt(interval.high / interval.low)
    return float(max(threshold, (1 + threshold) ** LAYOUT_NOISE_SHARE * width - 1))


def confirming_level(timings: int) -> float:
    """The significance level for each look at the second sample, which must confirm a change.

    Both samples show a false change in one direction with half the product of their levels.
    """
    screening = SCREENING_LEVEL * len(LOOKS)
    return min(0.05, 2 * FALSE_ALARMS_PER_RUN / (screening * max(timings, 1))) / len(LOOKS)


def level_for_one_look(timings: int) -> float:
    """The significance level where no second sample confirms a change: half the usual bound."""
    return FALSE_ALARMS_PER_RUN / (2 * max(timings, 1))
