"""Compares an implementation's values and gradients with the float64 reference."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gradmark.correctness.kinks import Kinks
from gradmark.correctness.reference import Reference, flatten, largest
from gradmark.correctness.tolerance import Tolerance
from gradmark.model.dtypes import dtype_name
from gradmark.model.op import Contract, Function
from gradmark.tensors.inputs import Call, Evaluation, call_forward

_CUT_OFF = 5e-9  # torch's softplus turns linear at 20, which is off by 2e-9 even in float64


@dataclass(frozen=True)
class Mismatch:
    """One output or gradient that is wrong."""

    is_gradient: bool
    position: int  # among the outputs, or among the arguments
    description: str  # completes a sentence about the tensor
    actual: Tensor | None = None
    expected: Tensor | None = None
    off: Tensor | None = None

    def describe(self, name_of: Callable[[int], str] = "input {}".format) -> str:
        if self.is_gradient:
            return f"the gradient of {name_of(self.position)} {self.description}"
        return f"output {self.position} {self.description}"

    def __str__(self) -> str:
        return self.describe()


@dataclass(frozen=True)
class Agreement:
    """Errors are the largest difference over the largest true magnitude."""

    mismatches: tuple[Mismatch, ...]
    value_error: float | None = None
    grad_error: float | None = None


class Oracle:
    def __init__(
        self, reference: Reference, contract: Contract, allowances: Sequence[float] = ()
    ) -> None:
        """`allowances` are further absolute tolerances, for each output and then each gradient."""
        self.reference = reference
        self._allowances = allowances or [0.0] * len(reference.answer)
        self._any_subgradient = contract == "exact"
        self._tolerance = Tolerance(reference)
        self._output_count = len(reference.evaluation.outputs)

    def judge(self, function: Function) -> Agreement:
        return self.judge_call(call_forward(function, self.reference.inputs))

    def judge_call(self, call: Call) -> Agreement:
        if mismatches := self.malformed(call.outputs):
            return Agreement(mismatches)
        return self.compare(call.finish(self.reference.cotangents))

    def compare(self, evaluation: Evaluation) -> Agreement:
        actual = flatten(evaluation, self.reference.inputs)
        errors = [self._errors(index, tensor) for index, tensor in enumerate(actual)]
        sizes = [largest(tensor) for tensor in self.reference.answer]
        tolerances = []
        for index, error in enumerate(errors):
            floor = max(self._tolerance.floor(index), self._allowances[index])
            if _is_cut_off(error, floor, sizes[index]):
                floor = _CUT_OFF * sizes[index]
            tolerance = torch.tensor(floor, dtype=torch.float64)
            if not self._is_floating(index):
                tolerance = torch.zeros(())
            elif (error > tolerance).any():
                tolerance = self._tolerance.full(index).clamp(min=floor)
                sizes[index] = self._tolerance.size(index)
            tolerances.append(tolerance.expand_as(error))
        suspects = off = list(map(torch.gt, errors, tolerances))
        if any(map(Tensor.any, suspects)):
            kinks = Kinks(self.reference, actual, tolerances)
            off = kinks.unexplained(suspects, self._any_subgradient)
        relative = [
            _relative(error.masked_fill(suspect & ~wrong, 0), size)
            for error, suspect, wrong, size in zip(errors, suspects, off, sizes, strict=True)
        ]
        return Agreement(
            tuple(
                self._mismatch(index, evaluation, actual[index], wrong, relative[index])
                for index, wrong in enumerate(off)
                if wrong.any()
            ),
            value_error=max(relative[: self._output_count]),
            grad_error=max(relative[self._output_count :]),
        )

    def _is_floating(self, index: int) -> bool:
        outputs = self.reference.evaluation.outputs
        return index >= len(outputs) or outputs[index].is_floating_point()

    def _errors(self, index: int, actual: Tensor) -> Tensor:
        """Absolute errors: infinite for a NaN, and 0 where the reference is out of range."""
        expected = self.reference.answer[index]
        errors = (actual - expected).abs_().nan_to_num_(math.inf, math.inf)
        if not self._is_floating(index):
            return errors
        is_evidence = expected.abs() <= torch.finfo(self.reference.inputs.dtype).max
        if index < self._output_count:
            is_evidence |= expected.isinf() & (actual != expected)
        return errors.masked_fill_(~is_evidence, 0)

    def malformed(self, outputs: tuple[Tensor, ...]) -> tuple[Mismatch, ...]:
        expected = self.reference.evaluation.outputs
        if len(outputs) != len(expected):
            text = f"is amiss: there are {len(outputs)} outputs, and {len(expected)} expected"
            return (Mismatch(False, min(len(outputs), len(expected)), text),)
        texts = (self._malformation(index, output) for index, output in enumerate(outputs))
        return tuple(Mismatch(False, index, text) for index, text in enumerate(texts) if text)

    def _malformation(self, index: int, output: Tensor) -> str | None:
        inputs, expected = self.reference.inputs, self.reference.evaluation.outputs[index]
        if output.shape != expected.shape:
            return f"has shape {list(output.shape)}, expected {list(expected.shape)}"
        if output.device.type != inputs.device.type:
            return f"is on {output.device}, expected {inputs.device}"
        if not expected.is_floating_point():
            return f"is floating, expected {expected.dtype}" if output.is_floating_point() else None
        if output.dtype == inputs.dtype:
            return None
        # A reference may return float32 for half inputs on purpose, but float64 only as an oracle.
        narrow = self.reference.narrow
        if narrow and narrow.outputs[index].dtype == output.dtype == torch.float32:
            return None
        return f"is {str(output.dtype).removeprefix('torch.')}, expected {dtype_name(inputs.dtype)}"

    def _mismatch(
        self, index: int, evaluation: Evaluation, actual: Tensor, off: Tensor, error: float
    ) -> Mismatch:
        inputs, expected = self.reference.inputs, self.reference.answer[index]
        gradient = index - self._output_count
        shape = (evaluation.outputs[index] if gradient < 0 else inputs.variables[gradient]).shape
        worst = int(torch.where(off, self._errors(index, actual), -1).argmax())
        place = [int(each) for each in torch.unravel_index(torch.tensor(worst), shape or (1,))]
        if gradient >= 0 and evaluation.gradients[gradient] is None:
            summary = "is missing (None)"
        elif not actual.any():
            summary = "is all zeros"
        else:
            size = f"off by {error:.2g} of its size" if math.isfinite(error) else "not finite"
            summary = f"is {size}{_share(off)}"
        got, wanted = distinct(float(actual[worst]), float(expected[worst]))
        return Mismatch(
            gradient >= 0,
            index if gradient < 0 else inputs.differentiated[gradient],
            f"{summary}: {f'at {place} ' if shape else ''}expected {wanted}, got {got}",
            actual.view(shape),
            expected.view(shape),
            off.view(shape),
        )


def _is_cut_off(errors: Tensor, floor: float, size: float) -> bool:
    """Whether only a few elements are off, as by a truncated series and unlike a downcast."""
    if not errors.numel() or not floor < float(errors.max()) <= _CUT_OFF * size:
        return False
    return 3 * int((errors > floor).sum()) < max(errors.numel(), 4)


def _relative(errors: Tensor, size: float) -> float:
    worst = float(errors.max()) if errors.numel() else 0.0
    return worst / size if size else worst


def _share(off: Tensor) -> str:
    count, total = int(off.sum()), off.numel()
    if count == total:
        return ""
    return f" in {count:,} of {total:,} elements ({100 * count / total:.3g}%)"


def distinct(first: float, second: float) -> tuple[str, str]:
    """Both numbers, with enough digits to show that they differ."""
    digits = next((n for n in range(4, 17) if f"{first:.{n}g}" != f"{second:.{n}g}"), 16) + 1
    return f"{first:.{digits}g}", f"{second:.{digits}g}"
