"""Alerts, and the baselines that they are measured from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gradmark.model.case import Case
from gradmark.model.comparisons import Comparison
from gradmark.model.environment import EnvironmentChanges
from gradmark.model.findings import Review
from gradmark.model.records import Status


@dataclass(frozen=True)
class Baseline:
    commit: str | None
    paired_from: str  # a run's id; every change of code since then has been paired
    history_from: str  # a run's id; history before it is ignored
    # By metric: slowdowns that were accepted on an uncommitted tree. They widen the threshold.
    accepted_ratios: tuple[tuple[str, float], ...] = ()

    def to_json(self) -> dict[str, Any]:
        return {
            "commit": self.commit,
            "paired_from": self.paired_from,
            "history_from": self.history_from,
            "slack": self.accepted_ratios,
        }

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Baseline":
        return cls(
            commit=fields["commit"],
            paired_from=fields["paired_from"],
            history_from=fields["history_from"],
            accepted_ratios=tuple((metric, float(ratio)) for metric, ratio in fields["slack"]),
        )


@dataclass(frozen=True)
class Alert:
    """A case has at most one open alert. `worst` is its most urgent change."""

    worst: Comparison
    status: Status
    is_paired: bool
    opened: str  # a run's id
    machine: str
    suites: tuple[str, ...]
    good: str | None = None  # the commits between which it came in
    bad: str | None = None
    dirty: bool = False
    metrics: tuple[str, ...] = ()  # all that moved
    environment_changes: EnvironmentChanges = field(default_factory=dict)

    @property
    def case(self) -> Case:
        return self.worst.case

    @property
    def id(self) -> str:
        return self.case.id

    @property
    def key(self) -> str:
        """Tells this alert from an earlier one for the same case."""
        return f"{self.id}/{self.opened}"

    def to_json(self) -> dict[str, Any]:
        return {
            "id": self.id,
            **self.worst.to_json(),
            "status": self.status,
            "is_paired": self.is_paired,
            "opened": self.opened,
            "machine": self.machine,
            "suites": self.suites,
            "good": self.good,
            "bad": self.bad,
            "dirty": self.dirty,
            "metrics": self.metrics,
            "environment_changes": self.environment_changes,
        }

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Alert":
        return cls(
            status=Status(fields["status"]),
            is_paired=fields["is_paired"],
            opened=fields["opened"],
            machine=fields["machine"],
            suites=tuple(fields["suites"]),
            good=fields["good"],
            bad=fields["bad"],
            dirty=fields["dirty"],
            metrics=tuple(fields["metrics"]),
            environment_changes={
                name: (old, new) for name, (old, new) in fields["environment_changes"].items()
            },
            worst=Comparison.from_json(fields),
        )


@dataclass(frozen=True)
class NightNotes:
    """What a nightly run found beyond its measurements."""

    comparisons: tuple[Comparison, ...] = ()
    reviews: tuple[Review, ...] = ()
    notices: tuple[str, ...] = ()
    alerts: tuple[Alert, ...] = ()  # those that were open for its cases when it ended
    nights_unpaired: Mapping[str, int] = field(default_factory=dict)  # in a row, by case id

    def to_json(self) -> dict[str, Any]:
        return {
            "comparisons": [row.to_json() for row in self.comparisons],
            "reviews": [review.to_json() for review in self.reviews],
            "notices": self.notices,
            "alerts": [alert.to_json() for alert in self.alerts],
            "nights_unpaired": self.nights_unpaired,
        }

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "NightNotes":
        return cls(
            comparisons=tuple(map(Comparison.from_json, fields["comparisons"])),
            reviews=tuple(map(Review.from_json, fields["reviews"])),
            notices=tuple(fields["notices"]),
            alerts=tuple(map(Alert.from_json, fields["alerts"])),
            nights_unpaired=dict(fields["nights_unpaired"]),
        )
