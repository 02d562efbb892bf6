"""Empty and half-precision inputs may be declined, but must not crash, hang or give nonsense."""

from collections.abc import Iterator

from gradmark.correctness.checker.evidence import copes
from gradmark.correctness.checker.subject import Leniency, Subject
from gradmark.correctness.checker.trial import Fault, NoEvidenceError, Trial
from gradmark.tensors.inputs import Problem


def trials(subject: Subject) -> Iterator[Trial]:
    def in_half_precision(problem: Problem) -> Fault | None:
        oracle = subject.oracle(problem, leniency=Leniency(0.25, 0.25, 0.25))
        fault = subject.compare(oracle, subject.forward(problem))
        if fault and not copes(oracle.reference, subject.usual, 0.05):
            raise NoEvidenceError("the reference cannot cope with this dtype either")
        return fault

    for usual in subject.shapes[:1]:
        for dim in range(len(usual)):
            shape = (*usual[:dim], 0, *usual[dim + 1 :])
            cause = "it assumes that there is at least one element"
            yield Trial("", subject.judge, "note", cause, shape, may_refuse=True)
    for dtype in subject.dtypes[1:]:
        if dtype.itemsize == 2:
            cause = "half-precision data is misread, or summed without widening"
            yield Trial("", in_half_precision, "warning", cause, dtype=dtype, may_refuse=True)
