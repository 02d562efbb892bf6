"""Measures a plan's cases, point by point, into the store."""

import time
from collections.abc import Sequence
from dataclasses import replace

from gradmark.model.case import Case, by_point
from gradmark.model.records import (
    Measurement,
    Run,
)
from gradmark.runner.dispatch import share_out
from gradmark.runner.plan import Plan
from gradmark.runner.progress import Progress, ShareDone
from gradmark.stats.speedups import is_precise, with_speedups
from gradmark.store.run_writer import RunWriter
from gradmark.workers.cluster import Undone
from gradmark.workers.parent.case_runner import Contender
from gradmark.workers.parent.rounds import run_round

MIN_ROUNDS = 4
MAX_ROUNDS = 30


def run(plan: Plan, writer: RunWriter, progress: Progress) -> Run:
    """Measures the cases that the writer does not hold yet, and seals the run."""
    found = {each.case: each for each in writer.earlier}
    groups = by_point(case for case in plan.cases if case not in found)
    for group, measured in share_out(_measure_point, [plan], list(groups.values()), progress):
        if isinstance(measured, Undone):
            measured = [plan.unmeasured(case, measured.status, measured.reason) for case in group]
        writer.append(measured)
        found |= {each.case: each for each in measured}
    writer.seal()
    return Run(writer.header, tuple(found[case] for case in plan.cases))


def measure_together(contenders: Sequence[Contender], budget: float, report: ShareDone) -> None:
    for done, contender in enumerate(contenders):
        report(0.3 * done / len(contenders))
        contender.inspect()
    _time(contenders, budget, lambda share: report(0.3 + 0.7 * share))


def _measure_point(
    plans: Sequence[Plan], cases: Sequence[Case], report: ShareDone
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


def _time(contenders: Sequence[Contender], budget: float, report: ShareDone) -> None:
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
