"""Other shapes: square ones, sizes around each power of two, and one that is large."""

import math
import time
from collections.abc import Iterator

import torch

from gradmark.correctness.checker.subject import Subject
from gradmark.correctness.checker.trial import Fault, Trial
from gradmark.model.shapes import Shape
from gradmark.tensors.inputs import Inputs

# A climb stops at the first size that takes this much CPU time, as the cost may be cubic.
MAX_CPU_S = 0.04
MAX_CPU_WHILE_SMALL_S = 0.25
SMALL = 2**13  # elements
MAX_ELEMENTS = 2**21


def trials(subject: Subject) -> Iterator[Trial]:
    if not subject.shapes:
        return
    usual, *examples = subject.shapes
    costs = [0.0]

    def run(inputs: Inputs) -> Fault | None:
        start = time.thread_time()
        try:
            return subject.judge(inputs)
        finally:
            costs.append(time.thread_time() - start)

    def threaded(inputs: Inputs) -> Fault | None:
        oracle, threads = subject.oracle(inputs), torch.get_num_threads()
        torch.set_num_threads(2)
        try:
            evaluation = subject.evaluate(inputs, oracle.reference.cotangents)
        finally:
            torch.set_num_threads(threads)
        return subject.compare_results(oracle, evaluation)

    def climb(shapes: list[Shape]) -> Iterator[Trial]:
        for shape in shapes:
            if math.prod(shape) > MAX_ELEMENTS:
                return
            max_cpu_s = MAX_CPU_WHILE_SMALL_S if math.prod(shape) < SMALL else MAX_CPU_S
            yield Trial("", run, shape=shape)
            if costs[-1] > max(max_cpu_s, 8 * costs[-2]):
                yield Trial("", run, shape=shape)  # such a leap may have been a compilation
            if costs[-1] > max_cpu_s:
                return
            if shape[-2:] == (257, 259):  # large enough for work to be shared out
                yield Trial("two threads", threaded, cause="a race", shape=shape, shrinks=False)

    rank = len(usual)
    for shape in [*examples, *((side,) * rank for side in (6, 4, 1))]:
        yield Trial("", run, shape=shape)
    # The op may depend on a small size, or on one being even, so those are kept.
    others = [size if size <= 16 else 3 if size % 2 else 8 for size in usual]
    sides = [1, 2, 3, *(2**power + off for power in range(2, 11) for off in (-1, 0, 1))]
    sides += [2**power + 1 for power in range(11, 17)]
    for dim in reversed(range(rank)):
        yield from climb([(*others[:dim], side, *others[dim + 1 :]) for side in sides])
    if rank and torch.float32 in subject.dtypes[1:]:  # its kernel has wider vectors
        for side in (9, 16, 17, 33, 64, 65, 129, 257):
            yield Trial("", run, shape=(*others[:-1], side), dtype=torch.float32)
    if rank > 1:
        yield from climb([(*others[:-2], side + 1, side + 3) for side in (64, 128, 256, 512, 1024)])
