"""Records torch.profiler traces of a workload."""

from pathlib import Path
from typing import Any

from torch.profiler import ProfilerActivity, profile, record_function

from gradmark.measure.iteration import Iteration
from gradmark.measure.workload import Workload
from gradmark.model.devices import device_kind


def record_traces(workload: Workload, device: str, folder: Path, iterations: int) -> None:
    """One trace of whole iterations, for people, and one of each phase, for the tables."""
    activities = [ProfilerActivity.CPU]
    if device_kind(device) == "cuda":
        activities.append(ProfilerActivity.CUDA)

    def tracer() -> profile:
        return profile(activities=activities, record_shapes=True, profile_memory=True)

    def forward(iteration: Iteration) -> Any:
        with record_function("forward"):
            return iteration.forward()

    def backward(iteration: Iteration, outputs: Any) -> None:
        with record_function("backward"):
            iteration.backward(outputs)

    def prepared() -> list[Iteration]:
        return workload.feed.iterations(iterations)

    with workload.grad_mode():
        # The first pass pays for the profiler's start, and grows the heap to hold every graph.
        for _ in range(2):
            ready = prepared()
            with tracer() as forwards:
                pending = [(each, forward(each)) for each in ready]
            with tracer() as backwards:
                while pending:
                    backward(*pending.pop())
        ready = prepared()
        with tracer() as whole:
            for each in ready:
                backward(each, forward(each))
    for name, trace in (("forward", forwards), ("backward", backwards), ("whole", whole)):
        trace.export_chrome_trace(str(folder / f"{name}.pt.trace.json"))
