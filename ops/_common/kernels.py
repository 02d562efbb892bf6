"""Kernels as torch operators, so that torch.compile and vmap can use them."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

Kernel = Callable[..., Any]
library = torch.library.Library("gradmark", "FRAGMENT")


def over_leading_dimension(kernel: Kernel, info: Any, dims: Any, *arguments: Any) -> Any:
    """The vmap rule of a kernel that treats its leading dimensions as a batch."""

    def batched(value: Any, dim: int | None) -> Any:
        if not isinstance(value, Tensor):
            return value
        return value.expand(info.batch_size, *value.shape) if dim is None else value.movedim(dim, 0)

    return _with_batch_first(kernel(*map(batched, arguments, dims)))


def one_by_one(kernel: Kernel, info: Any, dims: Any, *arguments: Any) -> Any:
    """The vmap rule of any kernel."""
    pairs = list(zip(arguments, dims, strict=True))
    results = [
        kernel(*(value if dim is None else value.select(dim, index) for value, dim in pairs))
        for index in range(info.batch_size)
    ]
    if isinstance(results[0], Tensor):
        return _with_batch_first(torch.stack(results))
    return _with_batch_first(tuple(map(torch.stack, zip(*results, strict=True))))


def declare(
    name: str,
    implementations: Iterable[str],
    schema: str,
    shapes: Kernel,
    batching: Kernel = over_leading_dimension,
) -> dict[str, Kernel]:
    """Declare `gradmark::<name>_<implementation>` for each. Loading one supplies its code.

    `shapes` returns empty, contiguous tensors like the kernel's results.
    """
    kernels = {}
    for implementation in implementations:
        full_name = f"{name}_{implementation}"
        library.define(full_name + schema, tags=(torch.Tag.pt2_compliant_tag,))
        kernel = kernels[implementation] = getattr(torch.ops.gradmark, full_name).default
        # Not register_fake, which spends 10 ms a call looking up its caller's source.
        library.impl(full_name, shapes, "Meta")
        torch.library.register_vmap(kernel, partial(batching, kernel), lib=library)
    return kernels


def supplies(name: str, backend: str = "CPU") -> Callable[[Kernel], Kernel]:
    """Make the decorated function the code of a declared kernel."""

    def register(function: Kernel) -> Kernel:
        library.impl(name, function, backend)
        return function

    return register


def empty_like(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return torch.empty_like(tensor, dtype=dtype, memory_format=torch.contiguous_format)


def _with_batch_first(result: Any) -> Any:
    return result, 0 if isinstance(result, Tensor) else (0,) * len(result)
