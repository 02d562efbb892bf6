"""Peak and saved bytes on a card, from the counts of torch's caching allocator."""

import gc
from typing import Any

from gradmark.measure.passes import Passes, Prepare
from gradmark.model.records import MemoryUse
from gradmark.tensors.results import tensors_in


class AllocatorCounter:
    def __init__(self, cuda: Any, index: int | None) -> None:
        """`cuda` is `torch.cuda`."""
        self._cuda, self._index = cuda, index

    def count_memory(self, prepare: Prepare) -> MemoryUse:
        passes = prepare()
        gc.collect()
        self._cuda.synchronize(self._index)
        self._cuda.reset_peak_memory_stats(self._index)
        baseline = self._bytes("current")
        passes.backward(passes.forward())
        self._cuda.synchronize(self._index)
        peak = self._bytes("peak") - baseline
        return MemoryUse(peak, self._saved_bytes(prepare()))

    def _saved_bytes(self, passes: Passes) -> int:
        """What is freed when the graph goes and the outputs stay."""
        outputs = passes.forward()
        values = [output.detach() for output, _ in tensors_in(outputs)]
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
