"""Judges a case's calls in the cheapest way that is sound for its size."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from gradmark.correctness.case_check import check_case, declared_share
from gradmark.correctness.checker.soundness import own_contradiction
from gradmark.correctness.large.answer_key import AnswerKey, answer_key
from gradmark.correctness.large.screen import Doubt, screen
from gradmark.correctness.large.smaller import check_smaller
from gradmark.correctness.reference import Reference
from gradmark.correctness.tf32 import judge_with_tf32
from gradmark.model.dtypes import dtype_name
from gradmark.model.errors import UnavailableError, describe_exception, is_out_of_memory
from gradmark.model.findings import CaseCheck
from gradmark.model.op import Contract, Implementation
from gradmark.model.records import Status
from gradmark.model.shapes import Shape
from gradmark.system.files import write_whole
from gradmark.tensors.calls import call_forward
from gradmark.tensors.flops import FlopCounter
from gradmark.tensors.inputs import Callee, Inputs
from gradmark.tensors.leaves import CPU
from gradmark.tensors.observations import Observation, cotangents_for, observe
from gradmark.tensors.sharing import output_sums
from gradmark.tensors.tf32 import tf32

LARGE = 2**19  # elements; below this, the full check takes about as long as the screen
_FULL_CHECK_BYTES = 200  # for each element of the results, when it has to explain an error
_ONLY_ITSELF = "it is its own reference, and finite differences do not fit in memory at this size"
_KEY_BYTES = 12  # for each element of the arguments, at the very least


@dataclass
class CaseJudge:
    function: Callee
    reference: Callee
    contract: Contract
    declared: Implementation
    inputs: Inputs
    seed: int
    inputs_at: Callable[[Shape], Inputs]
    memory_limit: int
    folder: Path | None = None  # which the implementations of the point share

    def __post_init__(self) -> None:
        self._argument_count = sum(x.numel() for x in self.inputs.leaves if isinstance(x, Tensor))
        self._is_short_of_memory = False
        self._sums: tuple[float, ...] | None = None

    def prepare(self) -> None:
        """Runs a large case's reference, while nothing else takes up memory."""
        if self._argument_count >= LARGE:
            with self._precisely():
                _ = self._key

    def judge(self, seen: Observation) -> CaseCheck:
        check = self._against_the_reference(seen)
        is_own_reference = self.function is self.reference and self.contract == "exact"
        if is_own_reference and check.status.is_correct and not self.inputs.is_inference:
            with self._precisely():
                return self._against_differences(check)
        return check

    def _against_differences(self, check: CaseCheck) -> CaseCheck:
        """That a hand-written backward agrees with itself proves nothing."""
        if not call_forward(self.function, self.inputs).has_custom_backward():
            return check
        if self._argument_count * _FULL_CHECK_BYTES > self.memory_limit:
            return check.noting(_ONLY_ITSELF, Status.SUSPECT)
        share = declared_share(self.declared, self.inputs)
        fault = own_contradiction(Reference(self.reference, self.inputs, self.seed), share)
        if fault is None:
            return check
        return CaseCheck(Status.WRONG, str(fault.what).removeprefix("in the reference "))

    def _against_the_reference(self, seen: Observation) -> CaseCheck:
        if self._is_on_a_card and self.inputs.dtype == torch.float32 and not self.inputs.autocast:
            return judge_with_tf32(self._judge, self._observe, self.flops, seen, self.declared)
        with self._precisely():
            return self._judge(seen, self.declared)

    @property
    def _is_on_a_card(self) -> bool:
        return self.inputs.device != CPU

    def _precisely(self) -> AbstractContextManager[None]:
        return tf32(is_allowed=False) if self._is_on_a_card else nullcontext()

    def _observe(self) -> Observation:
        call = call_forward(self.function, self.inputs)
        return observe(call, cotangents_for(call, self.seed))

    def _judge(self, seen: Observation, declared: Implementation) -> CaseCheck:
        tensors = (*seen.evaluation.outputs, *self.inputs.variables)
        count, doubt = sum(map(Tensor.numel, tensors)), None
        if max(count, self._argument_count) >= LARGE and (key := self._key):
            share = declared_share(declared, self.inputs)
            try:
                check = screen(self.function, self.reference, self.inputs, key, seen, share)
                return self._naming(key.dtype, key.device, check)
            except Doubt as error:
                doubt = error.with_traceback(None)
        if not self._is_short_of_memory and count * _FULL_CHECK_BYTES <= self.memory_limit:
            try:
                return self._check_fully(self.inputs, declared, seen.copy())
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
        return check_smaller(
            lambda shape: self._check_fully(self.inputs_at(shape), declared),
            self.inputs.shape or (),
            max(count, self._argument_count),
            seen,
            doubt,
        )

    def output_sums(self) -> tuple[float, ...]:
        """Of the reference's outputs, after `judge`. Empty if they are not known."""
        key = self._key_if_used
        return key.output_sums() if key else self._sums or ()

    def flops(self) -> int | None:
        """Of the reference's forward and backward, after `judge`."""
        if key := self._key_if_used:
            return key.flops
        if self._sums is None:
            return None
        shared = self.folder / "flops" if self.folder else None
        if shared and shared.exists():
            return int(shared.read_text())
        counter = FlopCounter()
        with counter:
            call = call_forward(self.reference, self._wide)
            observe(call, cotangents_for(call, self.seed), watches=False)
        if shared:
            with suppress(OSError):  # on a full disk, the next implementation counts again
                write_whole(shared, str(counter.total).encode())
        return counter.total

    @property
    def _key_if_used(self) -> AnswerKey | None:
        return self._key if "_key" in vars(self) else None

    @cached_property
    def _key(self) -> AnswerKey | None:
        try:
            if self._argument_count * _KEY_BYTES > self.memory_limit:
                raise MemoryError
            return answer_key(self.reference, self.inputs, self.seed, self.folder)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        self._is_short_of_memory = True
        return None

    def _check_fully(
        self, inputs: Inputs, declared: Implementation, seen: Observation | None = None
    ) -> CaseCheck:
        try:
            reference = Reference(self.reference, inputs, self.seed)
        except Exception as error:
            if is_out_of_memory(error) or isinstance(error, UnavailableError):
                raise
            return CaseCheck(Status.ERROR, f"the reference raised {describe_exception(error)}")
        if reference.is_uninformative:
            return CaseCheck(Status.ERROR, "the reference is not finite on the op's own inputs")
        if inputs is self.inputs:
            outputs = reference.answer[: len(reference.evaluation.outputs)]
            self._sums, self._wide = output_sums([x] for x in outputs), reference.wide
        check = check_case(self.function, reference, self.contract, declared, seen)
        return self._naming(reference.wide.dtype, reference.wide.device, check)

    def _naming(self, dtype: torch.dtype, device: torch.device, check: CaseCheck) -> CaseCheck:
        check = replace(check, oracle=f"{dtype_name(dtype)} on {device.type}")
        is_usual = dtype == torch.float64 and device == self.inputs.device
        if self._is_on_a_card and check.status.is_correct and not is_usual:
            return check.noting(f"the reference ran in {check.oracle}")
        return check
