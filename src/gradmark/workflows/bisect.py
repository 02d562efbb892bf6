"""Finds the first bad commit for a case, by pairing each candidate with the good one."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from gradmark.analysis.comparing import Judge
from gradmark.loading.git import GitError, git
from gradmark.loading.revisions import RevisionBuildError
from gradmark.vocabulary.comparisons import STATUS, Comparison, Verdict
from gradmark.vocabulary.errors import GradmarkError
from gradmark.vocabulary.records import Status
from gradmark.workflows.pairing import judge_for, pair
from gradmark.workflows.plan import Plan
from gradmark.workflows.sides import Sides, label_of

Mark = Literal["good", "bad", "skipped"]


@dataclass(frozen=True)
class Symptom:
    """What the bad commit does."""

    comparison: Comparison
    status: Status
    prepare: Callable[[Plan], Plan]  # whatever else it takes to see it


def require_ancestor(sides: Sides, good: str, bad: str) -> None:
    try:
        git(sides.repository.top, "merge-base", "--is-ancestor", good, bad)
    except GitError:
        hint = ", or this shallow clone cannot tell" if sides.repository.is_shallow else ""
        raise GradmarkError(
            f"{label_of(good)} is not an ancestor of {label_of(bad)}{hint}"
        ) from None


def bisect(
    sides: Sides,
    base: Plan,
    good: str,
    bad: str,
    symptom: Symptom,
    report: Callable[[str, Mark, str], None],
) -> list[str]:
    """The commits that may be the first bad one: one, unless some next to it cannot be judged."""
    goods, skipped = [good], set()
    while True:
        # In the order of how evenly each would split the rest.
        listed = git(sides.repository.top, "rev-list", "--bisect-all", bad, "--not", *goods)
        suspects = [line.split()[0] for line in listed.splitlines()]
        commit = next((each for each in suspects if each != bad and each not in skipped), None)
        if commit is None:
            return [bad, *(each for each in suspects if each != bad)]
        mark, why = _try(sides, base, commit, symptom)
        report(commit, mark, why)
        if mark == "good":
            goods.append(commit)
        elif mark == "bad":
            bad = commit
        else:
            skipped.add(commit)


def _try(sides: Sides, base: Plan, commit: str, symptom: Symptom) -> tuple[Mark, str]:
    target = symptom.comparison
    halfway = target.interval.ratio**0.5 - 1 if target.interval else 1e6
    # Only the metric in question should cost samples.
    judge: Judge = replace(
        judge_for(base, 1), thresholds=lambda _, metric: halfway if metric == target.metric else 1e6
    )
    try:
        with sides.open(commit, base.interpreters) as plan:
            pairing = pair(
                base, symptom.prepare(plan.with_cases([target.case])), target.case, judge
            )
    except RevisionBuildError as error:
        return "skipped", str(error).partition("\n")[0]
    status = pairing.new.status
    if target.metric == STATUS and (status.is_correct or status is symptom.status):
        return "good" if status.is_correct else "bad", status
    row = next((each for each in pairing.comparisons if each.metric == target.metric), None)
    if row is None or row.interval is None or target.interval is None:
        return "skipped", f"{status}: {pairing.new.reason}".partition("\n")[0]
    ratio = f"{row.interval.ratio:.3g}×"
    if row.verdict is Verdict.INCONCLUSIVE:
        could_be_good, could_be_bad = (
            row.interval.low <= 1,
            row.interval.high >= target.interval.low,
        )
        if could_be_good and could_be_bad:
            return "skipped", f"{ratio}, too noisy to tell"
    return "bad" if row.interval.ratio > 1 + halfway else "good", ratio
