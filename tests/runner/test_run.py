from dataclasses import replace

import numpy as np
import pytest

from gradmark.runner.run import MAX_ROUNDS
from gradmark.stats.speedups import is_settled, with_speedups
from support.records import CASE, measurement


def timed_until_settled(generator, speedup, spread, round_share):
    base = 1e-3 * np.exp(generator.normal(0, 0.2, MAX_ROUNDS))
    fast = base / speedup * np.exp(generator.normal(0, spread, MAX_ROUNDS))
    for rounds in range(1, MAX_ROUNDS + 1):
        pair = [
            measurement(base[:rounds]),
            measurement(fast[:rounds], replace(CASE, implementation="fast")),
        ]
        if is_settled(pair, rounds * round_share):
            break
    return with_speedups(pair)[1]


@pytest.mark.parametrize("round_share", [0.1, 0.3, 3])
@pytest.mark.parametrize(("speedup", "spread"), [(2, 0.003), (2, 0.015), (2, 0.03), (1, 0.03)])
def test_speedup_intervals_cover_the_truth_despite_stopping_early(speedup, spread, round_share):
    generator, trials = np.random.default_rng(0), 400
    found = [timed_until_settled(generator, speedup, spread, round_share) for _ in range(trials)]
    covered = sum(each.speedup.low <= speedup <= each.speedup.high for each in found)
    assert covered / trials >= 0.94  # 95%, less one standard error


def test_a_costly_point_stops_once_its_winner_is_known():
    generator = np.random.default_rng(0)
    assert len(timed_until_settled(generator, 5, 0.01, 3).processes) == 2
    assert len(timed_until_settled(generator, 1, 0.03, 3).processes) == 4
