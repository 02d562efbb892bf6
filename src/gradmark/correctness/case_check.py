"""The check that comes before a case is timed: one call, on the case's own inputs."""

from dataclasses import replace

from gradmark.correctness.caveats import MAX_POWER, caveats_of
from gradmark.correctness.checker.differences import contradiction, power_of_differences
from gradmark.correctness.checker.evidence import is_unstable
from gradmark.correctness.checker.soundness import UNSOUND_REFERENCE, own_contradiction
from gradmark.correctness.error_map import error_map_of
from gradmark.correctness.fine.judge import FineJudge
from gradmark.correctness.oracle import Agreement, Mismatch, Oracle
from gradmark.correctness.overwrites import finish_watched, left_differently
from gradmark.correctness.randomness import Basis, basis_for
from gradmark.correctness.reference import Reference, has_overflowed, largest, own_reference
from gradmark.model.dtypes import dtype_name
from gradmark.model.findings import CaseCheck, Finding
from gradmark.model.op import Contract, Implementation
from gradmark.model.records import Status
from gradmark.tensors.calls import Evaluation, call_forward
from gradmark.tensors.inputs import Callee, Inputs, OnLeaves
from gradmark.tensors.observations import Observation, checksum

_STALE = (
    "in another call it was right, so it races, or keeps a result for a tensor "
    "whose values have changed since"
)


def check_case(
    function: Callee,
    reference: Reference,
    contract: Contract,
    declared: Implementation,
    seen: Observation | None = None,
) -> CaseCheck:
    """`seen` is a call on the timed memory, which must be as right as one on fresh copies."""
    inputs = reference.inputs.with_writable(reference.overwritten)
    share = declared_share(declared, inputs)

    def oracle_of(reference: Reference, compares_values: bool = True) -> Oracle:
        return Oracle(
            reference,
            contract,
            _allowances(share, reference),
            compares_values,
            not isinstance(reference.function, OnLeaves),
        )

    call = call_forward(function, inputs)
    if malformed := oracle_of(reference).malformed(call.results):
        return CaseCheck(Status.WRONG, "; ".join(map(str, malformed)))
    side_effect = left_differently(reference, call, share)
    evaluation, overwritten = finish_watched(call, reference.cotangents)
    oracle, power = oracle_of(reference), None
    agreement = oracle.compare(evaluation)
    basis = basis_for(function, reference, contract) if agreement.mismatches else Basis.REFERENCE
    if basis is Basis.OWN_FORWARD:
        own = Reference(
            own_reference(function, False), inputs, reference.seed, reference.cotangents
        )
        fault = contradiction(own, share)
        agreement = Agreement((fault.what,) if fault and isinstance(fault.what, Mismatch) else ())
        power = None if fault else power_of_differences(own, share)
    elif not basis.can_judge:
        agreement = Agreement(())
    else:
        if basis is not Basis.REFERENCE:
            oracle = _on_basis(oracle, basis, inputs)
            agreement = oracle.compare(evaluation)
        if not agreement.mismatches and (timed := _in_timed_memory(oracle, evaluation, seen)):
            if timed.mismatches:
                return CaseCheck(Status.WRONG, "; ".join([*map(str, timed.mismatches), _STALE]))
            agreement = timed  # the errors that are reported are those of the call that is timed
        if not agreement.mismatches:
            judge = FineJudge(function, oracle, evaluation)
            mismatch = judge.mismatch() or _with_aligned_cotangents(function, oracle, share)
            agreement = replace(agreement, mismatches=(mismatch,) if mismatch else ())
            power = None if mismatch else judge.power(MAX_POWER)
        if reason := _fault_of_the_reference(oracle, agreement):
            return CaseCheck(Status.ERROR, reason)

    errors = agreement.value_error, agreement.grad_error
    faults = [*map(str, agreement.mismatches)]
    caveats = [] if faults else caveats_of(function, call, reference, basis, power)
    if "mutation" not in declared.waive:
        faults += [overwritten] if overwritten else []
        caveats += [Finding("mutation", Status.SUSPECT, side_effect)] if side_effect else []
    if faults:
        where = error_map_of(agreement.mismatches)
        return CaseCheck(Status.WRONG, "; ".join(faults), *errors, error_map=where)
    return CaseCheck.with_caveats(caveats, *errors, power)


def declared_share(declared: Implementation, inputs: Inputs) -> float:
    return declared.tolerance.get(dtype_name(inputs.dtype), 0)


def _in_timed_memory(
    oracle: Oracle, fresh: Evaluation, seen: Observation | None
) -> Agreement | None:
    """None if there is nothing new to compare."""
    if seen is None or seen.has_overwritten:
        return None
    if seen.checksum == checksum(fresh.gradients, checksum(fresh.outputs)):
        return None
    if malformed := oracle.malformed(seen.results):
        return Agreement(tuple(malformed))
    return oracle.compare(seen.evaluation)


def _allowances(share: float, reference: Reference) -> list[float]:
    return [share * largest(true) for true in reference.answer] if share else []


def _on_basis(oracle: Oracle, basis: Basis, inputs: Inputs) -> Oracle:
    if basis is Basis.REFERENCE_GRADIENT:
        return replace(oracle, compares_values=False)
    wide = oracle.reference
    return replace(
        oracle, reference=Reference(wide.function, inputs, wide.seed, wide.cotangents, False)
    )


def _with_aligned_cotangents(function: Callee, oracle: Oracle, share: float) -> Mismatch | None:
    first = oracle.reference
    if (aligned := first.aligned_cotangents()) is None:
        return None
    inputs = first.inputs.with_writable(first.overwritten)
    reference = Reference(first.function, inputs, first.seed, aligned, first.widens)
    oracle = replace(oracle, reference=reference, allowances=_allowances(share, reference))
    evaluation = call_forward(function, inputs).finish(aligned)
    if has_overflowed(aligned, evaluation, inputs):
        return None
    gross = (
        x for x in oracle.compare(evaluation).mismatches if not is_unstable(oracle.reference, x)
    )
    found = next(gross, None) or FineJudge(function, oracle, evaluation).mismatch()
    text = ", with a grad_output that is correlated with the output"
    return found and replace(found, description=found.description + text)


def _fault_of_the_reference(oracle: Oracle, agreement: Agreement) -> str | None:
    """An implementation is not blamed for differing from a gradient that is no derivative."""
    mismatches = agreement.mismatches
    if oracle.contract != "exact" or not mismatches or not all(x.is_gradient for x in mismatches):
        return None
    fault = own_contradiction(oracle.reference)
    return f"{fault.what}: {UNSOUND_REFERENCE}" if fault else None
