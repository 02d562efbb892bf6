"""One night: check, measure, pair with the baselines, and update the alerts."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock, Timeout

from gradmark.analysis.comparing import Judge
from gradmark.analysis.verdict import GUARD, level_for_one_look
from gradmark.execution.cluster import Cluster
from gradmark.execution.interpreters import Interpreters
from gradmark.loading.alert_log import AlertLog
from gradmark.loading.files import writing
from gradmark.loading.git import commit_and_dirty
from gradmark.loading.night_notes import is_nightly, read_notes, write_notes
from gradmark.loading.project import Project
from gradmark.loading.revisions import Repository
from gradmark.loading.run_writer import RunWriter
from gradmark.loading.selection import Selection
from gradmark.loading.series import read_series
from gradmark.loading.settings import Settings
from gradmark.loading.store import StoredRun, stored_runs
from gradmark.loading.suites import UNKNOWN_IMPLEMENTATIONS, Suite
from gradmark.vocabulary.alerts import Alert, NightNotes
from gradmark.vocabulary.case import Case
from gradmark.vocabulary.comparisons import TIMES, Verdict, environment_changes
from gradmark.vocabulary.errors import GradmarkError
from gradmark.vocabulary.findings import Review, subject_of
from gradmark.vocabulary.records import Run, Status
from gradmark.workflows.alerting import Alerting, Evidence
from gradmark.workflows.baselines import Pairings, pair_with_baselines
from gradmark.workflows.check import review_plan
from gradmark.workflows.compare import ProgressBar
from gradmark.workflows.plan import Plan, prepare
from gradmark.workflows.run import new_header, run
from gradmark.workflows.sides import Sides

NIGHTS_TO_LOSE_A_BASELINE = 3  # that keeps failing to build or run
_HOST = ("cpu", "cpus", "memory")
Warn = Callable[[str], None]


@dataclass(frozen=True)
class Night:
    run: Run
    notes: NightNotes
    closed: tuple[Alert, ...]


@contextmanager
def store_to_itself(store: Path, warn: Warn) -> Iterator[None]:
    """The system releases the lock if this process is killed."""
    lock = FileLock(store / ".nightly.lock")
    with writing(store):
        store.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            warn(f"waiting for another nightly on {store}")
            lock.acquire()
    try:
        yield
    finally:
        lock.release()


def nightly(
    project: Project,
    settings: Settings,
    suites: list[Suite],
    log: AlertLog,
    bar: ProgressBar,
    warn: Warn,
    cluster: Cluster | None = None,
) -> Night:
    commit, dirty = commit_and_dirty(project.root, settings.store)
    sides = Sides(project, settings, Repository.of(project), cluster) if commit else None
    names = tuple(suite.name for suite in suites)
    earlier = stored_runs(settings.store, warn)
    nights = [
        each for each in earlier if is_nightly(each.folder) and {*each.header.suites} <= {*names}
    ]
    last_run, last_notes = _last_night(nights, warn)
    with Interpreters(settings.interpreters) as interpreters, ExitStack() as stack:
        if sides:
            head = stack.enter_context(sides.open(None, interpreters))
        else:
            head = prepare(project, settings, interpreters).on_cluster(cluster)
        head = head.with_suites(suites, Selection())
        head = replace(head, cases=_with_vanished(head, last_run, log))
        reviews = review_plan(head, bar)
        writer = RunWriter.create(
            settings.store, new_header(names, head.environment, commit, dirty)
        )
        with writer, bar(len(head.cases)) as progress:
            measured = run(replace(head, reviews=reviews), writer, progress)
        pairings = pair_with_baselines(sides, head, measured, log, bar) if sides else Pairings()

    # What people measure in a tree that they are still editing says nothing of the project.
    runs = [each for each in earlier if is_nightly(each.folder) or not each.header.dirty]
    runs.append(StoredRun(writer.folder, measured.header))
    streaks = {x.id: last_notes.nights_unpaired.get(x.id, 0) + 1 for x in pairings.unpaired}
    pairings.lost |= {x for x in pairings.unpaired if streaks[x.id] >= NIGHTS_TO_LOSE_A_BASELINE}
    pairings.could_run |= _ran_here(last_run, measured)
    evidence = _evidence(measured, runs, pairings, reviews, warn)
    for case in _fine_cases(last_run, last_notes, settings) & evidence.keys():
        evidence[case] = replace(evidence[case], last_good=last_run and last_run.header)  # type: ignore[arg-type]

    before = dict(log.open)
    judge = Judge(settings.threshold_for, level_for_one_look(len(evidence)), settings.drift)
    alerting = Alerting(log, measured.header, judge)
    alerting.update(evidence)
    if alerting.unexplained:
        pairings.notices.append(
            f"{len(alerting.unexplained)} case(s) have slowed over time, and so have their "
            "baselines: the machine may have changed. See `gradmark history` and `gradmark doctor`."
        )
    if dirty:
        pairings.notices.append("The tree has uncommitted changes, so no baseline can move to it.")
    rows = (*(row for rows in pairings.rows.values() for row in rows), *alerting.history_rows)
    alerts = tuple(alert for alert in log.open.values() if alert.case in evidence)
    notes = NightNotes(rows, reviews, tuple(pairings.notices), alerts, streaks)
    write_notes(runs[-1].folder, notes)
    return Night(
        measured,
        notes,
        tuple(alert for alert in before.values() if alert.id not in log.open),
    )


def _last_night(nights: Sequence[StoredRun], warn: Warn) -> tuple[Run | None, NightNotes]:
    for night in reversed(nights):
        with suppress(GradmarkError):  # reading the series will report it
            return night.read(samples=False), read_notes(night.folder, warn)
    return None, NightNotes()


def _with_vanished(plan: Plan, last: Run | None, log: AlertLog) -> tuple[Case, ...]:
    """Also last night's cases whose implementation has gone, so that their absence is recorded."""
    points = {case.point for case in plan.cases}
    vanished = [
        case
        for case in (
            each.case for each in (last.measurements if last else ()) if not each.third_party
        )
        if case.point in points
        and case.implementation != UNKNOWN_IMPLEMENTATIONS
        and case.implementation
        not in getattr(plan.catalogue.ops.get(case.op), "implementations", ())
        and log.accepted.get(case.id) is not Status.SKIPPED
    ]
    named = {case.point for case in vanished}
    kept = (
        x for x in plan.cases if x.implementation != UNKNOWN_IMPLEMENTATIONS or x.point not in named
    )
    return tuple(dict.fromkeys([*kept, *vanished]))


