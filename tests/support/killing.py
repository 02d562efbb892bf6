"""Kills a run at a chosen moment, and holds what is left against what was promised."""

import time

import psutil

import gradmark
from support.projects import wait_until

OPS = """
import signal, torch
from gradmark import Op

signal.signal(signal.SIGTERM, signal.SIG_IGN)
op = Op("double", inputs=lambda shape: (torch.randn(shape),), reference=lambda x: 2 * x)
op.implementation("product")(lambda x: 2 * x)
op.implementation("sum")(lambda x: x + x)
"""
POINTS = 4


def prepare(project):
    project.write("ops/double.py", OPS)
    shapes = [[size, 5] for size in range(1, POINTS + 1)]
    project.write("suites/mine.toml", f'[[sweep]]\nop = "double"\nshape = {shapes}')


def processes_in(project):
    found = psutil.process_iter(["cwd", "status"])
    return [x for x in found if x.info["cwd"] == str(project.root) and x.info["status"] != "zombie"]


def journalled(project):
    return sum(
        path.read_bytes().count(b"\n") for path in project.root.glob("results/*/journal.jsonl")
    )


def stored(project):
    store = project.root / "results"
    store.mkdir(exist_ok=True)
    return gradmark.load(store).assign(key=lambda x: x.implementation + x["shape"].astype(str))


def interrupt(project, number, moment):
    """Returns the command's exit code and stderr, and the seconds that it took to stop."""
    running = project.start("run")
    moment()
    running.send_signal(number)
    start = time.monotonic()
    _, err = running.communicate(timeout=60)
    seconds = time.monotonic() - start
    wait_until(lambda: not processes_in(project), 30)
    assert "Traceback" not in err
    return running.returncode, err, seconds


def assert_resumes(project):
    before = stored(project)
    assert project.gradmark("run", "--resume").code == 0
    after = stored(project)
    assert (len(after), after.key.nunique(), after.run_id.nunique()) == (2 * POINTS, 2 * POINTS, 1)
    assert after.status.eq("ok").all()
    whole = len(before) // 2 * 2  # half a group is measured again
    assert after[:whole].equals(before[:whole])
    (folder,) = project.root.glob("results/*/run.json")
    assert sorted(x.name for x in folder.parent.glob("[!.]*")) == [
        "measurements.parquet",
        "run.json",
    ]
    return whole
