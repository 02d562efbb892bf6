"""`gradmark nightly`, night after night, in a real git repository."""

import shlex
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import pytest

import gradmark
from support import paced
from support.webhook import TOKEN, webhook


def creep_and_recover(project, night, hook):
    # Each step is below the threshold, but the baseline does not follow.
    outcome, _, alerts = night(3.6)
    assert (outcome.code, alerts, len(hook.messages)) == (0, [], 1), outcome.out
    outcome, _, (creep,) = night(4.5)
    assert (outcome.code, len(hook.messages)) == (1, 2)
    assert creep["good"] == project.git("rev-parse", "HEAD~2")

    # A fix closes it. This one is also a gain, and losing the gain alerts.
    outcome, _, alerts = night(1)
    assert (outcome.code, alerts) == (0, []), outcome.out
    assert f"closed {creep['id']}" in outcome.out
    assert night(3)[0].code == 1


def test_the_whole_story(project, tmp_path):
    def night(milliseconds, *arguments, **environment):
        paced.set_pace(project, milliseconds)
        commit = project.commit()
        outcome = project.gradmark("nightly", *arguments, GRADMARK_NOTIFY=hook.url, **environment)
        assert TOKEN not in outcome.out + outcome.err
        return outcome, commit, project.gradmark("alerts", "--json").json

    paced.start(project)
    with webhook() as hook:
        # The first night sets the baseline, and the second is quiet.
        for _ in range(2):
            outcome, good, alerts = night(1)
            assert (outcome.code, alerts) == (0, []), outcome.out

        # A regression is one alert, on the night it lands. The server is down.
        hook.status = 500
        summary, junit = tmp_path / "summary.md", tmp_path / "junit.xml"
        outcome, bad, (alert,) = night(3, "--junit", junit, GITHUB_STEP_SUMMARY=str(summary))
        assert outcome.code == 1
        assert (alert["metric"], alert["bad"]) == ("total_s", bad)
        assert alert["low"] < alert["ratio"] and 2 < alert["ratio"] < 3.3
        assert alert["good"] in (good, project.git("rev-parse", f"{good}~"))
        assert "could not notify" in outcome.err
        assert alert["id"] in summary.read_text()
        assert alert["id"] in (project.root / "results/report.html").read_text()
        assert ElementTree.parse(junit).find("testsuite").get("failures") == "1"
        profile = project.gradmark(*shlex.split(alert["commands"]["profile"])[1:])
        assert "(outside any operator)" in profile.out.partition("accounts for")[2].splitlines()[2]

        # It stays open. The message that failed goes out, and only once.
        hook.status = 200
        outcome, _, (same,) = night(3)
        assert (outcome.code, same["id"], len(hook.messages)) == (1, alert["id"], 1)
        assert alert["commands"]["bisect"] in hook.messages[0]

        assert project.gradmark("alerts", "accept", alert["id"][:5], "--note", "worth it").code == 0

        creep_and_recover(project, night, hook)

    stored = [path.read_bytes() for path in (project.root / "results").rglob("*") if path.is_file()]
    assert not any(TOKEN.encode() in content for content in stored)
    assert "worth it" in (project.root / "results/alerts.jsonl").read_text()
    assert project.git("status", "--porcelain") == ""


@pytest.mark.thorough
def test_faults_that_only_the_probes_see_and_cases_that_vanish(project):
    paced.start(project)
    extra = "import torch\nfrom ops.paced import op\nop.implementation('extra')(lambda x: {})"
    project.write("ops/extra.py", extra.format("2 * x"))
    project.write("ops/gone.py", extra.replace("extra", "gone").format("2 * x"))
    project.commit()
    # Two at once: one waits, and both runs are stored whole.
    with ThreadPoolExecutor() as pool:
        outcomes = list(pool.map(project.gradmark, ["nightly"] * 2))
    assert [outcome.code for outcome in outcomes] == [0, 0]
    assert sum("waiting for another nightly" in outcome.err for outcome in outcomes) == 1
    assert gradmark.load(project.root / "results").status.tolist() == ["ok"] * 6

    project.write("ops/extra.py", extra.format("2 * x.clamp(max=9)"))
    (project.root / "ops/gone.py").unlink()
    culprit = project.commit()
    outcome = project.gradmark("nightly", "--json")
    assert outcome.code == 3
    statuses = {name: row["status"] for name, row in outcome.by("implementation").items()}
    assert statuses == {"extra": "wrong", "gone": "skipped"}
    _, *bisect = shlex.split(project.gradmark("alerts", "--json").json[0]["commands"]["bisect"])
    assert culprit in project.gradmark(*bisect).out


@pytest.mark.thorough
def test_without_git_history_judges_and_an_empty_night_fails(project):
    paced.start(project)
    (project.root / ".git").rename(project.root.parent / "elsewhere")
    assert project.gradmark("nightly").code == 0
    paced.set_pace(project, 10)
    outcome = project.gradmark("nightly", "--json")
    assert (outcome.code, outcome.json[0]["is_paired"]) == (1, False)
    project.write("suites/mine.toml", '[[sweep]]\nop = "paced"\nshape = [4, 5]\ndtype = "fp16"')
    assert project.gradmark("nightly").code == 5
