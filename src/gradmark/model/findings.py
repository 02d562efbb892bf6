"""What the gradient checker reports."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from gradmark.model.case import Case
from gradmark.model.devices import device_kind
from gradmark.model.records import Status

Severity = Literal["error", "warning", "note"]
_WORST_FIRST = (
    Status.WRONG,
    Status.CRASHED,
    Status.TIMEOUT,
    Status.ERROR,
    Status.SUSPECT,
    Status.OK,
    Status.SKIPPED,
)


@dataclass(frozen=True)
class Finding:
    probe: str
    status: Status  # the implementation's status if this were the only finding
    message: str

    @property
    def severity(self) -> Severity:
        if self.status is Status.SUSPECT:
            return "warning"
        return "note" if self.status in (Status.OK, Status.SKIPPED) else "error"

    def to_json(self) -> dict[str, str]:
        return {"probe": self.probe, "status": self.status, "message": self.message}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Finding":
        return cls(fields["probe"], Status(fields["status"]), fields["message"])


@dataclass(frozen=True)
class Review:
    """All that was found of one implementation, on one kind of device."""

    op: str
    implementation: str
    status: Status
    findings: tuple[Finding, ...]
    third_party: bool = False
    device: str = "cpu"

    @property
    def key(self) -> tuple[str, str, str]:
        return self.op, self.implementation, self.device

    @property
    def summary(self) -> str | None:
        """The first line of the finding that decided its status."""
        deciding = (each for each in self.findings if each.status is self.status)
        return next((each.message.partition("\n")[0] for each in deciding), None)

    def to_json(self) -> dict[str, Any]:
        return {
            "op": self.op,
            "implementation": self.implementation,
            "status": self.status,
            "findings": [finding.to_json() for finding in self.findings],
            "third_party": self.third_party,
            "device": self.device,
        }

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Review":
        return cls(
            op=fields["op"],
            implementation=fields["implementation"],
            status=Status(fields["status"]),
            findings=tuple(map(Finding.from_json, fields["findings"])),
            third_party=fields["third_party"],
            device=fields.get("device", "cpu"),
        )


def review_key(case: Case) -> tuple[str, str, str]:
    """The key of the review that covers this case."""
    return case.op, case.implementation, device_kind(case.device)


def worst(*statuses: Status) -> Status:
    return min(statuses, key=_WORST_FIRST.index)
