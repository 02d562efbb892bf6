"""The host's clock."""

from collections.abc import Callable
from time import perf_counter_ns

from gradmark.measure.passes import Passes, Sample


def time_on_host(passes: Passes) -> Sample:
    start = perf_counter_ns()
    outputs = passes.forward()
    middle = perf_counter_ns()
    gradients = passes.backward(outputs)
    end = perf_counter_ns()
    del gradients  # held until now, so that freeing them is not timed
    return Sample(middle - start, end - middle)


def time_synchronized(passes: Passes, synchronize: Callable[[], None]) -> Sample:
    """For an accelerator, whose queued work is waited for before each reading."""

    def when_idle() -> int:
        synchronize()
        return perf_counter_ns()

    start = when_idle()
    outputs = passes.forward()
    middle = when_idle()
    gradients = passes.backward(outputs)
    end = when_idle()
    del gradients
    return Sample(middle - start, end - middle)


def seconds_of(kernel: Callable[[], object], synchronize: Callable[[], None]) -> float:
    synchronize()
    start = perf_counter_ns()
    kernel()
    synchronize()
    return (perf_counter_ns() - start) / 1e9
