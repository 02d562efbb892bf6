"""A call must leave no state behind that changes another call."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from gradmark.correctness.checker.subject import Subject
from gradmark.correctness.checker.trial import Fault, NoEvidenceError, Trial, in_implementation
from gradmark.correctness.probes.mutation import first_changed
from gradmark.tensors.inputs import Inputs, as_outputs, seed_everything


def trials(subject: Subject) -> Iterator[Trial]:
    def interleaved(inputs: Inputs) -> Fault | None:
        other = subject.another(inputs)
        oracles = subject.oracle(inputs), subject.oracle(other)
        calls = subject.forward(inputs), subject.forward(other)
        return subject.compare(oracles[0], calls[0]) or subject.compare(oracles[1], calls[1])

    def results_survive(inputs: Inputs) -> Fault | None:
        other = subject.another(inputs)
        gradients = subject.evaluate(inputs, subject.cotangents(inputs)).gradients
        kept = [None if each is None else each.clone() for each in gradients]
        subject.evaluate(other, subject.cotangents(other))
        if first_changed(kept, gradients) is None:
            return None
        return Fault("a gradient that was returned earlier changes", inputs)

    def refilled(inputs: Inputs) -> Fault | None:
        other = subject.another(inputs)
        oracle, call = subject.oracle(other), subject.forward(inputs)
        with in_implementation("backward"):
            call.finish(subject.cotangents(inputs))
        for tensor, values in zip(call.arguments, other.arguments, strict=True):
            if isinstance(tensor, Tensor) and tensor.shape == values.shape:
                if 0 in tensor.stride():
                    raise NoEvidenceError("an expanded tensor cannot be refilled")
                with torch.no_grad():
                    tensor.copy_(values)
            elif isinstance(tensor, Tensor) or repr(tensor) != repr(values):
                raise NoEvidenceError("the other inputs differ in more than their values")
        seed_everything(other.seed + 2)
        with in_implementation("forward"):
            outputs = as_outputs(subject.function(*call.arguments))
        return subject.compare(oracle, replace(call, outputs=outputs))

    cause = "calls share state, such as a global, a class attribute or a reused buffer"
    yield Trial("another forward before backward", interleaved, cause=cause)
    yield Trial("a later call", results_survive, cause=cause)
    cause = "a cache that is keyed by a tensor's address or identity has gone stale"
    yield Trial("new values in the same tensors", refilled, cause=cause)
