import numpy as np
import pytest

from gradmark.runner.run import MAX_ROUNDS, MIN_ROUNDS
from gradmark.stats.speedups import is_precise, with_speedups
from support.records import measurement


@pytest.mark.parametrize("spread", [0.003, 0.015, 0.03])
def test_speedup_intervals_cover_the_truth_despite_stopping_early(spread):
    generator, trials, covered = np.random.default_rng(0), 600, 0
    for _ in range(trials):
        base = 1e-3 * np.exp(generator.normal(0, 0.2, MAX_ROUNDS))
        fast = base / 2 * np.exp(generator.normal(0, spread, MAX_ROUNDS))
        for rounds in range(MIN_ROUNDS, MAX_ROUNDS + 1):
            pair = [measurement(base[:rounds]), measurement(fast[:rounds])]
            if is_precise(pair):
                break
        speedup = with_speedups(pair)[1].speedup
        covered += speedup.low <= 2 <= speedup.high
    assert covered / trials >= 0.94  # 95%, less one standard error
