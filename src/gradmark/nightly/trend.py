"""Finds regressions in a case's own history, such as those that an upgrade causes."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gradmark.compare.comparator import Comparator
from gradmark.model.comparisons import Comparison, Verdict
from gradmark.model.metrics import ERRORS, SIZES, WHOLE_TIMES
from gradmark.stats.intervals import DRIFT_DEGREES_OF_FREEDOM, MIN_SPREAD, Estimate, robust_spread
from gradmark.stats.steps import WINDOW_NIGHTS, detect_steps
from gradmark.store.series import Series

MIN_NIGHTS_FOR_STEPS = 10  # a shorter history is judged by its last night alone
_STEP_LEVEL = 0.05  # step detection has already dealt with false alarms


@dataclass(frozen=True)
class Regression:
    comparison: Comparison
    night: int  # the index of the first night at the new level


def find_regressions(
    series: Series, comparator: Comparator, is_eligible: Callable[[int], bool]
) -> list[Regression]:
    """Each metric that is worse than at its best, counting changes on eligible nights only."""
    found = [_in_time(series, metric, comparator, is_eligible) for metric in WHOLE_TIMES]
    found += [
        _in_exact_metric(series, metric, comparator, is_eligible) for metric in (*SIZES, *ERRORS)
    ]
    return [
        regression
        for regression in found
        if regression and regression.comparison.verdict is Verdict.REGRESSED
    ]


def _in_time(
    series: Series, metric: str, comparator: Comparator, is_eligible: Callable[[int], bool]
) -> Regression | None:
    nights = np.flatnonzero(series.values[metric] > 0)
    times = series.values[metric][nights]
    steps = detect_steps(times) if len(times) else []
    if not steps:
        if not 1 < len(times) < MIN_NIGHTS_FOR_STEPS or not is_eligible(int(nights[-1])):
            return None
        old, before = float(np.median(times[:-1])), np.log(times[:-1])
        spread = max(comparator.drift or 0, float(before.std()) * math.sqrt(2))
        estimate = Estimate(math.log(times[-1] / old), spread, DRIFT_DEGREES_OF_FREEDOM)
        row = comparator.of_estimate(series.case, metric, estimate, old, float(times[-1]))
        return Regression(row, int(nights[-1]))
    segments = [segment[-WINDOW_NIGHTS:] for segment in np.split(np.log(times), steps)]
    levels = [float(np.median(segment)) for segment in segments]
    excess, night = 0.0, 0
    for step, (before_step, after_step) in zip(steps, itertools.pairwise(levels), strict=True):
        if is_eligible(int(nights[step])):
            night = night if excess > 0.01 else int(nights[step])
            excess = max(excess + after_step - before_step, 0)
    excess = min(excess, levels[-1] - min(levels))
    deviations = np.concatenate([x - level for x, level in zip(segments, levels, strict=True)])
    error = max(robust_spread(deviations[-WINDOW_NIGHTS:].tolist()), MIN_SPREAD)
    error *= math.sqrt(sum(1 / len(segment) for segment in segments[-2:]))
    estimate = Estimate(excess, error, min(len(deviations), WINDOW_NIGHTS) - 2)
    old, new = math.exp(levels[-1] - excess), math.exp(levels[-1])
    lenient = Comparator(comparator.thresholds, _STEP_LEVEL)
    return Regression(lenient.of_estimate(series.case, metric, estimate, old, new), night)


def _in_exact_metric(
    series: Series, metric: str, comparator: Comparator, is_eligible: Callable[[int], bool]
) -> Regression | None:
    values = series.values[metric]
    if len(values) < 2 or np.isnan(values[-1]) or not (values[:-1] < values[-1]).any():
        return None
    best = float(np.nanmin(values))
    row = comparator.of_values(series.case, metric, best, float(values[-1]))
    if row.verdict is not Verdict.REGRESSED:
        return None
    last_low = int(np.flatnonzero(values < (best + values[-1]) / 2)[-1])
    return Regression(row, last_low + 1) if is_eligible(last_low + 1) else None
