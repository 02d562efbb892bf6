"""The check of a large case: in chunks, from results that a point's implementations share."""

from dataclasses import replace

import pytest
import torch

from gallery.faulty import FAULTY
from gallery.half import HALF
from gallery.kernels import KERNELS
from gallery.parts import custom, exhibit
from gallery.scoring import check_one_case
from gradmark.correctness import case_judge
from gradmark.model.case import Case
from gradmark.tensors.calls import call_forward
from gradmark.tensors.making import inputs_for
from gradmark.tensors.observations import cotangents_for, observe


def judged(op, name, shape, dtype="float32", memory_limit=10**10, folder=None):
    case, declared = Case(op.name, name, shape, dtype), op.implementations[name]

    def inputs_at(shape):
        return inputs_for(op, replace(case, shape=shape), 0)

    inputs = inputs_at(shape)
    judge = case_judge.CaseJudge(
        declared.function,
        op.reference,
        op.gradient,
        declared,
        inputs,
        0,
        inputs_at,
        memory_limit,
        folder,
    )
    judge.prepare()
    call = call_forward(declared.function, inputs)
    return judge.judge(observe(call, cotangents_for(call, 0), watches=True))


def outcome(check, *arguments):
    try:
        return check(*arguments).status
    except Exception as error:
        return type(error)


EXHIBITS = [
    *(
        (each.op, "it", "float32")
        for each in FAULTY.values()
        if each.is_repeatable and not each.needs_compile
    ),
    *(
        (op, name, "bfloat16")
        for op in (*KERNELS.values(), *HALF.values())
        for name in op.implementations
    ),
]


def test_the_screen_changes_no_verdict(monkeypatch):
    monkeypatch.setattr(case_judge, "LARGE", 1)
    found = {
        (op.name, name): [
            outcome(check, op, name, (64, 256), dtype) for check in (judged, check_one_case)
        ]
        for op, name, dtype in EXHIBITS
    }
    assert {key: pair for key, pair in found.items() if pair[0] != pair[1]} == {}
    assert sum(pair[0] == "wrong" for pair in found.values()) > 15


def sine(change=lambda gradient: gradient):
    return exhibit("sine", torch.sin, custom(torch.sin, lambda g, x: change(g * x.cos())))


def test_one_wrong_element_in_the_last_chunk_is_found():
    def spoil(gradient):
        gradient[-1, -1] += 0.01
        return gradient

    check = judged(sine(spoil), "it", (1031, 1021))
    assert check.status == "wrong" and "[1030, 1020]" in check.reason


def test_the_reference_runs_once_for_a_point(tmp_path):
    calls = []
    op = exhibit("sine", lambda x: (calls.append(x.dtype), x.sin())[1], torch.sin)
    statuses = [judged(op, "it", (1024, 1024), folder=tmp_path).status for _ in range(3)]
    assert statuses == ["ok"] * 3 and calls == [torch.float64]


@pytest.mark.parametrize(("factor", "status"), [(1, "suspect"), (1.1, "wrong")])
def test_without_room_for_the_reference_a_smaller_case_is_checked(factor, status):
    check = judged(sine(lambda g: factor * g), "it", (2048, 1024), memory_limit=10**6)
    assert check.status == status and "at 1024x1024" in check.reason
    assert status == "wrong" or "does not fit in memory" in check.reason
