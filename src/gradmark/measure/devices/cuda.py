"""A CUDA card: events on the current stream, and the caching allocator's counts."""

import subprocess
from collections.abc import Callable
from typing import Any

import torch

from gradmark.measure.clocks.cuda_events import EventClock
from gradmark.measure.clocks.host import seconds_of
from gradmark.measure.devices.other import absence
from gradmark.measure.memory.cuda_allocator import AllocatorCounter
from gradmark.measure.passes import Passes, Prepare, Sample
from gradmark.model.environment import Facts
from gradmark.model.records import MemoryUse


class Cuda:
    def __init__(self, cuda: Any, index: int | None, flush_l2: bool) -> None:
        """`cuda` is `torch.cuda`."""
        self._cuda, self._index = cuda, index
        self._clock = EventClock(cuda, index, flush_l2)

    def skip_reason(self) -> str | None:
        if reason := absence(self._cuda, "cuda", self._index):
            return reason
        try:
            self._cuda.init()
        except RuntimeError as error:
            return f"CUDA does not start: {str(error).splitlines()[0]}"
        return None

    def describe(self) -> Facts:
        cards = [self._cuda.get_device_properties(i) for i in range(self._cuda.device_count())]
        return {
            "gpu": ", ".join(card.name for card in cards),
            "gpu_capability": ", ".join(f"{card.major}.{card.minor}" for card in cards),
            "gpu_driver": _driver_version(),
            "cuda": torch.version.cuda or "unknown",
            **self.backend_flags(),
        }

    def backend_flags(self) -> Facts:
        # Not allow_tf32, which raises once fp32_precision has been set.
        backends: Any = torch.backends
        users = {"tf32_matmul": backends.cuda.matmul, "tf32_cudnn": backends.cudnn.conv}
        return {name: str(each.fp32_precision == "tf32").lower() for name, each in users.items()}

    def select(self) -> None:
        if self._index is not None:
            self._cuda.set_device(self._index)

    def synchronize(self) -> None:
        self._cuda.synchronize(self._index)

    def time(self, passes: Passes) -> Sample:
        return self._clock.time(passes)

    def time_kernel(self, kernel: Callable[[], object]) -> float:
        return seconds_of(kernel, self.synchronize)

    def count_memory(self, prepare: Prepare) -> MemoryUse:
        return AllocatorCounter(self._cuda, self._index).count_memory(prepare)


def _driver_version() -> str:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        done = subprocess.run(query, capture_output=True, text=True, check=True, timeout=20)
    except (OSError, subprocess.SubprocessError):
        return "unknown"
    return done.stdout.partition("\n")[0].strip() or "unknown"
