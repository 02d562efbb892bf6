"""One case while it is measured: its inspection, then a timing process in each round."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from gradmark.execution.discovery import MIN_LOAD_TIMEOUT
from gradmark.execution.interpreters import Interpreters
from gradmark.execution.protocol import Assignment, CaseError, Inspection
from gradmark.execution.worker import Worker
from gradmark.vocabulary.records import Measurement, MemoryUse, ProcessSamples, Status, Turn


class Contender:
    """A failure ends its part: `measurement` holds the reason, and later steps do nothing."""

    def __init__(
        self,
        interpreters: Interpreters,
        assignment: Assignment,
        timeout: float,
        third_party: bool = False,
    ) -> None:
        self.interpreters = interpreters
        self.measurement = Measurement(assignment.case, Status.OK, third_party=third_party)
        self._assignment = assignment
        self._timeout = timeout
        self._worker: Worker | None = None
        self._turns: list[Turn] = []
        self._first_call_s = 0.0

    @property
    def is_running(self) -> bool:
        return self.measurement.status.is_correct

    def inspect(self) -> None:
        """Build it, hold it against the reference and count its memory, in a process of its own."""
        with self._recording_failure():
            start = time.perf_counter()
            self._start(0)
            self._update(setup_s=time.perf_counter() - start)
            inspection: Inspection = self._call("inspect", "being checked against the reference")
            self._update(value_error=inspection.value_error, grad_error=inspection.grad_error)
            if inspection.problem:
                raise CaseError(Status.WRONG, inspection.problem)
            if self._assignment.case.device == "cpu":
                use: MemoryUse = self._call("measure_memory", "its memory was counted")
                self._update(**vars(use))
        self.close()

    def join_round(self, round_number: int) -> None:
        with self._recording_failure():
            self._start(round_number)
            self._call("warm_up", "warming up")

    def take_turn(self) -> float:
        """Returns the seconds that its samples cover."""
        if self.is_running:
            with self._recording_failure():
                self._turns.append(self._call("take_turn", "being timed"))
                return sum(self._turns[-1].samples_ns("total")) / 1e9
        return 0.0

    def finish_round(self) -> None:
        if self.is_running:
            process = ProcessSamples(tuple(self._turns), self._first_call_s)
            self._update(processes=(*self.measurement.processes, process))

    def forget_timings(self) -> None:
        self._update(processes=())

    def close(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker, self._turns = None, []

    def _start(self, round_number: int) -> None:
        self._worker = Worker(self.interpreters, round_number)
        self._worker.call(
            "gradmark.execution.jobs:CaseJob",
            self._assignment,
            timeout=max(self._timeout, MIN_LOAD_TIMEOUT),
            doing="loading",
        )
        self._first_call_s = self._call("first_call", "in its first call", round_number)

    def _call(self, name: str, doing: str, *arguments: object) -> Any:
        assert self._worker is not None
        return self._worker.call(name, *arguments, timeout=self._timeout, doing=doing)

    def _update(self, **fields: Any) -> None:
        self.measurement = replace(self.measurement, **fields)

    @contextmanager
    def _recording_failure(self) -> Iterator[None]:
        try:
            yield
        except CaseError as error:
            reason = self._assignment.project.without_private_paths(error.reason)
            self._update(status=error.status, reason=reason, processes=())
            self.close()
