"""Opens what `gradmark run` writes: a new run, a shard of one, or one that was cut short."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from gradmark.loading.git import commit_and_dirty
from gradmark.loading.run_writer import RunWriter, planned_cases
from gradmark.loading.selection import Selection
from gradmark.loading.shards import take_shard
from gradmark.loading.sources import code_digest
from gradmark.loading.store import StoredRun, stored_runs
from gradmark.loading.suites import Suite
from gradmark.vocabulary.comparisons import environment_changes
from gradmark.vocabulary.errors import GradmarkError
from gradmark.vocabulary.records import RunHeader, Shard
from gradmark.workflows.plan import Plan
from gradmark.workflows.run import new_header


@dataclass(frozen=True)
class Order:
    suites: list[Suite]
    are_named: bool  # as against the default ones
    selection: Selection
    shard: Shard | None

    def could_mean(self, header: RunHeader) -> bool:
        share = header.shard and replace(header.shard, key="")
        has_suites = {suite.name for suite in self.suites} == {*header.suites}
        return (has_suites or not self.are_named) and self.shard in (None, share)


def planned(plan: Plan, order: Order) -> tuple[Plan, RunHeader]:
    plan = plan.with_suites(order.suites, order.selection)
    header = _header_now(plan)
    if order.shard is None:
        return plan, header
    cases, shard = take_shard(plan.cases, order.shard, header.commit)
    return replace(plan, cases=tuple(cases)), replace(header, shard=shard)


def start(plan: Plan, order: Order) -> tuple[Plan, RunWriter]:
    plan, header = planned(plan, order)
    return plan, RunWriter.create(plan.settings.store, header, plan.cases)


def resume(
    plan: Plan, order: Order, warn: Callable[[str], None]
) -> tuple[Plan, RunWriter | StoredRun]:
    """A kill may also come before a run's first write, or after its last. Neither is an error."""
    runs = [run for run in _resumable(plan, warn) if order.could_mean(run.header)]
    if cut_short := next((run for run in runs if not run.is_finished), None):
        plan = replace(plan.with_cases(planned_cases(cut_short)), suites=cut_short.header.suites)
        if change := _change_since(cut_short.header, _header_now(plan)):
            raise GradmarkError(
                f"cannot resume run {cut_short.header.run_id}: {change}. What it has measured "
                "stays in the store; leave out --resume to start a new run"
            )
        return plan, RunWriter.reopen(cut_short)
    plan, header = planned(plan, order)
    for last in runs[:1]:
        is_any = not order.are_named and order.selection == Selection()
        if not _change_since(last.header, header) and (
            is_any or {*planned_cases(last)} == {*plan.cases}
        ):
            warn(f"run {last.header.run_id} is already complete, so nothing was measured again")
            return plan, last
    warn("there is no unfinished run to resume, so this is a new one")
    return plan, RunWriter.create(plan.settings.store, header, plan.cases)


def _header_now(plan: Plan) -> RunHeader:
    header = new_header(plan, *commit_and_dirty(plan.project.root, plan.settings.store))
    return replace(header, code=code_digest(plan.project, plan.settings.store))


def _resumable(plan: Plan, warn: Callable[[str], None]) -> Sequence[StoredRun]:
    """Newest first, shard by shard. Only `gradmark run` notes its code."""
    store = plan.settings.store
    runs = stored_runs(store, warn) if store.is_dir() else []
    shards = (shard for run in runs for shard in run.shards if shard.header.code)
    return sorted(shards, key=lambda run: run.header.started, reverse=True)


def _change_since(then: RunHeader, now: RunHeader) -> str | None:
    if (then.code, then.commit) != (now.code, now.commit):
        return "the code or the suites have changed since it started"
    changes = environment_changes(then.environment, now.environment)
    words = (f"{name} was {old}, and is {new}" for name, (old, new) in changes.items())
    return "; ".join(words) or None
