"""Compares an implementation's values and gradients with the float64 reference."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gradmark.correctness.kinks import Kinks
from gradmark.correctness.reference import Reference, flatten, largest
from gradmark.correctness.tolerance import Tolerance
from gradmark.model.op import Contract
from gradmark.tensors.calls import Call, Evaluation, call_forward
from gradmark.tensors.inputs import Callee, Inputs
from gradmark.tensors.leaves import coarsest
from gradmark.tensors.results import Results

_CUT_OFF = 5e-9  # torch's softplus turns linear at 20, which is off by 2e-9 even in float64


@dataclass(frozen=True)
class Mismatch:
    """One output or gradient that is wrong."""

    is_gradient: bool
    position: int  # among the outputs, or among the inputs' leaves
    name: str  # of the output or the leaf
    description: str  # completes a sentence about the tensor
    actual: Tensor | None = None
    expected: Tensor | None = None
    off: Tensor | None = None
    dtype: torch.dtype = torch.float64  # its own
    cause: str | None = None  # the likely one, where the judgement that found it tells

    def index_in(self, evaluation: Evaluation, inputs: Inputs) -> int:
        """Among the tensors of an answer."""
        if not self.is_gradient:
            return self.position
        return len(evaluation.outputs) + inputs.differentiated.index(self.position)

    def __str__(self) -> str:
        return f"{'the gradient of ' if self.is_gradient else ''}{self.name} {self.description}"


@dataclass(frozen=True)
class Agreement:
    """Errors are the largest difference over the largest true magnitude."""

    mismatches: tuple[Mismatch, ...]
    value_error: float | None = None
    grad_error: float | None = None


@dataclass(frozen=True)
class Oracle:
    reference: Reference
    contract: Contract
    allowances: Sequence[float] = ()  # further absolute tolerances, for each tensor of the answer
    compares_values: bool = True
    compares_dtypes: bool = True

    @property
    def _output_count(self) -> int:
        return len(self.reference.evaluation.outputs)

    def judge(self, function: Callee) -> Agreement:
        return self.judge_call(call_forward(function, self.reference.inputs))

    def judge_call(self, call: Call) -> Agreement:
        if mismatches := self.malformed(call.results):
            return Agreement(mismatches)
        return self.compare(call.finish(self.reference.cotangents))

    def compare(self, evaluation: Evaluation) -> Agreement:
        reference, count = self.reference, self._output_count
        actual = flatten(evaluation, reference.inputs)
        if not self.compares_values:
            actual[:count] = reference.answer[:count]
        limits = Tolerance(reference, evaluation.outputs)
        errors = [self._errors(i, tensor, limits.dtypes[i]) for i, tensor in enumerate(actual)]
        sizes = [largest(tensor) for tensor in reference.answer]
        tolerances = []
        for index, error in enumerate(errors):
            floor = max(limits.floor(index), self.allowances[index] if self.allowances else 0)
            if _is_cut_off(error, floor, sizes[index]):
                floor = _CUT_OFF * sizes[index]
            tolerance = torch.tensor(floor, dtype=torch.float64)
            if not self._is_floating(index):
                tolerance = torch.zeros(())
            elif (error > tolerance).any():
                tolerance = limits.full(index).clamp(min=floor)
                sizes[index] = limits.size(index)
            tolerances.append(tolerance.expand_as(error))
        suspects = off = list(map(torch.gt, errors, tolerances))
        if suspected := [index for index, mask in enumerate(suspects) if mask.any()]:
            precision = coarsest(
                limits.precision(i) if self._is_floating(i) else reference.inputs.coarsest_dtype
                for i in suspected
            )
            are_wider = [
                self._is_floating(i) and precision.itemsize <= 2 < x.itemsize
                for i, x in enumerate(limits.dtypes)
            ]
            kinks = Kinks(reference, actual, tolerances, precision, are_wider)
            off = kinks.unexplained(suspects, self.contract == "exact")
        relative = [
            _relative(error.masked_fill(suspect & ~wrong, 0), size)
            for error, suspect, wrong, size in zip(errors, suspects, off, sizes, strict=True)
        ]
        tensors = (*evaluation.outputs, *evaluation.gradients)
        return Agreement(
            tuple(
                self.mismatch(
                    index,
                    evaluation,
                    actual[index],
                    errors[index].masked_fill(~wrong, -1),
                    _summary(tensors[index], actual[index], wrong, relative[index]),
                )
                for index, wrong in enumerate(off)
                if wrong.any()
            ),
            value_error=max(relative[:count]) if self.compares_values else None,
            grad_error=None
            if reference.inputs.is_inference
            else max(relative[count:], default=None),
        )

    def is_in_range(self, expected: Tensor, dtype: torch.dtype) -> Tensor:
        ranges = (torch.finfo(x).max for x in (dtype, self.reference.inputs.autocast) if x)
        return expected.abs() <= min(ranges)

    def _is_floating(self, index: int) -> bool:
        outputs = self.reference.evaluation.outputs
        return index >= len(outputs) or outputs[index].is_floating_point()

    def _errors(self, index: int, actual: Tensor, dtype: torch.dtype) -> Tensor:
        """Absolute errors: infinite for a NaN, and 0 where the reference is out of range."""
        expected = self.reference.answer[index]
        errors = (actual - expected).abs_().nan_to_num_(math.inf, math.inf)
        if not self._is_floating(index):
            return errors
        is_evidence = self.is_in_range(expected, dtype)
        if index < self._output_count:
            is_evidence |= expected.isinf() & (actual != expected)
        return errors.masked_fill_(~is_evidence, 0)

    def malformed(self, results: Results) -> tuple[Mismatch, ...]:
        expected = self.reference.results.names
        if missing := [name for name in expected if name not in results.names]:
            text = f"is missing: the results are {', '.join(results.names[:8])}"
            return (Mismatch(False, 0, missing[0], text),)
        if extra := [name for name in results.names if name not in expected]:
            return (Mismatch(False, 0, extra[0], "is not among the reference's results"),)
        texts = (self._malformation(*each) for each in enumerate(results.tensors))
        return tuple(Mismatch(False, i, expected[i], text) for i, text in enumerate(texts) if text)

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
        narrow = self.reference.narrow
        if narrow and self.compares_dtypes:
            accepted = [narrow.outputs[index].dtype]
        else:  # nothing shows which dtype it should have
            accepted = [inputs.dtype, torch.float32, *(x.dtype for x in inputs.variables)]
            accepted += [expected.dtype] if expected.dtype != torch.float64 else []
        if inputs.autocast:  # each device has its own list of the ops that it casts
            accepted += [inputs.autocast, torch.float32]
        if output.dtype in accepted:
            return None
        found, wanted = (str(x).removeprefix("torch.") for x in (output.dtype, accepted[0]))
        return f"is {found}, expected {wanted}"

    def mismatch(
        self, index: int, evaluation: Evaluation, actual: Tensor, errors: Tensor, summary: str
    ) -> Mismatch:
        """`errors` is negative wherever it is right."""
        inputs, expected = self.reference.inputs, self.reference.answer[index]
        gradient = index - self._output_count
        own = evaluation.outputs[index] if gradient < 0 else inputs.variables[gradient]
        shape, off, worst = own.shape, errors >= 0, int(errors.argmax())
        place = [int(each) for each in torch.unravel_index(torch.tensor(worst), shape or (1,))]
        position = index if gradient < 0 else inputs.differentiated[gradient]
        got, wanted = distinct(float(actual[worst]), float(expected[worst]))
        return Mismatch(
            gradient >= 0,
            position,
            self.reference.results.names[index] if gradient < 0 else inputs.name_of(position),
            f"{summary}: {f'at {place} ' if shape else ''}expected {wanted}, got {got}",
            actual.view(shape),
            expected.view(shape),
            off.view(shape),
            own.dtype,
        )


def _summary(given: Tensor | None, actual: Tensor, off: Tensor, error: float) -> str:
    if given is None:
        return "is missing (None)"
    if not actual.any():
        return "is all zeros"
    size = f"off by {error:.2g} of its size" if math.isfinite(error) else "not finite"
    return f"is {size}{_share(off)}"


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
