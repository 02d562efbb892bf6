"""Pairs tonight's cases with their baselines, and accepts a change as the new baseline."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from gradmark.loading.alert_log import AlertLog
from gradmark.loading.git import GitError
from gradmark.loading.night_notes import is_nightly, read_notes
from gradmark.loading.revisions import RevisionBuildError
from gradmark.loading.store import stored_runs
from gradmark.vocabulary.alerts import Alert, Baseline
from gradmark.vocabulary.case import Case
from gradmark.vocabulary.comparisons import Comparison, Verdict
from gradmark.vocabulary.errors import GradmarkError
from gradmark.vocabulary.records import Run
from gradmark.workflows.compare import ProgressBar
from gradmark.workflows.pairing import judge_for, pair
from gradmark.workflows.plan import Plan
from gradmark.workflows.sides import Sides, label_of


@dataclass
class Pairings:
    rows: dict[Case, list[Comparison]] = field(default_factory=dict)  # empty for the same code
    base_can_run: set[Case] = field(default_factory=set)
    notices: list[str] = field(default_factory=list)


def pair_with_baselines(
    sides: Sides, head: Plan, run: Run, log: AlertLog, bar: ProgressBar
) -> Pairings:
    pairings = Pairings()
    by_commit: dict[str, list[Case]] = {}
    for each in run.measurements:
        baseline = log.baselines.get(each.case.id)
        if baseline and baseline.commit and not each.third_party:
            by_commit.setdefault(baseline.commit, []).append(each.case)
    timed = {each.case for each in run.measurements if each.status.is_correct}
    plain = judge_for(head, len(timed))

    def threshold(case: Case, metric: str) -> float:
        return (1 + plain.thresholds(case, metric)) * log.baselines[case.id].slack - 1

    for commit, cases in by_commit.items():
        if commit == run.header.commit and not run.header.dirty:
            pairings.rows |= {case: [] for case in cases}
            continue
        try:
            with sides.open(sides.repository.resolve(commit), head.interpreters) as opened:
                base = opened.with_cases(cases)
                pairings.base_can_run |= {case for case in cases if not base.foregone(case)}
                with bar(len(cases)) as progress:
                    for done, case in enumerate(cases):
                        progress(case, done)
                        if case in timed:
                            pairing = pair(base, head, case, replace(plain, thresholds=threshold))
                            if pairing.old.status.is_correct:
                                pairings.rows[case] = pairing.comparisons
        except (GitError, RevisionBuildError) as error:
            cause = str(error).partition("\n")[0]
            pairings.notices.append(
                f"{len(cases)} case(s) were judged by history alone, as their baseline "
                f"{label_of(commit)} cannot be measured: {cause}"
            )
    return pairings


def find_alert(log: AlertLog, given: str) -> Alert:
    matches = [alert for key, alert in log.open.items() if given and key.startswith(given.lower())]
    if len(matches) == 1:
        return matches[0]
    known = ", ".join([alert.id for alert in matches or log.open.values()][:10]) or "none"
    problem = "is the start of several ids" if matches else "is no open alert; those open are"
    raise GradmarkError(f"{given!r} {problem}: {known}")


def accept(
    alert: Alert, note: str, log: AlertLog, store: Path, warn: Callable[[str], None]
) -> None:
    """The level of the case's latest night becomes its baseline."""
    nights = [
        run
        for run in stored_runs(store, warn)
        if is_nightly(run.folder) and run.header.suites == alert.suites
    ]
    log.accept(alert, note)
    if not alert.status.is_correct:
        return
    header = nights[-1].header if nights else None
    run_id = header.run_id if header else alert.opened
    commit, dirty = (header.commit, header.dirty) if header else (alert.bad, alert.dirty)
    baseline = Baseline(commit, run_id, run_id)
    if dirty and alert.is_paired and alert.id in log.baselines:
        # No commit holds the new level yet, so the old one stays, with room for the change.
        rows = [alert.worst, *(read_notes(nights[-1].folder).comparisons if nights else ())]
        slack = max(
            row.interval.high
            for row in rows
            if row.case == alert.case and row.verdict is Verdict.REGRESSED and row.interval
        )
        baseline = replace(baseline, commit=log.baselines[alert.id].commit, slack=slack)
    log.set_baseline(baseline, [alert.id])
