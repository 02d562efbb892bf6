"""The steps of measuring one case, whichever process takes them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from gradmark.correctness.case_check import check_case
from gradmark.correctness.reference import Reference, finite_or_zero
from gradmark.measure.devices import device_for
from gradmark.measure.workload import Workload
from gradmark.model.case import Case
from gradmark.model.declarations import DeclarationError
from gradmark.model.errors import UnavailableError, describe_exception
from gradmark.model.op import Op
from gradmark.model.records import MemoryUse, Status, Turn
from gradmark.tensors.inputs import Callee, Inputs
from gradmark.tensors.making import bind_params, inputs_for
from gradmark.tensors.sharing import digest_of, save_leaves
from gradmark.workers.protocol import CaseError, Inspection, TaskDigest


class CaseSteps:
    def __init__(
        self, op: Op, case: Case, seed: int, flush_l2: bool, reference: Callee | None = None
    ) -> None:
        """`reference` takes the place of the op's own."""
        self._reference = reference or bind_params(op.reference, op, case.params.values)
        self._op, self.case, self._seed = op, case, seed
        self._device = device_for(case.device, flush_l2)
        self._device.select()
        function = op.implementations[case.implementation].resolve()
        self._function = bind_params(function, op, case.params.values)

    def first_call(self, round_number: int) -> float:
        with _errors_attributed_to("inputs"):
            self._inputs = self._make_inputs()
        self.workload = Workload(self._function, self._inputs, self._seed, self._device)
        return self.workload.first_call_s

    def inspect(self, with_digest: bool = False) -> Inspection:
        with _errors_attributed_to("the reference"):
            reference = Reference(self._reference, self._inputs, self._seed)
        if reference.is_uninformative:
            raise CaseError(Status.ERROR, "the reference is not finite on the op's own inputs")
        declared = self._op.implementations[self.case.implementation]
        check = check_case(self._function, reference, self._op.gradient, declared)
        task = _digest(reference) if with_digest else None
        return Inspection(check, self._device.backend_flags(), task)

    def save_inputs(self, path: Path) -> None:
        save_leaves(self._make_inputs(), path)

    def count_memory(self) -> MemoryUse | None:
        with self.workload.grad_mode():
            return self._device.count_memory(self.workload.prepare)

    def warm_up(self) -> None:
        self.workload.warm_up(discard_page_faults=False)

    def take_turn(self) -> Turn:
        turn = self.workload.take_turn()
        if (threads := torch.get_num_threads()) != self.case.threads:
            raise CaseError(Status.ERROR, f"the op changed torch's thread count to {threads}")
        return turn

    def _make_inputs(self) -> Inputs:
        return inputs_for(self._op, self.case, self._seed)


def _digest(reference: Reference) -> TaskDigest:
    outputs = map(finite_or_zero, reference.answer[: len(reference.evaluation.outputs)])
    sums = [(x.norm(), x @ torch.arange(len(x), dtype=x.dtype).cos()) for x in outputs]
    return TaskDigest(digest_of(reference.inputs), tuple(float(x) for pair in sums for x in pair))


@contextmanager
def _errors_attributed_to(culprit: str) -> Iterator[None]:
    """Keep a fault in the op's definition from reading as the implementation's."""
    try:
        yield
    except UnavailableError:
        raise
    except DeclarationError as error:
        raise CaseError(Status.ERROR, str(error)) from None
    except Exception as error:
        raise CaseError(Status.ERROR, f"{culprit} raised {describe_exception(error)}") from None
