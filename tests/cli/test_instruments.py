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
