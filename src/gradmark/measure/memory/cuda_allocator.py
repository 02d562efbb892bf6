"""Peak and saved bytes on a card, from the counts of torch's caching allocator."""

import gc
from typing import Any

from gradmark.measure.passes import Passes
from gradmark.model.records import MemoryUse
from gradmark.tensors.inputs import as_outputs


class AllocatorCounter:
    def __init__(self, cuda: Any, index: int | None) -> None:
        """`cuda` is `torch.cuda`."""
        self._cuda, self._index = cuda, index

    def count_memory(self, passes: Passes) -> MemoryUse:
        gc.collect()
        self._cuda.synchronize(self._index)
        self._cuda.reset_peak_memory_stats(self._index)
        baseline = self._bytes("current")
        passes.backward(passes.forward())
        self._cuda.synchronize(self._index)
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
