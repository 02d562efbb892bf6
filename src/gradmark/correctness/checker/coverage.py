"""What the probes cannot check of a subject, and how small an error they can find."""

from contextlib import suppress

from gradmark.correctness.caveats import MAX_POWER, caveats_of
from gradmark.correctness.checker.differences import power_of_differences
from gradmark.correctness.checker.subject import Subject
from gradmark.correctness.checker.trial import NoEvidenceError, RaisedError, in_implementation
from gradmark.correctness.fine.judge import FineJudge
from gradmark.correctness.randomness import Basis
from gradmark.correctness.reference import Reference
from gradmark.model.findings import Coverage

SEEDS = 3  # of the op's own inputs, which `agreement` tries where one is too weak


def coverage_of(subject: Subject) -> Coverage:
    try:
        power = _power(subject)
        call = subject.forward(subject.inputs())
        with in_implementation("forward"):
            own = subject.set_aside or subject.usual
            return Coverage(
                tuple(caveats_of(subject.function, call, own, subject.basis, power)), power
            )
    except (NoEvidenceError, RaisedError):
        return Coverage()  # `agreement` reports it


def _power(subject: Subject) -> float | None:
    if not subject.basis.can_judge:
        return None
    powers = []
    for seed in range(subject.seed, subject.seed + SEEDS):
        with suppress(NoEvidenceError, RaisedError):
            power = _power_on(subject, seed)
            if power is None or power <= MAX_POWER:
                return power
            powers.append(power)
    return min(powers, default=None)


def _power_on(subject: Subject, seed: int) -> float | None:
    inputs = subject.inputs(seed=seed)
    oracle = subject.oracle(inputs)
    if not subject.has_oracle:
        if subject.contract == "surrogate" or not _needs_wide_steps(subject, oracle.reference):
            return None
        return power_of_differences(oracle.reference, subject.tolerance_for(inputs))
    call = subject.forward(inputs)
    if oracle.malformed(call.results):
        return None
    with in_implementation("backward"):
        evaluation = call.finish(oracle.reference.cotangents)
    if oracle.compare(evaluation).mismatches:
        return None
    return FineJudge(subject.function, oracle, evaluation).power(MAX_POWER)


def _needs_wide_steps(subject: Subject, reference: Reference) -> bool:
    return subject.basis is Basis.OWN_FORWARD or reference.precision.itemsize <= 2
