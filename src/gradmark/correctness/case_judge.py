"""Judges a case's calls in the cheapest way that is sound for its size."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from torch import Tensor

from gradmark.correctness.case_check import check_case, declared_share
from gradmark.correctness.large.answer_key import AnswerKey, answer_key
from gradmark.correctness.large.screen import Doubt, screen
from gradmark.correctness.large.smaller import check_smaller
from gradmark.correctness.reference import Reference
from gradmark.model.errors import UnavailableError, describe_exception, is_out_of_memory
from gradmark.model.findings import CaseCheck
from gradmark.model.op import Contract, Implementation
from gradmark.model.records import Status
from gradmark.model.shapes import Shape
from gradmark.tensors.calls import call_forward
from gradmark.tensors.flops import FlopCounter
from gradmark.tensors.inputs import Callee, Inputs
from gradmark.tensors.observations import Observation, cotangents_for, observe
from gradmark.tensors.sharing import output_sums

LARGE = 2**19  # elements; below this, the full check takes about as long as the screen
_FULL_CHECK_BYTES = 200  # for each element of the results, when it has to explain an error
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
            _ = self._key

    def judge(self, seen: Observation) -> CaseCheck:
        tensors = (*seen.evaluation.outputs, *self.inputs.variables)
        count, doubt = sum(map(Tensor.numel, tensors)), None
        if max(count, self._argument_count) >= LARGE and self._key:
            share = declared_share(self.declared, self.inputs)
            try:
                return screen(self.function, self.reference, self.inputs, self._key, seen, share)
            except Doubt as error:
                doubt = error.with_traceback(None)
        if not self._is_short_of_memory and count * _FULL_CHECK_BYTES <= self.memory_limit:
            try:
                return self._check_fully(self.inputs, seen.copy())
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
        return check_smaller(
            lambda shape: self._check_fully(self.inputs_at(shape)),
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
        counter = FlopCounter()
        with counter:
            call = call_forward(self.reference, self._wide)
            observe(call, cotangents_for(call, self.seed), watches=False)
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

    def _check_fully(self, inputs: Inputs, seen: Observation | None = None) -> CaseCheck:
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
        return check_case(self.function, reference, self.contract, self.declared, seen)
