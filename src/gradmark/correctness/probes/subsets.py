"""Each gradient must be right whichever other inputs require one."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from gradmark.correctness.checker.subject import Subject
from gradmark.correctness.checker.trial import Fault, Trial
from gradmark.tensors.inputs import Evaluation, Inputs

MAX_VARIED = 8


def trials(subject: Subject) -> Iterator[Trial]:
    every = subject.usual.inputs.differentiated

    def with_every_gradient(*arguments: Any) -> Any:
        for position in every:
            arguments[position].requires_grad_()
        return subject.reference(*arguments)

    full = replace(subject, reference=with_every_gradient)

    def only(subset: tuple[int, ...], inputs: Inputs) -> Fault | None:
        inputs = replace(inputs, differentiated=subset)
        return subject.compare(full.oracle(inputs), subject.forward(inputs))

    def none(inputs: Inputs) -> Fault | None:
        oracle = subject.oracle(inputs)
        call = subject.through(torch.no_grad()).forward(replace(inputs, differentiated=()))
        if malformed := oracle.malformed(call.outputs):
            return Fault(malformed[0], inputs)
        gradients = oracle.reference.evaluation.gradients
        return subject.compare_results(oracle, Evaluation(call.outputs, gradients))

    subsets: list[tuple[int, ...]] = [(position,) for position in every[:MAX_VARIED]]
    subsets += [
        tuple(each for each in every if each != position) for position in every[:MAX_VARIED]
    ]
    for subset in dict.fromkeys(subsets) if len(every) > 1 else ():
        label = f"requires_grad only on {', '.join(map(subject.name_of, subset))}"
        yield Trial(
            label, partial(only, subset), cause="needs_input_grad is read for another input"
        )
    yield Trial("no_grad", none, cause="the path for inference differs from that for training")
