"""Detects a pass through float32 inside a float64 computation, with no oracle."""

import torch
from torch import Tensor

from gradmark.correctness.reference import Answer, Reference, nudge_keeping_ties


def single_precision_part(reference: Reference) -> int | None:
    """The first tensor of the answer that follows a small change smoothly, but not a tiny one."""

    def answer(size: float) -> Answer | None:
        def nudge(values: Tensor) -> Tensor:
            return nudge_keeping_ties(values.float(), size, reference.seed)

        cotangents = tuple(None if each is None else nudge(each) for each in reference.cotangents)
        return reference.at(reference.wide.map_variables(nudge), cotangents)

    centre, tiny, small = answer(0), answer(1e-11), answer(1e-3)
    if centre is None or tiny is None or small is None:
        return None
    for index, values in enumerate(centre):
        change = (small[index] - values).abs() / values.abs()
        follows = (change > 1e-5) & (change < 1e-2)
        stuck = follows & (tiny[index] == values)
        enough = int(follows.sum()) >= max(0.3 * int(torch.count_nonzero(values)), 1)
        if enough and int(stuck.sum()) > 0.9 * int(follows.sum()):
            return index
    return None
