"""Clears a large case whose results raise no suspicion at all. It never accuses one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gradmark.correctness.caveats import MAX_POWER, caveats_from
from gradmark.correctness.fine.accuracy import too_inaccurate
from gradmark.correctness.fine.judge import NEGLIGIBLE
from gradmark.correctness.fine.sample import Sample
from gradmark.correctness.fine.slope import LEAST, slope_of, wrong_factor
from gradmark.correctness.fine.small_values import has_suspect_groups
from gradmark.correctness.large.answer_key import AnswerKey
from gradmark.correctness.large.true_tensor import Pick, TrueTensor
from gradmark.correctness.reference import finite_or_zero, has_overflowed
from gradmark.correctness.tolerance import evident_precision, least_share
from gradmark.model.findings import CaseCheck
from gradmark.tensors.calls import call_forward
from gradmark.tensors.inputs import Callee, Inputs
from gradmark.tensors.observations import Observation, observe


class Doubt(Exception):  # noqa: N818
    """Why the screen cannot clear a case. Only the full check can tell whether it is wrong."""

    def __init__(self, text: str, is_certain: bool = False) -> None:
        super().__init__(text)
        self.is_certain = is_certain  # no rounding, tie or kink could explain it


@dataclass(frozen=True)
class _Figures:
    error: float
    power: float | None = None


def screen(
    function: Callee,
    reference: Callee,
    inputs: Inputs,
    key: AnswerKey,
    seen: Observation,
    share: float,
) -> CaseCheck:
    """`share` is the tolerance that the implementation declares. It raises `Doubt`."""
    _require_same_form(reference, inputs, key, seen)
    if seen.has_overwritten:
        raise Doubt("it overwrites a tensor that it was given")
    figures = _compare(inputs, key, key.gradients, seen, share)
    if key.aligned_cotangents:
        call = call_forward(function, inputs)
        cotangents = tuple(
            None if true is None else true.whole(output.device, output.dtype)
            for true, output in zip(key.aligned_cotangents, call.outputs, strict=True)
        )
        again = observe(call, cotangents, watches=False)
        if not has_overflowed(cotangents, again.evaluation, inputs):
            _compare(inputs, key, key.aligned_gradients, again, share, with_outputs=False)
    count = len(key.outputs)
    power = max((x.power for x in figures if x.power is not None), default=None)
    return CaseCheck.with_caveats(
        caveats_from([*inputs.unchecked, *key.unchecked], seen.captured, power),
        max(x.error for x in figures[:count]),
        max((x.error for x in figures[count:]), default=None),
        power,
    )


def _require_same_form(
    reference: Callee, inputs: Inputs, key: AnswerKey, seen: Observation
) -> None:
    outputs = seen.evaluation.outputs
    if seen.results.names != key.names:
        raise Doubt(f"the results are {', '.join(seen.results.names[:8])}, unlike the reference's")
    usual = [inputs.dtype, *([inputs.autocast, torch.float32] if inputs.autocast else [])]
    narrow: list[torch.dtype] = []
    for index, (name, output, true) in enumerate(zip(key.names, outputs, key.outputs, strict=True)):
        if output.shape != true.shape:
            raise Doubt(f"{name} has shape {list(output.shape)}, expected {list(true.shape)}", True)
        if output.device.type != inputs.device.type:
            raise Doubt(f"{name} is on {output.device}, expected {inputs.device}", True)
        if output.is_floating_point() != true.dtype.is_floating_point:
            raise Doubt(f"{name} is {output.dtype}, expected {true.dtype}", True)
        if output.is_floating_point() and output.dtype not in usual:
            narrow = narrow or _narrow_dtypes(reference, inputs, key.device)
            if output.dtype != narrow[index]:
                raise Doubt(f"{name} is {output.dtype}, expected {narrow[index]}")


def _narrow_dtypes(reference: Callee, inputs: Inputs, device: torch.device) -> list[torch.dtype]:
    try:
        return [
            x.dtype for x in call_forward(reference, inputs.for_reference(None, device)).outputs
        ]
    except Exception:
        raise Doubt("the reference does not show which dtypes the results should have") from None


def _compare(
    inputs: Inputs,
    key: AnswerKey,
    true_gradients: Sequence[TrueTensor],
    seen: Observation,
    share: float,
    with_outputs: bool = True,
) -> list[_Figures]:
    outputs, count = seen.evaluation.outputs, len(key.outputs)
    tensors = [*outputs, *seen.evaluation.gradients]
    names = [*key.names, *(f"the gradient of {inputs.name_of(i)}" for i in inputs.differentiated)]
    dtypes = [
        x.dtype if x.is_floating_point() else torch.float64 for x in (*outputs, *inputs.variables)
    ]
    figures = []
    for index, true in enumerate([*key.outputs, *(() if inputs.is_inference else true_gradients)]):
        if index < count and not with_outputs:
            continue
        limit = min(torch.finfo(x).max for x in (dtypes[index], inputs.autocast) if x)
        if true.size > limit or (index >= count and not true.is_finite):
            raise Doubt(f"{names[index]} is out of range in the reference")
        actual = tensors[index]
        if actual is None:
            if true.size:
                raise Doubt(f"{names[index]} is missing (None)")
            figures.append(_Figures(0.0))
            continue
        precision = evident_precision(inputs, dtypes, count, index)
        figures.append(_Comparison(names[index], actual, true, precision, share).figures())
    return figures


class _Comparison:
    """Of one tensor, by the full check's judgements without what would excuse an error."""

    def __init__(
        self, name: str, actual: Tensor, true: TrueTensor, precision: torch.dtype, share: float
    ) -> None:
        self._name, self._actual, self._true = name, actual.reshape(-1), true
        self._precision, self._declared = precision, share * true.size
        self._is_half = actual.itemsize <= 2
        self._typical: float | None = None

    def figures(self) -> _Figures:
        size = self._true.size
        worst = self._largest_error()
        if not size or not self._actual.is_floating_point():
            return _Figures(worst)
        if worst <= NEGLIGIBLE * size and not self._is_half:
            return _Figures(worst / size, LEAST + 2 * self._declared / size)
        weighty = self._picked(self._true.weighty, is_weighty=True)
        flaw = wrong_factor(weighty, ()) or too_inaccurate(self._picked(self._true.nonzero), ())
        if flaw:
            raise Doubt(f"{self._name} {flaw.description}")
        slope = slope_of(weighty, weighty.error)
        if slope is None or slope.power > MAX_POWER:
            raise Doubt(f"rounding might hide a scale error in {self._name}")
        return _Figures(worst / size, slope.power)

    def _largest_error(self) -> float:
        size, dtype = self._true.size, self._actual.dtype
        is_floating = dtype.is_floating_point
        allowed = (
            max(least_share(dtype, self._precision) * size, self._declared) if is_floating else 0
        )
        worst, suspects_groups = 0.0, False
        for place, shape, expected in self._true.chunks(self._actual.device):
            actual = self._actual[place]
            if not self._true.is_finite:
                actual = actual.masked_fill(actual == expected, 0).where(
                    ~expected.isfinite(), actual
                )
                actual, expected = actual.masked_fill(expected.isnan(), 0), finite_or_zero(expected)
            error = max(map(abs, map(float, (actual - expected).aminmax())))
            if not math.isfinite(error):
                is_certain = self._true.is_finite and not actual.isfinite().all()
                raise Doubt(f"{self._name} is not finite", is_certain)
            worst = max(worst, error)
            if is_floating and NEGLIGIBLE * size < worst <= allowed and not suspects_groups:
                suspects_groups = has_suspect_groups(self._sample(actual.double(), expected, shape))
        if worst > allowed:
            raise Doubt(f"{self._name} is off by {worst / (size or 1):.2g} of its size")
        if suspects_groups:
            raise Doubt(f"{self._name} is off in a group of small values")
        return worst

    def _picked(self, pick: Pick, is_weighty: bool = False) -> Sample:
        places = pick.places
        actual = self._actual[places.to(self._actual.device)].cpu().double()
        # The slope counts a place that comes several times as one observation.
        weighty = torch.searchsorted(places, places) if is_weighty else None
        return self._sample(actual, pick.values, places.shape, weighty)

    def _sample(
        self, actual: Tensor, expected: Tensor, shape: torch.Size, weighty: Tensor | None = None
    ) -> Sample:
        self._typical = self._typical or float(self._true.nonzero.values.abs().quantile(0.9))
        zeros = expected.new_zeros(()).expand_as(expected)
        return Sample(
            actual,
            expected,
            shape,
            self._precision,
            self._declared,
            zeros,
            zeros,
            self._typical,
            weighty,
        )
