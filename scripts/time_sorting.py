"""Times soft_rank and soft_sort against torchsort, on rows that are a mixture of blocks.

Usage: .venv/bin/python scripts/time_sorting.py [THREADS ...]

`gradmark run` times nothing that fails its check, as torchsort's float32 does on long rows. This
times it all the same, and prints each side's error against the float64 result.
"""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import torch
import torchsort
from torch import Tensor

from gradmark.ops import sorting  # type: ignore[attr-defined]
from gradmark.system.allocator import pin_allocator

SHAPES = ((1024, 32), (128, 100), (128, 1000), (128, 5000), (1, 10**6))
INPUTS = 16  # in turn, or a branch predictor would learn a small one by heart
SECONDS = 1.5  # for each case
Function = Callable[[Tensor], Tensor]


def seconds_of(function: Function, x: Tensor, cotangent: Tensor) -> float:
    start = time.perf_counter()
    torch.autograd.grad(function(x), x, cotangent)
    return time.perf_counter() - start


def medians(functions: list[Function], shape: tuple[int, int]) -> list[float]:
    """The sides take turns. A turn's first call refills the caches, and is dropped."""
    count = INPUTS if shape[0] * shape[1] < 10**5 else 3
    inputs = [torch.randn(shape, requires_grad=True) for _ in range(count)]
    cotangent, deadline = torch.randn(shape), time.perf_counter() + SECONDS
    samples: list[list[float]] = [[] for _ in functions]
    while time.perf_counter() < deadline or len(samples[0]) < 10:
        for function, found in zip(functions, samples, strict=True):
            found += [seconds_of(function, x, cotangent) for x in inputs][1:]
    return list(map(statistics.median, samples))


def error_of(function: Function, x: Tensor, exact: Tensor) -> float:
    return float((function(x) - exact).abs().max() / exact.abs().max())


def compare(threads: int) -> None:
    torch.set_num_threads(threads)
    speedups = []
    for name in ("soft_rank", "soft_sort"):
        for shape in SHAPES:
            strength = 3 / shape[1] if name == "soft_rank" else shape[1] / 3
            sides: list[Function] = [
                partial(getattr(library, name), regularization_strength=strength)
                for library in (sorting, torchsort)
            ]
            x = torch.randn(shape)
            errors = [error_of(each, x, sides[1](x.double())) for each in sides]
            ours, theirs = medians(sides, shape)
            speedups.append(theirs / ours)
            print(
                f"{name} {shape}: {theirs / ours:.1f}x, {ours * 1e6:.0f} against "
                f"{theirs * 1e6:.0f} µs; errors {errors[0]:.0e} and {errors[1]:.0e}"
            )
    mean = statistics.geometric_mean(speedups)
    print(f"{threads} thread(s): geometric mean {mean:.1f}x, worst {min(speedups):.1f}x")


if __name__ == "__main__":
    pin_allocator()
    torch.manual_seed(0)
    for threads in map(int, sys.argv[1:] or (1, 2)):
        compare(threads)
