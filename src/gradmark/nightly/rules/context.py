"""What a rule knows of the night, beside its case's evidence."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from gradmark.compare.comparator import Comparator
from gradmark.model.alerts import Alert, Scope
from gradmark.model.case import Case
from gradmark.model.comparisons import Comparison
from gradmark.model.records import RunHeader
from gradmark.nightly.evidence import Evidence
from gradmark.store.alert_log import AlertLog


@dataclass
class RuleContext:
    log: AlertLog
    tonight: RunHeader
    comparator: Comparator  # for unpaired evidence
    # Rules add to these two, for the night's notes.
    history_rows: list[Comparison] = field(default_factory=list)
    unexplained: list[Case] = field(default_factory=list)  # slower by history, and not by pairing

    def scope_of(self, evidence: Evidence) -> Scope:
        return Scope(
            evidence.measurement.case.id, evidence.series.machine, self.tonight.branch or ""
        )

    def alert(self, rows: Sequence[Comparison], evidence: Evidence, good: str | None) -> Alert:
        # The total time comes first if it moved, since it matters most to a training loop.
        worst = min(rows, key=lambda row: (row.metric != "total_s", row.urgency))
        last_two = evidence.series.runs[-2:]
        return Alert(
            worst,
            evidence.measurement.status,
            evidence.paired is not None,
            self.tonight.run_id,
            evidence.series.machine,
            self.tonight.suites,
            good,
            self.tonight.commit,
            bool(self.tonight.dirty),
            tuple(row.metric for row in rows),
            last_two[-1].environment.changes_since(last_two[0].environment),
            self.tonight.branch or "",
            host=None if evidence.was_timed else last_two[-1].environment.host,
            symptoms={row.metric: row.interval.ratio for row in rows if row.interval},
        )
