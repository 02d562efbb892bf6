"""Measures a plan's cases, point by point, into the store."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from gradmark.analysis.statistics import estimate_mean, estimate_paired
from gradmark.execution.cluster import Undone
from gradmark.execution.contender import Contender
from gradmark.execution.rounds import run_round
from gradmark.loading.git import commit_and_dirty
from gradmark.loading.project import Project
from gradmark.loading.run_writer import RunWriter, new_run_id
from gradmark.vocabulary.case import Case, by_point
from gradmark.vocabulary.records import (
    IN_PROCESS,
    Environment,
    Interval,
    Measurement,
    Run,
    RunHeader,
)
from gradmark.workflows.plan import Plan
from gradmark.workflows.sharing import Progress, share_out

MIN_ROUNDS = 4
MAX_ROUNDS = 30
PRECISION = 0.02  # stop early once every interval is within this share of its centre
# Stopping on a narrow interval favours lucky samples. At this level, 95% of them still cover.
ALPHA = 0.025


def run(plan: Plan, writer: RunWriter, progress: Progress) -> Run:
    """Measures the cases that the writer does not hold yet, and seals the run."""
    found = {each.case: each for each in writer.earlier}
    groups = by_point((case for case in plan.cases if case not in found), lambda case: case)
    for group, measured in share_out(_measure_point, [plan], list(groups.values()), progress):
        if isinstance(measured, Undone):
            measured = [plan.unmeasured(case, measured.status, measured.reason) for case in group]
        writer.append(measured)
        found |= {each.case: each for each in measured}
    writer.seal()
    return Run(writer.header, tuple(found[case] for case in plan.cases))


def new_header(
    suites: tuple[str, ...], environment: Environment, commit: str | None, dirty: bool | None
) -> RunHeader:
    started = datetime.now(UTC)
    return RunHeader(new_run_id(started), started, suites, commit, dirty, environment)


def in_process_header(
    suites: tuple[str, ...], environment: Environment, project: Project, store: Path
) -> RunHeader:
    marked = environment | {"method": IN_PROCESS, "allocator": "system"}
    return new_header(suites, marked, *commit_and_dirty(project.root, store))


def measure_together(
    contenders: Sequence[Contender], budget: float, report: Callable[[float], None]
) -> None:
    for done, contender in enumerate(contenders):
        report(0.3 * done / len(contenders))
        contender.inspect()
    _time(contenders, budget, lambda share: report(0.3 + 0.7 * share))


def _measure_point(
    plans: Sequence[Plan], cases: Sequence[Case], report: Callable[[float], None]
) -> list[Measurement]:
    (plan,) = plans
    foregone = {case: plan.foregone(case) for case in cases}
    contenders = {case: plan.contender(case) for case in cases if not foregone[case]}
    measure_together(list(contenders.values()), plan.settings.budget, report)
    found = [foregone[case] or plan.reviewed(contenders[case].measurement) for case in cases]
    switches = {case: contender.switches for case, contender in contenders.items()}
    return [
        replace(each, environment=plan.environment | switches.get(each.case, {}))
        for each in with_speedups(found)
    ]


def with_speedups(measurements: list[Measurement]) -> list[Measurement]:
    """The baseline is the first implementation that was timed. Only correct ones are."""
    baseline = next((each for each in measurements if each.processes), None)
    if baseline is None:
        return measurements

    def speedup(measurement: Measurement) -> Interval:
        if measurement is baseline:
            return Interval(1.0, 1.0, 1.0)
        return estimate_paired(baseline.processes, measurement.processes, "total").interval(ALPHA)

    name = baseline.case.implementation
    return [
        replace(each, baseline=name, speedup=speedup(each)) if each.processes else each
        for each in measurements
    ]


def is_precise(timed: Sequence[Measurement]) -> bool:
    baseline, *others = timed
    estimates = [estimate_paired(baseline.processes, each.processes, "total") for each in others]
    alone = estimate_mean([math.log(each.median_s("total")) for each in baseline.processes])
    return all(estimate.half_width(ALPHA) <= PRECISION for estimate in estimates or [alone])


def _time(contenders: Sequence[Contender], budget: float, report: Callable[[float], None]) -> None:
    start = time.monotonic()
    for rounds in range(1, MAX_ROUNDS + 1):
        run_round(contenders, rounds - 1)
        timed = [contender.measurement for contender in contenders if contender.is_running]
        if not timed:
            return
        share_of_budget = (time.monotonic() - start) / (budget * len(timed))
        report(min(rounds / MIN_ROUNDS, share_of_budget, 1))
        next_round_fits = share_of_budget * (rounds + 1) / rounds <= 1
        if rounds >= MIN_ROUNDS and (not next_round_fits or is_precise(timed)):
            return
