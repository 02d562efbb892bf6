"""A mistake in what an op or an implementation declares names its cause."""

import pytest
import torch

from gradmark import Op
from gradmark.model.case import Case
from gradmark.tensors.making import inputs_for


def inputs(shape):
    return {"x": torch.randn(shape), "norm": torch.nn.LayerNorm(shape[-1])}


@pytest.mark.parametrize(
    ("of_op", "of_implementation", "words"),
    [
        ({"domain": {"xx": (0, 1)}}, {}, "domain: unknown input 'xx'; did you mean 'x'?"),
        ({"domain": {2: (0, 1)}}, {}, "domain: there is no input 2"),
        ({"domain": {"x": (1, 0)}}, {}, "domain: 'x' needs (low, high)"),
        ({"domain": (0, 1)}, {}, "domain takes a dict"),
        ({"constant": "norm.wieght"}, {}, "did you mean 'norm.weight'?"),
        ({"dims": "BD"}, {}, "dims takes a name for each size"),
        ({"dims": ("B", "B")}, {}, "names a size twice"),
        ({"dims": ("B", "D"), "shapes": [(3,)]}, {}, "needs a size for each"),
        ({}, {"mutates": "grad_out"}, "did you mean 'grad_output'?"),
        ({}, {"mutates": [-1]}, "positions counted from 0"),
        ({}, {"tolerance": "5%"}, "tolerance takes a share"),
        ({}, {"tolerance": {"flaot32": 1e-3}}, "tolerance: unknown dtype 'flaot32'"),
        ({}, {"waive": {"secondorder": "why"}}, "did you mean 'second_order'?"),
        ({}, {"waive": {"leaks": " "}}, "needs a reason"),
        ({}, {"waive": ["leaks"]}, "waive takes a dict"),
        ({}, {"waive": {"agreement": "why"}}, "cannot be waived"),
    ],
    ids=str,
)
def test_a_mistake(of_op, of_implementation, words):
    with pytest.raises((TypeError, ValueError)) as caught:
        op = Op("norm", inputs=inputs, reference=lambda x, norm: norm(x), **of_op)
        op.implementation("it", **of_implementation)(op.reference)
        inputs_for(op, Case("norm", "it", (2, 3)), 0)
    assert words in str(caught.value)
