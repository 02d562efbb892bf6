"""`Subject`: an implementation under test, and the ways that probes have of judging it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from gradmark.correctness.checker.differences import contradiction
from gradmark.correctness.checker.evidence import is_cancellation, is_unstable, require_finite
from gradmark.correctness.checker.trial import (
    Fault,
    OtherDrawsError,
    in_definition,
    in_implementation,
)
from gradmark.correctness.fine.judge import FineJudge
from gradmark.correctness.oracle import Oracle
from gradmark.correctness.randomness import Basis, basis_for, draw_alike
from gradmark.correctness.reference import Reference, largest, own_reference
from gradmark.correctness.tolerance import Tolerance
from gradmark.model.dtypes import dtype_name
from gradmark.model.op import Contract
from gradmark.model.shapes import Shape
from gradmark.tensors.calls import Call, Evaluation, call_forward
from gradmark.tensors.cotangents import Cotangents
from gradmark.tensors.inputs import Callee, Inputs
from gradmark.tensors.leaves import have_equal_values


@dataclass(frozen=True)
class ExtraTolerance:
    """Tolerance beyond rounding, for inputs that are far from the op's own."""

    relative: float = 0.0  # of the true size
    of_usual_values: float = 0.0  # of the size on the op's own inputs, for results that saturate
    of_usual_gradients: float = 0.0


NO_EXTRA_TOLERANCE = ExtraTolerance()
# For ties and zeros: terms cancel there, and a guard such as 1e-12 under a root shows.
AT_SPECIAL_POINTS = ExtraTolerance(1e-5, 1e-5, 1e-5)


