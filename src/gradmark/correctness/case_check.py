"""The check that comes before a case is timed: one call, on the case's own inputs."""

from gradmark.correctness.checker.differences import contradiction
from gradmark.correctness.checker.wide_differences import TOO_COARSE, can_resolve
from gradmark.correctness.oracle import Agreement, Mismatch, Oracle
from gradmark.correctness.overwrites import finish_watched
from gradmark.correctness.randomness import Basis, basis_for
from gradmark.correctness.reference import Reference, largest, own_reference
from gradmark.model.dtypes import dtype_name
from gradmark.model.findings import CaseCheck, not_checked
from gradmark.model.op import Contract, Implementation
from gradmark.model.records import Status
from gradmark.tensors.calls import call_forward
from gradmark.tensors.inputs import Callee, OnLeaves


def check_case(
    function: Callee, reference: Reference, contract: Contract, declared: Implementation
) -> CaseCheck:
    inputs = reference.inputs.with_writable(reference.overwritten)
    share = declared.tolerance.get(dtype_name(inputs.dtype), 0)

    def oracle_of(reference: Reference, compares_values: bool = True) -> Oracle:
        allowances = [share * largest(true) for true in reference.answer] if share else ()
        return Oracle(
            reference,
            contract,
            allowances,
            compares_values,
            not isinstance(reference.function, OnLeaves),
        )

    call = call_forward(function, inputs)
    if malformed := oracle_of(reference).malformed(call.results):
        return CaseCheck(Status.WRONG, "; ".join(map(str, malformed)))
    evaluation, overwritten = finish_watched(call, reference.cotangents)
    agreement = oracle_of(reference).compare(evaluation)
    basis = basis_for(function, reference, contract) if agreement.mismatches else Basis.REFERENCE
    unchecked = [*inputs.unchecked, *reference.results.unchecked]
    if basis is Basis.NARROW_REFERENCE:
        narrow = Reference(reference.function, inputs, reference.seed, reference.cotangents, False)
        agreement = oracle_of(narrow).compare(evaluation)
    elif basis is Basis.REFERENCE_GRADIENT:
        agreement = oracle_of(reference, compares_values=False).compare(evaluation)
    elif basis is Basis.OWN_FORWARD:
        own = Reference(
            own_reference(function, False), inputs, reference.seed, reference.cotangents
        )
        fault = contradiction(own, share)
        agreement = Agreement((fault.what,) if fault and isinstance(fault.what, Mismatch) else ())
        unchecked += [] if fault or can_resolve(own) else [TOO_COARSE]
    elif not basis.can_judge:
        agreement = Agreement(())

    errors = agreement.value_error, agreement.grad_error
    faults = [*map(str, agreement.mismatches)]
    if overwritten and "mutation" not in declared.waive:
        faults.append(overwritten)
    if faults:
        return CaseCheck(Status.WRONG, "; ".join(faults), *errors)
    caveats = [basis.value, not_checked(unchecked)]
    status = Status.OK if basis.can_judge and not unchecked else Status.SUSPECT
    return CaseCheck(status, "; ".join(filter(None, caveats)) or None, *errors)
