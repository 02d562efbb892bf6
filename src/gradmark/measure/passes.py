"""What clocks and memory counters are given, and what a clock returns."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol


class Passes(Protocol):
    def forward(self) -> Any: ...
    def backward(self, outputs: Any) -> object: ...


Prepare = Callable[[], Passes]  # gives passes that are good for one forward and one backward


class Sample(NamedTuple):
    forward_ns: int
    backward_ns: int
    host_ns: int | None = None  # what queueing both took, where the device has its own clock

    @property
    def total_ns(self) -> int:
        return self.forward_ns + self.backward_ns
