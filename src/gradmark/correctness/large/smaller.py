"""What can be said of a case whose full check does not fit in memory."""

from collections.abc import Callable, Iterator

from gradmark.correctness.large.screen import Doubt
from gradmark.model.findings import CaseCheck
from gradmark.model.records import Status
from gradmark.model.shapes import Shape, shape_text
from gradmark.tensors.observations import Observation

_MAX_ELEMENTS = 2**21  # in the arguments and results of the smaller case


def check_smaller(
    check_at: Callable[[Shape], CaseCheck],
    shape: Shape,
    elements: int,
    seen: Observation,
    doubt: Doubt | None,
) -> CaseCheck:
    """`doubt` is the screen's. Without one, not even the reference's results could be had."""
    if doubt and doubt.is_certain:
        return CaseCheck(Status.WRONG, str(doubt))
    if doubt:
        limit = f"{doubt}, and the check that tells rounding from a fault does not fit in memory"
    else:
        tensors = (*seen.evaluation.outputs, *seen.evaluation.gradients)
        is_finite = all(x is None or bool(x.isfinite().all()) for x in tensors)
        limit = (
            "the float64 reference does not fit in memory, so the results at this size were not "
            f"compared with it ({'all' if is_finite else 'not all'} are finite)"
        )
    for smaller in _smaller_shapes(shape, elements / _MAX_ELEMENTS):
        try:
            check = check_at(smaller)
        except Exception:  # the op need not take every shape
            continue
        if check.status is Status.WRONG:
            return CaseCheck(Status.WRONG, f"at {shape_text(smaller)}, {check.reason}")
        if check.status.is_correct:
            return CaseCheck(Status.SUSPECT, f"{limit}; it agrees at {shape_text(smaller)}")
    return CaseCheck(Status.SUSPECT, limit)


def _smaller_shapes(shape: Shape, excess: float) -> Iterator[Shape]:
    """First with fewer rows, since long rows are where sums go wrong. Then with all sizes cut."""
    for keeps_last in (True, False) if len(shape) > 1 else (False,):
        sizes, left = list(shape), max(excess, 2)
        cut = range(len(sizes) - keeps_last)
        while left > 1 and cut and sizes[longest := max(cut, key=sizes.__getitem__)] > 8:
            sizes[longest] //= 2
            left /= 2
        if left <= 1:
            yield tuple(sizes)