@dataclass(frozen=True)
class Subject:
    function: Callee
    reference: Callee  # without an oracle: the function itself, on plain copies
    has_oracle: bool
    contract: Contract
    draw: Callable[[Shape | None, torch.dtype, int], Inputs]
    shapes: Sequence[Shape]  # the usual one first; none if the inputs are fixed
    dtypes: Sequence[torch.dtype]  # the most precise first
    seed: int = 0
    tolerance: Mapping[str, float] = field(default_factory=dict)  # declared, by dtype
    overwritten: frozenset[int] = frozenset()  # the leaves that the reference works in
    basis: Basis = Basis.REFERENCE
    set_aside: Reference | None = None  # the op's reference, where its own forward took its place
    is_of_any_rank: bool = False  # the op says nothing of its shapes
    meant_dtypes: Sequence[torch.dtype] = ()  # those that it declares, or that a suite gives it
    swept: Sequence[tuple[Shape, torch.dtype]] = ()  # the suites' own sizes

    def informed(self) -> "Subject":
        """With what the reference shows: whether it works in place, and how it draws."""
        usual = self.usual
        subject = replace(self, overwritten=usual.overwritten) if self.has_oracle else self
        if not usual.is_random:
            return subject
        oracle, call = Oracle(usual, self.contract), self.forward(usual.inputs)
        with in_implementation("backward"):
            if oracle.malformed(call.results) or not oracle.judge_call(call).mismatches:
                return subject
        return subject._on_basis_for(usual)

    def inputs(
        self, shape: Shape | None = None, dtype: torch.dtype | None = None, seed: int | None = None
    ) -> Inputs:
        if shape is None and self.shapes:
            shape = self.shapes[0]
        with in_definition("inputs"):
            drawn = self.draw(shape, dtype or self.dtypes[0], self.seed if seed is None else seed)
        return drawn.within_domain().with_writable(self.overwritten & {*range(len(drawn.leaves))})

    def name_of(self, position: int) -> str:
        return self.usual.inputs.name_of(position)

    def tolerance_for(self, inputs: Inputs) -> float:
        return self.tolerance.get(dtype_name(inputs.dtype), 0)

    @property
    def is_two_dimensional(self) -> bool:
        return bool(self.shapes) and len(self.shapes[0]) == 2

    @property
    def training_dtype(self) -> torch.dtype:
        """float32, or else the most precise that it takes."""
        return torch.float32 if torch.float32 in self.dtypes else self.dtypes[0]

    def another(self, inputs: Inputs) -> Inputs:
        """The same shapes with other values."""
        return self.inputs(inputs.shape, inputs.dtype, inputs.seed + 1)

    @cached_property
    def usual(self) -> Reference:
        return self._reference_on(self.inputs())

    @cached_property
    def _usual_sizes(self) -> list[float]:
        return list(map(Tolerance(self.usual).size, range(len(self.usual.answer))))

    def oracle(
        self,
        inputs: Inputs,
        cotangents: Cotangents | None = None,
        extra: ExtraTolerance = NO_EXTRA_TOLERANCE,
        must_be_finite: bool = True,
    ) -> Oracle:
        reference = self._reference_on(inputs, cotangents)
        require_finite(reference, self.usual if must_be_finite else reference)
        return Oracle(
            reference,
            self.contract,
            self._allowances(reference, extra),
            compares_values=self.basis is not Basis.REFERENCE_GRADIENT,
            compares_dtypes=self.has_oracle,
        )

    def cotangents(self, inputs: Inputs) -> Cotangents:
        return self.oracle(inputs).reference.cotangents

    def forward(self, inputs: Inputs) -> Call:
        with in_implementation("forward"):
            return call_forward(self.function, inputs)

    def evaluate(self, inputs: Inputs, cotangents: Cotangents) -> Evaluation:
        call = self.forward(inputs)
        with in_implementation("backward"):
            return call.finish(cotangents)

    def compare(self, oracle: Oracle, call: Call, finely: bool = False) -> Fault | None:
        """Run the call's backward, and compare the results with the oracle."""
        reference = oracle.reference
        if malformed := oracle.malformed(call.results):
            return Fault(malformed[0], reference.inputs)
        with in_implementation("backward"):
            evaluation = call.finish(reference.cotangents)
        fault = self.compare_results(oracle, evaluation)
        if (
            finely
            and not fault
            and (found := FineJudge(self.function, oracle, evaluation).mismatch())
        ):
            return Fault(found, reference.inputs, reference.cotangents, cause=found.cause)
        return fault

    def compare_results(self, oracle: Oracle, evaluation: Evaluation) -> Fault | None:
        reference, agreement = oracle.reference, oracle.compare(evaluation)
        if agreement.mismatches and oracle.compares_values and reference.is_random:
            with in_implementation("forward"):
                if not draw_alike(self.function, reference):
                    raise OtherDrawsError("the two sides draw other random numbers here")
        is_half = reference.inputs.coarsest_dtype.itemsize <= 2
        may_cancel = agreement.mismatches and is_half and not self._is_own(reference)
        for mismatch in agreement.mismatches:
            is_rounding = may_cancel and is_cancellation(self.function, reference, mismatch)
            if not is_rounding and not is_unstable(reference, mismatch):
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
        try:
            finely = self.has_oracle and extra == NO_EXTRA_TOLERANCE
            fault = self.compare(oracle, self.forward(inputs), finely)
            may_align = finely and not fault and cotangents is None
            if may_align and (aligned := oracle.reference.aligned_cotangents()):
                fault = self.compare(self.oracle(inputs, aligned), self.forward(inputs), finely)
        except OtherDrawsError:
            # Draws may depend on the dtype or the size, so these inputs need their own basis.
            other = self._on_basis_for(oracle.reference)
            if other.basis in (Basis.REFERENCE, self.basis) or not other.basis.can_judge:
                raise
            return other.judge(inputs, cotangents, extra)
        if fault or self.has_oracle or self.contract == "surrogate":
            return fault
        return contradiction(oracle.reference, self.tolerance_for(inputs))

    def through(self, function: Callee, reference: Callee | None = None) -> "Subject":
        """With a wrapper of the implementation in its place, and perhaps one of the reference."""
        wrapped = replace(
            self, function=function, reference=self.reference if reference is None else reference
        )
        vars(wrapped)["usual"] = self.usual
        return wrapped

    def _is_own(self, reference: Reference) -> bool:
        """Whether `run` could meet these very inputs, where it would allow no more."""
        inputs = reference.inputs
        if inputs.shape not in (None, *self.shapes, *(shape for shape, _ in self.swept)):
            return False
        drawn = self.inputs(inputs.shape, inputs.dtype, inputs.seed)
        return all(
            not isinstance(ours, Tensor) or have_equal_values(ours, theirs)
            for ours, theirs in zip(drawn.leaves, inputs.leaves, strict=False)
        )

    def _on_basis_for(self, reference: Reference) -> "Subject":
        with in_implementation("backward"):
            basis = basis_for(self.function, reference, self.contract)
        if basis is Basis.OWN_FORWARD:
            own = own_reference(self.function, widens=False)
            return replace(self, basis=basis, reference=own, has_oracle=False, set_aside=reference)
        return replace(self, basis=basis)

    def _reference_on(self, inputs: Inputs, cotangents: Cotangents | None = None) -> Reference:
        widens = self.basis is not Basis.NARROW_REFERENCE
        with in_definition("the reference"):
            return Reference(self.reference, inputs, inputs.seed, cotangents, widens)

    def _allowances(self, reference: Reference, extra: ExtraTolerance) -> list[float]:
        declared = self.tolerance_for(reference.inputs)
        if extra == NO_EXTRA_TOLERANCE and not declared:
            return []
        shares = [extra.of_usual_values] * len(reference.evaluation.outputs)
        shares += [extra.of_usual_gradients] * len(reference.inputs.variables)
        least = 2 * torch.finfo(reference.inputs.coarsest_dtype).eps
        shares = [share and max(share, least) for share in shares]
        # The number of results may depend on the shape.
        usual_sizes = (
            self._usual_sizes if len(self.usual.answer) == len(shares) else [0.0] * len(shares)
        )
        return [
            max(max(extra.relative, declared) * largest(true), max(share, declared) * usual)
            for true, usual, share in zip(reference.answer, usual_sizes, shares, strict=True)
        ]
