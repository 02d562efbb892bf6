"""The machine's ceilings, each measured once in a command, by the first worker that needs it."""

from collections.abc import Callable

from gradmark.model.case import Case
from gradmark.model.roofline import Work
from gradmark.workers.requests import MeasureBandwidth, MeasureThroughput, Request


class Ceilings:
    def __init__(self) -> None:
        self._known: dict[tuple[str, int, Request[float]], float] = {}

    def are_known(self, case: Case, work: Work) -> bool:
        return all((case.device, case.threads, x) in self._known for x in _requests_for(work))

    def for_work(
        self, case: Case, work: Work, ask: Callable[[Request[float]], float]
    ) -> tuple[float, float | None]:
        """Bytes a second, and operations a second if it has any."""

        def ceiling(request: Request[float]) -> float:
            key = case.device, case.threads, request
            if key not in self._known:
                self._known[key] = ask(request)
            return self._known[key]

        bandwidth, *throughput = map(ceiling, _requests_for(work))
        return bandwidth, throughput[0] if throughput else None


def _requests_for(work: Work) -> list[Request[float]]:
    bandwidth = MeasureBandwidth(work.working_set)
    return [bandwidth, MeasureThroughput(work.dtype)] if work.flops else [bandwidth]
