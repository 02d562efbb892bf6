"""From a trace of allocations to the peak, and to what was held between the two passes."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

from memray import AllocatorType

from gradmark.model.records import MemoryUse

MARKER_BYTES = 104_729  # allocations of this odd size mark the ends of the passes in the trace
_SMALL_OBJECT_BYTES = 512  # Python keeps these in pools of its own, which come and go by chance
_FREES = (AllocatorType.FREE, AllocatorType.PYMALLOC_FREE, AllocatorType.MUNMAP)
_PYTHONS = (
    AllocatorType.PYMALLOC_MALLOC,
    AllocatorType.PYMALLOC_CALLOC,
    AllocatorType.PYMALLOC_REALLOC,
)


class Markers(NamedTuple):
    middle: int  # addresses
    end: int


@dataclass
class _Block:
    address: int
    size: int
    is_mapping: bool
    made_at: int  # places in the trace
    freed_at: int | None = None


def replay(
    records: Iterable[Any], markers: Markers, outputs: Collection[int], read_only: Collection[int]
) -> MemoryUse | None:
    """`outputs` are addresses, and `read_only` the lengths of mappings that do not count."""
    blocks = [x for x in _blocks(records) if not (x.is_mapping and x.size in read_only)]
    marks = {x.address: x.made_at for x in blocks if x.size == MARKER_BYTES}
    if markers.middle not in marks or markers.end not in marks:
        return None
    middle, end = marks[markers.middle], marks[markers.end]
    blocks = [x for x in blocks if x.made_at < end and x.made_at != middle]
    changes = [(x.made_at, x.size) for x in blocks]
    changes += [(x.freed_at, -x.size) for x in blocks if x.freed_at is not None]
    peak = max(accumulate(size for _, size in sorted(changes)), default=0)
    saved = sum(
        x.size
        for x in blocks
        if x.made_at < middle < (x.freed_at or end)
        and not any(x.address <= output < x.address + x.size for output in outputs)
    )
    return MemoryUse(peak, saved)


def _blocks(records: Iterable[Any]) -> list[_Block]:
    blocks: list[_Block] = []
    live: dict[int, _Block] = {}
    strays = []
    for place, record in enumerate(records):
        address, size, allocator = record.address, record.size, record.allocator
        if old := live.pop(address, None):
            old.freed_at = place
            if allocator == AllocatorType.MUNMAP:
                old.size = max(old.size, size)
        elif allocator == AllocatorType.MUNMAP:
            strays.append(_Block(address, size, True, place))
        if allocator not in _FREES and (size > _SMALL_OBJECT_BYTES or allocator not in _PYTHONS):
            live[address] = _Block(address, size, allocator == AllocatorType.MMAP, place)
            blocks.append(live[address])
    for stray in strays:
        if moved := next(_smaller_mappings(blocks, stray), None):
            moved.address, moved.size, moved.freed_at = stray.address, stray.size, stray.made_at
    return blocks


def _smaller_mappings(blocks: list[_Block], stray: _Block) -> Iterator[_Block]:
    """`mremap` is not traced. It shows when a larger mapping is unmapped that was never mapped.

    Such a mapping counts with its last size from the start.
    """
    mappings = (x for x in reversed(blocks) if x.is_mapping and x.freed_at is None)
    return (x for x in mappings if x.made_at < stray.made_at and x.size < stray.size)
