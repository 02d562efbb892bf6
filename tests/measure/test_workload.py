"""What a timed call is given, and what is counted."""

import time
from dataclasses import replace

import pytest
import torch
from torch import nn

from gallery.parts import function
from gradmark.measure.devices.cpu import Cpu
from gradmark.measure.workload import Workload
from gradmark.tensors.inputs import Inputs
from gradmark.tensors.making import Declared, inputs_from


def workload(function, *arguments, mutates=(), **changes):
    inputs = inputs_from(arguments, {}, Declared(mutates=mutates))
    return Workload(function, replace(inputs, **changes), 0, Cpu())


@pytest.mark.parametrize("mutates", [(0, "grad_output"), ()], ids=["declared", "seen"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_each_call_gets_fresh_data(mutates, dtype):
    values, cotangents = set(), set()

    def forward(ctx, x):
        values.add(x.sum().item())
        ctx.mark_dirty(x)
        return x.mul_(2)

    def backward(ctx, g):
        cotangents.add(g.sum().item())
        return g.mul_(2)

    doubling = function(forward=forward, backward=backward)
    work = workload(doubling, torch.ones(3, dtype=dtype), mutates=mutates)
    work.warm_up(False)
    work.take_turn()
    Cpu().count_memory(work.prepare)
    assert values == {3} and len(cotangents) == 1


def test_fresh_data_is_made_outside_the_clock_and_the_count(monkeypatch):
    work, fresh = workload(torch.relu_, torch.randn(250_000), mutates=[0]), Inputs.fresh
    assert Cpu().count_memory(work.prepare).peak_bytes == pytest.approx(10**6, rel=0.05)
    now = [0]

    def slow_copy(*arguments):
        now[0] += 10**15
        return fresh(*arguments)

    monkeypatch.setattr(Inputs, "fresh", slow_copy)
    monkeypatch.setattr(
        "gradmark.measure.clocks.host.perf_counter_ns", lambda: now[0] + time.perf_counter_ns()
    )
    assert max(work.take_turn().samples_ns("total")) < 10**15 <= now[0]


def test_a_modules_gradients_are_computed_and_counted():
    work = workload(lambda x, layer: {"y": [layer(x)]}, torch.randn(1, 500), nn.Linear(500, 500))
    assert Cpu().count_memory(work.prepare).peak_bytes == pytest.approx(10**6, rel=0.05)


def test_inference_builds_no_graph_and_autocast_covers_forward_alone():
    seen = set()

    def watched(x, layer):
        y = layer(x)
        seen.add((y.requires_grad, y.dtype))
        return y

    given = torch.randn(2, 3), nn.Linear(3, 3)
    turn = workload(watched, *given, is_inference=True, autocast=torch.bfloat16).take_turn()
    assert seen == {(False, torch.bfloat16)} and not any(turn.backward_ns)
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
