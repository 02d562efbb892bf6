"""Which old runs a store can do without."""

import itertools
from collections.abc import Iterator, Sequence
from datetime import datetime

import numpy as np

from gradmark.model.errors import Warn
from gradmark.model.metrics import SIZES, WHOLE_TIMES
from gradmark.nightly.trend import MIN_NIGHTS_FOR_STEPS
from gradmark.stats.steps import detect_steps
from gradmark.store.alert_log import AlertLog
from gradmark.store.runs import StoredRun
from gradmark.store.series import Series, on_branch, read_series

_MARGINS = (4, 8, 16, 32, 64, 10**9)  # runs kept on each side of a step, until it shows as it did


def dispensable_runs(
    runs: Sequence[StoredRun], log: AlertLog, before: datetime, warn: Warn
) -> list[StoredRun]:
    """Of the runs before that time, all but one a week and those that something needs."""
    kept = {run.header.run_id for run in runs if run.header.started >= before}
    kept |= {*_by_schedule(runs), *_for_alerts(runs, log)}
    branches = {run.header.branch for run in runs if run.header.branch} or {""}
    every = [x for branch in branches for x in read_series(on_branch(runs, branch), warn)]
    for series in every:
        kept.update(_at_changes(series))
    steps = [_steps(series, {run.run_id for run in series.runs}) for series in every]
    for series, found in zip(every, steps, strict=True):
        kept.update(_around(series, found, _MARGINS[0]))
    # Thinning must neither lose a step nor make one, as it might of a slow drift.
    for margin in _MARGINS[1:]:
        count = len(kept)
        for series, found in zip(every, steps, strict=True):
            kept.update(_around(series, found ^ _steps(series, kept), margin))
        if len(kept) == count and all(
            x == _steps(y, kept) for x, y in zip(steps, every, strict=True)
        ):
            break
    return [run for run in runs if run.header.run_id not in kept]


def _by_schedule(runs: Sequence[StoredRun]) -> Iterator[str]:
    """For each machine, branch and set of suites: the first, each week's last and the latest."""
    kinds: dict[object, list[StoredRun]] = {}
    for run in (each for each in runs if each.is_finished):
        kinds.setdefault((run.header.machine, run.header.branch, run.header.suites), []).append(run)
    for alike in kinds.values():
        weekly = {run.header.started.isocalendar()[:2]: run for run in alike}
        for run in (alike[0], *weekly.values(), *alike[-MIN_NIGHTS_FOR_STEPS:]):
            yield run.header.run_id


def _for_alerts(runs: Sequence[StoredRun], log: AlertLog) -> Iterator[str]:
    yield from (alert.opened for alert in log.raised.values())
    commits = {commit for alert in log.open.values() for commit in (alert.good, alert.bad)}
    for baseline in log.baselines.values():
        yield from (baseline.paired_from, baseline.history_from)
        commits.add(baseline.commit)
    headers = (run.header for run in reversed(runs) if run.header.commit in commits - {None})
    yield from {(x.commit, x.machine, x.branch, x.suites): x.run_id for x in headers}.values()


def _at_changes(series: Series) -> Iterator[str]:
    """Both sides of a change of environment or of status, and the lowest use of memory."""
    is_timed = series.values["total_s"] > 0
    for index, (old, new) in enumerate(itertools.pairwise(series.runs)):
        if is_timed[index] != is_timed[index + 1] or old.environment != new.environment:
            yield from (old.run_id, new.run_id)
    for values in (series.values[metric] for metric in SIZES):
        if not np.isnan(values).all():
            yield series.runs[int(np.nanargmin(values))].run_id


def _steps(series: Series, kept: set[str]) -> set[tuple[str, int]]:
    """Each metric's, as positions in the whole series, when only these runs are left."""
    is_kept = np.array([run.run_id in kept for run in series.runs])
    return {
        (metric, step)
        for metric in (*WHOLE_TIMES, "peak_bytes")
        for step in detect_steps(np.where(is_kept, series.values[metric], np.nan))
    }


def _around(series: Series, steps: set[tuple[str, int]], margin: int) -> Iterator[str]:
    for _, step in steps:
        yield from (run.run_id for run in series.runs[max(step - margin, 0) : step + margin])
