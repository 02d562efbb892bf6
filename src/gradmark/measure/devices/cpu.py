"""The CPU: the host's clock, and the process's heap."""

from collections.abc import Callable

from gradmark.measure.host_clock import seconds_of, time_on_host
from gradmark.measure.memory.heap import count_heap
from gradmark.measure.passes import Passes, Prepare, Sample, Sampler, sample_briefly
from gradmark.model.environment import Facts
from gradmark.model.records import MemoryUse, Turn


class Cpu:
    """It is always there and never has work queued, and every run describes it anyway."""

    def skip_reason(self) -> None:
        return None

    def describe(self) -> Facts:
        return {}

    def backend_flags(self) -> Facts:
        return {}

    def select(self) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def time(self, passes: Passes) -> Sample:
        return time_on_host(passes)

    def take_turn(self, sampler: Sampler) -> Turn:
        return sample_briefly(sampler)

    def release(self) -> None:
        pass

    def time_kernel(self, kernel: Callable[[], object]) -> float:
        return seconds_of(kernel, self.synchronize)

    def count_memory(self, prepare: Prepare) -> MemoryUse | None:
        return count_heap(prepare())
