"""Two revisions side by side, and two stored runs."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from gradmark.compare.checkouts import Sides, find_python
from gradmark.compare.comparator import diff_runs
from gradmark.compare.pairing import judge_for, pair
from gradmark.config.settings import Settings
from gradmark.model.case import Case
from gradmark.model.comparisons import Contrast, environment_changes
from gradmark.model.records import Run
from gradmark.runner.plan import Plan
from gradmark.runner.progress import ProgressBar
from gradmark.workers.parent.fork_server_pool import Interpreters


@contextmanager
def both_sides(
    sides: Sides, base: str, head: str | None, base_python: str | None = None
) -> Iterator[tuple[Plan, Plan]]:
    """Both fork from the same servers where they can, so that a server's luck cancels."""
    count, python = sides.settings.interpreters, find_python(base_python)
    with ExitStack() as stack:
        ours = stack.enter_context(Interpreters(count))
        theirs = stack.enter_context(Interpreters(count, python)) if base_python else ours
        yield (
            stack.enter_context(sides.open(base, theirs)),
            stack.enter_context(sides.open(head, ours)),
        )


def compare_sides(
    base: Plan, head: Plan, cases: Sequence[Case], labels: tuple[str, str], bar: ProgressBar
) -> Contrast:
    base, head = base.with_cases(cases), head.with_cases(cases)
    judge = judge_for(head, len(cases))
    pairings = []
    with bar(len(cases)) as progress:
        for done, case in enumerate(cases):
            progress(case, done)
            pairings.append(pair(base, head, case, judge))
    return Contrast(
        *labels,
        tuple(row for pairing in pairings for row in pairing.comparisons),
        tuple(pairing.new for pairing in pairings),
        head.environment,
        environment_changes(base.environment, head.environment),
        is_paired=True,
    )


def compare_runs(old: Run, new: Run, settings: Settings) -> Contrast:
    return Contrast(
        old.header.run_id,
        new.header.run_id,
        tuple(diff_runs(old, new, settings.threshold_for, settings.drift)),
        new.measurements,
        new.environment,
        environment_changes(old.environment, new.environment),
        is_paired=False,
    )
