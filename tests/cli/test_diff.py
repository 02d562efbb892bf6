"""`diff` and `history`, on stored runs."""

from dataclasses import replace

import pytest

from support.records import CASE, measurement, write_run

NOISY, GONE = replace(CASE, implementation="noisy"), replace(CASE, implementation="gone")


@pytest.fixture
def stored(project):
    store = project.root / "results"
    old = [measurement(peak_bytes=10**6), measurement(case=NOISY), measurement(case=GONE)]
    new = [measurement([3e-3] * 3, peak_bytes=2 * 10**6), measurement([1.2e-3] * 3, NOISY)]
    write_run(store, old, 0, commit="abc123" * 6)
    write_run(store, new, 1, commit="def456" * 6, torch="2.14.1")
    return project


def test_only_a_large_change_shows_between_unpaired_runs(stored):
    outcome = stored.gradmark("diff", "abc123", "latest", "--json")
    assert outcome.code == 1
    rows = outcome.by("implementation", "metric")
    assert (
        rows["fused", "total_s"]["verdict"] == rows["fused", "peak_bytes"]["verdict"] == "regressed"
    )
    assert rows["fused", "total_s"]["ratio"] == pytest.approx(3)
    assert rows["noisy", "total_s"]["verdict"] == "inconclusive"
    assert rows["noisy", "total_s"]["detectable"] > 0.2
    assert rows["gone", "status"]["verdict"] == "incomparable"


def test_the_table_shows_the_environments_difference(stored):
    outcome = stored.gradmark("diff", "20260102", "latest~1")
    assert outcome.code == 0
    assert "torch: 2.14.1 → 2.13.0" in outcome.out
    assert "could see" in outcome.out


@pytest.mark.parametrize(
    ("name", "words"),
    [("2026", "2 runs start with"), ("latest~2", "has 2 run"), ("x", "no run has")],
)
def test_a_name_that_picks_no_one_run(stored, name, words):
    outcome = stored.gradmark("diff", name, "latest")
    assert outcome.code == 2
    assert words in outcome.err


def test_history_keeps_machines_apart_and_marks_steps(project):
    for night in range(20):
        times = [1e-3 if night < 14 else 2e-3]
        write_run(project.root / "results", [measurement(times)], night, torch=f"2.{night // 14}")
        write_run(project.root / "results", [measurement([9e-3])], night, machine="other")
    series = project.gradmark("history", "act", "--json").by("machine")
    assert (series["box"]["steps"], series["other"]["steps"]) == ([14], [])
    assert "4.00 ms  new level; torch: 2.0 → 2.1" in project.gradmark("history", CASE.id).out


def test_runs_that_share_no_case_do_not_pass(project):
    write_run(project.root / "results", [measurement(case=GONE)], 0)
    write_run(project.root / "results", [measurement()], 1)
    outcome = project.gradmark("diff", "latest~1", "latest", "--report", "comment.md")
    assert outcome.code == 5 and "nothing was compared" in outcome.err
    assert "❌ Nothing was compared" in (project.root / "comment.md").read_text()


def test_a_sweeps_own_threshold_is_stored_with_the_run(project):
    for night, peak in enumerate((10**6, 2 * 10**6)):
        cases = (CASE, replace(NOISY, threshold=1.5))
        write_run(
            project.root / "results", [measurement(case=x, peak_bytes=peak) for x in cases], night
        )
    rows = project.gradmark("diff", "latest~1", "latest", "--json").by("implementation", "metric")
    verdicts = [rows[name, "peak_bytes"]["verdict"] for name in ("fused", "noisy")]
    assert verdicts == ["regressed", "unchanged"]


def test_figures_of_two_timing_methods_are_not_compared(project):
    store = project.root / "results"
    write_run(store, [measurement(peak_bytes=10**6), measurement(case=NOISY)], 0)
    write_run(store, [measurement([9e-3] * 3, peak_bytes=10**7)], 1, timing="2")
    outcome = project.gradmark("diff", "latest~1", "latest", "--json")
    reasons = {row["reason"] for row in outcome.json if row["implementation"] == "fused"}
    assert (outcome.code, reasons) == (5, {"another timing method"})
    assert project.gradmark("history", "act", "-i", "fused").out.count("timing method 1") == 1
