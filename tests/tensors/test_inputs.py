"""Arguments as leaves, and the copies that functions get."""

import dataclasses
from collections import OrderedDict, namedtuple

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from gradmark import Op
from gradmark.tensors.calls import call_forward
from gradmark.tensors.making import Declared, inputs_from, make_inputs

Pair = namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True, slots=True)
class Box:
    content: object


TREES = st.recursive(
    st.sampled_from([None, "text", 3]) | st.integers(0, 99).map(lambda x: torch.tensor(float(x))),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner)
        | st.builds(Pair, inner, inner)
        | st.builds(Box, inner)
        | st.dictionaries(st.sampled_from(["a", "b c", 1]), inner)
        | st.dictionaries(st.just("k"), inner).map(OrderedDict)
    ),
    max_leaves=8,
)


def received(inputs):
    """The arguments that a function is called with."""
    seen = []
    call_forward(lambda *arguments: seen.extend(arguments) or torch.zeros(()), inputs)
    return seen


@given(TREES)
def test_any_nesting_comes_back_with_every_tensor_differentiated(tree):
    inputs = inputs_from([tree], {}, Declared())
    (copy,) = received(inputs)
    assert repr(copy).replace(", requires_grad=True", "") == repr(tree)
    assert repr(copy).count("requires_grad") == repr(tree).count("tensor(") == len(inputs.variables)
    assert len({*map(inputs.name_of, inputs.differentiated)}) == len(inputs.variables)


@pytest.mark.parametrize(
    "derive",
    [
        lambda inputs: inputs,
        lambda inputs: inputs.cast(torch.bfloat16),
        lambda inputs: inputs.for_reference(),
        lambda inputs: inputs.map_variables(lambda x: 10 * x),
    ],
)
def test_aliases_survive_every_copy(derive):
    whole, other = torch.randn(4, 6), torch.randn(3)
    inputs = derive(inputs_from([whole[1:], whole[:-1, ::2], other, other], {}, Declared()))
    low, high, first, second = received(inputs)
    assert first is second
    assert (low.stride(), high.stride()) == ((6, 1), (6, 2))
    low.data[0, 2] = 77
    assert high[1, 1] == 77 != whole[1, 2]


def test_each_call_gets_its_own_module_with_ties_and_frozen_weights_kept():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.BatchNorm1d(3))
    model[1].weight = model[0].weight
    model[0].bias.requires_grad_(False)
    inputs = inputs_from([], {"model": model}, Declared()).cast(torch.float64)
    assert [*map(inputs.name_of, inputs.differentiated)] == [
        f"model.{name}" for name in ("0.weight", "1.bias", "2.weight", "2.bias")
    ]

    def step(model):
        assert model[1].weight is model[0].weight and isinstance(model[0].weight, nn.Parameter)
        return model(torch.randn(5, 3).double()), model[2].num_batches_tracked

    assert [int(call_forward(step, inputs).outputs[1]) for _ in range(2)] == [1, 1]
    assert model[2].num_batches_tracked == 0 and model[0].weight.dtype == torch.float32


@pytest.mark.parametrize(
    ("inputs", "params", "dtypes"),
    [
        (lambda s, dtype: (torch.ones(s, dtype=dtype), torch.ones(s)), {}, "bfloat16 float32"),
        (lambda s, dtype=None: (torch.ones(s, dtype=dtype),), {}, "bfloat16"),
        (
            lambda s, dtype: (torch.ones(s, dtype=getattr(torch, dtype)),),
            {"dtype": "half"},
            "bfloat16",
        ),
        (lambda s, device: (torch.ones(s, device=device),), {}, "bfloat16"),
    ],
    ids=["required", "optional", "a param", "device"],
)
def test_nothing_is_cast_only_where_inputs_requires_the_dtype(inputs, params, dtypes):
    made = make_inputs(Op("op", inputs=inputs, reference=abs), (2,), params, torch.bfloat16)
    assert [each.dtype for each in received(made)] == [getattr(torch, x) for x in dtypes.split()]
