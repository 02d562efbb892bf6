"""Which implementation wins at a point. Only correct ones are timed, so only they can."""

from collections.abc import Sequence

from gradmark.vocabulary.case import Case, by_point
from gradmark.vocabulary.records import Measurement, Winner

MEMORY_MARGIN = 1.02


def winners(measurements: Sequence[Measurement]) -> dict[Case, Winner]:
    points = by_point(measurements, lambda measurement: measurement.case)
    return {point: winner for point, group in points.items() if (winner := fastest(group))}


def fastest(point: Sequence[Measurement]) -> Winner | None:
    timed = [(each, each.speedup) for each in point if each.speedup]
    if not timed:
        return None
    best, lead = max(timed, key=lambda pair: pair[1].ratio)
    rivals = (each for each, speedup in timed if each is not best and speedup.high >= lead.low)
    return Winner(best, tuple(each.case.implementation for each in rivals))


def leanest(point: Sequence[Measurement]) -> Measurement | None:
    """The one whose peak is clearly below every other's, if there is one."""
    peaks = sorted(
        ((each.peak_bytes, each) for each in point if each.speedup and each.peak_bytes is not None),
        key=lambda pair: pair[0],
    )
    is_clear = len(peaks) > 1 and peaks[0][0] * MEMORY_MARGIN < peaks[1][0]
    return peaks[0][1] if is_clear else None
