"""Applies the rules to each case: opens, updates and closes alerts, and moves baselines."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from gradmark.compare.comparator import Comparator
from gradmark.model.alerts import Alert, Baseline
from gradmark.model.case import Case
from gradmark.model.comparisons import Verdict
from gradmark.model.metrics import SIZES, TIMES
from gradmark.model.records import RunHeader, Status
from gradmark.nightly.evidence import Evidence
from gradmark.nightly.rules import RULES
from gradmark.nightly.rules.context import RuleContext
from gradmark.store.alert_log import AlertLog

MIN_CHANGE_TO_UPDATE = 1.25  # an open alert's size is rewritten when it has moved by this factor


class AlertUpdater:
    def __init__(self, log: AlertLog, tonight: RunHeader, comparator: Comparator) -> None:
        """`comparator` is for unpaired evidence."""
        self.log, self.tonight, self.comparator = log, tonight, comparator
        self.context = RuleContext(log, tonight, comparator)
        self._moves: dict[Baseline, list[str]] = defaultdict(list)

    def update(self, by_case: Mapping[Case, Evidence]) -> None:
        watched = {case: x for case, x in by_case.items() if not x.measurement.third_party}
        for case, evidence in watched.items():
            self._consider(case.id, evidence)
        for alert in list(self.log.open.values()):
            is_covered_tonight = alert.case in by_case or {*alert.suites} <= {*self.tonight.suites}
            if is_covered_tonight and alert.case not in watched:
                self.log.close(alert.id, "no longer watched")
        for baseline, case_ids in self._moves.items():
            self.log.set_baseline(baseline, case_ids)

    def _consider(self, case_id: str, evidence: Evidence) -> None:
        open_alert, status = self.log.open.get(case_id), evidence.measurement.status
        if open_alert and open_alert.status is Status.SKIPPED:
            evidence = replace(
                evidence,
                could_run=evidence.could_run or open_alert.machine == evidence.series.machine,
            )
        alert, is_accepted = None, False
        for found in filter(None, (rule(evidence, self.context) for rule in RULES)):
            if self.log.accepted.get(case_id) is not found.status:
                alert = found
                break
            is_accepted = True
        if alert:
            self._raise(alert, open_alert)
        elif open_alert and self._has_recovered(open_alert, evidence):
            self.log.close(case_id, "fixed" if status.is_correct else f"now {status}")
        if status.is_correct:
            if not is_accepted and case_id in self.log.accepted:
                self.log.clear_acceptance(case_id)
            self._move_baseline(case_id, evidence)

    def _raise(self, alert: Alert, open_alert: Alert | None) -> None:
        if open_alert is None or (
            alert.status != open_alert.status and not _both_timed(alert, open_alert)
        ):
            self.log.raise_alert(alert)
        elif (new := alert.worst.interval) and (old := open_alert.worst.interval):
            has_moved = abs(math.log(new.ratio / old.ratio)) > math.log(MIN_CHANGE_TO_UPDATE)
            if has_moved or not {*open_alert.metrics} & {*alert.metrics}:
                self.log.raise_alert(replace(open_alert, worst=alert.worst, metrics=alert.metrics))

    def _has_recovered(self, alert: Alert, evidence: Evidence) -> bool:
        is_here = alert.machine == evidence.series.machine
        if not evidence.measurement.status.is_correct:
            return is_here
        was_skipped = alert.status is Status.SKIPPED
        if (
            not is_here
            and not was_skipped
            and (alert.bad, alert.dirty) == (self.tonight.commit, self.tonight.dirty)
        ):
            return False  # the same code passing on another machine is no fix
        if not alert.status.is_correct or alert.worst.interval is None:
            return True
        if alert.is_paired and evidence.paired is not None:
            peak = alert.worst.interval.ratio
            return all(
                row.interval.ratio
                <= min(peak**0.5, 1 + self.comparator.thresholds(row.case, row.metric))
                and row.interval.high < peak
                for row in evidence.paired
                if row.metric in alert.metrics
                and row.verdict is Verdict.INCONCLUSIVE
                and row.interval
                if row.metric == alert.worst.metric or row.interval.low > 1
            )
        now = float(evidence.series.values[alert.worst.metric][-1])
        halfway = math.sqrt((alert.worst.old or 0) * (alert.worst.new or 0))
        return is_here and now <= max(halfway, alert.worst.old or 0)

    def _move_baseline(self, case_id: str, evidence: Evidence) -> None:
        run, old = self.tonight, self.log.baselines.get(case_id)
        if old is None:
            self._moves[Baseline(run.commit, run.run_id, run.run_id)].append(case_id)
            return
        if case_id in self.log.open or run.dirty or not run.commit or run.commit == old.commit:
            return
        rows = evidence.paired or ()
        has_gained = any(
            row.verdict is Verdict.IMPROVED and row.metric in ("total_s", *SIZES) for row in rows
        ) and all(
            row.interval.ratio <= 1 + self.comparator.thresholds(row.case, row.metric)
            for row in rows
            if row.metric in TIMES and row.interval
        )
        if evidence.baseline_is_lost or not old.commit:
            self._moves[Baseline(run.commit, run.run_id, old.history_from)].append(case_id)
        elif has_gained or (old.accepted_ratios and rows):
            self._moves[replace(old, commit=run.commit, accepted_ratios=())].append(case_id)


def _both_timed(first: Alert, second: Alert) -> bool:
    return first.status.is_correct and second.status.is_correct
