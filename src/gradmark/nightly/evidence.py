"""Gathers what is known of each case tonight: from pairing, the probes and earlier runs."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from gradmark.compare.comparator import Thresholds
from gradmark.model.alerts import NightNotes
from gradmark.model.case import Case
from gradmark.model.comparisons import Comparison, Verdict
from gradmark.model.errors import GradmarkError, Warn
from gradmark.model.findings import Review, review_key
from gradmark.model.metrics import TIMES
from gradmark.model.records import Measurement, Run, RunHeader
from gradmark.nightly.baselines import Pairings
from gradmark.stats.verdict import LAYOUT_NOISE_SHARE
from gradmark.store.night_notes import is_nightly, read_notes
from gradmark.store.runs import StoredRun
from gradmark.store.series import Series

NIGHTS_TO_LOSE_A_BASELINE = 3  # nights in a row on which it fails to build or run


@dataclass(frozen=True)
class Evidence:
    """All that is known of one case tonight."""

    measurement: Measurement
    series: Series  # on the machine that measured it, tonight included
    paired: Sequence[Comparison] | None = None  # empty for the same code; None if not possible
    failed_check: Review | None = None
    failure_while_paired: Measurement | None = None
    could_run: bool = False  # at its baseline, or last night
    baseline_is_lost: bool = False
    last_good: RunHeader | None = None  # the night before, if the case was fine and not creeping


@dataclass(frozen=True)
class LastNight:
    """The latest nightly of these suites that can be read. Before the first, it is empty."""

    header: RunHeader | None = None
    measurements: Sequence[Measurement] = ()
    notes: NightNotes = field(default_factory=NightNotes)

    @classmethod
    def among(cls, runs: Sequence[StoredRun], suites: Sequence[str], warn: Warn) -> "LastNight":
        for run in reversed(runs):
            if is_nightly(run.folder) and {*run.header.suites} <= {*suites}:
                with suppress(GradmarkError):  # reading the series will report it
                    measurements = run.read(samples=False).measurements
                    return cls(run.header, measurements, read_notes(run.folder, warn))
        return cls()

    @property
    def correct(self) -> set[Case]:
        return {each.case for each in self.measurements if each.status.is_correct}

    def ran_on_host_of(self, tonight: RunHeader) -> bool:
        return self.header is not None and tonight.environment.has_host_of(self.header.environment)

    def creeping(self, thresholds: Thresholds) -> set[Case]:
        """The cases that had regressed, or had slowed by part of their threshold."""

        def is_creeping(row: Comparison) -> bool:
            ratio = row.interval.ratio if row.interval and row.metric in TIMES else 1
            return ratio > 1 + LAYOUT_NOISE_SHARE * thresholds(row.case, row.metric)

        rows = self.notes.comparisons
        return {row.case for row in rows if row.verdict is Verdict.REGRESSED or is_creeping(row)}

    def nights_unpaired(self, pairings: Pairings) -> Mapping[str, int]:
        """In a row and with tonight, by case id."""
        return {x.id: self.notes.nights_unpaired.get(x.id, 0) + 1 for x in pairings.unpaired}


def gather_evidence(
    tonight: Run,
    history: Sequence[Series],
    pairings: Pairings,
    reviews: Sequence[Review],
    last: LastNight,
    thresholds: Thresholds,
) -> dict[Case, Evidence]:
    series = {(each.case, each.machine): each for each in history}
    failed = {each.key: each for each in reviews if each.status.is_failure}
    ran_here = last.correct if last.ran_on_host_of(tonight.header) else set()
    # Last night's rows do not hold their sweeps' thresholds, and tonight's cases do.
    cases = {each.case: each.case for each in tonight.measurements}
    creeping = last.creeping(lambda case, metric: thresholds(cases.get(case, case), metric))
    were_fine = last.correct - creeping
    nights_unpaired = last.nights_unpaired(pairings)

    def about(measurement: Measurement) -> Evidence:
        case = measurement.case
        keeps_failing = nights_unpaired.get(case.id, 0) >= NIGHTS_TO_LOSE_A_BASELINE
        return Evidence(
            measurement,
            series[case, tonight.machine_of(measurement)],
            paired=pairings.rows.get(case),
            # An implementation's first case carries the alert for a crash under the probes.
            failed_check=failed.pop(review_key(case), None) if measurement.processes else None,
            failure_while_paired=pairings.failures.get(case),
            could_run=case in pairings.could_run or case in ran_here,
            baseline_is_lost=case in pairings.lost or keeps_failing,
            last_good=last.header if case in were_fine else None,
        )

    return {each.case: about(each) for each in tonight.measurements}
