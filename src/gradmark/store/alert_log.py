"""The store's alert file: one event a line, only ever appended to.

Events are applied in the order of their times, so two copies merge by joining their lines.
"""

import json
import os
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import assert_never

from gradmark.model.alerts import Alert, Baseline
from gradmark.model.axes import NEWEST_FORMAT
from gradmark.model.errors import GradmarkError, NewerFormatError, Warn
from gradmark.model.records import Status
from gradmark.store.alert_events import (
    AcceptanceCleared,
    Accepted,
    BaselineSet,
    Closed,
    Delivery,
    Event,
    Raised,
    event_from_json,
    event_to_json,
)

FILE = "alerts.jsonl"
_MALFORMED = (KeyError, TypeError, ValueError, AttributeError, RecursionError)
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
            except TypeError:  # such as a list in place of an id
                warn(self._not_an_event(number))

    def raise_alert(self, alert: Alert) -> None:
        self._append(Raised(alert, alert.key in self.raised), alert.case.store_format)

    def close(self, case_id: str, why: str) -> None:
        self._append(Closed(case_id, why))

    def accept(self, alert: Alert, note: str) -> None:
        self._append(Accepted(alert.id, alert.status, note))

    def clear_acceptance(self, case_id: str) -> None:
        self._append(AcceptanceCleared(case_id))

    def set_baseline(self, baseline: Baseline, case_ids: Iterable[str]) -> None:
        self._append(BaselineSet(baseline, tuple(sorted(case_ids))))

    def unsent_alerts(self, destination: str) -> list[Alert]:
        """The open alerts that it has not been sent, and any whose sending failed."""
        keys = {alert.key for alert in self.open.values()} | self._failed_to_send.get(
            destination, set()
        )
        unsent = keys - self._sent.get(destination, set())
        return [alert for key, alert in self.raised.items() if key in unsent]

    def record_delivery(self, destination: str, alerts: Iterable[Alert], succeeded: bool) -> None:
        keys = tuple(alert.key for alert in alerts)
        if succeeded or not self._failed_to_send.get(destination, set()).issuperset(keys):
            self._append(Delivery(destination, keys, succeeded))

    def _apply(self, event: Event) -> None:
        match event:
            case Raised(alert):
                self.open[alert.id] = self.raised[alert.key] = alert
            case Closed(case_id):
                self.open.pop(case_id, None)
            case Accepted(case_id, status):
                self.open.pop(case_id, None)
                if not status.is_correct:
                    self.accepted[case_id] = status
            case AcceptanceCleared(case_id):
                self.accepted.pop(case_id, None)
            case BaselineSet(baseline, case_ids):
                self.baselines |= dict.fromkeys(case_ids, baseline)
            case Delivery(destination, keys, succeeded):
                deliveries = self._sent if succeeded else self._failed_to_send
                deliveries.setdefault(destination, set()).update(keys)
            case _:
                assert_never(event)

    def _read(self, warn: Warn) -> list[tuple[int, Event]]:
        """Each event with its line number, oldest first."""
        try:
            lines = self._path.read_bytes().splitlines() if self._path.exists() else []
        except OSError as error:
            raise GradmarkError(f"cannot read {self._path}: {error.strerror}") from None
        events = []
        for number, line in enumerate(lines, 1):
            if not line.strip() or line.startswith(_MERGE_MARKERS):
                continue
            try:
                fields = dict(json.loads(line))
                datetime.fromisoformat(time := fields.pop("time"))
                if fields.pop("version") > NEWEST_FORMAT:
                    raise NewerFormatError("it is from a newer gradmark")
                events.append((time, number, event_from_json(fields)))
            except NewerFormatError as error:
                raise GradmarkError(f"{self._path}: line {number}: {error}") from None
            except _MALFORMED:
                warn(self._not_an_event(number))
        return [(number, event) for _, number, event in sorted(events)]

    def _not_an_event(self, number: int) -> str:
        return f"{self._path}: line {number} is not an event, and was left out"

    def _append(self, event: Event, version: int = 1) -> None:
        time = datetime.now(UTC).isoformat(timespec="microseconds")
        line = json.dumps({"time": time, **event_to_json(event), "version": version})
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
        self._apply(event)
