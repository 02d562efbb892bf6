"""What an op returns, as a flat list of dense real tensors."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradmark.tensors.leaves import as_real, is_inexact, is_numeric_array, unusual_kind
from gradmark.tensors.trees import Child, open_container, tensors_within


@dataclass(frozen=True)
class Results:
    tensors: tuple[Tensor, ...]
    names: tuple[str, ...]
    unchecked: tuple[str, ...] = ()  # each a result's name, and why it cannot be compared


def flatten_results(returned: object, dtype: torch.dtype, device: torch.device) -> Results:
    """None is left out. A number or a NumPy array becomes a tensor; a float, in this dtype."""
    tensors, names, unchecked = [], [], []
    for path, value in _walk(returned):
        name = _name_of(path)
        if isinstance(value, int | float):
            wide = torch.promote_types(dtype, torch.float32) if isinstance(value, float) else None
            value = torch.tensor(value, dtype=wide, device=device)
        elif is_numeric_array(value):
            value = torch.tensor(np.array(value), device=device)
        if isinstance(value, Tensor):
            tensors.append(as_real(_dense(value)))
            names.append(f"{name} (as real and imaginary parts)" if value.is_complex() else name)
        elif any(map(is_inexact, tensors_within(value))):
            unchecked.append(
                f"{name} is an object of type {type(value).__name__} that holds tensors"
            )
    if not tensors:
        raise TypeError(
            "an op must return tensors, alone or in tuples, lists, dicts or dataclasses, "
            f"not {type(returned).__name__}"
        )
    return Results(tuple(tensors), tuple(names), tuple(unchecked))


def tensors_in(returned: object) -> list[tuple[Tensor, Callable[[Any], Tensor]]]:
    """Each as it is, with a function that takes its like out of a later call's result."""
    if isinstance(returned, Tensor):
        return [(returned, lambda later: later)]
    return [(value, _getter(path)) for path, value in _walk(returned) if isinstance(value, Tensor)]


def _walk(value: Any, path: tuple[Child, ...] = ()) -> Iterator[tuple[tuple[Child, ...], Any]]:
    """In the order of the keys, so that two dicts match however they were filled."""
    container = open_container(tuple(value) if isinstance(value, tuple | list) else value)
    if container is None:
        yield path, value
        return
    for child in sorted(container.children, key=lambda x: (isinstance(x.key, str), x.key)):
        yield from _walk(child.value, (*path, child))


def _name_of(path: tuple[Child, ...]) -> str:
    return f"output {path[0].key if path else 0}" + "".join(child.suffix for child in path[1:])


def _getter(path: tuple[Child, ...]) -> Callable[[Any], Any]:
    if len(path) == 1:
        return path[0].get
    outer, inner = _getter(path[:-1]), path[-1].get
    return lambda result: inner(outer(result))


def _dense(tensor: Tensor) -> Tensor:
    if tensor.is_nested:
        return torch.cat([each.flatten() for each in tensor.unbind()])
    if tensor.is_quantized:
        return tensor.dequantize()
    return tensor.to_dense() if unusual_kind(tensor) else tensor
