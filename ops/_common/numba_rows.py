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


def jit(function: AnyFunction, **options: Any) -> AnyFunction:
    compile_ = functools.partial(numba.njit, function, nogil=True, error_model="numpy", **options)
    try:
        return cast(AnyFunction, compile_(cache=True))
    except RuntimeError:  # neither the package's folder nor the user's cache can be written to
        return cast(AnyFunction, compile_())


def jit_reordering_sums(function: AnyFunction) -> AnyFunction:
    """As `jit`, and sums may vectorise. NaN and inf keep their meaning."""
    return jit(function, fastmath={"reassoc"})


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
