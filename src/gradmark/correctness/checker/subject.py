"""`Subject`: an implementation under test, and the ways that probes have of judging it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from gradmark.correctness.checker.differences import contradiction
from gradmark.correctness.checker.evidence import is_unstable, require_finite
from gradmark.correctness.checker.trial import Fault, in_definition, in_implementation
from gradmark.correctness.oracle import Oracle
from gradmark.correctness.reference import Reference, largest
from gradmark.correctness.tolerance import Tolerance
from gradmark.model.op import Contract, Function
from gradmark.model.shapes import Shape
from gradmark.tensors.inputs import (
    Call,
    Cotangents,
    Evaluation,
    Inputs,
    call_forward,
)


@dataclass(frozen=True)
class ExtraTolerance:
    """Tolerance beyond rounding, for inputs that are far from the op's own."""

    relative: float = 0.0  # of the true size
    of_usual_values: float = 0.0  # of the size on the op's own inputs, for results that saturate
    of_usual_gradients: float = 0.0


NO_EXTRA_TOLERANCE = ExtraTolerance()


@dataclass(frozen=True)
class Subject:
    function: Function
    reference: Function  # without an oracle: the function itself, on plain copies
    has_oracle: bool
    contract: Contract
    draw: Callable[[Shape | None, torch.dtype, int], Inputs]
    shapes: Sequence[Shape]  # the usual one first; none if the inputs are fixed
    dtypes: Sequence[torch.dtype]  # the most precise first
    seed: int = 0
    name_of: Callable[[int], str] = field(default="input {}".format)

    def inputs(
        self, shape: Shape | None = None, dtype: torch.dtype | None = None, seed: int | None = None
    ) -> Inputs:
        if shape is None and self.shapes:
            shape = self.shapes[0]
        with in_definition("inputs"):
            return self.draw(shape, dtype or self.dtypes[0], self.seed if seed is None else seed)

    @property
    def is_two_dimensional(self) -> bool:
        return bool(self.shapes) and len(self.shapes[0]) == 2

    def another(self, inputs: Inputs) -> Inputs:
        """The same shapes with other values."""
        return self.inputs(inputs.shape, inputs.dtype, inputs.seed + 1)

    @cached_property
    def usual(self) -> Reference:
        with in_definition("the reference"):
            return Reference(self.reference, self.inputs(), self.seed)

    @cached_property
    def _usual_sizes(self) -> list[float]:
        return list(map(Tolerance(self.usual).size, range(len(self.usual.answer))))

    def oracle(
        self,
        inputs: Inputs,
        cotangents: Cotangents | None = None,
        extra: ExtraTolerance = NO_EXTRA_TOLERANCE,
    ) -> Oracle:
        with in_definition("the reference"):
            reference = Reference(self.reference, inputs, inputs.seed, cotangents)
        require_finite(reference, self.usual)
        if extra == NO_EXTRA_TOLERANCE:
            return Oracle(reference, self.contract)
        outputs = len(reference.evaluation.outputs)
        shares = [extra.of_usual_values] * outputs
        shares += [extra.of_usual_gradients] * len(inputs.variables)
        allowances = [
            max(extra.relative * largest(true), share * usual)
            for true, usual, share in zip(reference.answer, self._usual_sizes, shares, strict=True)
        ]
        return Oracle(reference, self.contract, allowances)

    def cotangents(self, inputs: Inputs) -> Cotangents:
        return self.oracle(inputs).reference.cotangents

    def forward(self, inputs: Inputs) -> Call:
        with in_implementation("forward"):
            return call_forward(self.function, inputs)

    def evaluate(self, inputs: Inputs, cotangents: Cotangents) -> Evaluation:
        call = self.forward(inputs)
        with in_implementation("backward"):
            return call.finish(cotangents)

    def compare(self, oracle: Oracle, call: Call) -> Fault | None:
        """Run the call's backward, and compare the results with the oracle."""
        reference = oracle.reference
        if malformed := oracle.malformed(call.outputs):
            return Fault(malformed[0], reference.inputs)
        with in_implementation("backward"):
            evaluation = call.finish(reference.cotangents)
        return self.compare_results(oracle, evaluation)

    def compare_results(self, oracle: Oracle, evaluation: Evaluation) -> Fault | None:
        reference, agreement = oracle.reference, oracle.compare(evaluation)
        for mismatch in agreement.mismatches:
            if not is_unstable(reference, mismatch):
                return Fault(mismatch, reference.inputs, reference.cotangents)
        return None

    def judge(
        self,
        inputs: Inputs,
        cotangents: Cotangents | None = None,
        extra: ExtraTolerance = NO_EXTRA_TOLERANCE,
    ) -> Fault | None:
        """Against the reference, or without one against finite differences."""
        oracle = self.oracle(inputs, cotangents, extra)
        fault = self.compare(oracle, self.forward(inputs))
        if fault or self.has_oracle or self.contract == "surrogate":
            return fault
        return contradiction(oracle.reference, self.dtypes[0])

    def through(self, wrap: Callable[[Function], Function]) -> "Subject":
        """The implementation alone, wrapped."""
        wrapped = replace(self, function=wrap(self.function))
        vars(wrapped)["usual"] = self.usual
        return wrapped


def map_cotangents(change: Callable[[Tensor], Tensor], cotangents: Cotangents) -> Cotangents:
    return tuple(None if cotangent is None else change(cotangent) for cotangent in cotangents)
