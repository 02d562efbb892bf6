"""The fused passes in Numba. The median itself comes from NumPy's vectorised selection."""

import numpy as np
from torch import Tensor

from .._common.kernels import empty_like, supplies
from .._common.numba_rows import Array, array, jit, over_rows
from .fused import results_for


@supplies("ties_forward_numba")
def forward(rows: Tensor, kind: str, first: bool) -> tuple[Tensor, Tensor]:
    value, tally = results_for(rows)
    if rows.numel() == 0:
        return value, tally
    lines, values, tallies = array(rows, -1, rows.shape[-1]), array(value, -1), array(tally, -1)
    bits = np.dtype(f"i{lines.itemsize}")

    def reduce(begin: int, end: int) -> None:
        if kind == "median":
            middle = (lines.shape[1] - 1) // 2
            values[begin:end] = np.partition(lines[begin:end], middle)[:, middle]
        else:
            _extremes(begin, end, lines.view(bits), kind == "max", values.view(bits))
        _tally(begin, end, lines, first, values, tallies)

    over_rows(reduce, len(lines), lines.size)
    return value, tally


@supplies("ties_backward_numba")
def backward(cotangent: Tensor, rows: Tensor, value: Tensor, tally: Tensor, first: bool) -> Tensor:
    gradient = empty_like(rows)
    if rows.numel():
        lines = [array(tensor, -1, rows.shape[-1]) for tensor in (rows, gradient)]
        each = [array(tensor, -1) for tensor in (cotangent, value, tally)]
        over_rows(_share_out, len(lines[0]), rows.numel(), *lines, *each, first)
    return gradient


@jit
def _extremes(begin: int, end: int, bits: Array, is_max: bool, results: Array) -> None:
    """On the bits, because a maximum of integers vectorises and one of floats does not."""
    kind = bits.dtype.type
    magnitude = kind(np.iinfo(bits.dtype).max)
    flip = kind(0 if is_max else -1)
    for row in range(begin, end):
        line, best = bits[row], kind(~magnitude)
        for i in range(len(line)):
            best = max(best, kind((line[i] ^ magnitude if line[i] < 0 else line[i]) ^ flip))
        best = kind(best ^ flip)
        results[row] = best ^ magnitude if best < 0 else best


@jit
def _tally(begin: int, end: int, lines: Array, first: bool, values: Array, tallies: Array) -> None:
    for row in range(begin, end):
        line, value, matches, nans = lines[row], values[row], 0, 0
        for i in range(len(line)):
            matches += line[i] == value
            nans += line[i] != line[i]
        if nans:
            values[row] = value = np.nan
        tallies[row] = nans or matches
        for i in range(len(line) if first else 0):
            if line[i] == value or line[i] != line[i]:
                tallies[row] = i
                break


@jit
def _share_out(
    begin: int,
    end: int,
    lines: Array,
    gradients: Array,
    cotangents: Array,
    values: Array,
    tallies: Array,
    first: bool,
) -> None:
    zero = lines.dtype.type(0)
    for row in range(begin, end):
        line, gradient, value = lines[row], gradients[row], values[row]
        if first:
            gradient[:] = zero
            gradient[tallies[row]] = cotangents[row]
            continue
        share = lines.dtype.type(cotangents[row] / tallies[row])
        for i in range(len(line)):
            gradient[i] = share if (line[i] == value) | (line[i] != line[i]) else zero
