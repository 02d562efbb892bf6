"""Finds where a noisy series moves to a new level.

Each night is judged from the nights before it alone, so a step that was reported stays reported.
"""

from collections.abc import Iterable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

Series = NDArray[np.float64]

MIN_LEVEL = 4  # nights that a level needs before a step away from it can show
WINDOW_NIGHTS = 60  # nights that a level and its noise are taken from
MIN_STEP = 0.03
MIN_NOISE = 0.003
LONGEST_BURST = 5  # a move that is over within this many nights is not a step
# A step is a run of nights away from the level. For each length of run: how many nights may be
# exceptions, and how many times the noise all the others must be away.
RUNS = ((3, 0, 4.6), (14, 2, 0.8))
_LAG = 3  # noise is autocorrelated, so differences of adjacent nights would understate it
_GAP_IN_DEVIATIONS = 1.466  # 70% of the gaps between two normal values are below this
_CHUNK = 192  # nights searched at once, so that many steps cost no more than few


def detect_steps(values: Iterable[float | None]) -> list[int]:
    """The indices at which a new level starts.

    Values are positive measurements, oldest first. None, NaN and values ≤ 0 are gaps. A step is
    a move of at least 3%, up or down, that lasts for 3 values or more.

    >>> detect_steps([1.0] * 20 + [1.2] * 5)
    [20]
    """
    given = np.asarray(values if isinstance(values, np.ndarray) else list(values), dtype=float)
    present = np.flatnonzero(np.isfinite(given) & (given > 0))
    series = np.log(given[present])
    if len(series) < MIN_LEVEL + RUNS[0][0]:
        return []
    noise = _noise_before(series)
    steps: list[int] = []
    earliest = 0
    while found := _next_step(series, noise, steps[-1] if steps else 0, earliest):
        step, earliest = found
        if end := _end_of_burst(series, steps[-1] if steps else 0, step, earliest):
            series[step:end] = np.median(
                series[max(steps[-1] if steps else 0, step - WINDOW_NIGHTS) : step]
            )
            earliest = end
        else:
            steps.append(step)
            earliest = step
    return [int(present[step]) for step in steps]


def _next_step(series: Series, noise: Series, start: int, earliest: int) -> tuple[int, int] | None:
    """The first step away from the level that begins at `start`, and the night it first shows."""
    for first in range(max(start + MIN_LEVEL, earliest), len(series), _CHUNK):
        nights = np.arange(first, min(first + _CHUNK, len(series)))
        level = _quantile_before(series[start:], nights - start, 0.5)
        # Widened for a short history, whose level and noise are both uncertain.
        unit = noise[nights] * (1 + 1 / (nights - start) + (8 / nights) ** 2)
        shown = []
        for length, exceptions, factor in RUNS:
            count = min(len(nights), len(series) - length + 1 - first)
            if count <= 0:
                continue
            runs = np.sort(
                sliding_window_view(series[first:], length)[:count] - level[:count, None]
            )
            away = np.maximum(runs[:, exceptions], -runs[:, -1 - exceptions])
            size = np.abs(runs[:, length // 2])
            is_step = (away > factor * unit[:count]) & (size > MIN_STEP) & (away > MIN_STEP / 3)
            if is_step.any():
                index = int(is_step.argmax())
                shown.append((first + index + length, length, level[index]))
        if shown:
            end, length, old = min(shown)
            return _best_split(series, max(start + MIN_LEVEL, earliest), end, length, old), end
    return None


def _best_split(series: Series, lowest: int, end: int, length: int, old: float) -> int:
    """Where the new level fits the nights up to `end` better than the old."""
    new = np.median(series[end - length : end])
    first = max(lowest, end - length - 10)
    gains = np.abs(series[first:end] - old) - np.abs(series[first:end] - new)
    return first + int(np.cumsum(gains[::-1])[::-1][: end - first - 2].argmax())


def _end_of_burst(series: Series, start: int, step: int, shown: int) -> int | None:
    """The night from which the series is back at its old level, if that is soon."""
    old, new = (
        np.median(series[max(start, step - WINDOW_NIGHTS) : step]),
        np.median(series[step:shown]),
    )
    is_back = np.abs(series[step : step + LONGEST_BURST + 3] - old) < abs(new - old) / 3
    for length in range(1, len(is_back) - 2):
        if is_back[length : length + 3].all() and step + length >= shown:
            return step + length
    return None


def _noise_before(series: Series) -> Series:
    """For each night, the standard deviation of the nights before it, robust to steps."""
    gaps = np.abs(series[_LAG:] - series[:-_LAG])
    counts = np.maximum(np.arange(len(series)) - _LAG, 1)
    return (_quantile_before(gaps, counts, 0.7) / _GAP_IN_DEVIATIONS).clip(min=MIN_NOISE)


def _quantile_before(values: Series, ends: NDArray[np.int64], share: float) -> Series:
    """For each end, this quantile of the last values before it."""
    padded = np.concatenate([np.full(WINDOW_NIGHTS, np.inf), values[: ends[-1]]])
    windows = np.sort(sliding_window_view(padded, WINDOW_NIGHTS)[ends])
    ranks = np.rint((np.minimum(ends, WINDOW_NIGHTS) - 1) * share).astype(int)
    return np.take_along_axis(windows, ranks[:, None], 1).ravel()
