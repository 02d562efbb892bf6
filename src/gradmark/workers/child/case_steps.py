"""The steps of measuring one case, whichever process takes them."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from gradmark.correctness.oracle import Oracle
from gradmark.correctness.reference import Reference
from gradmark.measure.devices import device_for
from gradmark.measure.workload import Workload
from gradmark.model.case import Case
from gradmark.model.errors import UnavailableError, describe_exception
from gradmark.model.op import Op
from gradmark.model.records import MemoryUse, Status, Turn
from gradmark.tensors.inputs import bind_params, make_inputs
from gradmark.workers.protocol import CaseError, Inspection


class CaseSteps:
    def __init__(self, op: Op, case: Case, seed: int, flush_l2: bool) -> None:
        self._op, self.case, self._seed = op, case, seed
        self._device = device_for(case.device, flush_l2)
        self._device.select()
        function = op.implementations[case.implementation].resolve()
        self._function = bind_params(function, op, case.params.values)

    def first_call(self, round_number: int) -> float:
        case = self.case
        dtype, device = getattr(torch, case.dtype), torch.device(case.device)
        with _errors_attributed_to("inputs"):
            self._inputs = make_inputs(
                self._op, case.shape, case.params.values, dtype, device, self._seed
            )
        self.workload = Workload(self._function, self._inputs, self._seed, self._device)
        return self.workload.first_call_s

    def inspect(self) -> Inspection:
        with _errors_attributed_to("the reference"):
            function = bind_params(self._op.reference, self._op, self.case.params.values)
            reference = Reference(function, self._inputs, self._seed)
        if reference.is_uninformative:
            raise CaseError(Status.ERROR, "the reference is not finite on the op's own inputs")
        agreement = Oracle(reference, self._op.gradient).judge(self._function)
        mismatch = "; ".join(map(str, agreement.mismatches)) or None
        return Inspection(
            mismatch, agreement.value_error, agreement.grad_error, self._device.backend_flags()
        )

    def count_memory(self) -> MemoryUse | None:
        return self._device.count_memory(self.workload)

    def warm_up(self) -> None:
        self.workload.warm_up(discard_page_faults=False)

    def take_turn(self) -> Turn:
        turn = self.workload.take_turn()
        if (threads := torch.get_num_threads()) != self.case.threads:
            raise CaseError(Status.ERROR, f"the op changed torch's thread count to {threads}")
        return turn


@contextmanager
def _errors_attributed_to(culprit: str) -> Iterator[None]:
    """Keep a fault in the op's definition from reading as the implementation's."""
    try:
        yield
    except UnavailableError:
        raise
    except Exception as error:
        raise CaseError(Status.ERROR, f"{culprit} raised {describe_exception(error)}") from None
