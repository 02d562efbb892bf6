"""What the gradient checker reports."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from gradmark.model.case import Case
from gradmark.model.devices import device_kind
from gradmark.model.records import Status

Severity = Literal["error", "warning", "note"]
REFERENCE = "(reference)"  # in place of an implementation's name, for a fault of the op itself
_UNDECIDED = "It differs from a reference that is itself at fault."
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
    is_caveat: bool = False  # a note that limits what `ok` means, and so is always shown

    @property
    def severity(self) -> Severity:
        if self.status is Status.SUSPECT:
            return "warning"
        return "note" if self.status in (Status.OK, Status.SKIPPED) else "error"

    @property
    def is_shown(self) -> bool:
        """Other notes are shown only on request."""
        return self.severity != "note" or self.is_caveat

    def to_printed_json(self) -> dict[str, str]:
        """As `--json` prints it. The store keeps `to_json`."""
        return {"probe": self.probe, "severity": self.severity, "message": self.message}

    def to_json(self) -> dict[str, Any]:
        fields = {"probe": self.probe, "status": self.status, "message": self.message}
        return fields | ({"is_caveat": True} if self.is_caveat else {})

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Finding":
        return cls(
            fields["probe"],
            Status(fields["status"]),
            fields["message"],
            fields.get("is_caveat", False),
        )


@dataclass(frozen=True)
class CaseCheck:
    """What one call on a case's own inputs has shown."""

    status: Status
    reason: str | None = None  # what is wrong, or else what was not checked
    value_error: float | None = None
    grad_error: float | None = None
    power: float | None = None  # the smallest scale error that it would have found
    oracle: str | None = None  # in which dtype and where the reference ran
    uses_tf32: bool = False
    error_map: str | None = None

    @classmethod
    def with_caveats(
        cls,
        caveats: Sequence[Finding],
        value_error: float | None,
        grad_error: float | None,
        power: float | None,
    ) -> "CaseCheck":
        check = cls(Status.OK, None, value_error, grad_error, power)
        for each in caveats:
            check = check.noting(each.message, each.status)
        return check

    def noting(self, text: str, status: Status = Status.OK) -> "CaseCheck":
        reason = f"{self.reason}; {text}" if self.reason else text
        return replace(self, status=worst(self.status, status), reason=reason)


@dataclass(frozen=True)
class Coverage:
    """What the probes cannot check of an implementation, and how small an error they can find."""

    caveats: tuple[Finding, ...] = ()
    power: float | None = None


@dataclass(frozen=True)
class TrialName:
    probe: str
    description: str
    is_large: bool = False


@dataclass(frozen=True)
class Review:
    """All that was found of one implementation, on one kind of device and in one mode."""

    op: str
    implementation: str
    status: Status
    findings: tuple[Finding, ...]
    third_party: bool = False
    device: str = "cpu"
    mode: str = "train"
    power: float | None = None

    @property
    def key(self) -> tuple[str, str, str, str]:
        return self.op, self.implementation, self.device, self.mode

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
            **({} if self.mode == "train" else {"mode": self.mode}),
            **({} if self.power is None else {"power": self.power}),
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
            mode=fields.get("mode", "train"),
            power=fields.get("power"),
        )


def review_key(case: Case) -> tuple[str, str, str, str]:
    """The key of the review that covers this case."""
    return case.op, case.implementation, device_kind(case.device), case.mode


def apart_from_reference(findings: Sequence[Finding]) -> tuple[Finding | None, list[Finding]]:
    """A fault of the reference, and the other findings, which can then blame nobody."""
    fault = next((x for x in findings if x.probe == "reference" and x.status is Status.WRONG), None)
    if fault is None:
        return None, list(findings)
    return fault, [
        replace(each, status=Status.SUSPECT, message=f"{_UNDECIDED} {each.message}")
        if each.status is Status.WRONG
        else each
        for each in findings
        if each is not fault
    ]


def not_checked(leaves: Sequence[str]) -> str | None:
    if not leaves:
        return None
    return f"not checked: {'; '.join(leaves[:8])}" + ("; ..." if leaves[8:] else "")


def worst(*statuses: Status) -> Status:
    return min(statuses, key=_WORST_FIRST.index)
