"""Pairs tonight's cases with their baselines."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from gradmark.compare.checkouts import Checkouts, revision_label
from gradmark.compare.comparator import Comparator, Thresholds
from gradmark.compare.pairing import Pairing, comparator_for, pair
from gradmark.model.case import Case
from gradmark.model.comparisons import Comparison
from gradmark.model.errors import GradmarkError
from gradmark.model.records import Measurement, Run, Status
from gradmark.project.git import GitError
from gradmark.runner.dispatch import dispatch
from gradmark.runner.plan import Plan
from gradmark.runner.progress import ProgressBar, ShareDone
from gradmark.store.alert_log import AlertLog
from gradmark.workers.cluster import ClusterError, JobFailure


@dataclass
class Pairings:
    rows: dict[Case, list[Comparison]] = field(default_factory=dict)  # empty for the same code
    could_run: set[Case] = field(default_factory=set)
    failures: dict[Case, Measurement] = field(default_factory=dict)  # of tonight's side
    unpaired: set[Case] = field(default_factory=set)  # their baselines failed, perhaps for now
    lost: set[Case] = field(default_factory=set)  # their baselines are gone for good
    notices: list[str] = field(default_factory=list)

    def add(self, pairing: Pairing, baseline: str) -> None:
        case, old = pairing.new.case, pairing.old
        if pairing.new.status is Status.SKIPPED:  # it has moved to a machine that cannot run it
            self.unpaired.add(case)
        elif not pairing.new.status.is_correct:
            self.failures[case] = pairing.new
        elif old.status.is_correct:
            self.rows[case] = pairing.comparisons
        else:
            (self.unpaired if old.status.is_failure else self.lost).add(case)
            self.cannot_measure(str(case), baseline, f"{old.status}: {old.reason}")

    def cannot_measure(self, what: str, baseline: str, why: str) -> None:
        cause = why.partition("\n")[0]
        self.notices.append(f"History alone judged {what}; the baseline {baseline} fails: {cause}")


def pair_with_baselines(
    checkouts: Checkouts, head: Plan, run: Run, log: AlertLog, bar: ProgressBar
) -> Pairings:
    pairings = Pairings()
    by_commit: dict[str, list[Case]] = {}
    for each in run.measurements:
        baseline = log.baselines.get(each.case.id)
        if baseline and baseline.commit and not each.third_party:
            by_commit.setdefault(baseline.commit, []).append(each.case)
    timed = {each.case for each in run.measurements if each.status.is_correct}
    plain = comparator_for(head, len(timed))
    accepted_ratios = {
        case: dict(log.baselines[case.id].accepted_ratios) for x in by_commit.values() for case in x
    }
    comparator = replace(plain, thresholds=partial(_widened, plain.thresholds, accepted_ratios))
    for commit, cases in by_commit.items():
        if commit == run.header.commit and not run.header.dirty:
            pairings.rows |= {case: [] for case in cases}
            continue
        try:
            with checkouts.open(checkouts.repository.resolve(commit), head.fork_servers) as opened:
                base = opened.with_cases(cases)
                pairings.could_run |= {case for case in cases if not base.skip_result(case)}
                groups = [[case] for case in cases if case in timed]
                with bar(len(groups)) as progress:
                    task = partial(_pair_one, comparator)
                    for (case,), pairing in dispatch(task, [base, head], groups, progress):
                        if isinstance(pairing, JobFailure):
                            pairings.unpaired.add(case)
                            pairings.cannot_measure(
                                str(case), revision_label(commit), pairing.reason
                            )
                        else:
                            pairings.add(pairing, revision_label(commit))
        except ClusterError:
            raise
        except GradmarkError as error:
            if not isinstance(error, GitError):
                pairings.unpaired.update(cases)
            elif not checkouts.repository.git.is_shallow():
                pairings.lost.update(cases)
            pairings.cannot_measure(f"{len(cases)} case(s)", revision_label(commit), str(error))
    return pairings


def _widened(
    thresholds: Thresholds,
    accepted_ratios: Mapping[Case, Mapping[str, float]],
    case: Case,
    metric: str,
) -> float:
    return (1 + thresholds(case, metric)) * accepted_ratios[case].get(metric, 1) - 1


def _pair_one(
    comparator: Comparator, plans: Sequence[Plan], cases: Sequence[Case], report: ShareDone
) -> Pairing:
    (base, head), (case,) = plans, cases
    report(0)
    return pair(base, head, case, comparator)
