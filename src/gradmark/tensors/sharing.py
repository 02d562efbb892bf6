"""Passes one revision's inputs to another, leaf by leaf, so that each keeps its own classes."""

import math
import zlib
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradmark.tensors.copies import find_shared_memory
from gradmark.tensors.inputs import Inputs
from gradmark.tensors.leaves import is_numeric_array

_PLAIN = (bool, int, float, str, type(None))


def digest_of(inputs: Inputs) -> str:
    digest = 0
    for leaf in _portable(inputs).values():
        if isinstance(leaf, Tensor):
            dense = leaf.clone(memory_format=torch.contiguous_format).reshape(-1)
            digest = zlib.crc32(dense.view(torch.uint8).numpy().data, digest)
        facts = (leaf.shape, leaf.stride(), leaf.dtype) if isinstance(leaf, Tensor) else leaf
        digest = zlib.crc32(repr(facts).encode(errors="replace"), digest)
    return f"{digest:08x}"


def output_sums(outputs: Iterable[Iterable[Tensor]]) -> tuple[float, ...]:
    """For each output, given in flat chunks, its norm and a weighted sum."""
    sums: list[float] = []
    for chunks in outputs:
        squares = weighted = start = 0.0
        for chunk in chunks:
            values = chunk.nan_to_num(0.0, 0.0, 0.0)
            weights = torch.arange(start, start + len(values), dtype=values.dtype).cos()
            squares += float(values @ values)
            weighted += float(values @ weights)
            start += len(values)
        sums += [math.sqrt(squares), weighted]
    return tuple(sums)


def save_leaves(inputs: Inputs, path: Path) -> None:
    """Each under every name that it goes by. Those of a signature outlast a new argument."""
    named = {name: leaf for i, leaf in _portable(inputs).items() for name in _names(inputs, i)}
    torch.save({"arguments": len(inputs.structure.builders), "leaves": named}, path)


def with_saved_leaves(inputs: Inputs, path: Path) -> Inputs:
    """A leaf that the other revision lacks keeps its value."""
    saved = torch.load(path, weights_only=True)
    positions_match = saved["arguments"] == len(inputs.structure.builders)
    leaves = list(inputs.leaves)
    for position, own in _portable(inputs).items():
        names = (
            x for x in _names(inputs, position) if positions_match or not x.startswith("input ")
        )
        theirs = next((saved["leaves"][x] for x in names if x in saved["leaves"]), own)
        if _kind(theirs) == _kind(own):
            leaves[position] = theirs.numpy()[()] if is_numeric_array(leaves[position]) else theirs
    tensors = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
    return replace(inputs, leaves=tuple(leaves), shared=find_shared_memory(tensors))


def _portable(inputs: Inputs) -> dict[int, Any]:
    def is_plain(value: object) -> bool:
        if type(value) is dict:
            return is_plain([*value, *value.values()])
        is_list = isinstance(value, tuple | list) and type(value) in (tuple, list)
        return all(map(is_plain, value)) if is_list else type(value) in _PLAIN  # type: ignore[call-overload]

    arrays = {
        i: torch.tensor(np.array(x)) for i, x in enumerate(inputs.leaves) if is_numeric_array(x)
    }
    return arrays | {i: x for i, x in enumerate(inputs.leaves) if type(x) is Tensor or is_plain(x)}


def _names(inputs: Inputs, position: int) -> list[str]:
    """Those from the reference's signature first."""
    places = inputs.structure.leaves[position].places
    return [name for place in places for name in (*place.names[1:2], place.names[0])]


def _kind(leaf: Any) -> object:
    return leaf.is_floating_point() if isinstance(leaf, Tensor) else None
