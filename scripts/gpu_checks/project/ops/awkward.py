"""One op, in each of the ways that mislead a clock, a count of memory or a worker."""

import ctypes
import functools
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradmark import Op

sine = Op("sine", inputs=lambda shape: (torch.randn(shape),), reference=torch.sin)
sine.implementation("plain")(torch.sin)
side = functools.cache(torch.cuda.Stream)


def with_backward(backward: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            ctx.save_for_backward(x)
            return x.sin()

        @staticmethod
        def backward(ctx: Any, cotangent: Tensor) -> Tensor:
            return backward(cotangent, *ctx.saved_tensors)

    return Sine.apply


@sine.implementation("synchronises")
def synchronises(x: Tensor) -> Tensor:
    y = x.sin()
    torch.cuda.synchronize()
    time.sleep(0.001)
    return y


@functools.cache
def tune(shape: torch.Size) -> None:
    for _ in range(500):
        torch.zeros(shape, device="cuda").sum().item()


@sine.implementation("tunes_itself")
def tunes_itself(x: Tensor) -> Tensor:
    tune(x.shape)
    return x.sin()


@sine.implementation("many_kernels")
def many_kernels(x: Tensor) -> Tensor:
    counter = x.new_zeros(1)
    for _ in range(5000):
        counter += 1
    return x.sin()


def unjoined(cotangent: Tensor, x: Tensor) -> Tensor:
    side().wait_stream(torch.cuda.current_stream())
    cotangent.record_stream(side())
    with torch.cuda.stream(side()):
        return cotangent * x.cos()


sine.implementation("side_stream")(with_backward(unjoined))


@sine.implementation("default_stream")
def default_stream(x: Tensor) -> Tensor:
    with torch.cuda.stream(torch.cuda.default_stream()):
        return x.sin()


@sine.implementation("fails_at_six")
def fails_at_six(x: Tensor) -> Tensor:
    if len(x) == 6:
        x[torch.tensor([10**6], device=x.device)].sum().item()
    return x.sin()


@sine.implementation("own_memory")
def own_memory(x: Tensor) -> Tensor:
    driver, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint64()
    y = x.sin()
    if driver.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(2**26)):
        raise MemoryError
    driver.cuMemFree_v2(address)
    return y