def _evidence(
    measured: Run,
    runs: Sequence[StoredRun],
    pairings: Pairings,
    reviews: Sequence[Review],
    warn: Warn,
) -> dict[Case, Evidence]:
    series = {(each.case, each.machine): each for each in read_series(runs, warn)}
    failed = {each.subject: each for each in reviews if each.status.is_failure}
    return {
        (case := measurement.case): Evidence(
            measurement,
            series[case, measured.machine_of(measurement)],
            pairings.rows.get(case),
            # An implementation's first case carries the alert for a crash under the probes.
            failed.pop(subject_of(case), None) if measurement.processes else None,
            pairings.failures.get(case),
            case in pairings.could_run,
            case in pairings.lost,
        )
        for measurement in measured.measurements
    }


def _ran_here(last: Run | None, tonight: Run) -> set[Case]:
    """Last night's cases, if this host ran them. A card that has gone changes only its label."""
    if last is None or {*_HOST} & {
        *environment_changes(last.header.environment, tonight.header.environment)
    }:
        return set()
    return {each.case for each in last.measurements if each.status.is_correct}


def _fine_cases(last: Run | None, notes: NightNotes, settings: Settings) -> set[Case]:
    """Those that were right last night, and had not begun to creep."""
    creeping = {
        row.case
        for row in notes.comparisons
        if row.verdict is Verdict.REGRESSED
        or (
            row.metric in TIMES
            and row.interval
            and row.interval.ratio > 1 + GUARD * settings.threshold_for(row.case, row.metric)
        )
    }
    return {
        each.case for each in (last.measurements if last else ()) if each.status.is_correct
    } - creeping
