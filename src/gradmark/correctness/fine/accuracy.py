"""The typical error beside the reference's own in that dtype, which shows a narrow accumulator."""

from collections.abc import Iterable

from gradmark.correctness.fine.sample import Flaw, Sample

MIN_ELEMENTS = 8
_MEDIAN_OF_NORMAL = 0.67  # the median magnitude of normal values, over their root mean square


def too_inaccurate(first: Sample, others: Iterable[Sample]) -> Flaw | None:
    if first.precision.itemsize > 2 or len(first.nonzero) < MIN_ELEMENTS:
        return None
    share = _typical_share(first)
    own, sensitivity = (first.quantile(x, 0.5) for x in (first.own_error, first.sensitivity))
    absolute = max(5 * own, sensitivity, first.declared, first.underflow / 16)
    allowed = max(2 * first.epsilon, absolute / _typical_size(first))
    if share <= allowed or any(_typical_share(other) <= 0.6 * allowed for other in others):
        return None
    beside = (
        f", {first.quantile(first.error, 0.5) / own:.2g} times the reference's own" if own else ""
    )
    return Flaw(
        f"has a typical error of {share:.1%}{beside}",
        "a long sum that is kept in half precision, or else a coarse approximation",
        first.error.abs() > allowed * _typical_size(first),
    )


def _typical_size(sample: Sample) -> float:
    squares = sample.expected[sample.nonzero].square()
    return _MEDIAN_OF_NORMAL * float(squares.mean().sqrt()) or 1.0


def _typical_share(sample: Sample) -> float:
    return sample.quantile(sample.error, 0.5) / _typical_size(sample)
