"""All that differs from one kind of device to another."""

from collections.abc import Callable
from typing import Protocol

from gradmark.measure.passes import Passes, Prepare, Sample, Sampler
from gradmark.model.environment import Facts
from gradmark.model.records import MemoryUse, Turn


class Device(Protocol):
    """Making one touches no driver. Only workers call its methods."""

    def skip_reason(self) -> str | None:
        """Why it cannot be used, if it cannot."""

    def describe(self) -> Facts:
        """What a run should record of it."""

    def backend_flags(self) -> Facts:
        """Its settings that an op can change, as they now stand."""

    def select(self) -> None:
        """Make it the one on which new work runs."""

    def synchronize(self) -> None:
        """Wait for queued work, and raise what went wrong in it."""

    def time(self, passes: Passes) -> Sample: ...

    def take_turn(self, sampler: Sampler) -> Turn: ...

    def release(self) -> None:
        """Give back the memory that its allocator has cached."""

    def time_kernel(self, kernel: Callable[[], object]) -> float:
        """The seconds of one call that launches a single kernel."""

    def count_memory(self, prepare: Prepare) -> MemoryUse | None: ...
