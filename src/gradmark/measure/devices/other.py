"""Any other accelerator that torch knows: timed by the host's clock, with no count of memory."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from gradmark.measure.host_clock import seconds_of, time_synchronized
from gradmark.measure.passes import Passes, Prepare, Sample, Sampler, sample_briefly
from gradmark.model.environment import Facts
from gradmark.model.records import Turn


def absence(backend: Any, kind: str, index: int | None) -> str | None:
    if not backend.is_available():
        return f"no {kind} device is available to torch {torch.__version__}"
    if index is not None and index >= backend.device_count():
        return f"there is no {kind}:{index}: this machine has {backend.device_count()}"
    return None


@dataclass(frozen=True)
class HostTimed:
    kind: str
    index: int | None

    def skip_reason(self) -> str | None:
        return absence(torch.get_device_module(self.kind), self.kind, self.index)

    def describe(self) -> Facts:
        return {}

    def backend_flags(self) -> Facts:
        return {}

    def select(self) -> None:
        if self.index is not None:
            torch.accelerator.set_device_index(self.index)

    def synchronize(self) -> None:
        torch.get_device_module(self.kind).synchronize()

    def time(self, passes: Passes) -> Sample:
        return time_synchronized(passes, self.synchronize)

    def take_turn(self, sampler: Sampler) -> Turn:
        return sample_briefly(sampler)

    def release(self) -> None:
        pass

    def time_kernel(self, kernel: Callable[[], object]) -> float:
        return seconds_of(kernel, self.synchronize)

    def count_memory(self, prepare: Prepare) -> None:
        return None
