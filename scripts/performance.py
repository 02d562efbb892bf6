"""Prints the tables of docs/performance.md.

Usage: .venv/bin/python scripts/performance.py [RESULTS]

The first part sums up the latest run of `peers` in the store. The second times what computes
something else, and so cannot be a case: torch's hard sort, the memory floor, and awkward inputs.
"""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import gradmark
from gradmark.ops import piecewise, sorting, surrogate  # type: ignore[attr-defined]
from gradmark.system.allocator import pin_allocator
from gradmark.system.processes import pin_cpus

Work = Callable[[], object]
SHAPES = ((1024, 32), (128, 100), (128, 1000), (128, 5000), (1, 10**6))


def sum_up_peers(results: str) -> None:
    frame = gradmark.load(results)
    frame = frame[
        (frame.run_id == frame.run_id.iloc[-1]) & (frame.implementation != frame.baseline)
    ]
    for row in frame.dropna(subset="speedup").itertuples():
        print(
            f"{row.op} {row.shape} {row.threads}t {row.params} {row.implementation}: "
            f"{row.speedup:.2f} ({row.speedup_low:.2f}-{row.speedup_high:.2f}) over {row.baseline}"
        )
    l2 = frame[(frame.baseline == "torchsort") & ~frame.params.str.contains("kl")]
    summary = l2.groupby(["implementation", "threads"]).speedup
    print(summary.agg([statistics.geometric_mean, "min", "max"]).round(2))


def ratio(first: Work, second: Work) -> float:
    """The first's time over the second's: the median over turns, once the heap has settled."""

    def timed(work: Work) -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return statistics.median([timed(first) / timed(second) for _ in range(21)][10:])


def both_ways(function: Callable[..., Tensor], *inputs: Tensor) -> Work:
    variables = [each.detach().requires_grad_() for each in inputs]
    cotangent = torch.randn_like(function(*variables))
    return lambda: torch.autograd.grad(function(*variables), variables, cotangent)


def against_the_hard_sort() -> None:
    for shape in SHAPES:
        x, length = torch.randn(shape), shape[1]
        hard = both_ways(lambda x: x.sort().values, x)
        soft = both_ways(partial(sorting.soft_sort, regularization_strength=length / 5), x)
        print(f"soft_sort {shape}: {ratio(hard, soft):.1f} times as fast as torch.sort")


def on_awkward_inputs() -> None:
    for shape in SHAPES:
        x = torch.randn(shape)
        awkward = {
            "sorted": x.sort().values,
            "reversed": x.sort(descending=True).values,
            "constant": torch.ones(shape),
            "few values": x.round(),
            "heavy tails": x / torch.randn(shape),
        }
        length = shape[1]
        settings = [(sorting.soft_rank, each) for each in (1, 3 / length)]
        settings += [(sorting.soft_sort, each) for each in (2 * length, length / 5)]
        for function, strength in settings:
            soft = partial(function, regularization_strength=strength)
            normal = both_ways(soft, x)
            costs = (
                f"{name} {ratio(both_ways(soft, y), normal):.2f}" for name, y in awkward.items()
            )
            print(f"{function.__name__} {shape} at {strength:g}:", *costs)


def against_the_floor_and_the_compiler() -> None:
    """The floor copies each input, and multiplies each by a cotangent."""
    a, b, g = torch.rand(3, 4096, 4096)
    works = {
        # With slopes that get no gradient, torch.compile saves a mask, and is far slower.
        "piecewise_linear": (piecewise.piecewise_linear, a - 0.5, *torch.tensor([0.5, 2.0])),
        "max_split": (surrogate.max_split, a, b),
        "max_proportional": (surrogate.max_proportional, a, b),
        "gauss_max": (surrogate.gauss_max, a, b),
        "amax_proportional": (partial(surrogate.amax_proportional, dim=-1), a),
        "amax_proportional_unclamped": (partial(surrogate.amax_proportional_unclamped, dim=-1), a),
        "normalize_gradient": (partial(surrogate.normalize_gradient, dims=-1), a),
    }
    for name, (function, *inputs) in works.items():

        def floor(inputs: list[Tensor] = inputs) -> object:
            return [(each.clone(), each * g) for each in inputs if each.ndim]

        fused = both_ways(function, *inputs)
        compiled = both_ways(partial(function, implementation="compiled"), *inputs)
        print(
            f"{name}: {ratio(fused, floor):.2f} times the floor, "
            f"{ratio(compiled, fused):.2f} times as fast as torch.compile"
        )


if __name__ == "__main__":
    if sys.argv[1:]:
        sum_up_peers(sys.argv[1])
    torch.set_num_threads(1)
    pin_cpus(1)
    pin_allocator()
    against_the_hard_sort()
    on_awkward_inputs()
    against_the_floor_and_the_compiler()
