"""The events of the alert file, and their stored form."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, assert_never

from gradmark.model.alerts import Alert, Baseline
from gradmark.model.records import Status


@dataclass(frozen=True)
class Raised:
    alert: Alert
    is_update: bool


@dataclass(frozen=True)
class Closed:
    case_id: str
    why: str


@dataclass(frozen=True)
class Accepted:
    case_id: str
    status: Status
    note: str


@dataclass(frozen=True)
class AcceptanceCleared:
    """The failure that was accepted has been fixed, so the next one raises an alert."""

    case_id: str


@dataclass(frozen=True)
class BaselineSet:
    baseline: Baseline
    case_ids: tuple[str, ...]


@dataclass(frozen=True)
class Delivery:
    destination: str
    alert_keys: tuple[str, ...]
    succeeded: bool


Event = Raised | Closed | Accepted | AcceptanceCleared | BaselineSet | Delivery


def event_to_json(event: Event) -> dict[str, Any]:
    match event:
        case Raised(alert, is_update):
            return {"event": "update" if is_update else "open", **alert.to_json()}
        case Closed(case_id, why):
            return {"event": "close", "id": case_id, "why": why}
        case Accepted(case_id, status, note):
            return {"event": "accept", "id": case_id, "status": status, "note": note}
        case AcceptanceCleared(case_id):
            return {"event": "mended", "id": case_id}
        case BaselineSet(baseline, case_ids):
            return {"event": "baseline", **baseline.to_json(), "ids": case_ids}
        case Delivery(destination, keys, succeeded):
            return {"event": "sent" if succeeded else "unsent", "to": destination, "alerts": keys}
    assert_never(event)


def event_from_json(stored: Mapping[str, Any]) -> Event:
    fields = dict(stored)
    match kind := fields.pop("event"):
        case "open" | "update":
            return Raised(Alert.from_json(fields), kind == "update")
        case "close":
            return Closed(fields["id"], fields.get("why", ""))
        case "accept":
            return Accepted(fields["id"], Status(fields["status"]), fields.get("note", ""))
        case "mended":
            return AcceptanceCleared(fields["id"])
        case "baseline":
            return BaselineSet(Baseline.from_json(fields), tuple(fields["ids"]))
        case "sent" | "unsent":
            return Delivery(fields["to"], tuple(fields["alerts"]), kind == "sent")
    raise ValueError(f"unknown event {kind!r}")
