"""What workers do. The main process names these classes and never imports them."""

import os
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from gradmark.execution.protocol import Assignment, CaseError, Inspection
from gradmark.execution.system import pin_allocator, pin_cpus
from gradmark.instruments.agreement import Oracle
from gradmark.instruments.memory import measure_memory
from gradmark.instruments.problem import bind_params, make_problem
from gradmark.instruments.reference import Reference
from gradmark.instruments.tracing import record_traces
from gradmark.instruments.workload import Workload
from gradmark.loading.environment import describe_environment, device_obstacle
from gradmark.loading.isolation import strays
from gradmark.loading.registry import enter_project, find_op
from gradmark.vocabulary.errors import UnavailableError, describe_exception
from gradmark.vocabulary.records import MemoryUse, Status, Turn


class MachineJob:
    describe_environment = staticmethod(describe_environment)
    device_obstacle = staticmethod(device_obstacle)


class CaseJob:
    def __init__(self, assignment: Assignment) -> None:
        self._assignment = assignment
        case = assignment.case
        set_threads(case.threads)
        if assignment.pin_allocator:
            pin_allocator()
        enter_project(assignment.project)
        self._op = find_op(case.op, assignment.files)
        function = self._op.implementations[case.implementation].resolve()
        self._function = bind_params(function, self._op, case.params.values)
        set_threads(case.threads)  # again, in case importing the op changed them
        if case.device != "cpu" and ":" in case.device:
            torch.accelerator.set_device_index(case.device)

    def first_call(self, layout_seed: int) -> float:
        case, seed = self._assignment.case, self._assignment.seed
        pin_cpus(case.threads)
        self._padding = _shift_heap(layout_seed)
        dtype, device = getattr(torch, case.dtype), torch.device(case.device)
        with blaming("inputs"):
            self._problem = make_problem(
                self._op, case.shape, case.params.values, dtype, device, seed
            )
        self._workload = Workload(self._function, self._problem, seed)
        return self._workload.first_call_s

    def inspect(self) -> Inspection:
        if stray := strays(with_installs=False):  # one that is imported in the first call
            raise CaseError(Status.ERROR, stray)
        params = self._assignment.case.params.values
        with blaming("the reference"):
            function = bind_params(self._op.reference, self._op, params)
            reference = Reference(function, self._problem, self._assignment.seed)
        if reference.is_uninformative:
            raise CaseError(Status.ERROR, "the reference is not finite on the op's own inputs")
        agreement = Oracle(reference, self._op.gradient).judge(self._function)
        problem = "; ".join(map(str, agreement.mismatches)) or None
        return Inspection(problem, agreement.value_error, agreement.grad_error)

    def measure_memory(self) -> MemoryUse:
        return measure_memory(self._workload)

    def record_traces(self, folder: Path, iterations: int) -> None:
        record_traces(self._workload, self._assignment.case.device, folder, iterations)

    def warm_up(self) -> None:
        self._workload.warm_up(discard_page_faults=self._assignment.pin_allocator)

    def take_turn(self) -> Turn:
        turn = self._workload.take_turn()
        if (threads := torch.get_num_threads()) != self._assignment.case.threads:
            raise CaseError(Status.ERROR, f"the op changed torch's thread count to {threads}")
        return turn


def set_threads(count: int) -> None:
    """Numba's threading layer is a runtime of its own, beside torch's."""
    torch.set_num_threads(count)
    for variable in ("OMP_NUM_THREADS", "NUMBA_NUM_THREADS"):
        os.environ[variable] = str(count)
    if numba := sys.modules.get("numba"):
        numba.config.reload_config()


@contextmanager
def blaming(culprit: str) -> Iterator[None]:
    """Keep a fault in the op's definition from reading as the implementation's."""
    try:
        yield
    except UnavailableError:
        raise
    except Exception as error:
        raise CaseError(Status.ERROR, f"{culprit} raised {describe_exception(error)}") from None


def _shift_heap(seed: int) -> list[bytearray]:
    """Workers of one server inherit one heap. Give each round its own alignment luck."""
    generator = random.Random(seed)
    return [bytearray(generator.randrange(1, 2**bits)) for bits in range(8, 18)]
