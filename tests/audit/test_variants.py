"""Which classes of one factory the audit may judge as one."""

import functools
import types

import pytest
import torch

from gradmark.audit.child.targets import FunctionTarget
from gradmark.audit.child.variants import Variants


def in_a_cell(value):
    class Scale(torch.autograd.Function):
        @staticmethod
        def backward(ctx, grad):
            return Scale, value

    return Scale


def in_a_helper(value):
    def helper(depth):
        return helper(depth - 1) if depth else value

    return in_a_cell(helper)


def as_an_attribute(value):
    class Scale(torch.autograd.Function):
        factor = value

    return Scale


def as_a_default(value):
    class Scale(torch.autograd.Function):
        @staticmethod
        def backward(ctx, grad, *, factor=value):
            return factor

    return Scale


def in_setup_context(value):
    class Scale(torch.autograd.Function):
        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.factor = value

    return Scale


def under_a_decorator(value):
    class Scale(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_bwd(device_type="cpu")
        def backward(ctx, grad):
            return value

    return Scale


PAIRS = [
    (2, 3),
    (1, True),
    (0.0, -0.0),
    ("x" * 80, "x" * 81),
    ((1, (2, 3)), (1, (2, 4))),
    (torch.tensor(2.0), torch.tensor(3.0)),
    ([2], [3]),
    ({"factor": 2}, {"factor": 3}),
    (types.SimpleNamespace(factor=2), types.SimpleNamespace(factor=3)),
    (functools.partial(torch.mul, 2), functools.partial(torch.mul, 3)),
    (lambda x: 2 * x, lambda x: 3 * x),
    (torch.sin, torch.cos),
]


@pytest.mark.parametrize(
    "factory",
    [in_a_cell, in_a_helper, as_an_attribute, as_a_default, in_setup_context, under_a_decorator],
)
def test_classes_are_one_variant_only_if_they_hold_the_same(factory):
    for first, second in PAIRS:
        variants = Variants()
        a, b, a_again, b_again = (
            variants.label_of(FunctionTarget(factory(value))) for value in (first, second) * 2
        )
        assert a == a_again != b == b_again, (first, second)


def test_classes_with_different_bases_are_apart():
    variants = Variants()
    classes = [type("Child", (as_an_attribute(factor),), {}) for factor in (2, 3)]
    assert len({variants.label_of(FunctionTarget(each)) for each in classes}) == 2
