"""Judges a recorded call against the function's own forward."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from gradmark.audit.child.calls import RecordedCall
from gradmark.audit.child.replay import widened, widest_dtype
from gradmark.audit.child.slopes import Slopes
from gradmark.audit.child.targets import FunctionTarget
from gradmark.audit.definitions import forward_of
from gradmark.audit.protocol import Basis, CallVerdict
from gradmark.correctness.caveats import MAX_POWER, caveats_from
from gradmark.correctness.checker.causes import diagnose
from gradmark.correctness.checker.coverage import coverage_of
from gradmark.correctness.checker.differences import contradiction, power_of_differences
from gradmark.correctness.checker.given import drawing_from
from gradmark.correctness.checker.subject import NO_EXTRA_TOLERANCE, ExtraTolerance, Subject
from gradmark.correctness.checker.trial import Fault, NoEvidenceError, RaisedError, Trial
from gradmark.correctness.checker.wording import write_up
from gradmark.correctness.oracle import Mismatch
from gradmark.correctness.probes.agreement import with_trained_values
from gradmark.correctness.reference import Reference, largest, own_reference
from gradmark.model.audits import NOT_THE_DERIVATIVE
from gradmark.model.dtypes import DTYPES, dtype_name
from gradmark.model.findings import Finding
from gradmark.model.records import Status
from gradmark.model.shapes import Shape
from gradmark.tensors.cotangents import Cotangents
from gradmark.tensors.inputs import Inputs
from gradmark.tensors.leaves import coarsest

# Nobody has declared how exact a function means to be: its constants may have eight digits, and
# its solver a tolerance.
TOLERANCE = 1e-3
_IN_DIFFERENCES = TOLERANCE / 4  # they allow four times what they are given
_SOLVER = (
    "its forward moves in small steps, as an iterative solver's does, "
    "and its gradient matches finite differences that span them"
)
_NO_COTANGENT = "judged with drawn cotangents alone, since none of the script's could be kept"


class _MaybeASolver(Subject):
    """Fine differences see only the stairs of a bisection, and wide ones span them."""

    def judge(
        self,
        inputs: Inputs,
        cotangents: Cotangents | None = None,
        extra: ExtraTolerance = NO_EXTRA_TOLERANCE,
    ) -> Fault | None:
        fault = super().judge(inputs, cotangents, extra)
        if fault is None or self.has_oracle:
            return fault
        reference = self.oracle(inputs, fault.cotangents).reference
        indices = range(len(inputs.differentiated))
        is_matched = all(Slopes(reference, index).is_matched_by_wide_steps() for index in indices)
        return None if is_matched and contradiction(reference, _IN_DIFFERENCES) else fault


@dataclass(frozen=True)
class _Found:
    label: str
    fault: Fault
    subject: Subject

    def finding(self, status: Status, cause: str | None = None) -> Finding:
        cause = cause or self.fault.cause or diagnose(self.subject, self.fault)
        trial = Trial(self.label, self.subject.judge, shrinks=False)
        return Finding("agreement", status, write_up(trial, self.fault, self.fault, cause))


class CallJudge:
    def __init__(self, call: RecordedCall, may_widen: bool) -> None:
        self._call, self._may_widen = call, may_widen
        self._wide = widest_dtype(call) if may_widen else None

    def subject(self, basis: Basis) -> Subject:
        """For the probes."""
        if basis is Basis.ITSELF:
            return replace(self._own_subject(None), contract="surrogate")
        return (basis is Basis.AUTOGRAD and self._by_autograd) or self._by_differences

    def verdict(self) -> CallVerdict:
        verdict = self._verdict()
        if any(each.status is Status.WRONG for each in verdict.findings):
            verdict = self._verdict_on_rounding(verdict.findings[0]) or verdict
        dtypes = tuple(dict.fromkeys(map(dtype_name, self._by_differences.dtypes)))
        return replace(verdict, findings=(*verdict.findings, *self._caveats()), dtypes=dtypes)

    def _verdict(self) -> CallVerdict:
        own = self._by_differences
        if evidence := self._evidence_of_a_surrogate():
            finding = Finding("agreement", Status.SUSPECT, f"{NOT_THE_DERIVATIVE}: {evidence}")
            return CallVerdict((finding,), Basis.ITSELF)
        if found := self._first_fault(own):
            # Autograd can say more of where and why, if it finds the fault too.
            clearer = self._first_fault(self._by_autograd) if self._by_autograd else None
            basis = Basis.AUTOGRAD if clearer else Basis.DIFFERENCES
            return CallVerdict(((clearer or found).finding(Status.WRONG),), basis)
        power = power_of_differences(own.usual, _IN_DIFFERENCES)
        if found := self._fault_by_wide_steps():  # fine ones may be lost in a solver's stairs
            return CallVerdict((found.finding(Status.WRONG),), Basis.DIFFERENCES)
        slopes = [Slopes(own.usual, index) for index in range(len(own.usual.inputs.variables))]
        if any(map(Slopes.is_a_staircase, slopes)) and all(
            map(Slopes.is_matched_by_wide_steps, slopes)
        ):
            return CallVerdict((Finding("agreement", Status.OK, _SOLVER, True),), Basis.ITSELF)
        if self._by_autograd and (verdict := self._verdict_by_autograd(self._by_autograd, power)):
            return verdict
        return CallVerdict(tuple(caveats_from([], [], power)), Basis.DIFFERENCES, power)

    def _verdict_on_rounding(self, finding: Finding) -> CallVerdict | None:
        """A function may save in half precision to spare memory, and be as right as that is."""
        subject, saved = self._by_autograd or self._by_differences, list[Tensor]()

        def note(tensor: Tensor) -> Tensor:
            saved.append(tensor)
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            subject.forward(subject.inputs())
        dtype = coarsest(each.dtype for each in saved)
        if dtype.itemsize > 2 or dtype == subject.dtypes[0]:
            return None
        share = 2 * torch.finfo(dtype).eps / (1 if subject.has_oracle else 4)
        if self._first_fault(replace(subject, tolerance=dict.fromkeys(DTYPES, share))):
            return None
        cause = f"Likely cause: rounding, since it saves tensors in {dtype_name(dtype)}."
        text = f"{finding.message.splitlines()[0]}\n{cause}"
        return CallVerdict((Finding("agreement", Status.SUSPECT, text),), Basis.ITSELF)

    def _verdict_by_autograd(self, subject: Subject, power: float | None) -> CallVerdict | None:
        """None if it is autograd that is mistaken, as where forward detaches or iterates."""
        found = self._first_fault(subject)
        if found is None:
            powers = [x for x in (power, coverage_of(subject).power) if x is not None]
            least = min(powers, default=None)
            return CallVerdict(tuple(caveats_from([], [], least)), Basis.AUTOGRAD, least)
        mismatch = found.fault.what
        if not isinstance(mismatch, Mismatch) or not mismatch.is_gradient:
            return None
        # Where the two agree in the wider dtype, the fault is one of the script's dtype.
        is_right = self._wide and found.fault.inputs.dtype != self._wide
        if is_right or (is_right := self._differences_side_with(subject, found.fault, mismatch)):
            return CallVerdict((found.finding(Status.WRONG),), Basis.AUTOGRAD)
        if is_right is False or (power is not None and power <= MAX_POWER):
            return None
        cause = "either side may be at fault, since finite differences are too coarse to tell"
        return CallVerdict((found.finding(Status.SUSPECT, cause),), Basis.DIFFERENCES, power)

    def _differences_side_with(self, other: Subject, fault: Fault, at: Mismatch) -> bool | None:
        ours, theirs = (
            each.oracle(fault.inputs, fault.cotangents).reference
            for each in (self._by_differences, other)
        )
        gradient = theirs.answer[at.index_in(theirs.evaluation, fault.inputs)]
        return Slopes(ours, fault.inputs.differentiated.index(at.position)).sides_with(gradient)

    def _evidence_of_a_surrogate(self) -> str | None:
        usual = self._by_differences.usual
        found = (
            Slopes(usual, i).evidence_of_a_surrogate() for i in range(len(usual.wide.variables))
        )
        return next(filter(None, found), None)

    def _fault_by_wide_steps(self) -> _Found | None:
        usual = self._by_differences.usual
        for index, position in enumerate(usual.inputs.differentiated):
            if text := Slopes(usual, index).contradiction_by_wide_steps():
                mismatch = Mismatch(True, position, usual.inputs.name_of(position), text)
                fault = Fault(
                    mismatch, usual.inputs, usual.cotangents, cause="a wrong formula in backward"
                )
                return _Found("the script's inputs", fault, self._by_differences)
        return None

    def _first_fault(self, subject: Subject) -> _Found | None:
        for label, judged, inputs, cotangents in self._trials(subject):
            with suppress(NoEvidenceError):
                if fault := judged.judge(inputs, cotangents):
                    return _Found(label, fault, judged)
        return None

    def _trials(self, subject: Subject) -> Iterator[tuple[str, Subject, Inputs, Cotangents | None]]:
        call = self._call
        for dtype in subject.dtypes:
            inputs = subject.inputs(dtype=dtype)
            if call.has_cotangents:
                as_recorded = self._with_recorded_draws(subject)
                yield "the script's inputs and grad_output", as_recorded, inputs, call.cotangents
            yield "the script's inputs", subject, inputs, None
            if dtype == subject.dtypes[0] and (trained := with_trained_values(inputs)):
                yield "weights moved from their first values", subject, trained, None

    def _with_recorded_draws(self, subject: Subject) -> Subject:
        if self._call.random_state is None or subject.has_oracle:
            return subject
        function = self._call.with_its_draws(self._call.function)
        reference = own_reference(function, self._wide is not None, self._wide or torch.float64)
        return replace(subject, function=function, reference=reference)

    @cached_property
    def _by_differences(self) -> Subject:
        return self._own_subject(self._wide)

    def _own_subject(self, wide: torch.dtype | None) -> Subject:
        given, function = self._call.inputs, self._call.function
        draw = drawing_from(given)

        def draw_widened(shape: Shape | None, dtype: torch.dtype, seed: int) -> Inputs:
            inputs = draw(shape, dtype, seed)
            return widened(inputs, dtype) if dtype == wide != given.dtype else inputs

        return _MaybeASolver(
            function,
            own_reference(function, wide is not None, wide or torch.float64),
            has_oracle=False,
            contract="exact",
            draw=draw_widened,
            shapes=(),
            dtypes=[*dict.fromkeys([wide or given.dtype, given.dtype])],
            tolerance=dict.fromkeys(DTYPES, _IN_DIFFERENCES),
            meant_dtypes=[given.dtype],
        )

    @cached_property
    def _by_autograd(self) -> Subject | None:
        """None unless autograd gets through forward, to gradients that differences accept."""
        if not self._may_widen:
            return None
        target, own = self._call.target, self._by_differences
        forward = forward_of(target.cls if isinstance(target, FunctionTarget) else target.op)
        subject = replace(own, reference=self._call.as_used(forward), has_oracle=True)
        subject = replace(subject, tolerance=dict.fromkeys(DTYPES, TOLERANCE))
        try:
            traced = subject.usual
            is_sound = traced.is_attached == own.usual.is_attached and _is_usable(traced)
            return (
                subject.informed()
                if is_sound and not contradiction(traced, _IN_DIFFERENCES)
                else None
            )
        except (NoEvidenceError, RaisedError):
            return None

    def _caveats(self) -> list[Finding]:
        call = self._call
        notes = [] if call.has_cotangents else [_NO_COTANGENT]
        if call.unused:
            unused = ", ".join(map(str, sorted(call.unused)))
            notes.append(f"not checked through output {unused}, which the script leaves unused")
        if call.symmetric:
            notes.append("it is given a symmetric matrix, and was checked along symmetric changes")
        found = [Finding("agreement", Status.OK, text, is_caveat=True) for text in notes]
        return [*found, *caveats_from(call.inputs.unchecked, [], None)]


def _is_usable(traced: Reference) -> bool:
    """A kernel that autograd cannot see into leaves a gradient of zeros."""
    gradients = traced.answer[len(traced.evaluation.outputs) :]
    return all(each.isfinite().all() and largest(each) for each in gradients)
