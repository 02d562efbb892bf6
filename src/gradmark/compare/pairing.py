"""Measures one case on two sides, in pairs of processes that take turns, until it is decided."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from gradmark.compare.comparator import Judge
from gradmark.model.case import Case
from gradmark.model.comparisons import TIMES, Comparison, Verdict
from gradmark.model.records import Measurement
from gradmark.runner.plan import Plan
from gradmark.stats.verdict import LOOKS, SCREENING_LEVEL, confirming_level, detectable
from gradmark.workers.parent.case_runner import Contender
from gradmark.workers.parent.rounds import run_round

_CHANGES = (Verdict.REGRESSED, Verdict.IMPROVED)


@dataclass(frozen=True)
class Pairing:
    old: Measurement
    new: Measurement
    comparisons: list[Comparison]


def judge_for(plan: Plan, cases: int) -> Judge:
    return Judge(plan.settings.threshold_for, confirming_level(len(TIMES) * cases))


def pair(base: Plan, head: Plan, case: Case, judge: Judge, first_round: int = 0) -> Pairing:
    """A change stands only if a second sample, from fresh processes, shows it too."""

    sides = [plan.foregone(case) or plan.contender(case) for plan in (base, head)]
    contenders = [side for side in sides if isinstance(side, Contender)]
    budget = head.settings.compare_budget
    for contender in contenders:
        contender.inspect()
    first = _sample(sides, replace(judge, level=SCREENING_LEVEL), first_round, budget, is_screened)
    claims = {row.metric: row.verdict for row in first.comparisons if row.verdict in _CHANGES}
    if not claims or not (first.old.processes and first.new.processes):
        return first
    for contender in contenders:
        contender.forget_timings()
        if claims.keys() - TIMES.keys():
            contender.inspect()
    second = _sample(sides, judge, first_round + LOOKS[-1], budget, partial(is_confirmed, claims))
    return replace(second, comparisons=reconcile(first.comparisons, second.comparisons, judge))


def is_screened(rows: Sequence[Comparison]) -> bool:
    verdicts = {row.metric: row.verdict for row in rows if row.metric in TIMES}
    return Verdict.INCONCLUSIVE not in verdicts.values() or verdicts["total_s"] in _CHANGES


def is_confirmed(claims: dict[str, Verdict], rows: Sequence[Comparison]) -> bool:
    """Whether a second sample has answered the main claim, one way or the other."""
    asked = ["total_s"] if "total_s" in claims else claims
    return all(row.verdict is not Verdict.INCONCLUSIVE for row in rows if row.metric in asked)


def reconcile(first: list[Comparison], second: list[Comparison], judge: Judge) -> list[Comparison]:
    """The second sample speaks, since the first was chosen for being extreme."""
    earlier = {row.metric: row for row in first}

    def settled(row: Comparison) -> Comparison:
        before = earlier.get(row.metric, row)
        if row.verdict is Verdict.INCONCLUSIVE and before.verdict is Verdict.UNCHANGED:
            return before
        if row.verdict in _CHANGES and before.verdict is not row.verdict and row.interval:
            limit = detectable(row.interval, judge.thresholds(row.case, row.metric))
            reason = "seen in only one of two samples"
            return replace(row, verdict=Verdict.INCONCLUSIVE, detectable=limit, reason=reason)
        return row

    return list(map(settled, second))


def _sample(
    sides: Sequence[Contender | Measurement],
    judge: Judge,
    first_round: int,
    budget: float,
    is_settled: Callable[[list[Comparison]], bool],
) -> Pairing:
    contenders = [side for side in sides if isinstance(side, Contender)]

    def so_far() -> Pairing:
        old, new = (side.measurement if isinstance(side, Contender) else side for side in sides)
        return Pairing(old, new, judge.compare(old, new))

    def both_run() -> bool:
        return sum(contender.is_running for contender in contenders) == len(sides)

    deadline, rounds = time.monotonic() + budget, 0
    for look in LOOKS:
        while rounds < look and both_run():
            run_round(contenders, first_round + rounds)
            rounds += 1
            if rounds >= LOOKS[0] and time.monotonic() > deadline:
                return so_far()
        if not both_run() or is_settled(so_far().comparisons):
            break
    return so_far()
