"""`gradmark prune`, on half a year of made-up nights."""

import os
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from gradmark.model.alerts import Baseline, Scope
from gradmark.stats.steps import detect_steps
from gradmark.store.alert_log import AlertLog
from gradmark.store.runs import stored_runs
from gradmark.store.series import read_series
from support.records import CASE, measurement, write_run

NIGHTS = 180


def steps_in(store):
    (series,) = read_series(stored_runs(store, pytest.fail), pytest.fail)
    return [series.runs[step].run_id for step in detect_steps(series.values["total_s"])]


def test_old_runs_are_thinned_and_what_is_needed_stays(project):
    store, noise = project.root / "results", np.random.default_rng(0).normal(0, 0.01, NIGHTS)
    first = (datetime.now(UTC) - datetime(2026, 1, 1, tzinfo=UTC) - timedelta(days=NIGHTS)).days
    folders = [
        write_run(
            store,
            [measurement([1e-3 * (1.06 if night >= 40 else 1) * np.exp(x)] * 3)],
            first + night,
            commit=f"{night:040}",
        )
        for night, x in enumerate(noise)
    ]
    baseline = Baseline(f"{80:040}", folders[87].name, folders[94].name)
    AlertLog(store, pytest.fail).set_baseline(baseline, [Scope(CASE.id, "box", "")], "first")
    old = [
        project.write(name, "x")
        for name in (
            "results/traces/a/whole.pt.trace.json",
            "../cache/extensions/a-1.so",
            "__pycache__/numba-1/a.nbi",
        )
    ]
    new = [
        project.write(name, "x")
        for name in (
            "results/traces/b/whole.pt.trace.json",
            "../cache/extensions/b-1.so",
            "results/notes.txt",
        )
    ]
    for path in (*old, new[-1]):
        os.utime(path, (0, 0))
    steps, cache = steps_in(store), {"GRADMARK_CACHE": str(project.root / "../cache")}

    listed = project.gradmark("prune", "--dry-run", "--json", **cache).json
    assert all(each.exists() for each in (*folders, *old))
    assert project.gradmark("prune", "--json", **cache).json == listed
    kept = [night for night, folder in enumerate(folders) if folder.exists()]
    assert {0, 80, 87, 94, *range(NIGHTS - 59, NIGHTS)} <= {*kept} and len(kept) < 130
    assert max(np.diff(kept)) <= 7 and steps_in(store) == steps != []
    assert [each.exists() for each in (*old, *new)] == [False] * 3 + [True] * 3
    assert "Removed 0 runs" in project.gradmark("prune", **cache).out
