"""What the blind set's ops are made of."""

import functools

import torch

from gradmark import Op

BLIND = {}


def widen(*tensors):
    """Cast to one common dtype that is at least float32."""
    dtype = functools.reduce(torch.promote_types, (t.dtype for t in tensors), torch.float32)
    return [tensor.to(dtype) for tensor in tensors]


def store(result, *sources):
    """Copy a result into a fresh tensor of the sources' common dtype."""
    return result.to(functools.reduce(torch.promote_types, (t.dtype for t in sources)), copy=True)


def without_autocast(function):
    @functools.wraps(function)
    def wrapper(*arguments):
        with torch.autocast("cpu", enabled=False):
            return function(*arguments)

    return wrapper


def register(name, function, **options):
    """Register both twins; `function` takes whether it is the faulty one first."""
    op = Op(name, **options)
    op.implementation("bad")(lambda *arguments: function.apply(True, *arguments))
    op.implementation("good")(lambda *arguments: function.apply(False, *arguments))
    BLIND[name] = op
    return op
