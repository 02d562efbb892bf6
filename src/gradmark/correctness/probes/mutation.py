"""Nothing that the caller holds may change: inputs, outputs, cotangents, or what was saved."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from gradmark.correctness.checker.subject import Subject
from gradmark.correctness.checker.trial import Fault, RaisedError, Trial, in_implementation
from gradmark.tensors.inputs import Inputs, call_forward, fresh_cotangents, pull_back


def first_changed(before: Sequence[Any], after: Sequence[Any]) -> int | None:
    for index, (old, new) in enumerate(zip(before, after, strict=True)):
        if isinstance(old, Tensor):
            old, new = (
                old.detach().to_dense().cpu().double(),
                new.detach().to_dense().cpu().double(),
            )
            if old.shape != new.shape or not torch.allclose(old, new, 0, 0, equal_nan=True):
                return index
    return None


def trials(subject: Subject) -> Iterator[Trial]:
    def snapshots(inputs: Inputs) -> Fault | None:
        cotangents = subject.cotangents(inputs)
        call = subject.forward(inputs)
        if (index := first_changed(inputs.arguments, call.arguments)) is not None:
            wide = inputs.for_reference()
            intended = first_changed(
                wide.arguments, call_forward(subject.reference, wide).arguments
            )
            if intended != index or not subject.has_oracle:
                return Fault(f"forward overwrites {subject.name_of(index)}", inputs)
        arguments = [x.detach().clone() if isinstance(x, Tensor) else x for x in call.arguments]
        outputs = [output.detach().clone() for output in call.outputs]
        seeds = fresh_cotangents(cotangents, call.outputs)
        with in_implementation("backward"):
            pull_back(call.outputs, call.variables, seeds)
        if first_changed(cotangents, seeds) is not None:
            return Fault("backward overwrites grad_output, which other nodes may share", inputs)
        if (index := first_changed(arguments, call.arguments)) is not None:
            return Fault(f"backward overwrites {subject.name_of(index)}", inputs)
        if (index := first_changed(outputs, call.outputs)) is not None:
            return Fault(f"backward overwrites output {index}", inputs)
        return None

    def twice(inputs: Inputs) -> Fault | None:
        oracle, call = subject.oracle(inputs), subject.forward(inputs)
        with in_implementation("backward"):
            call.finish(oracle.reference.cotangents, retain_graph=True)
        try:
            return subject.compare(oracle, call)
        except RaisedError as raised:
            if "modified by an inplace operation" not in str(raised.error):
                raise
            return Fault("the second raises, because a saved tensor has changed", inputs)

    yield Trial("", snapshots, cause="an in-place operation on a tensor that it does not own")
    cause = "backward overwrites what forward saved"
    yield Trial("backward run twice", twice, cause=cause, may_refuse=True)
