"""What clocks and memory counters are given, and what a clock returns."""

from typing import NamedTuple, Protocol

from torch import Tensor

Outputs = Tensor | tuple[Tensor, ...]


class Passes(Protocol):
    def forward(self) -> Outputs: ...
    def backward(self, outputs: Outputs) -> object: ...


class Sample(NamedTuple):
    forward_ns: int
    backward_ns: int
    host_ns: int | None = None  # what queueing both took, where the device has its own clock

    @property
    def total_ns(self) -> int:
        return self.forward_ns + self.backward_ns
