"""Runs Numba kernels on tensors, in parallel over rows."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar, cast

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[Any]
AnyFunction = TypeVar("AnyFunction", bound=Callable[..., Any])
ELEMENTS_PER_THREAD = 2**15  # below this, waking a thread costs more than it saves


def jit(function: AnyFunction) -> AnyFunction:
    return cast(AnyFunction, numba.njit(cache=True, nogil=True, error_model="numpy")(function))


def jit_reordering_sums(function: AnyFunction) -> AnyFunction:
    """As `jit`, and sums may vectorise. NaN and inf keep their meaning."""
    compile_ = numba.njit(cache=True, nogil=True, error_model="numpy", fastmath={"reassoc"})
    return cast(AnyFunction, compile_(function))


def array(tensor: Tensor, *shape: int) -> Array:
    """A contiguous array of this shape. It shares a contiguous tensor's memory."""
    return np.ascontiguousarray(tensor.numpy(force=True)).reshape(shape)


def over_rows(kernel: Callable[..., None], rows: int, elements: int, *arguments: Any) -> None:
    """Call `kernel(begin, end, *arguments)` on shares of the rows, using torch's thread count.

    Plain threads, not `prange`: that needs a second OpenMP runtime, which aborts after a fork.
    """
    threads = max(1, min(torch.get_num_threads(), rows, elements // ELEMENTS_PER_THREAD))
    bounds = [rows * share // threads for share in range(threads + 1)]
    others = [
        _pool(os.getpid()).submit(kernel, bounds[share], bounds[share + 1], *arguments)
        for share in range(1, threads)
    ]
    kernel(0, bounds[1], *arguments)
    for other in others:
        other.result()


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, because threads do not survive a fork."""
    return ThreadPoolExecutor(os.cpu_count(), "gradmark-numba")
