"""`gradmark profile`. The story in test_nightly.py profiles an alert's two revisions."""

import json
import re
import subprocess
import time
from urllib.request import ProxyHandler, build_opener

import psutil
import pytest

from support.projects import COMMAND


@pytest.fixture
def doubling(project):
    project.write(
        "ops/doubled.py",
        """
        import torch
        from gradmark import Op

        op = Op("doubled", inputs=lambda shape: (torch.randn(shape),), reference=lambda x: 2 * x)
        op.implementation("plain")(lambda x: 2 * x)
        op.implementation("wasteful")(lambda x: (x.detach().sort(), 2 * x)[1])
        op.implementation("idle")(lambda x: x)
        """,
    )
    project.write("suites/mine.toml", '[[sweep]]\nop = "doubled"\nshape = [100, 1000]')
    return project


def test_two_implementations_show_the_operator_that_differs(doubling):
    outcome = doubling.gradmark("profile", "doubled", "-i", "plain", "-i", "wasteful")
    first_row = outcome.out.partition("accounts for")[2].splitlines()[2]
    assert re.search(r"forward +0 → \d.*aten::sort", first_row), outcome.out
    traces = list((doubling.root / "results/traces").glob("*/whole.pt.trace.json"))
    assert len(traces) == 2
    names = {event["name"] for event in json.loads(traces[0].read_text())["traceEvents"]}
    assert {"forward", "backward", "aten::mul"} <= names


@pytest.mark.thorough
def test_memory_and_an_op_that_allocates_nothing(doubling):
    rows = doubling.gradmark("profile", "-i", "plain", "-i", "idle", "--json").json
    products = [row["allocated_bytes"] for row in rows if row["name"] == "aten::mul"]
    assert products == pytest.approx([400_000] * 2, rel=0.01)
    assert len({row["profile"] for row in rows}) == 2


def test_too_many_cases(doubling):
    outcome = doubling.gradmark("profile")
    assert outcome.code == 2
    assert "3 cases match" in outcome.err
    assert "is: --op doubled -i plain --shape 100x1000" in outcome.err


@pytest.mark.thorough
def test_tensorboard_serves_the_traces_on_loopback(doubling):
    command = [*COMMAND, "profile", "-i", "plain", "--serve", "--port", "0"]
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=doubling.root, text=True, **pipes) as process:
        try:
            url = next(
                m[0] for line in process.stderr if (m := re.search(r"http://127.0.0.1:\d+", line))
            )
            (server,) = [x for x in psutil.Process(process.pid).children() if x.net_connections()]
            assert {each.laddr.ip for each in server.net_connections()} == {"127.0.0.1"}
            opener, deadline, runs = build_opener(ProxyHandler({})), time.monotonic() + 90, []
            while not runs and time.monotonic() < deadline:
                time.sleep(0.2)
                runs = json.load(opener.open(f"{url}/data/plugin/pytorch_profiler/runs"))["runs"]
            assert runs == ["doubled-plain-100x1000-float32-cpu-1-thread"]
        finally:
            process.terminate()
    assert not server.is_running()
