"""Ops whose use of memory is known, through each allocator."""

import ctypes
import mmap

import memray
import numba
import numpy as np
import pytest
import torch

from gradmark.measure.devices.cpu import Cpu
from gradmark.measure.workload import Workload
from gradmark.tensors.making import Declared, inputs_from

MB = 10**6
cpp = ctypes.CDLL("libstdc++.so.6")
cpp._Znwm.restype = ctypes.c_void_p  # operator new


class CppBuffer:
    def __init__(self, size):
        self.address = ctypes.c_void_p(cpp._Znwm(size))

    def __del__(self):
        cpp._ZdlPv(self.address)  # operator delete


ALLOCATORS = {
    "torch": lambda size: torch.empty(size, dtype=torch.uint8),
    "numpy": lambda size: np.empty(size, np.uint8),
    "numba": numba.njit(lambda size: np.empty(size, np.uint8)),
    "c++": CppBuffer,
}


def measured(function):
    inputs = inputs_from([torch.randn(MB // 4)], {}, Declared())
    return Cpu().count_memory(Workload(function, inputs, 0, Cpu()).prepare)


@pytest.mark.parametrize("allocator", ALLOCATORS)
@pytest.mark.parametrize(("forward", "backward", "peak"), [(7, 1, 9), (1, 7, 10)])
def test_peak_and_saved_bytes(allocator, forward, backward, peak):
    allocate = ALLOCATORS[allocator]

    class Known(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.kept = allocate(2 * MB)
            allocate(forward * MB)
            return x.clone()

        @staticmethod
        def backward(ctx, g):
            allocate(backward * MB)
            return g.clone()

    use = measured(Known.apply)
    assert use.peak_bytes == pytest.approx(peak * MB, rel=0.02)
    assert use.saved_bytes == pytest.approx(2 * MB, rel=0.02)


def test_inputs_and_outputs_that_are_saved_cost_nothing():
    assert measured(torch.sin).saved_bytes < 2000
    assert measured(torch.exp).saved_bytes < 2000
    assert measured(lambda x: x.exp().sin()).saved_bytes == pytest.approx(MB, rel=0.02)


def test_no_figure_is_given_while_memray_is_busy(tmp_path):
    with memray.Tracker(tmp_path / "theirs"):
        assert measured(torch.sin) is None


def holding(make):
    def function(x):
        kept = make()
        y = x.sin()
        y.grad_fn.metadata["kept"] = kept
        return y

    return measured(function).saved_bytes


def test_a_mapping_of_the_size_of_pythons_arenas_counts():
    assert holding(lambda: mmap.mmap(-1, 2**20)) == pytest.approx(2**20, rel=0.02)


def test_a_mapping_counts_with_its_growth():
    def grown():
        mapping = mmap.mmap(-1, MB, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        mapping.resize(64 * MB)
        return mapping

    assert holding(grown) == pytest.approx(64 * MB, rel=0.02)


def test_a_file_that_is_mapped_for_reading_does_not_count(tmp_path):
    with (tmp_path / "table").open("wb") as table:
        table.truncate(2**30)
    assert holding(lambda: np.memmap(tmp_path / "table", mode="r")) < MB / 10
