import math
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gradmark import linear_transpose
from gradmark.ops.window import (
    reference,
    select_and_gather_add,
    select_and_scatter_add,
    window_max,
    window_min,
)
from support.catalogue import assert_near, gradient

INF, NAN = math.inf, math.nan
pytestmark = pytest.mark.parametrize("name", ["eager", "numba", "cpp"])


@st.composite
def poolings(draw):
    """A heavily tied operand, and any geometry."""
    rank = draw(st.integers(1, 4))

    def each(strategy):
        return draw(st.lists(strategy, min_size=rank, max_size=rank))

    shape = each(st.integers(1, 6))
    if draw(st.booleans()):
        shape[-1] = draw(st.integers(7, 70))
    pairs = each(st.tuples(st.integers(-2, 4), st.integers(-2, 4)))
    geometry = {
        "window": each(st.integers(1, 3)),
        "strides": each(st.integers(1, 3)),
        "padding": draw(st.sampled_from(["same", "valid", pairs, pairs])),
        "base_dilation": draw(st.sampled_from([None, each(st.integers(1, 3))])),
        "window_dilation": draw(st.sampled_from([None, each(st.integers(1, 3))])),
    }
    values = torch.tensor(draw(st.sampled_from([[0.0, 1.0], [-INF, INF, 0, NAN, 1, 1, 0]])))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    operand = values[torch.randint(len(values), shape, generator=generator)]
    operand = operand.to(draw(st.sampled_from([torch.float32, torch.float64])))
    return operand, draw(st.sampled_from(["max", "min"])), geometry


@settings(max_examples=250)
@given(poolings())
def test_the_two_maps_are_adjoint_and_follow_the_reference(name, pooling):
    operand, select, geometry = pooling
    options = geometry | {"implementation": name}
    pool = partial(window_max if select == "max" else window_min, **options)
    assert_near(pool(operand), reference.pool(operand, select, **geometry), rtol=0)
    t = torch.randint(-9, 9, operand.shape).to(operand)
    gathered = select_and_gather_add(t, operand, select, **options)
    assert_near(gathered, reference.select_and_gather_add(t, operand, select, **geometry), rtol=0)
    g = torch.randint(-9, 9, gathered.shape).to(operand)
    scattered = select_and_scatter_add(g, operand, select, **options)
    assert (gathered * g).sum() == (t * scattered).sum()
    assert torch.equal(gradient(pool, operand, g, operand.dtype)[1], scattered)


def test_window_dilation(name):
    pool = partial(window_max, window=(2,), window_dilation=(2,), implementation=name)
    assert_near(gradient(pool, [1, 5, 2, 4], [1, 10])[1], [0, 10, 1, 0])


@pytest.mark.parametrize(
    ("x", "expected"),
    [([3, 3, 1], [1, 0, 0]), ([NAN, 9, NAN], [0, 0, 1]), ([-INF, -INF, -INF], [1, 0, 0])],
)
def test_who_wins(name, x, expected):
    pool = partial(window_max, window=(5,), padding=[(1, 1)], implementation=name)
    assert_near(gradient(pool, x)[1], expected)


def test_an_empty_window_drops_its_cotangent(name):
    pool = partial(window_min, window=(1,), base_dilation=(2,), implementation=name)
    value, dx = gradient(pool, [4, 5], [1, INF, 100])
    assert value.tolist() == [4, INF, 5]
    assert dx.tolist() == [1, 100]


@pytest.mark.parametrize("dims", [1, 2, 3])
@pytest.mark.parametrize(
    ("window", "stride", "pad", "gap"), [(2, 2, 0, 1), (3, 2, 1, 1), (3, 1, 1, 1), (3, 1, 0, 2)]
)
def test_matches_torch_pooling(name, dims, window, stride, pad, gap):
    x = torch.randint(4, (2, 3, *[9] * (dims - 1), 57)).float()
    theirs = getattr(torch.nn.functional, f"max_pool{dims}d")
    theirs = partial(theirs, kernel_size=window, stride=stride, padding=pad, dilation=gap)
    g = torch.randint(-9, 9, theirs(x).shape)
    ours = partial(
        window_max,
        window=[1, 1] + [window] * dims,
        strides=[1, 1] + [stride] * dims,
        padding=[(0, 0)] * 2 + [(pad, pad)] * dims,
        window_dilation=[1, 1] + [gap] * dims,
        implementation=name,
    )
    torch.testing.assert_close(gradient(ours, x, g), gradient(theirs, x, g), rtol=0, atol=0)


def test_each_map_is_the_transpose_of_the_other_to_any_order(name):
    operand = torch.tensor([[0.0, 1.0], [1.0, 0.0]], dtype=torch.float64, requires_grad=True)
    options = {"select": "max", "window": (2, 2), "padding": "same", "implementation": name}
    gather = partial(select_and_gather_add, **options)
    scatter = partial(select_and_scatter_add, **options)
    t = torch.randn_like(operand).requires_grad_()
    assert_near(linear_transpose(gather, t, operand)(t)[0], scatter(t, operand))
    assert_near(linear_transpose(scatter, t, operand)(t)[0], gather(t, operand))
    assert torch.autograd.gradgradcheck(lambda t: scatter(t, operand) ** 3, t)
    assert torch.autograd.grad(gather(t, operand).sum(), operand, allow_unused=True) == (None,)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"window": (2,)}, "one entry for each dimension"),
        ({"window": (2, 0)}, "at least 1"),
        ({"window": (2, 2), "strides": (1, 2**40)}, "below 2"),
        ({"window": (2, 2), "padding": "full"}, "padding must be"),
        ({"window": (2, 2), "padding": [(1,), (1, 1)]}, "low and high"),
        ({"window": (2, 2), "select": "mean"}, "select must be"),
        ({"window": (1, 2)}, "source must have shape"),
    ],
)
def test_bad_arguments(name, options, cause):
    with pytest.raises(ValueError, match=cause):
        select_and_scatter_add(
            torch.zeros(2, 2), torch.zeros(3, 3), **{"select": "max"} | options, implementation=name
        )
