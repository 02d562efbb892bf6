"""The one adapter to torch-tb-profiler, which its makers have retired: tables, and TensorBoard."""

import json
import logging
import subprocess
import sys
import tempfile
from pathlib import Path

from gradmark.model.errors import GradmarkError
from gradmark.profiling.costs import OUTSIDE, OperatorCost
from gradmark.system.extras import import_extra

_SELF_ALLOCATION_SIZE = 1  # its place in that package's list of memory figures


def require_profiler() -> None:
    import_extra("torch_tb_profiler.profiler.data", "profile")


def operator_costs(folder: Path, phase: str, iterations: int) -> list[OperatorCost]:
    module = import_extra("torch_tb_profiler.profiler.data", "profile")
    logging.getLogger("pytorch_profiler").setLevel(logging.ERROR)
    path = folder / f"{phase}.pt.trace.json"
    # It drops record_function ranges, so the phase's own length is read from the trace.
    events = json.loads(path.read_bytes(), strict=False)["traceEvents"]
    whole_us = sum(
        x["dur"] for x in events if (x.get("cat"), x.get("name")) == ("user_annotation", phase)
    )
    operators, allocated = [], dict[str, int]()
    if any(event.get("cat") == "cpu_op" for event in events):
        with tempfile.TemporaryDirectory() as cache:  # not RunLoader, which hides parse errors
            data = module.RunProfileData.parse(phase, None, str(path), cache)
        operators = [each for each in data.op_list_groupby_name if each.name != phase]
        # There is no snapshot if the op made no allocation through torch.
        devices = (
            data.memory_snapshot.get_memory_statistics(data.tid2tree)
            if data.memory_snapshot
            else {}
        )
        for by_name in devices.values():
            for name, figures in by_name.items():
                allocated[name] = allocated.get(name, 0) + figures[_SELF_ALLOCATION_SIZE]
    costs = [
        OperatorCost(
            phase,
            each.name,
            each.calls / iterations,
            max(each.self_host_duration, each.self_device_duration) / 1e6 / iterations,
            allocated.get(each.name, 0) / iterations,
        )
        for each in operators
    ]
    outside_us = max(whole_us - sum(each.self_host_duration for each in operators), 0)
    return [*costs, OperatorCost(phase, OUTSIDE, 1, outside_us / 1e6 / iterations, 0)]


def serve_tensorboard(folder: Path, port: int) -> None:
    """On loopback only, until it is interrupted."""
    options = ["--logdir", str(folder), "--host", "127.0.0.1", "--port", str(port)]
    command = [sys.executable, "-m", "tensorboard.main", *options, "--load_fast=false"]
    with subprocess.Popen(command, stdout=sys.stderr) as server:
        try:
            if server.wait():
                raise GradmarkError(f"TensorBoard ended with code {server.returncode}")
        finally:
            server.terminate()
