"""Peak and saved bytes, from every allocator in the process: torch, NumPy, Numba and C++."""

import ctypes
import gc
import sys
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import memray
import torch
from memray import AllocatorType

from gradmark.measure.passes import Passes
from gradmark.model.records import MemoryUse
from gradmark.tensors.leaves import unusual_kind
from gradmark.tensors.results import tensors_in

_MARKER_BYTES = 104_729  # allocations of this odd size mark the ends of the passes in the trace
_PYTHON_ARENA_BYTES = 2**20  # Python maps these for its small objects whenever it runs short


def count_heap(passes: Passes) -> MemoryUse | None:
    """None where memray is already in use, or cannot see torch's allocator, as on Arm Linux."""
    libc = ctypes.CDLL(None)
    libc.PyMem_RawMalloc.restype = ctypes.c_void_p
    libc.PyMem_RawFree.argtypes = [ctypes.c_void_p]
    gc.collect()
    with tempfile.TemporaryDirectory(prefix="gradmark-") as folder:
        trace = Path(folder) / "allocations"
        with ExitStack() as tracking:
            try:
                destination = memray.FileDestination(trace, compress_on_exit=False)
                tracking.enter_context(memray.Tracker(destination=destination))
            except RuntimeError:
                return None
            sys.setprofile(None)  # memray's stacks are not needed, and Python allocates for them
            returned = passes.forward()
            gc.collect()
            middle = libc.PyMem_RawMalloc(_MARKER_BYTES)
            passes.backward(returned)
            end = torch.empty(_MARKER_BYTES, dtype=torch.uint8, device="cpu")
        libc.PyMem_RawFree(middle)
        outputs = [
            x.untyped_storage().data_ptr() for x, _ in tensors_in(returned) if not unusual_kind(x)
        ]
        with memray.FileReader(trace) as reader:
            use = _replay(reader.get_allocation_records(), middle, end.data_ptr(), outputs)
    return use


def _replay(records: Iterable[Any], middle: int, end: int, outputs: list[int]) -> MemoryUse | None:
    live: dict[int, int] = {}
    total = peak = saved = 0
    for record in records:
        address, size = record.address, record.size
        if record.allocator in (AllocatorType.FREE, AllocatorType.MUNMAP):
            total -= live.pop(address, 0)
        elif (address, size) == (end, _MARKER_BYTES):
            return MemoryUse(peak, saved)
        elif (address, size) == (middle, _MARKER_BYTES):
            saved = sum(
                length
                for start, length in live.items()
                if not any(start <= output < start + length for output in outputs)
            )
        elif (record.allocator, size) != (AllocatorType.MMAP, _PYTHON_ARENA_BYTES):
            total += size - live.get(address, 0)
            live[address] = size
            peak = max(peak, total)
    return None
