"""Finds where a noisy series moves to a new level.

Each night is judged from the nights before it alone, so a step that was reported stays reported.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

Series = NDArray[np.float64]

MIN_LEVEL = 4  # nights that a level needs before a step away from it can show
WINDOW_NIGHTS = 60  # nights that a level and its noise are taken from
MIN_STEP = 0.03
MIN_DEVIATIONS = 1.2  # the least size of a step, in times the noise
MIN_NOISE = 0.003
LONGEST_BURST = 5  # a move that is over within this many nights is not a step


class Rule(NamedTuple):
    """A step is a run of nights away from the level."""

    length: int
    exceptions: int  # nights of the run that need not be away
    deviations: float  # times the noise, by which all the others must be
    least: float  # its size, in a noisy series. Noise wanders by less, and a brief burst too
    must_be_new: bool = False  # it must be further away than the level's own spikes were


RULES = (Rule(3, 0, 5.5, 0.07, must_be_new=True), Rule(6, 0, 3.0, 0.038), Rule(14, 2, 0.5, 0.04))
_LAG = 3  # noise is autocorrelated, so differences of adjacent nights would understate it
_GAP_IN_DEVIATIONS = 1.466  # 70% of the gaps between two normal values are below this
_CHUNK = 192  # nights searched at once, so that many steps cost no more than few


def detect_steps(values: Iterable[float | None]) -> list[int]:
    """The indices at which a new level starts.

    Values are positive measurements, oldest first. None, NaN and values ≤ 0 are gaps. A step is
    a move of at least 3%, up or down, that lasts for 3 values or more. The noisier the series,
    the larger and the longer it must be.

    >>> detect_steps([1.0] * 20 + [1.2] * 5)
    [20]
    """
    given = np.asarray(values if isinstance(values, np.ndarray) else list(values), dtype=float)
    present = np.flatnonzero(np.isfinite(given) & (given > 0))
    series = np.log(given[present])
    if len(series) < MIN_LEVEL + RULES[0].length:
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
        windows = _windows_before(series[start:], nights - start)
        level = _trimmed_mean(windows, np.minimum(nights - start, WINDOW_NIGHTS))
        # Widened for a short history, whose level and noise are both uncertain.
        unit = noise[nights] * (1 + 1 / (nights - start) + (8 / nights) ** 2)
        shown = []
        for length, exceptions, deviations, least, must_be_new in RULES:
            count = min(len(nights), len(series) - length + 1 - first)
            if count <= 0:
                continue
            runs = np.sort(
                sliding_window_view(series[first:], length)[:count] - level[:count, None]
            )
            up, down = runs[:, exceptions], -runs[:, -1 - exceptions]
            is_away = np.maximum(up, down) > np.maximum(deviations * unit[:count], MIN_STEP / 3)
            if not is_away.any():
                continue
            size = np.abs(_trimmed_mean(runs, np.full(count, length)))
            needed = (MIN_STEP + 8 * (noise[nights[:count]] - MIN_NOISE)).clip(max=least)
            is_step = is_away & (size > np.maximum(needed, MIN_DEVIATIONS * unit[:count]))
            if must_be_new:
                low, high = (_quantile(windows, nights - start, x) - level for x in (0.04, 0.96))
                is_step &= (up > 1.5 * high[:count].clip(min=0)) | (
                    down > -1.5 * low[:count].clip(max=0)
                )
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
    return (_quantile(_windows_before(gaps, counts), counts, 0.7) / _GAP_IN_DEVIATIONS).clip(
        min=MIN_NOISE
    )


def _windows_before(values: Series, ends: NDArray[np.int64]) -> Series:
    """For each end, the last values before it, sorted. Infinities fill up a short window."""
    padded = np.concatenate([np.full(WINDOW_NIGHTS, np.inf), values[: ends[-1]]])
    return np.sort(sliding_window_view(padded, WINDOW_NIGHTS)[ends])


def _quantile(windows: Series, counts: NDArray[np.int64], share: float) -> Series:
    ranks = np.rint((np.minimum(counts, WINDOW_NIGHTS) - 1) * share).astype(int)
    return np.take_along_axis(windows, ranks[:, None], 1).ravel()


def _trimmed_mean(windows: Series, counts: NDArray[np.int64]) -> Series:
    """Of the middle three fifths of each sorted window's first values. Steadier than a median."""
    ranks, cut = np.arange(windows.shape[1]), np.maximum(counts // 5, counts > 3)[:, None]
    is_kept = (ranks >= cut) & (ranks < counts[:, None] - cut)
    means: Series = windows.mean(1, where=is_kept)
    return means
