"""Accepts the change behind an alert as that case's new baseline."""

from dataclasses import replace
from pathlib import Path

from gradmark.model.alerts import Alert, Baseline
from gradmark.model.comparisons import Verdict
from gradmark.model.errors import GradmarkError, Warn
from gradmark.store.alert_log import AlertLog
from gradmark.store.night_notes import read_notes
from gradmark.store.runs import stored_runs


def find_alert(log: AlertLog, given: str) -> Alert:
    matches = [alert for key, alert in log.open.items() if given and key.startswith(given.lower())]
    if len(matches) == 1:
        return matches[0]
    known = ", ".join([alert.id for alert in matches or log.open.values()][:10]) or "none"
    problem = "is the start of several ids" if matches else "is no open alert; those open are"
    raise GradmarkError(f"{given!r} {problem}: {known}")


def accept(alert: Alert, note: str, log: AlertLog, store: Path, warn: Warn) -> None:
    """The level of the case's latest night becomes its baseline."""
    log.accept(alert, note)
    if not alert.status.is_correct:
        return
    commit, dirty, run_id, rows = alert.bad, alert.dirty, alert.opened, [alert.worst]
    for run in reversed(stored_runs(store, warn)):
        notes = read_notes(run.folder, warn)
        if any(each.key == alert.key for each in notes.alerts):
            commit, dirty, run_id = run.header.commit, bool(run.header.dirty), run.header.run_id
            rows += [row for row in notes.comparisons if row.case == alert.case]
            break
    baseline, old = Baseline(commit, run_id, run_id), log.baselines.get(alert.id)
    if dirty and alert.is_paired and old:
        # No commit holds the new level yet, so the old one stays, with room for the change.
        accepted_ratios = dict(old.accepted_ratios) | {
            row.metric: row.interval.ratio
            for row in rows
            if row.interval and row.interval.ratio > 1 and row.verdict is not Verdict.UNCHANGED
        }
        baseline = replace(
            baseline, commit=old.commit, accepted_ratios=tuple(accepted_ratios.items())
        )
    log.set_baseline(baseline, [alert.id])
