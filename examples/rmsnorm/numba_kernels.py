"""RMSNorm's two passes in Numba. kernels.cpp gives the formulas."""

import math

import numba
import numpy as np
import torch

jit = numba.njit(cache=True, error_model="numpy", fastmath={"reassoc"})  # so that sums vectorise


@jit
def _scale(x, epsilon):
    squares = 0.0
    for i in range(len(x)):
        squares += np.float64(x[i]) * x[i]
    return 1 / math.sqrt(squares / len(x) + epsilon)


@jit
def _forward(rows, weight, output, epsilon):
    for row in range(len(rows)):
        x, y = rows[row], output[row]
        scale = np.float32(_scale(x, epsilon))
        for i in range(len(x)):
            y[i] = x[i] * scale * weight[i]


@jit
def _backward(cotangent, rows, weight, gradient, weight_gradient, epsilon):
    for row in range(len(rows)):
        g, x, dx = cotangent[row], rows[row], gradient[row]
        scale, along = _scale(x, epsilon), 0.0
        for i in range(len(x)):
            along += np.float64(g[i]) * weight[i] * x[i]
        along *= scale * scale / len(x)
        for i in range(len(x)):
            dx[i] = scale * (np.float64(g[i]) * weight[i] - x[i] * along)
            weight_gradient[i] += g[i] * (x[i] * scale)


def _rows(tensor):
    return tensor.detach().numpy().reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def forward(x, weight, epsilon):
    y = torch.empty_like(x)
    _forward(_rows(x), weight.detach().numpy(), _rows(y), epsilon)
    return y


def backward(g, x, weight, epsilon):
    dx, dweight = torch.empty_like(x), torch.zeros(weight.shape, dtype=torch.float64)
    _backward(_rows(g), _rows(x), weight.detach().numpy(), _rows(dx), dweight.numpy(), epsilon)
    return dx, dweight.float()
