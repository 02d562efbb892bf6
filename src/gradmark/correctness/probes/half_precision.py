"""float16 and bfloat16 by the judge that `run` uses, on the usual shape and on long sums."""

from collections.abc import Iterator

from gradmark.correctness.checker.evidence import is_accurate_in_own_dtype
from gradmark.correctness.checker.ladder import Ladder
from gradmark.correctness.checker.subject import Subject
from gradmark.correctness.checker.trial import Fault, NoEvidenceError, Trial
from gradmark.model.findings import Severity
from gradmark.tensors.inputs import Inputs

_LENGTHS = (256, 1024, 4096, 16384, 65536)
MAX_CPU_S = 0.1


def trials(subject: Subject) -> Iterator[Trial]:
    meant = (subject.dtypes[0], *subject.meant_dtypes)

    def run(inputs: Inputs) -> Fault | None:
        fault = subject.judge(inputs)
        if not fault or inputs.dtype in meant:
            return fault
        if not is_accurate_in_own_dtype(subject.oracle(inputs).reference, subject.usual, 0.05):
            raise NoEvidenceError("the reference cannot cope with this dtype either")
        return fault

    if not subject.has_oracle:
        return
    for dtype in (each for each in reversed(subject.dtypes) if each.itemsize == 2):
        is_meant = dtype in meant
        severity: Severity = "error" if is_meant else "warning"
        trial = Trial("", run, severity, dtype=dtype, may_refuse=not is_meant, shrinks=False)
        yield trial
        for usual in subject.shapes[:1]:
            # Enough of the other sizes for a typical error to mean something.
            others = [size if size <= 16 else 9 if size % 2 else 16 for size in usual]
            for dim in range(len(usual)):
                shapes = [(*others[:dim], length, *others[dim + 1 :]) for length in _LENGTHS]
                yield from Ladder(trial, MAX_CPU_S).climb(shapes)
