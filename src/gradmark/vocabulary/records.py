"""What a run finds out. A field that was not measured is None."""

import statistics
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from functools import cached_property
from typing import Literal

from gradmark.vocabulary.case import Case

Phase = Literal["forward", "backward", "total"]
PHASES: tuple[Phase, ...] = ("forward", "backward", "total")
Environment = dict[str, str]


class Status(StrEnum):
    OK = "ok"
    SUSPECT = "suspect"
    WRONG = "wrong"
    ERROR = "error"
    CRASHED = "crashed"
    TIMEOUT = "timeout"
    SKIPPED = "skipped"

    @property
    def is_correct(self) -> bool:
        return self in (Status.OK, Status.SUSPECT)

    @property
    def is_failure(self) -> bool:
        return self in (Status.ERROR, Status.CRASHED, Status.TIMEOUT)


@dataclass(frozen=True)
class Turn:
    """The iterations that a worker timed between two switches."""

    forward_ns: tuple[int, ...]
    backward_ns: tuple[int, ...]

    def samples_ns(self, phase: Phase) -> tuple[int, ...]:
        if phase == "total":
            return tuple(map(sum, zip(self.forward_ns, self.backward_ns, strict=True)))
        return self.forward_ns if phase == "forward" else self.backward_ns


@dataclass(frozen=True)
class ProcessSamples:
    """One process's turns. The samples share a memory layout, so they are one observation."""

    turns: tuple[Turn, ...]
    first_call_s: float

    def median_s(self, phase: Phase) -> float:
        return self._medians_s[phase]

    @cached_property
    def _medians_s(self) -> dict[Phase, float]:
        return {
            phase: statistics.median(ns for turn in self.turns for ns in turn.samples_ns(phase))
            / 1e9
            for phase in PHASES
        }


@dataclass(frozen=True)
class MemoryUse:
    peak_bytes: int  # above the inputs and the cotangent, over forward and backward
    saved_bytes: int  # what forward leaves alive beyond its outputs


@dataclass(frozen=True)
class Interval:
    ratio: float
    low: float
    high: float


@dataclass(frozen=True)
class Measurement:
    case: Case
    status: Status
    reason: str | None = None
    third_party: bool = False
    processes: tuple[ProcessSamples, ...] = ()
    setup_s: float | None = None
    peak_bytes: int | None = None
    saved_bytes: int | None = None
    value_error: float | None = None
    grad_error: float | None = None
    baseline: str | None = None
    speedup: Interval | None = None

    def median_s(self, phase: Phase) -> float | None:
        medians = [process.median_s(phase) for process in self.processes]
        return statistics.median(medians) if medians else None

    @cached_property
    def first_call_s(self) -> float | None:
        calls = [process.first_call_s for process in self.processes]
        return statistics.median(calls) if calls else None


@dataclass(frozen=True)
class Winner:
    """The fastest correct implementation at a point."""

    measurement: Measurement
    level_with: tuple[str, ...]  # the implementations whose intervals overlap its own


@dataclass(frozen=True)
class RunHeader:
    run_id: str
    started: datetime
    suites: tuple[str, ...]
    commit: str | None
    dirty: bool | None
    environment: Environment

    @property
    def machine(self) -> str:
        return self.environment.get("machine", "unknown")


@dataclass(frozen=True)
class Run:
    header: RunHeader
    measurements: tuple[Measurement, ...]
