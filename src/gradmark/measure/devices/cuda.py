"""A CUDA card: events on the current stream, and the caching allocator's counts."""

import gc
import subprocess
from functools import cached_property
from time import perf_counter_ns
from typing import Any

import torch
from torch import Tensor

from gradmark.measure.devices.host_timed import absence
from gradmark.measure.devices.interface import Passes, Sample
from gradmark.model.environment import Facts
from gradmark.model.records import MemoryUse
from gradmark.tensors.inputs import as_outputs

FLUSH_IN_L2S = 2  # the cache does not evict in strict order, so its own size would leave some lines


class Cuda:
    def __init__(self, cuda: Any, index: int | None, flush_l2: bool) -> None:
        """`cuda` is `torch.cuda`."""
        self._cuda, self._index, self._flush_l2 = cuda, index, flush_l2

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
            **self.switches(),
        }

    def switches(self) -> Facts:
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
        start, middle, end = self._events
        if self._flush_l2:
            self._flusher.zero_()
        self.synchronize()  # or the flush would hide the first launches
        began = perf_counter_ns()
        start.record()
        outputs = passes.forward()
        middle.record()
        gradients = passes.backward(outputs)
        end.record()
        host_ns = perf_counter_ns() - began
        self.synchronize()
        del gradients
        forward_ms, backward_ms = start.elapsed_time(middle), middle.elapsed_time(end)
        return Sample(round(forward_ms * 1e6), round(backward_ms * 1e6), host_ns)

    def count_memory(self, passes: Passes) -> MemoryUse:
        gc.collect()
        self.synchronize()
        self._cuda.reset_peak_memory_stats(self._index)
        baseline = self._bytes("current")
        passes.backward(passes.forward())
        self.synchronize()
        return MemoryUse(self._bytes("peak") - baseline, self._saved_bytes(passes))

    def _saved_bytes(self, passes: Passes) -> int:
        """What is freed when the graph goes and the outputs stay."""
        outputs = as_outputs(passes.forward())
        values = [output.detach() for output in outputs]
        gc.collect()
        with_graph = self._bytes("current")
        del outputs
        gc.collect()
        saved = with_graph - self._bytes("current")
        del values
        return saved

    def _bytes(self, moment: str) -> int:
        # Blocks are rounded up, by as much as 1 MB. Only the native allocator keeps what was asked.
        is_native = self._cuda.get_allocator_backend() == "native"
        statistic = "requested_bytes" if is_native else "allocated_bytes"
        return int(self._cuda.memory_stats(self._index)[f"{statistic}.all.{moment}"])

    @cached_property
    def _events(self) -> list[Any]:
        events = [self._cuda.Event(enable_timing=True) for _ in range(3)]
        for event in events:
            event.record()  # an event is made when it is first recorded, which must not be timed
        return events

    @cached_property
    def _flusher(self) -> Tensor:
        card = self._cuda.current_device()
        size = FLUSH_IN_L2S * self._cuda.get_device_properties(card).L2_cache_size
        return torch.empty(size, dtype=torch.uint8, device=f"cuda:{card}")


def _driver_version() -> str:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        done = subprocess.run(query, capture_output=True, text=True, check=True, timeout=20)
    except (OSError, subprocess.SubprocessError):
        return "unknown"
    return done.stdout.partition("\n")[0].strip() or "unknown"
