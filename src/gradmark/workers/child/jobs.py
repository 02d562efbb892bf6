"""What workers do. The main process names these classes and never imports them."""

import os
import random
import sys
from pathlib import Path

import torch

from gradmark.measure.devices import device_for
from gradmark.measure.tracing import record_traces
from gradmark.model.op import Op
from gradmark.model.records import Environment, Status
from gradmark.project.isolation import strays
from gradmark.project.registry import enter_project, find_op
from gradmark.system.environment import describe_environment
from gradmark.system.processes import limit_memory, pin_allocator, pin_cpus
from gradmark.workers.child.case_steps import CaseSteps
from gradmark.workers.protocol import Assignment, CaseError, Inspection


class MachineJob:
    def describe_environment(self) -> Environment:
        """With the cards even if no case uses them, so that a machine keeps one label."""
        cuda = device_for("cuda")
        return describe_environment({} if cuda.obstacle() else cuda.describe())

    def device_obstacle(self, name: str) -> str | None:
        return device_for(name).obstacle()


class CaseJob(CaseSteps):
    """A case in a process of its own, which it may pin and limit."""

    def __init__(self, assignment: Assignment) -> None:
        self._assignment = assignment
        case = assignment.case
        op = enter(assignment, case.threads)
        super().__init__(op, case, assignment.seed, assignment.flush_l2)
        set_threads(case.threads)  # again, in case importing the op changed them
        if case.device == "cpu":  # a driver's mappings might count against the limit
            limit_memory(assignment.memory_limit)

    def first_call(self, round_number: int) -> float:
        pin_cpus(self._case.threads)
        self._padding = _shift_heap(round_number)
        return super().first_call(round_number)

    def inspect(self) -> Inspection:
        if stray := strays(with_installs=False):  # one that is imported in the first call
            raise CaseError(Status.ERROR, stray)
        return super().inspect()

    def warm_up(self) -> None:
        self.workload.warm_up(self._assignment.pin_allocator and self._case.device == "cpu")

    def record_traces(self, folder: Path, iterations: int) -> None:
        record_traces(self.workload, self._case.device, folder, iterations)


def enter(assignment: Assignment, threads: int) -> Op:
    """Set this worker up for the assignment, and import its op."""
    if assignment.numba_cache:
        os.environ["NUMBA_CACHE_DIR"] = str(assignment.numba_cache)
    set_threads(threads)
    if assignment.pin_allocator:
        pin_allocator()
    enter_project(assignment.project)
    return find_op(assignment.case.op, assignment.files)


def set_threads(count: int) -> None:
    """Numba's threading layer is a runtime of its own, beside torch's."""
    torch.set_num_threads(count)
    for variable in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS"):
        os.environ[variable] = str(count)
    if numba := sys.modules.get("numba"):
        numba.config.reload_config()
    # The size of its pool is fixed at import, which may have been in the fork server.
    if pool := sys.modules.get("numba.np.ufunc.parallel"):
        pool.NUM_THREADS = count  # type: ignore[attr-defined]


def _shift_heap(seed: int) -> list[bytearray]:
    """Workers of one server inherit one heap. Give each round its own alignment luck."""
    generator = random.Random(seed)
    return [bytearray(generator.randrange(1, 2**bits)) for bits in range(8, 18)]
