"""The machine's ceilings, each measured once in a command, by the first worker that needs it."""

from collections.abc import Callable

from gradmark.model.case import Case
from gradmark.model.roofline import Work
from gradmark.workers.requests import MeasureBandwidth, MeasureThroughput, Request


class Ceilings:
    def __init__(self) -> None:
        self._known: dict[tuple[str, int, Request[float]], float] = {}

    def for_work(
        self, case: Case, work: Work, ask: Callable[[Request[float]], float]
    ) -> tuple[float, float | None]:
        """Bytes a second, and operations a second if it has any."""

        def ceiling(request: Request[float]) -> float:
            key = case.device, case.threads, request
            if key not in self._known:
                self._known[key] = ask(request)
            return self._known[key]

        bandwidth = ceiling(MeasureBandwidth(work.working_set))
        return bandwidth, ceiling(MeasureThroughput(work.dtype)) if work.flops else None
