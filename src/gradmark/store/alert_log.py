"""The store's alert file: one event a line, only ever appended to.

Events are applied in the order of their times, so two copies merge by joining their lines.
"""

import json
import os
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from gradmark.model.alerts import Alert, Baseline
from gradmark.model.errors import GradmarkError, Warn
from gradmark.model.records import Status

FILE = "alerts.jsonl"
FORMAT_VERSION = 1
_MERGE_MARKERS = (b"<<<<<<<", b"=======", b">>>>>>>", b"|||||||")


class AlertLog:
    def __init__(self, store: Path, warn: Warn) -> None:
        self._path = store / FILE
        self.open: dict[str, Alert] = {}  # by id, as are the next two
        self.accepted: dict[str, Status] = {}  # failures that are known, and raise no alert
        self.baselines: dict[str, Baseline] = {}
        self.raised: dict[str, Alert] = {}  # every alert there has been, by key
        self._failed_to_send: dict[str, set[str]] = {}  # keys, by destination
        self._sent: dict[str, set[str]] = {}
        for number, event in self._read(warn):
            try:
                self._apply(event)
            except (KeyError, TypeError, ValueError, AttributeError):
                warn(f"{self._path}: line {number} is not an event, and was left out")

    def raise_alert(self, alert: Alert) -> None:
        self._append("update" if alert.key in self.raised else "open", alert.to_json())

    def close(self, case_id: str, why: str) -> None:
        self._append("close", {"id": case_id, "why": why})

    def accept(self, alert: Alert, note: str) -> None:
        self._append("accept", {"id": alert.id, "status": alert.status, "note": note})

    def clear_acceptance(self, case_id: str) -> None:
        self._append("mended", {"id": case_id})

    def set_baseline(self, baseline: Baseline, case_ids: Iterable[str]) -> None:
        self._append("baseline", {**baseline.to_json(), "ids": sorted(case_ids)})

    def unsent_alerts(self, destination: str) -> list[Alert]:
        """The open alerts that it has not been sent, and any whose sending failed."""
        keys = {alert.key for alert in self.open.values()} | self._failed_to_send.get(
            destination, set()
        )
        unsent = keys - self._sent.get(destination, set())
        return [alert for key, alert in self.raised.items() if key in unsent]

    def record_delivery(self, destination: str, alerts: Iterable[Alert], succeeded: bool) -> None:
        keys = [alert.key for alert in alerts]
        if succeeded or not self._failed_to_send.get(destination, set()).issuperset(keys):
            self._append("sent" if succeeded else "unsent", {"to": destination, "alerts": keys})

    def _apply(self, event: Mapping[str, Any]) -> None:
        kind = event["event"]
        if kind in ("open", "update"):
            alert = Alert.from_json(event)
            self.open[alert.id] = self.raised[alert.key] = alert
        elif kind in ("close", "accept"):
            self.open.pop(event["id"], None)
            if kind == "accept" and not Status(event["status"]).is_correct:
                self.accepted[event["id"]] = Status(event["status"])
        elif kind == "mended":
            self.accepted.pop(event["id"], None)
        elif kind == "baseline":
            self.baselines |= dict.fromkeys(event["ids"], Baseline.from_json(event))
        else:
            deliveries = {"sent": self._sent, "unsent": self._failed_to_send}[kind]
            deliveries.setdefault(event["to"], set()).update(event["alerts"])

    def _read(self, warn: Warn) -> list[tuple[int, dict[str, Any]]]:
        try:
            lines = self._path.read_bytes().splitlines() if self._path.exists() else []
        except OSError as error:
            raise GradmarkError(f"cannot read {self._path}: {error.strerror}") from None
        events = []
        for number, line in enumerate(lines, 1):
            if not line.strip() or line.startswith(_MERGE_MARKERS):
                continue
            try:
                event = json.loads(line)
                datetime.fromisoformat(event["time"])
                is_newer = event["version"] > FORMAT_VERSION
            except (ValueError, KeyError, TypeError, RecursionError):
                warn(f"{self._path}: line {number} is not an event, and was left out")
                continue
            if is_newer:
                raise GradmarkError(f"{self._path} is from a newer gradmark; upgrade to read it")
            events.append((number, event))
        return sorted(events, key=lambda numbered: numbered[1]["time"])

    def _append(self, kind: str, fields: Mapping[str, Any]) -> None:
        time = datetime.now(UTC).isoformat(timespec="microseconds")
        line = json.dumps({"time": time, "event": kind, **fields, "version": FORMAT_VERSION})
        try:
            if not (attributes := self._path.with_name(".gitattributes")).exists():
                attributes.write_text(f"{FILE} merge=union\n")
            with self._path.open("a+b") as file:
                file.seek(max(file.tell() - 1, 0))
                if file.read(1) not in (b"", b"\n"):  # the last write was cut short
                    line = f"\n{line}"
                file.write(f"{line}\n".encode())
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise GradmarkError(f"cannot write to {self._path}: {error.strerror}") from None
        self._apply(json.loads(line))
