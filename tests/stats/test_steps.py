import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradmark.history import detect_steps


def noisy(*levels, noise=0.01, seed=0):
    values = np.concatenate([np.full(nights, level, float) for level, nights in levels])
    return list(values * np.exp(np.random.default_rng(seed).normal(0, noise, len(values))))


@pytest.mark.parametrize(
    ("values", "steps"),
    [
        ([], []),
        ([1.0] * 100, []),
        ([None, math.nan, 0.0] * 9, []),
        ([1.0] * 20 + [1.2] * 3, [20]),
        ([1.0] * 20 + [1.01] * 40, []),
        (noisy((1, 40), (1.2, 30), (0.8, 30), (0.85, 30)), [40, 70, 100]),
        (noisy((1, 30), (9, 1), (1, 9), (3, 2), (1, 9), (2, 4), (1, 30)), []),
        (noisy((1, 30), (5, 1), (1, 9), (1.3, 1), (5, 1), (1.3, 20)), [40]),
        ([None, *noisy((1, 20)), math.nan, None, *noisy((2, 9))], [23]),
        (noisy((1, 500), (2, 300)), [500]),
    ],
)
def test_known_series(values, steps):
    assert detect_steps(values) == steps


def test_quiet_on_noise_and_quick_on_steps():
    assert sum(len(detect_steps(noisy((1, 200), noise=0.03, seed=n))) for n in range(50)) <= 10
    found = [detect_steps(noisy((1, 60), (1.1, 3), seed=seed)) for seed in range(50)]
    assert found.count([60]) >= 49


@given(st.lists(st.none() | st.floats() | st.sampled_from([1.0, 1.0, 2.0]), max_size=80))
def test_any_series_gives_rising_indices_of_real_values(values):
    steps = detect_steps(values)
    assert steps == sorted(set(steps))
    assert all(0 < values[step] < math.inf for step in steps)
