"""Empty and half-precision inputs may be declined, but must not crash, hang or give nonsense."""

from collections.abc import Iterator

from gradmark.correctness.checker.evidence import is_accurate_in_own_dtype
from gradmark.correctness.checker.subject import ExtraTolerance, Subject
from gradmark.correctness.checker.trial import Fault, NoEvidenceError, Trial
from gradmark.tensors.inputs import Inputs


def trials(subject: Subject) -> Iterator[Trial]:
    def in_half_precision(inputs: Inputs) -> Fault | None:
        oracle = subject.oracle(inputs, extra=ExtraTolerance(0.25, 0.25, 0.25))
        fault = subject.compare(oracle, subject.forward(inputs))
        if fault and not is_accurate_in_own_dtype(oracle.reference, subject.usual, 0.05):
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
