"""The one function that turns a ratio's interval into a verdict, and the levels that it needs."""

import math

from gradmark.vocabulary.comparisons import Verdict
from gradmark.vocabulary.records import Interval

FALSE_ALARMS_PER_RUN = 0.01  # the chance of any false verdict, over all of a run's timings
# Identical code can differ by this share of the threshold in every process, through its layout.
GUARD = 1 / 3
# The numbers of pairs at which sampling may stop. Each look spends a share of the level.
LOOKS = (4, 6, 9, 13, 19, 28, 42)


def verdict(interval: Interval, threshold: float) -> Verdict:
    """A change must be both large enough to matter and too large to be noise."""
    limit, guard = 1 + threshold, (1 + threshold) ** GUARD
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
    return float(max(threshold, (1 + threshold) ** GUARD * width - 1))


def level_per_look(timings: int) -> float:
    """A change is called only if two independent samples both show it, so their levels multiply."""
    return min(0.05, math.sqrt(FALSE_ALARMS_PER_RUN / max(timings, 1))) / len(LOOKS)


def level_for_one_look(timings: int) -> float:
    return FALSE_ALARMS_PER_RUN / max(timings, 1)
