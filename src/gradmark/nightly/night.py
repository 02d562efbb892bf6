"""One night: check, measure, pair with the baselines, and update the alerts."""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace

from gradmark.compare.checkouts import Checkouts
from gradmark.compare.comparator import Comparator
from gradmark.config.filters import Selection
from gradmark.config.settings import Settings
from gradmark.config.suites import UNKNOWN_IMPLEMENTATIONS, Suite
from gradmark.model.alerts import Alert, NightNotes
from gradmark.model.case import Case
from gradmark.model.errors import Warn
from gradmark.model.findings import REFERENCE
from gradmark.model.records import Run, RunHeader, Status
from gradmark.nightly.alerting import AlertUpdater
from gradmark.nightly.baselines import Pairings, pair_with_baselines
from gradmark.nightly.evidence import LastNight, gather_evidence
from gradmark.project.git import commit_and_dirty
from gradmark.project.layout import Project
from gradmark.project.revisions import Repository
from gradmark.runner.check import review_plan
from gradmark.runner.plan import Plan, prepare
from gradmark.runner.progress import ProgressBar
from gradmark.runner.run import run
from gradmark.stats.verdict import level_for_one_look
from gradmark.store.alert_log import AlertLog
from gradmark.store.new_header import new_header
from gradmark.store.night_notes import is_nightly, write_notes
from gradmark.store.run_writer import RunWriter
from gradmark.store.runs import StoredRun, stored_runs
from gradmark.store.series import read_series
from gradmark.workers.cluster import Cluster
from gradmark.workers.parent.fork_server_pool import ForkServerPool


@dataclass(frozen=True)
class Night:
    run: Run
    notes: NightNotes
    closed: tuple[Alert, ...]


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
    checkouts = Checkouts(project, settings, Repository.of(project), cluster) if commit else None
    names = tuple(suite.name for suite in suites)
    earlier = stored_runs(settings.store, warn)
    last = LastNight.among(earlier, names, warn)
    with ForkServerPool(settings.interpreters) as fork_servers, ExitStack() as stack:
        if checkouts:
            head = stack.enter_context(checkouts.open(None, fork_servers))
        else:
            head = prepare(project, settings, fork_servers).on_cluster(cluster)
        head = head.with_suites(suites, Selection())
        head = replace(head, cases=_with_vanished(head, last, log))
        reviews = review_plan(head, bar)
        head = head.with_reviews(reviews)
        header = new_header(names, head.environment, commit, dirty)
        with (
            RunWriter.create(settings.store, header, head.cases) as writer,
            bar(len(head.cases)) as progress,
        ):
            tonight = run(head, writer, progress)
        pairings = (
            pair_with_baselines(checkouts, replace(head, reviews=()), tonight, log, bar)
            if checkouts
            else Pairings()
        )

    # Manual runs of a tree with uncommitted changes are left out of the history.
    runs = [each for each in earlier if is_nightly(each.folder) or not each.header.dirty]
    history = read_series([*runs, StoredRun(writer.folder, writer.header)], warn)
    evidence = gather_evidence(tonight, history, pairings, reviews, last, settings.threshold_for)
    open_before = list(log.open.values())
    comparator = Comparator(
        settings.threshold_for, level_for_one_look(len(evidence)), settings.drift
    )
    updater = AlertUpdater(log, header, comparator)
    updater.update(evidence)
    notes = NightNotes(
        (*itertools.chain(*pairings.rows.values()), *updater.context.history_rows),
        reviews,
        (*pairings.notices, *_notices(updater, header)),
        tuple(alert for alert in log.open.values() if alert.case in evidence),
        last.nights_unpaired(pairings),
    )
    write_notes(writer.folder, notes)
    return Night(tonight, notes, tuple(each for each in open_before if each.id not in log.open))


def _notices(updater: AlertUpdater, tonight: RunHeader) -> Iterator[str]:
    if updater.context.unexplained:
        yield (
            f"{len(updater.context.unexplained)} case(s) have slowed over time, and so have their "
            "baselines: the machine may have changed. See `gradmark history` and `gradmark doctor`."
        )
    if tonight.dirty:
        yield "The tree has uncommitted changes, so no baseline can move to it."


def _with_vanished(plan: Plan, last: LastNight, log: AlertLog) -> tuple[Case, ...]:
    """Also last night's cases whose implementation has gone, so that their absence is recorded."""
    points = {case.point for case in plan.cases}

    def has_vanished(case: Case) -> bool:
        return (
            case.point in points
            and case.implementation not in (UNKNOWN_IMPLEMENTATIONS, REFERENCE)
            and plan.catalogue.implementation_of(case) is None
            and log.accepted.get(case.id) is not Status.SKIPPED
        )

    vanished = [x.case for x in last.measurements if not x.third_party and has_vanished(x.case)]
    stand_ins = {replace(case, implementation=UNKNOWN_IMPLEMENTATIONS) for case in vanished}
    return tuple(dict.fromkeys([*(x for x in plan.cases if x not in stand_ins), *vanished]))
