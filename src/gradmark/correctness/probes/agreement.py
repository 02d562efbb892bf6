"""The op's own inputs: is the reference right, and does the implementation agree with it?"""

import sys
from collections.abc import Iterator

import torch

from gradmark.correctness.checker.differences import contradiction
from gradmark.correctness.checker.precision import single_precision_part
from gradmark.correctness.checker.subject import Subject
from gradmark.correctness.checker.trial import Fault, Trial
from gradmark.correctness.oracle import Mismatch
from gradmark.tensors.inputs import Inputs

SHORT_ROWS = (191, 7)  # shorter than a vector, where kernels and compilers take another path


def reference_trials(subject: Subject) -> Iterator[Trial]:
    def run(inputs: Inputs) -> Fault | None:
        fault = contradiction(subject.oracle(inputs).reference)
        if fault is None or not isinstance(fault.what, Mismatch):
            return None
        what = f"in the reference {fault.what.describe(subject.name_of)}"
        return Fault(what, inputs, fault.cotangents)

    if subject.has_oracle and subject.contract == "exact":
        cause = (
            "the reference's own backward is wrong, so it can vouch for no implementation; "
            'if that backward is chosen on purpose, register the op with gradient="surrogate"'
        )
        yield Trial("", run, cause=cause)


def trials(subject: Subject) -> Iterator[Trial]:
    def precision(inputs: Inputs) -> Fault | None:
        reference = subject.oracle(inputs).reference
        index = single_precision_part(reference)
        if index is None:
            return None
        phase = "forward" if index < len(reference.evaluation.outputs) else "backward"
        return Fault(f"{phase} ignores a change of 1e-11 in its inputs", inputs)

    def afresh(inputs: Inputs) -> Fault | None:
        if "torch._dynamo" in sys.modules:
            torch.compiler.reset()  # or a compiled op would only get its code for any shape
        return subject.judge(inputs)

    for dtype in subject.dtypes:
        if dtype == subject.dtypes[0] or dtype == torch.float32:
            yield Trial("", subject.judge, dtype=dtype)
    if subject.is_two_dimensional and torch.float32 in subject.dtypes:
        yield Trial("", afresh, shape=SHORT_ROWS, dtype=torch.float32, shrinks=False)
    if not subject.has_oracle and subject.dtypes[0] == torch.float64:
        yield Trial("", precision, cause="a hidden cast to float32")
