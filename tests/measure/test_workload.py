"""What a timed call is given, and what is counted."""

import time
from dataclasses import replace

import pytest
import torch
from torch import nn

from gallery.parts import function
from gradmark.measure.devices.cpu import Cpu
from gradmark.measure.workload import Workload
from gradmark.model.records import Variation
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
    assert all(2.5 < abs(each) <= 3 for each in values) and len(values) > 5
    sizes = [abs(each) for each in cotangents]
    assert max(sizes) < 1.5 * min(sizes)


def test_fresh_data_is_made_outside_the_clock_and_the_count(monkeypatch):
    work, fresh = workload(torch.relu_, torch.randn(250_000), mutates=[0]), Inputs.fresh
    assert Cpu().count_memory(work.prepare).peak_bytes == pytest.approx(10**6, rel=0.05)
    now = [0]

    def slow_copy(*arguments):
        now[0] += 10**15
        return fresh(*arguments)

    monkeypatch.setattr(Inputs, "fresh", slow_copy)
    monkeypatch.setattr(
        "gradmark.measure.host_clock.perf_counter_ns", lambda: now[0] + time.perf_counter_ns()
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


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_values_change_and_keep_their_signs_zeros_ties_and_size(dtype):
    given, calls = torch.randn(500).relu().repeat(2).to(dtype), []
    work = workload(lambda x: (calls.append(x.detach().clone()), x * x)[1], given)
    for _ in range(300):
        work.iterate(work.prepare())
    assert sum(map(torch.equal, calls, calls[1:])) == 0
    for each in calls[1:]:
        torch.testing.assert_close(each, given, rtol=0.02, atol=0)
        assert torch.equal(each[:500], each[500:])


def on_the_simplex(p):
    assert abs(p.sum() - 1) < 1e-4
    return p * p


def test_an_op_that_refuses_rescaled_values_gets_redrawn_ones_or_else_its_own():
    def draw(seed):
        logits = torch.randn(5, generator=torch.Generator().manual_seed(seed))
        return inputs_from([logits.softmax(0)], {}, Declared())

    def variation(redraw):
        return Workload(on_the_simplex, draw(0), 0, Cpu(), redraw=redraw).choose_variation()

    assert variation(draw) is Variation.REDRAWN
    assert variation(lambda seed: draw(0)) is Variation.FIXED
