"""CUDA events on the current stream."""

from functools import cached_property
from time import perf_counter_ns
from typing import Any

import torch
from torch import Tensor

from gradmark.measure.passes import Passes, Sample

FLUSH_IN_L2S = 2  # the cache does not evict in strict order, so its own size would leave some lines


class EventClock:
    def __init__(self, cuda: Any, index: int | None, flush_l2: bool) -> None:
        """`cuda` is `torch.cuda`."""
        self._cuda, self._index, self._flush_l2 = cuda, index, flush_l2

    def time(self, passes: Passes) -> Sample:
        start, middle, end = self._events
        if self._flush_l2:
            self._flusher.zero_()
        self._cuda.synchronize(self._index)  # or the flush would hide the first launches
        began = perf_counter_ns()
        start.record()
        outputs = passes.forward()
        middle.record()
        gradients = passes.backward(outputs)
        end.record()
        host_ns = perf_counter_ns() - began
        self._cuda.synchronize(self._index)
        del gradients
        forward_ms, backward_ms = start.elapsed_time(middle), middle.elapsed_time(end)
        return Sample(round(forward_ms * 1e6), round(backward_ms * 1e6), host_ns)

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
