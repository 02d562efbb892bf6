"""Records torch.profiler traces of a workload."""

from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from gradmark.measure.workload import Workload
from gradmark.model.devices import device_kind


def record_traces(workload: Workload, device: str, folder: Path, iterations: int) -> None:
    """One trace of whole iterations, for people, and one of each phase, for the tables."""
    activities = [ProfilerActivity.CPU]
    if device_kind(device) == "cuda":
        activities.append(ProfilerActivity.CUDA)

    def tracer() -> profile:
        return profile(activities=activities, record_shapes=True, profile_memory=True)

    def forward() -> torch.Tensor | tuple[torch.Tensor, ...]:
        with record_function("forward"):
            return workload.forward()

    def backward(outputs: torch.Tensor | tuple[torch.Tensor, ...]) -> None:
        with record_function("backward"):
            workload.backward(outputs)

    # The first pass pays for the profiler's start, and grows the heap to hold every graph.
    for _ in range(2):
        with tracer() as forwards:
            pending = [forward() for _ in range(iterations)]
        with tracer() as backwards:
            while pending:
                backward(pending.pop())
    with tracer() as whole:
        for _ in range(iterations):
            backward(forward())
    for name, trace in (("forward", forwards), ("backward", backwards), ("whole", whole)):
        trace.export_chrome_trace(str(folder / f"{name}.pt.trace.json"))
