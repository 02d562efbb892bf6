"""Decides, case by case, what a night means for the alerts and the baselines."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from gradmark.compare.comparator import Comparator
from gradmark.model.alerts import Alert, Baseline
from gradmark.model.case import Case
from gradmark.model.comparisons import STATUS, Comparison, Verdict
from gradmark.model.environment import EnvironmentChanges
from gradmark.model.metrics import SIZES, TIMES
from gradmark.model.records import RunHeader, Status
from gradmark.nightly.evidence import Evidence
from gradmark.nightly.trend import MIN_NIGHTS_FOR_STEPS, Regression, find_regressions
from gradmark.store.alert_log import AlertLog
from gradmark.store.series import Series

MIN_CHANGE_TO_UPDATE = 1.25  # an open alert's size is rewritten when it has moved by this factor


@dataclass
class AlertUpdater:
    log: AlertLog
    tonight: RunHeader
    comparator: Comparator  # for unpaired evidence
    history_rows: list[Comparison] = field(default_factory=list)
    unexplained: list[Case] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._moves: dict[Baseline, list[str]] = defaultdict(list)

    def update(self, evidence: Mapping[Case, Evidence]) -> None:
        watched = {case: x for case, x in evidence.items() if not x.measurement.third_party}
        for case, known in watched.items():
            self._consider(case.id, known)
        for alert in list(self.log.open.values()):
            is_ours = alert.case in evidence or {*alert.suites} <= {*self.tonight.suites}
            if is_ours and alert.case not in watched:
                self.log.close(alert.id, "no longer watched")
        for baseline, case_ids in self._moves.items():
            self.log.set_baseline(baseline, case_ids)

    def _consider(self, case_id: str, known: Evidence) -> None:
        standing, status = self.log.open.get(case_id), known.measurement.status
        if standing and standing.status is Status.SKIPPED:
            known = replace(
                known, could_run=known.could_run or standing.machine == known.series.machine
            )
        alert = self._about_status(known)
        is_accepted = alert is not None and self.log.accepted.get(case_id) is alert.status
        if is_accepted:
            alert = None
        if status.is_correct:
            alert = (
                alert or self._about_pairing(case_id, known) or self._about_history(case_id, known)
            )
        if alert:
            self._raise(alert, standing)
        elif standing and self._has_recovered(standing, known):
            self.log.close(case_id, "fixed" if status.is_correct else f"now {status}")
        if status.is_correct:
            if not is_accepted and case_id in self.log.accepted:
                self.log.clear_acceptance(case_id)
            self._move_baseline(case_id, known)

    def _raise(self, alert: Alert, standing: Alert | None) -> None:
        if standing is None or (
            alert.status != standing.status and not _both_timed(alert, standing)
        ):
            self.log.raise_alert(alert)
        elif (new := alert.worst.interval) and (old := standing.worst.interval):
            has_moved = abs(math.log(new.ratio / old.ratio)) > math.log(MIN_CHANGE_TO_UPDATE)
            if has_moved or not {*standing.metrics} & {*alert.metrics}:
                self.log.raise_alert(replace(standing, worst=alert.worst, metrics=alert.metrics))

    def _alert(self, rows: Sequence[Comparison], known: Evidence, good: str | None) -> Alert:
        # The total time comes first if it moved, since it matters most to a training loop.
        worst = min(rows, key=lambda row: (row.metric != "total_s", row.urgency))
        last_two = known.series.runs[-2:]
        return Alert(
            worst,
            known.measurement.status,
            known.paired is not None,
            self.tonight.run_id,
            known.series.machine,
            self.tonight.suites,
            good,
            self.tonight.commit,
            bool(self.tonight.dirty),
            tuple(row.metric for row in rows),
            last_two[-1].environment.changes_since(last_two[0].environment),
        )

    def _about_status(self, known: Evidence) -> Alert | None:
        measurement = known.measurement
        status, reason, metrics = measurement.status, measurement.reason, (STATUS,)
        if status.is_correct and known.failed_check:
            status, reason, metrics = (
                known.failed_check.status,
                known.failed_check.summary,
                ("check",),
            )
        elif status.is_correct and known.failure_while_paired:
            status, reason = known.failure_while_paired.status, known.failure_while_paired.reason
        was_measured = known.could_run or (known.series.values["total_s"] > 0).any()
        if status.is_correct or (status is Status.SKIPPED and not was_measured):
            return None
        row = Comparison(measurement.case, STATUS, Verdict.REGRESSED, reason=reason)
        alert = self._alert([row], known, known.last_good.commit if known.last_good else None)
        return replace(alert, status=status, metrics=metrics)

    def _about_pairing(self, case_id: str, known: Evidence) -> Alert | None:
        rows = [row for row in known.paired or () if row.verdict is Verdict.REGRESSED]
        if not rows:
            return None
        last_good = known.last_good and not known.last_good.dirty and known.last_good.commit
        is_usable = last_good and (last_good != self.tonight.commit or self.tonight.dirty)
        good = last_good if last_good and is_usable else self.log.baselines[case_id].commit
        return self._alert(rows, known, good)

    def _about_history(self, case_id: str, known: Evidence) -> Alert | None:
        baseline = self.log.baselines.get(case_id)
        if baseline is None:
            return None
        series = known.series.since(baseline.history_from)

        def escapes_pairing(night: int) -> bool:
            is_covered = (
                known.paired is not None and baseline.paired_from <= series.runs[night - 1].run_id
            )
            return not is_covered or bool(_changes_around(series, night))

        found: list[Regression] = find_regressions(series, self.comparator, lambda night: True)
        if found and known.paired is not None:
            found = find_regressions(series, self.comparator, escapes_pairing)
            if not found and len(series.runs) >= MIN_NIGHTS_FOR_STEPS:
                self.unexplained.append(series.case)
        if not found:
            return None
        rows, night = [regression.comparison for regression in found], found[0].night
        self.history_rows += [replace(row, reason="from history, not paired") for row in rows]
        changes = _changes_around(series, night)
        commits = (
            (None, None) if changes else (series.runs[night - 1].commit, series.runs[night].commit)
        )
        alert = self._alert(rows, known, commits[0])
        return replace(alert, is_paired=False, bad=commits[1], environment_changes=changes)

    def _has_recovered(self, alert: Alert, known: Evidence) -> bool:
        is_here = alert.machine == known.series.machine
        if not known.measurement.status.is_correct:
            return is_here
        is_back = alert.status is Status.SKIPPED
        if (
            not is_here
            and not is_back
            and (alert.bad, alert.dirty) == (self.tonight.commit, self.tonight.dirty)
        ):
            return False  # the same code passing on another machine is no fix
        if not alert.status.is_correct or alert.worst.interval is None:
            return True
        if alert.is_paired and known.paired is not None:
            peak = alert.worst.interval.ratio
            return all(
                row.interval.ratio
                <= min(peak**0.5, 1 + self.comparator.thresholds(row.case, row.metric))
                and row.interval.high < peak
                for row in known.paired
                if row.metric in alert.metrics
                and row.verdict is Verdict.INCONCLUSIVE
                and row.interval
                if row.metric == alert.worst.metric or row.interval.low > 1
            )
        now = float(known.series.values[alert.worst.metric][-1])
        halfway = math.sqrt((alert.worst.old or 0) * (alert.worst.new or 0))
        return is_here and now <= max(halfway, alert.worst.old or 0)

    def _move_baseline(self, case_id: str, known: Evidence) -> None:
        run, old = self.tonight, self.log.baselines.get(case_id)
        if old is None:
            self._moves[Baseline(run.commit, run.run_id, run.run_id)].append(case_id)
            return
        if case_id in self.log.open or run.dirty or not run.commit or run.commit == old.commit:
            return
        rows = known.paired or ()
        has_gained = any(
            row.verdict is Verdict.IMPROVED and row.metric in ("total_s", *SIZES) for row in rows
        ) and all(
            row.interval.ratio <= 1 + self.comparator.thresholds(row.case, row.metric)
            for row in rows
            if row.metric in TIMES and row.interval
        )
        if known.baseline_is_lost or not old.commit:
            self._moves[Baseline(run.commit, run.run_id, old.history_from)].append(case_id)
        elif has_gained or (old.slack and rows):
            self._moves[replace(old, commit=run.commit, slack=())].append(case_id)


def _both_timed(first: Alert, second: Alert) -> bool:
    return first.status.is_correct and second.status.is_correct


def _changes_around(series: Series, night: int) -> EnvironmentChanges:
    """A step may be placed a night or two from where it really is."""
    before, after = (
        series.runs[max(night - 2, 0)],
        series.runs[min(night + 1, len(series.runs) - 1)],
    )
    return after.environment.changes_since(before.environment)
