"""Every built-in op and implementation, so that a new one is tested by being registered."""

import importlib
from dataclasses import dataclass

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gradmark import Op
from gradmark.model.op import created_ops
from gradmark.project.layout import Project
from gradmark.tensors.calls import call_forward
from gradmark.tensors.cotangents import make_cotangents
from gradmark.tensors.making import bind_params, make_inputs
from support.projects import CHECKOUT

FAMILIES = [importlib.import_module(file.module) for file in Project(CHECKOUT).op_files()]
FUNCTIONS = {name: getattr(family, name) for family in FAMILIES for name in family.__all__}
OPS = {name: next(op for op in created_ops if op.name == name) for name in FUNCTIONS}


@dataclass(frozen=True)
class Variant:
    op: Op
    implementation: str
    params: dict

    @property
    def function(self):
        function = self.op.implementations[self.implementation].resolve()
        return bind_params(function, self.op, self.params)

    @property
    def reference(self):
        return bind_params(self.op.reference, self.op, self.params)

    def inputs(self, shape=(5, 7), dtype=torch.float64, seed=0):
        return make_inputs(self.op, shape, self.params, dtype, seed=seed)


def own_implementations(op):
    """Those for the CPU. tests/ops/test_gpu.py covers the Triton kernels."""
    own = [name for name, each in op.implementations.items() if not each.third_party]
    return [name for name in own if name != "triton"]


def variants(op):
    return [
        Variant(op, name, params)
        for name in own_implementations(op)
        for params in op.params or [{}]
    ]


def evaluate(function, inputs):
    call = call_forward(function, inputs)
    result = call.finish(make_cotangents(call.outputs, inputs.dtype, 0))
    return result.outputs, result.gradients


def gradient(function, x, cotangent=None, dtype=torch.float32):
    """The value and the gradient of a function of one tensor. By default g = [1, 0, ...]."""
    x = torch.as_tensor(x, dtype=dtype).clone().requires_grad_()
    value = function(x)
    if cotangent is None:
        cotangent = (torch.arange(value.numel()) == 0).reshape(value.shape)
    return value.detach(), torch.autograd.grad(value, x, torch.as_tensor(cotangent).to(value))[0]


def assert_near(actual, expected, rtol=1e-6, atol=0.0):
    expected = torch.as_tensor(expected, dtype=actual.dtype)
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)


class KernelCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, kernel, types, arguments=(), keywords=None):
        if kernel.namespace == "gradmark":
            self.calls[kernel] = [x.detach() if torch.is_tensor(x) else x for x in arguments]
        return kernel(*arguments, **keywords or {})
