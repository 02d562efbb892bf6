"""Threads, allocators and the roofline, as a real run records them."""

import ctypes.util
import os

import pytest

import gradmark

OPS = """
import math
import numpy
import torch
from threadpoolctl import threadpool_info
from gradmark import Op

def inputs(shape):
    return (torch.randn(shape),)

blas = Op("blas", inputs=inputs, reference=torch.sin)

@blas.implementation("counts")
def counts(x):
    pools = {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}
    assert pools == {torch.get_num_threads()}, pools
    return x.sin()

Op("relu", inputs=inputs, reference=torch.relu).implementation("torch")(lambda x: x.relu())
Op("product", inputs=lambda shape: 2 * inputs(shape), reference=torch.mm).implementation("torch")(
    lambda a, b: a @ b
)
Op(
    "boastful",
    inputs=inputs,
    reference=torch.sin,
    flops=lambda shape: 10 * math.prod(shape),
    bytes=lambda shape, dtype: 10**10 * dtype.itemsize,
).implementation("torch")(lambda x: x.sin())
"""


def run(project, *sweeps, **environment):
    project.write("ops/plain.py", OPS)
    project.write("suites/mine.toml", "\n".join(f"[[sweep]]\n{each}" for each in sweeps))
    return project.gradmark("run", "--json", **environment)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
def test_threads_reach_blas(project):
    project.prefix = []
    rows = run(project, 'op = "blas"\nshape = [4]\nthreads = [1, 2]').json
    assert [(row["status"], row["reason"]) for row in rows] == [("ok", None)] * 2


LOGGING_OPS = """
import os, time, torch
from gradmark import Op

op = Op("logged", inputs=lambda shape: (torch.randn(shape),), reference=torch.sin)

def logged(x):
    start, is_pinned = time.monotonic(), len(os.sched_getaffinity(0)) == 1
    time.sleep(0.002 if is_pinned else 0.5)
    with open("calls", "a") as log:
        print(os.getpid(), int(is_pinned), start, time.monotonic(), file=log)
    return x.sin()

def crashing(x):
    return x.sin() if len(os.sched_getaffinity(0)) == 1 else os.abort()

for name in ("first", "second", "crashing", "last"):  # the first also measures the ceilings
    op.implementation(name)(crashing if name == "crashing" else logged)
"""


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
def test_memory_is_counted_on_spare_cpus_and_never_beside_a_timed_call(project):
    project.prefix = []
    project.write("ops/logged.py", LOGGING_OPS)
    rows = {row["implementation"]: row for row in run(project, 'op = "logged"\nshape = [4]').json}
    assert "while its memory was counted" in rows.pop("crashing")["reason"]
    assert all(row["peak_bytes"] and row["total_s"] for row in rows.values())
    calls = [list(map(float, line.split())) for line in (project.root / "calls").open()]
    counts = {pid: end for pid, is_pinned, _, end in calls if not is_pinned}
    timed = [start for pid, _, start, _ in calls if pid not in {*counts, calls[0][0]}]
    assert len(counts) == 2 and max(counts.values()) < min(timed)


EXCLUSIVE_OPS = """
import os, time, torch
from gradmark import Op

os.mkdir("building")
time.sleep(0.3)
os.rmdir("building")
op = Op("built", inputs=lambda shape: (torch.randn(shape),), reference=torch.sin)
op.implementation("first")(lambda x: x.sin())
op.implementation("second")(lambda x: x.sin())
"""


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
def test_a_file_that_cannot_be_imported_twice_at_once_is_not_blamed(project):
    project.prefix = []
    project.write("ops/built.py", EXCLUSIVE_OPS)
    rows = run(project, 'op = "built"\nshape = [4]').json
    assert [(row["status"], row["reason"]) for row in rows] == [("ok", None)] * 2


DYING_OPS = """
import os, torch
from gradmark import Op
from gradmark.workers.child import handlers

handlers.measure_bandwidth = lambda *arguments: os.abort()
Op("sine", inputs=lambda shape: (torch.randn(shape),), reference=torch.sin).implementation("it")(
    lambda x: x.sin()
)
"""


def test_a_death_while_a_ceiling_is_measured_costs_only_the_efficiency(project):
    project.write("ops/dying.py", DYING_OPS)
    (row,) = run(project, 'op = "sine"\nshape = [4]').json
    assert row["status"] == "ok" and row["peak_bytes"] and row["efficiency"] is None


@pytest.mark.parametrize("name", ["jemalloc", "tcmalloc_minimal"])
def test_a_preloaded_allocator_is_recorded_and_gives_no_false_count(project, name):
    if not (library := ctypes.util.find_library(name)):
        pytest.skip(f"needs lib{name}")
    (row,) = run(project, 'op = "relu"\nshape = [4]', LD_PRELOAD=library).json
    assert row["status"] == "ok" and row["total_s"] and row["peak_bytes"] is None
    assert name in row["reason"]
    assert f'"allocator": "{name}"' in next(project.root.glob("results/*/run.json")).read_text()


def test_the_roofline(project):
    sweeps = [f'op = "{op}"\nshape = [256, 256]' for op in ("relu", "product", "boastful")]
    rows = run(project, *sweeps).by("op")
    relu, product, boastful = rows["relu"], rows["product"], rows["boastful"]
    assert relu["bytes_per_s"] * relu["total_s"] == pytest.approx(4 * 4 * 256**2)
    assert (relu["flops_per_s"], relu["limit"]) == (None, "memory")
    assert relu["efficiency"] == pytest.approx(relu["bytes_per_s"] / relu["ceiling_bytes_per_s"])
    assert product["flops_per_s"] * product["total_s"] == pytest.approx(3 * 2 * 256**3)
    assert product["limit"] == "compute" and product["ceiling_flops_per_s"] > 0
    assert (boastful["flops"], boastful["traffic_bytes"]) == (10 * 256**2, 4 * 10**10)
    assert "times as fast as this machine's memory allows" in boastful["reason"]
    stored = gradmark.load(project.root / "results").set_index("op")
    assert stored.efficiency.to_dict() == {op: row["efficiency"] for op, row in rows.items()}
