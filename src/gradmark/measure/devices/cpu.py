"""The CPU: the host's clock, and the process's heap."""

from time import perf_counter_ns

from gradmark.measure.devices.interface import Passes, Sample
from gradmark.measure.memory.heap import count_heap
from gradmark.model.environment import Facts
from gradmark.model.records import MemoryUse


class Cpu:
    """It is always there and never has work queued, and every run describes it anyway."""

    def skip_reason(self) -> None:
        return None

    def describe(self) -> Facts:
        return {}

    def switches(self) -> Facts:
        return {}

    def select(self) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def time(self, passes: Passes) -> Sample:
        start = perf_counter_ns()
        outputs = passes.forward()
        middle = perf_counter_ns()
        gradients = passes.backward(outputs)
        end = perf_counter_ns()
        del gradients  # held until now, so that freeing them is not timed
        return Sample(middle - start, end - middle)

    def count_memory(self, passes: Passes) -> MemoryUse | None:
        return count_heap(passes)
