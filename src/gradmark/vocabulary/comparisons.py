"""What comparing two measurements of a case finds out."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from gradmark.vocabulary.case import Case
from gradmark.vocabulary.records import Environment, Interval, Measurement, Phase

TIMES: dict[str, Phase] = {"forward_s": "forward", "backward_s": "backward", "total_s": "total"}
SIZES = ("peak_bytes", "saved_bytes")
ERRORS = ("value_error", "grad_error")
METRICS = (*TIMES, *SIZES, *ERRORS)
STATUS = "status"  # the metric of a case that one side did not measure
EnvironmentChanges = Mapping[str, tuple[str | None, str | None]]


class Verdict(StrEnum):
    """In the order of their claim on attention."""

    REGRESSED = "regressed"
    IMPROVED = "improved"
    INCONCLUSIVE = "inconclusive"
    INCOMPARABLE = "incomparable"
    UNCHANGED = "unchanged"


@dataclass(frozen=True)
class Comparison:
    case: Case
    metric: str
    verdict: Verdict
    interval: Interval | None = None  # of new ÷ old
    old: float | None = None
    new: float | None = None
    detectable: float | None = None  # if inconclusive: the smallest change that would have shown
    reason: str | None = None
    third_party: bool = False

    @property
    def urgency(self) -> tuple[int, float]:
        """Sorts the worst first."""
        ratio = self.interval.ratio if self.interval else float("inf")
        return list(Verdict).index(self.verdict), -ratio

    def to_json(self) -> dict[str, Any]:
        fields = {
            name: value for name, value in vars(self).items() if name not in ("case", "interval")
        }
        bounds = vars(self.interval) if self.interval else dict.fromkeys(("ratio", "low", "high"))
        return {**self.case.to_json(), **fields, **bounds}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Comparison":
        bounds = [fields[name] for name in ("ratio", "low", "high")]
        return cls(
            Case.from_json(fields),
            fields["metric"],
            Verdict(fields["verdict"]),
            None if None in bounds else Interval(*bounds),
            *(fields[name] for name in ("old", "new", "detectable", "reason", "third_party")),
        )


@dataclass(frozen=True)
class Contrast:
    """All the comparisons of two revisions, or of two runs."""

    old: str
    new: str
    comparisons: tuple[Comparison, ...]
    measurements: tuple[Measurement, ...]  # of the new side
    environment: Environment  # of the new side
    environment_changes: EnvironmentChanges
    is_paired: bool


@dataclass(frozen=True)
class CalibrationTrial:
    extra: float  # the share of work that was added
    timings: tuple[Comparison, ...]
    seconds: float


def by_case(comparisons: Iterable[Comparison]) -> dict[Case, list[Comparison]]:
    """The worst case first, and within each case its worst metric."""
    groups: dict[Case, list[Comparison]] = {}
    for comparison in sorted(comparisons, key=lambda each: each.urgency):
        groups.setdefault(comparison.case, []).append(comparison)
    return groups


def is_vacuous(comparisons: Iterable[Comparison]) -> bool:
    """Whether no case was measured on both sides, so that no regression could have shown."""
    return {row.verdict for row in comparisons} == {Verdict.INCOMPARABLE}


def environment_changes(old: Environment, new: Environment) -> EnvironmentChanges:
    names = [name for name in old | new if old.get(name) != new.get(name)]
    return {name: (old.get(name), new.get(name)) for name in names}
