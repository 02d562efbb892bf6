"""Keeps page faults out of timed calls, under glibc's allocator. Elsewhere it does nothing."""

import ctypes
import mmap

from gradmark.system.hardware import has_glibc, preloaded_allocator

_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_MADV_POPULATE_WRITE = 23
_SCRAP_SIZES = range(24, 120, 16)  # of what is cut off a block to align it
_CACHED = 7  # chunks of each size, in a thread's cache
_pinned: ctypes.CDLL | None = None


def pin_allocator() -> None:
    """Never return memory to the system, or glibc's dynamic thresholds add page faults."""
    global _pinned
    if has_glibc() and not preloaded_allocator():
        _pinned = libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
        libc.malloc.restype, libc.malloc.argtypes = ctypes.c_void_p, [ctypes.c_size_t]
        libc.free.argtypes = [ctypes.c_void_p]
        libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def grow_heap(size: int) -> None:
    """Has the pages made in one call, which takes half as long as a fault for each."""
    if _pinned and (block := _pinned.malloc(size)):
        skipped = -block % mmap.PAGESIZE
        _pinned.madvise(block + skipped, max(size - skipped, 0), _MADV_POPULATE_WRITE)
        _pinned.free(block)


def coalesce_heap() -> None:
    """Lets a freed tensor's memory serve the next tensor of its size.

    An aligned block needs a little more room than it keeps, and the scraps wait in the thread's
    cache, where they merge with nothing. Freed while that cache is full, they merge.
    """
    if _pinned:
        for size in _SCRAP_SIZES:
            for chunk in reversed([_pinned.malloc(size) for _ in range(2 * _CACHED)]):
                _pinned.free(chunk)
