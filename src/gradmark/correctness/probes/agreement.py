"""The op's own inputs: is the reference right, and does the implementation agree with it?"""

import sys
from collections.abc import Iterator

import torch

from gradmark.correctness.checker.differences import contradiction
from gradmark.correctness.checker.precision import single_precision_part
from gradmark.correctness.checker.subject import Subject
from gradmark.correctness.checker.trial import Fault, Trial
from gradmark.correctness.oracle import Mismatch
from gradmark.correctness.randomness import Basis, draws_of
from gradmark.tensors.inputs import Inputs
from gradmark.tensors.leaves import coarsest

SHORT_ROWS = (191, 7)  # shorter than a vector, where kernels and compilers take another path


def reference_trials(subject: Subject) -> Iterator[Trial]:
    def run(inputs: Inputs) -> Fault | None:
        reference = subject.oracle(inputs).reference
        fault = contradiction(reference)
        if fault is None or not isinstance(fault.what, Mismatch):
            return None
        # torch.normal, say, draws a sample that has no gradient by definition.
        gradients = reference.answer[len(reference.evaluation.outputs) :]
        is_zero = not gradients[inputs.differentiated.index(fault.what.position)].any()
        if is_zero and draws_of(reference.function, reference.wide):
            return None
        return Fault(f"in the reference {fault.what}", inputs, fault.cotangents)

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
        # A result that is returned in a narrower dtype hides nothing.
        is_narrowed = coarsest(x.dtype for x in reference.evaluation.outputs) != torch.float64
        if index is None or is_narrowed:
            return None
        phase = "forward" if index < len(reference.evaluation.outputs) else "backward"
        return Fault(f"{phase} ignores a change of 1e-11 in its inputs", inputs)

    def if_mixed(inputs: Inputs) -> Fault | None:
        """A kernel that takes two dtypes at once has paths that no single dtype reaches."""
        return subject.judge(inputs) if inputs.is_mixed and inputs.cast_to is None else None

    def afresh(inputs: Inputs) -> Fault | None:
        if "torch._dynamo" in sys.modules:
            torch.compiler.reset()  # or a compiled op would only get its code for any shape
        return subject.judge(inputs)

    for dtype in subject.dtypes:
        # Without shapes, the inputs are a caller's, and so is this dtype.
        if dtype in (subject.dtypes[0], torch.float32) or not subject.shapes:
            yield Trial("", subject.judge, dtype=dtype)
        else:
            yield Trial("mixed dtypes", if_mixed, dtype=dtype, may_refuse=True)
    if subject.is_two_dimensional and torch.float32 in subject.dtypes:
        yield Trial("", afresh, shape=SHORT_ROWS, dtype=torch.float32, shrinks=False)
    is_self_checked = not subject.has_oracle and subject.basis is Basis.REFERENCE
    if is_self_checked and subject.usual.inputs.coarsest_dtype == torch.float64:
        yield Trial("", precision, cause="a hidden cast to float32")
