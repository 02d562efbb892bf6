"""A small picture of where a wrong tensor is off, by row and column."""

import json
from collections.abc import Iterable

import torch

from gradmark.correctness.oracle import Mismatch

MOST_CELLS = (16, 32)


def error_map_of(mismatches: Iterable[Mismatch]) -> str | None:
    """JSON: the tensor's name, its rows and columns, and a line of digits for each row of cells.

    A digit is the cell's share of elements that are off, from 0 for none to 9 for all. The last
    dimension gives the columns, and all the others the rows.
    """
    found = next((x for x in mismatches if x.off is not None and x.off.numel() > 1), None)
    if found is None or found.off is None:
        return None
    off = found.off.reshape(-1, found.off.shape[-1]).float().cpu()
    rows, columns = map(min, off.shape, MOST_CELLS)
    shares = torch.nn.functional.adaptive_avg_pool2d(off[None], (rows, columns))[0]
    digits = (9 * shares).ceil().clamp(max=9).int().tolist()
    name = f"the gradient of {found.name}" if found.is_gradient else found.name
    lines = ["".join(map(str, line)) for line in digits]
    return json.dumps({"name": name, "shape": off.shape, "cells": lines})
