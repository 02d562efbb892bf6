"""Other shapes: square ones, sizes around and between blocks, other ranks, and the suites' own."""

import math
import time
from collections.abc import Iterator
from functools import partial

import torch

from gradmark.correctness.checker.ladder import MAX_ELEMENTS, Ladder
from gradmark.correctness.checker.subject import NO_EXTRA_TOLERANCE, ExtraTolerance, Subject
from gradmark.correctness.checker.trial import Fault, NoEvidenceError, Trial
from gradmark.correctness.probes.layouts import judge_in_layouts, transposed
from gradmark.model.dtypes import dtype_name
from gradmark.model.shapes import shape_text
from gradmark.tensors.inputs import Inputs

MAX_CPU_S = 0.04  # a climb stops at the first size that takes this long
SWEPT_CPU_S = 10.0  # for all of the suites' sizes together
_ROUNDING = ExtraTolerance(0, 1e-5, 1e-5)  # the subject raises these to its dtype's
_SIDES = sorted(
    {
        *(2**power + off for power in range(1, 11) for off in (-1, 0, 1)),
        *(3 * 2**power for power in range(1, 11)),
        *(10, 40, 80, 100, 320, 1000),
        *(2**power + 1 for power in range(11, 17)),
    }
)
# No two sizes are equal, so that a reference takes none of them by accident.
_OTHER_RANKS = ((23,), (3, 5, 7), (1, 5, 7), (5, 1, 7), (2, 3, 5, 7))


def trials(subject: Subject) -> Iterator[Trial]:
    if not subject.shapes:
        return

    def judge(inputs: Inputs) -> Fault | None:
        """Over so few elements, a softmax may saturate and a norm's gradient is next to zero."""
        is_degenerate = inputs.dtype.itemsize == 2 and min(inputs.shape or (1,)) <= 3
        return subject.judge(inputs, extra=_ROUNDING if is_degenerate else NO_EXTRA_TOLERANCE)

    def threaded(inputs: Inputs) -> Fault | None:
        oracle, threads = subject.oracle(inputs), torch.get_num_threads()
        torch.set_num_threads(2)
        try:
            evaluation = subject.evaluate(inputs, oracle.reference.cotangents)
        finally:
            torch.set_num_threads(threads)
        return subject.compare_results(oracle, evaluation)

    usual, *examples = subject.shapes
    rank, ladder = len(usual), Ladder(Trial("", judge), MAX_CPU_S)
    with_ones = ((*usual[:dim], 1, *usual[dim + 1 :]) for dim in range(rank))
    for shape in dict.fromkeys([*examples, *((side,) * rank for side in (6, 4, 1)), *with_ones]):
        yield Trial("", judge, shape=shape)
    # The op may depend on a small size, or on one being even, so those are kept.
    others = [size if size <= 16 else 3 if size % 2 else 8 for size in usual]
    for dim in reversed(range(rank)):
        yield from ladder.climb((*others[:dim], side, *others[dim + 1 :]) for side in _SIDES)
    if rank and torch.float32 in subject.dtypes[1:]:  # its kernel has wider vectors
        for side in (9, 16, 17, 33, 64, 65, 129, 257):
            yield Trial("", subject.judge, shape=(*others[:-1], side), dtype=torch.float32)
    squares = [(*others[:-2], side + 1, side + 3) for side in (64, 128, 256, 512, 1024)]
    for trial in ladder.climb(squares if rank > 1 else ()):
        yield trial
        if trial.shape == squares[2]:  # large enough for work to be shared out
            yield Trial("two threads", threaded, cause="a race", shape=trial.shape, shrinks=False)
    yield from _other_ranks(subject)
    yield from _swept(subject)


def _other_ranks(subject: Subject) -> Iterator[Trial]:
    """An op for matrices may raise on these, but must not be silently wrong."""

    def run(inputs: Inputs) -> Fault | None:
        oracle, call = subject.oracle(inputs), subject.forward(inputs)
        if oracle.malformed(call.results):
            raise NoEvidenceError("the two read the shape differently")
        return subject.compare(oracle, call)

    cause = "it takes a fixed dimension for the last, or a leading one for all of them"
    for shape in _OTHER_RANKS if subject.is_of_any_rank else ():
        yield Trial("", run, "warning", cause, shape, may_refuse=True, shrinks=False)


def _swept(subject: Subject) -> Iterator[Trial]:
    def in_other_layout(inputs: Inputs) -> Fault | None:
        return judge_in_layouts(subject, [transposed], inputs)

    def left_out(text: str, inputs: Inputs) -> Fault:
        return Fault(text, inputs, cause="they take too long; `gradmark run` checks each of them")

    start = time.thread_time()
    sizes = [
        x for x in sorted(subject.swept, key=lambda x: math.prod(x[0])) if x[1] in subject.dtypes
    ]
    for shape, dtype in sizes:
        # A size that is meant for a card could keep the reference busy on a CPU for minutes.
        is_too_large = subject.usual.inputs.device.type != "cpu" and math.prod(shape) > MAX_ELEMENTS
        if is_too_large or time.thread_time() - start > SWEPT_CPU_S:
            text = (
                f"the suites' sizes from {shape_text(shape)} {dtype_name(dtype)} up were left out"
            )
            yield Trial("", partial(left_out, text), "note", shrinks=False, is_caveat=True)
            return
        trial = partial(Trial, shape=shape, dtype=dtype, shrinks=False, is_large=True)
        yield trial("", subject.judge)
        if shape == sizes[-1][0]:
            yield trial("transposed inputs", in_other_layout)
