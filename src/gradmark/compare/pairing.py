"""Measures one case on two sides, in pairs of processes that take turns, until it is decided."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from gradmark.compare.comparator import Comparator
from gradmark.model.case import Case
from gradmark.model.comparisons import Comparison, Verdict
from gradmark.model.metrics import TIMES
from gradmark.model.records import Measurement
from gradmark.runner.plan import Plan
from gradmark.stats.verdict import LOOKS, SCREENING_LEVEL, confirming_level, detectable
from gradmark.workers.parent.case_runner import CaseRunner
from gradmark.workers.parent.rounds import run_round

_CHANGES = (Verdict.REGRESSED, Verdict.IMPROVED)


@dataclass(frozen=True)
class Pairing:
    old: Measurement
    new: Measurement
    comparisons: list[Comparison]


def comparator_for(plan: Plan, cases: int) -> Comparator:
    return Comparator(plan.settings.threshold_for, confirming_level(len(TIMES) * cases))


def pair(
    base: Plan, head: Plan, case: Case, comparator: Comparator, first_round: int = 0
) -> Pairing:
    """A change stands only if a second sample, from fresh processes, shows it too."""

    sides = [plan.skip_result(case) or plan.case_runner(case) for plan in (base, head)]
    runners = [side for side in sides if isinstance(side, CaseRunner)]
    budget = head.settings.compare_budget
    for runner in runners:
        runner.inspect()
    first = _sample(
        sides, replace(comparator, level=SCREENING_LEVEL), first_round, budget, is_screened
    )
    claims = {row.metric: row.verdict for row in first.comparisons if row.verdict in _CHANGES}
    if not claims or not (first.old.processes and first.new.processes):
        return first
    for runner in runners:
        runner.forget_timings()
        if claims.keys() - TIMES.keys():
            runner.inspect()
    second = _sample(
        sides, comparator, first_round + LOOKS[-1], budget, partial(is_confirmed, claims)
    )
    return replace(second, comparisons=reconcile(first.comparisons, second.comparisons, comparator))


def is_screened(rows: Sequence[Comparison]) -> bool:
    verdicts = {row.metric: row.verdict for row in rows if row.metric in TIMES}
    return Verdict.INCONCLUSIVE not in verdicts.values() or verdicts["total_s"] in _CHANGES


def is_confirmed(claims: dict[str, Verdict], rows: Sequence[Comparison]) -> bool:
    """Whether the second sample has confirmed or refuted what the first one found."""
    asked = ["total_s"] if "total_s" in claims else claims
    return all(row.verdict is not Verdict.INCONCLUSIVE for row in rows if row.metric in asked)


def reconcile(
    first: list[Comparison], second: list[Comparison], comparator: Comparator
) -> list[Comparison]:
    """Report the second sample: the first is biased, since it was selected for being extreme."""
    earlier = {row.metric: row for row in first}

    def settled(row: Comparison) -> Comparison:
        before = earlier.get(row.metric, row)
        if row.verdict is Verdict.INCONCLUSIVE and before.verdict is Verdict.UNCHANGED:
            return before
        if row.verdict in _CHANGES and before.verdict is not row.verdict and row.interval:
            limit = detectable(row.interval, comparator.thresholds(row.case, row.metric))
            reason = "seen in only one of two samples"
            return replace(row, verdict=Verdict.INCONCLUSIVE, detectable=limit, reason=reason)
        return row

    return list(map(settled, second))


def _sample(
    sides: Sequence[CaseRunner | Measurement],
    comparator: Comparator,
    first_round: int,
    budget: float,
    is_settled: Callable[[list[Comparison]], bool],
) -> Pairing:
    runners = [side for side in sides if isinstance(side, CaseRunner)]

    def so_far() -> Pairing:
        old, new = (side.measurement if isinstance(side, CaseRunner) else side for side in sides)
        return Pairing(old, new, comparator.compare(old, new))

    def both_run() -> bool:
        return sum(runner.is_running for runner in runners) == len(sides)

    deadline, rounds = time.monotonic() + budget, 0
    for look in LOOKS:
        while rounds < look and both_run():
            run_round(runners, first_round + rounds)
            rounds += 1
            if rounds >= LOOKS[0] and time.monotonic() > deadline:
                return so_far()
        if not both_run() or is_settled(so_far().comparisons):
            break
    return so_far()
