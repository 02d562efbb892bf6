"""Checks and casts that run before any kernel."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

FLOATING = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


def require_floating(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.dtype not in FLOATING:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, not {value.dtype}")


def require_option(name: str, value: object, options: Sequence[str]) -> None:
    if value not in options:
        raise ValueError(f"{name} must be one of {', '.join(options)}, not {value!r}")


def as_integer(name: str, value: Any) -> int:
    """NumPy's integers too."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    return operator.index(value)


def as_flag(name: str, value: object) -> bool:
    """Any text would count as true, "no" included."""
    if value is not None and value not in (False, True):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def from_the_end(dim: int, tensor: Tensor) -> int:
    """`dim` as a negative index, which stays valid under vmap. A 0-d tensor counts as 1-d."""
    dim = dim if type(dim) is int else as_integer("dim", dim)
    rank = max(tensor.ndim, 1)
    if not -rank <= dim < rank:
        raise ValueError(f"dim {dim} is out of range for a tensor of {tensor.ndim} dimensions")
    return dim - rank if dim >= 0 else dim


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """Kernels compute half-precision inputs in float32."""
    return dtype if dtype == torch.float64 else torch.float32


def widened(tensor: Tensor) -> Tensor:
    return cast(tensor, working_dtype(tensor.dtype))


def promoted(**operands: Tensor | float) -> tuple[torch.dtype, list[Tensor]]:
    """The result's dtype by torch's rules, and the operands widened to match, on one device."""
    first, *others = given = list(operands.values())
    if isinstance(first, Tensor) and first.dtype in FLOATING[:2] and first.is_cpu:
        dtype = first.dtype
        if all([isinstance(x, Tensor) and x.dtype == dtype and x.is_cpu for x in others]):
            return dtype, given  # type: ignore[return-value]
    tensors = []
    for name, operand in operands.items():
        if not isinstance(operand, int | float):
            require_floating(name, operand)
            tensors.append(operand)
    if not tensors:
        raise TypeError(f"at least one of {', '.join(operands)} must be a tensor")
    deciding = [tensor for tensor in tensors if tensor.ndim] or tensors
    dtype, device = deciding[0].dtype, deciding[0].device
    for tensor in deciding[1:]:
        dtype = dtype if tensor.dtype == dtype else torch.promote_types(dtype, tensor.dtype)
        if tensor.device != device:
            raise ValueError(f"{', '.join(operands)} must be on one device")
    working = working_dtype(dtype)
    return dtype, [
        (cast(operand, working) if operand.ndim else operand.to(device, working))
        if isinstance(operand, Tensor)
        else torch.full((), operand, dtype=working, device=device)
        for operand in operands.values()
    ]


def broadcast_shape(*shapes: Sequence[int]) -> tuple[int, ...]:
    """`torch.broadcast_shapes` without its import of sympy and its 20 µs a call."""
    result = [1] * max([len(shape) for shape in shapes])
    for shape in shapes:
        for dim, size in enumerate(shape, len(result) - len(shape)):
            if result[dim] == 1:
                result[dim] = size
            elif size != 1 and size != result[dim]:
                raise ValueError(f"shapes {[tuple(shape) for shape in shapes]} do not broadcast")
    return tuple(result)


def require_width(name: str, value: float, dtype: torch.dtype) -> float:
    """A divisor, such as a σ or a temperature, that the working dtype can hold and invert."""
    if isinstance(value, Tensor) and value.requires_grad:
        raise TypeError(f"{name} gets no gradient; pass a number")
    low, high = (1e-300, 1e300) if dtype == torch.float64 else (1e-37, 1e36)
    if not low <= value <= high:
        raise ValueError(
            f"{name} must be above 0, and from {low} to {high} for {dtype}, not {value}"
        )
    return float(value)
