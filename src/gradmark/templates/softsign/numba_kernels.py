"""softsign's two passes in Numba."""

from typing import Any

import numba
import torch
from torch import Tensor

# Python's check for division by zero would keep the loops from being vectorised.
jit = numba.njit(cache=True, error_model="numpy")


def _forward(x: Any, y: Any, one: Any) -> None:
    for i in range(len(x)):
        y[i] = x[i] / (one + abs(x[i]))


def _backward(cotangent: Any, x: Any, gradient: Any, one: Any) -> None:
    for i in range(len(x)):
        scale = one / (one + abs(x[i]))
        gradient[i] = cotangent[i] * scale * scale


def _run(kernel: Any, *inputs: Tensor) -> Tensor:
    output = torch.empty_like(inputs[0])
    arrays = [each.detach().numpy().reshape(-1) for each in (*inputs, output)]
    kernel(*arrays, arrays[0].dtype.type(1))  # a plain 1 would widen float32 to float64
    return output


_FORWARD, _BACKWARD = jit(_forward), jit(_backward)


def forward(x: Tensor) -> Tensor:
    return _run(_FORWARD, x)


def backward(cotangent: Tensor, x: Tensor) -> Tensor:
    return _run(_BACKWARD, cotangent, x)
