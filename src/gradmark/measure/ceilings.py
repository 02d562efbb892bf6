"""Measures what a device can do at best, with torch's own kernels."""

import time
from collections.abc import Callable
from functools import partial

import torch

from gradmark.measure.devices.interface import Device
from gradmark.model.roofline import TF32
from gradmark.tensors.tf32 import tf32

_BUDGET_S = 0.004  # for each kernel, after its first call
_LONG_ENOUGH_S = 0.003  # a product that takes this long runs at full speed


def measure_bandwidth(device: Device, place: str, working_set: int) -> float:
    """In bytes a second, read and written: the better of a copy and a sum of two, as in STREAM."""
    memory = torch.ones(working_set // 4, device=place)
    halves, thirds = memory.chunk(2), memory[: len(memory) // 48 * 48].chunk(3)
    kernels = (
        partial(halves[0].copy_, halves[1]),
        partial(torch.add, thirds[0], thirds[1], out=thirds[2]),
    )
    return working_set / min(_least_seconds(device, kernel) for kernel in kernels)


def measure_throughput(device: Device, place: str, dtype: str) -> float:
    """In operations a second, of a matrix product. Narrow values can be multiplied in float32."""
    if dtype == TF32:
        with tf32(is_allowed=True):
            return _throughput(device, place, torch.float32)
    dtypes = {getattr(torch, dtype), torch.promote_types(getattr(torch, dtype), torch.float32)}
    return max(_throughput(device, place, each) for each in dtypes)


def _throughput(device: Device, place: str, dtype: torch.dtype) -> float:
    best = 0.0
    for size in (2**power for power in range(7, 14)):
        left, right, product = torch.rand(3, size, size, device=place).to(dtype)
        seconds = _least_seconds(device, partial(torch.mm, left, right, out=product))
        best = max(best, 2 * size**3 / seconds)
        if seconds > _LONG_ENOUGH_S:
            break
    return best


def _least_seconds(device: Device, kernel: Callable[[], object]) -> float:
    kernel()
    deadline = time.perf_counter() + _BUDGET_S
    least = device.time_kernel(kernel)
    while time.perf_counter() < deadline:
        least = min(least, device.time_kernel(kernel))
    return least
