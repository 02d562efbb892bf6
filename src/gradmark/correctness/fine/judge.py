"""Applies the fine judgements to a call whose largest errors are within tolerance."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import Tensor

from gradmark.correctness.fine.accuracy import too_inaccurate
from gradmark.correctness.fine.sample import Judgement, Sample
from gradmark.correctness.fine.slope import LEAST, slope_of, wrong_factor
from gradmark.correctness.fine.small_values import wrong_small_factor, wrong_small_values
from gradmark.correctness.oracle import Mismatch, Oracle
from gradmark.correctness.reference import Answer, finite_or_zero, flatten, largest
from gradmark.correctness.tolerance import Tolerance
from gradmark.tensors.calls import Evaluation, call_forward, map_cotangents
from gradmark.tensors.inputs import Callee

JUDGEMENTS: tuple[Judgement, ...] = (
    wrong_factor,
    wrong_small_values,
    partial(wrong_small_factor, 1),
    partial(wrong_small_factor, -1),
    too_inaccurate,
)
# For the variables and the cotangents. Each pair gives every rounding another outcome.
_RESCALINGS = (
    *((0.97, 0.89), (0.83, 0.98), (0.94, 0.81), (0.88, 0.93)),
    *((0.8, 0.96), (0.91, 0.85), (0.86, 0.9)),
)
NEGLIGIBLE = 5e-7  # of the true size; no judgement minds errors this small
_SCALE_ERRORS = (0.01, 0.05, 0.1, 0.25)


class _UnconfirmedError(Exception):
    """One side does not run on the rescaled inputs."""


class FineJudge:
    """A suspicion costs further calls of both sides, and a right result seldom raises one."""

    def __init__(self, function: Callee, oracle: Oracle, evaluation: Evaluation) -> None:
        self._function, self._oracle, self._evaluation = function, oracle, evaluation
        self._reference = reference = oracle.reference
        self._limits = Tolerance(reference, evaluation.outputs)
        self._actual = flatten(evaluation, reference.inputs)
        self._tensors = [*evaluation.outputs, *reference.inputs.variables]
        self._rescaled: dict[tuple[float, float], tuple[Answer, Answer]] = {}
        count = len(evaluation.outputs)
        self._judged = [
            index
            for index, tensor in enumerate(self._tensors)
            if tensor.is_floating_point()
            and (oracle.compares_values if index < count else not reference.inputs.is_inference)
            and largest(reference.answer[index])
        ]

    def mismatch(self) -> Mismatch | None:
        for index, sample in self._samples.items():
            for judgement in JUDGEMENTS:
                if not judgement(sample, ()) or self._is_truly_zero(index):
                    continue
                first = self._informed(index)
                with suppress(_UnconfirmedError):
                    if flaw := judgement(first, self._others(index, first)):
                        errors = first.error.abs().masked_fill(~flaw.off, -1)
                        found = self._oracle.mismatch(
                            index, self._evaluation, first.actual, errors, flaw.description
                        )
                        return replace(found, cause=flaw.cause)
        return None

    def power(self, enough: float) -> float | None:
        """A scale error this large, in any one tensor, would have been found. 1 stands for none."""
        return max((self._power_for(index, enough) for index in self._judged), default=None)

    def _power_for(self, index: int, enough: float) -> float:
        if index not in self._samples:
            return LEAST + 2 * self._declared(index) / largest(self._reference.answer[index])
        sample = self._samples[index]
        if (slope := slope_of(sample, sample.error)) and slope.power <= enough:
            return slope.power
        if self._is_truly_zero(index):
            return LEAST
        informed = self._informed(index)
        slope = slope_of(informed, informed.error)
        power = min(slope.power, 1.0) if slope else 1.0
        return next((x for x in _SCALE_ERRORS if x < power and self._is_found(index, x)), power)

    def _is_found(self, index: int, scale_error: float) -> bool:
        """By the largest error, which also judges ties."""
        count = len(self._evaluation.outputs)
        for factor in (1 + scale_error, 1 - scale_error):
            tensors = [*self._evaluation.outputs, *self._evaluation.gradients]
            scaled = (factor * self._actual[index]).view(self._tensors[index].shape)
            tensors[index] = scaled.to(self._tensors[index].dtype)
            changed = Evaluation(tuple(tensors[:count]), tuple(tensors[count:]))  # type: ignore[arg-type]
            if not self._oracle.compare(changed).mismatches:
                return False
        return True

    def _is_truly_zero(self, index: int) -> bool:
        """Its terms cancel, and the reference holds only their rounding."""
        return self._limits.size(index) > largest(self._reference.answer[index])

    def _declared(self, index: int) -> float:
        return self._oracle.allowances[index] if self._oracle.allowances else 0.0

    @cached_property
    def _samples(self) -> dict[int, Sample]:
        samples = {}
        for index in self._judged:
            actual, expected = self._in_range(index, self._actual, self._reference.answer)
            if largest(actual - expected) > NEGLIGIBLE * largest(expected) or (
                self._limits.dtypes[index].itemsize <= 2 and expected.any()
            ):
                zeros = torch.zeros((), dtype=torch.float64).expand_as(actual)
                shape, precision = self._tensors[index].shape, self._limits.precision(index)
                samples[index] = Sample(
                    actual, expected, shape, precision, self._declared(index), zeros, zeros
                )
        return samples

    def _in_range(self, index: int, actual: Answer, expected: Answer) -> tuple[Tensor, Tensor]:
        counts = self._oracle.is_in_range(expected[index], self._limits.dtypes[index])
        counts &= actual[index].isfinite()
        return actual[index].where(counts, 0), expected[index].where(counts, 0)

    def _informed(self, index: int) -> Sample:
        sample = self._samples[index]
        return replace(
            sample,
            sensitivity=self._sensitivity(index, 2 * sample.epsilon),
            own_error=self._limits.own_error(index),
        )

    def _sensitivity(self, index: int, radius: float) -> Tensor:
        """The moves break ties, so it is large wherever another choice is valid."""
        reference = self._reference
        generator = torch.Generator().manual_seed(reference.seed)

        def step(values: Tensor) -> Tensor:
            uniform = 2 * torch.rand(values.shape, generator=generator, dtype=torch.float64) - 1
            reach = torch.where(values == 0, largest(values), values.abs())
            return finite_or_zero(radius * reach * (uniform + uniform.sign()) / 2)

        moved, variables = torch.zeros_like(reference.answer[index]), reference.wide.variables
        steps = list(map(step, variables))
        for sign in (1, -1):
            nudged = (x + sign * each for x, each in zip(variables, steps, strict=True))
            if answer := reference.at(reference.wide.with_variables(nudged)):
                moved = torch.fmax(moved, (answer[index] - reference.answer[index]).abs())
        return moved

    def _others(self, index: int, first: Sample) -> Iterator[Sample]:
        for factors in _RESCALINGS:
            if factors not in self._rescaled:
                self._rescaled[factors] = self._answers(*factors)
            actual, expected = self._in_range(index, *self._rescaled[factors])
            yield replace(first, actual=actual, expected=expected)

    def _answers(self, of_variables: float, of_cotangents: float) -> tuple[Answer, Answer]:
        reference = self._reference
        inputs = reference.inputs.map_variables(lambda values: values * of_variables)
        cotangents = map_cotangents(lambda values: values * of_cotangents, reference.cotangents)
        expected = reference.at(reference.like_wide(inputs), cotangents)
        try:
            actual = flatten(call_forward(self._function, inputs).finish(cotangents), inputs)
        except Exception:
            raise _UnconfirmedError from None
        if expected is None or [*map(len, actual)] != [*map(len, expected)]:
            raise _UnconfirmedError
        return actual, expected
