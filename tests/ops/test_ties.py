import math
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from gradmark.ops import ties
from support.catalogue import assert_near, gradient

INF, NAN = math.inf, math.nan


@pytest.fixture(params=["masked_fill", "mask_multiply", "numba", "cpp"], scope="module")
def name(request):
    return request.param


@pytest.fixture(params=["max", "min", "median"], scope="module")
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def reduce(name, kind):
    return partial(getattr(ties, f"reduce_{kind}"), implementation=name)


def numpy_value(kind, x, axis):
    ranks = {"max": 1, "min": 0, "median": 0.5}
    return np.quantile(x, ranks[kind], axis, method="lower")


def test_three_way_tie(reduce, kind):
    x = [1, 0, 1, 0, 1, 0]
    winners = torch.tensor(x) == (kind == "max")
    assert_near(gradient(reduce, x)[1], winners / 3)
    assert_near(gradient(partial(reduce, ties="first"), x)[1], winners & (winners.cumsum(0) == 1))


def test_nan_propagates_and_matches(reduce):
    value, dx = gradient(reduce, [1, NAN, INF, -NAN])
    assert value.isnan()
    assert_near(dx, [0, 0.5, 0, 0.5])
    assert_near(gradient(partial(reduce, ties="first"), [1, NAN, 2, NAN])[1], [0, 1, 0, 0])


@pytest.mark.parametrize("policy", ["even", "first"])
def test_an_infinite_cotangent_reaches_only_the_winner(reduce, kind, policy):
    _, dx = gradient(partial(reduce, dim=0, ties=policy), [1, 2, 3], INF)
    assert dx.tolist() == [INF if each == kind else 0 for each in ("min", "median", "max")]


def test_signed_zeros_tie(reduce):
    assert_near(gradient(reduce, [0.0, -0.0])[1], [0.5, 0.5])


@given(
    arrays(float, array_shapes(max_dims=3, max_side=6), elements=st.integers(-1, 1)),
    st.sampled_from([None, 0, -1]),
    st.sampled_from(["even", "first"]),
)
def test_gradient_mass_is_kept_over_ties(reduce, kind, x, dim, policy):
    expected = numpy_value(kind, x, dim)
    g = torch.randn(expected.shape, dtype=torch.float64)
    value, dx = gradient(partial(reduce, dim=dim, ties=policy), x, g, torch.float64)
    assert_near(value, expected, rtol=0)
    assert_near(dx.sum(dim), g, rtol=1e-12)
    assert not dx[x != (expected if dim is None else np.expand_dims(expected, dim))].any()


@pytest.mark.parametrize("length", [31, 33, 513, 4097, 100_003])
@pytest.mark.parametrize("distinct", [2, 50, 10**7])
def test_long_rows(reduce, kind, length, distinct):
    x = torch.randint(distinct, (3, length)).float() - distinct // 2
    x[1] = x[1].sort().values
    expected = torch.tensor(numpy_value(kind, x.numpy(), 1))
    mask = x == expected[:, None]
    value, dx = gradient(partial(reduce, dim=1), x, torch.ones(3))
    assert_near(value, expected, rtol=0)
    assert_near(dx, mask / mask.sum(1, keepdim=True))
    _, dx = gradient(partial(reduce, dim=1, ties="first"), x, torch.ones(3))
    assert_near(dx, mask & (mask.cumsum(1) == 1))
    x[0, length // 3] = x[2, -1] = NAN
    assert reduce(x, 1).isnan().tolist() == [True, False, True]


def test_torch_refuses_a_policy_that_is_not_its_own():
    with pytest.raises(ValueError, match="only for the whole tensor"):
        ties.reduce_median(torch.zeros(2, 3), 1, implementation="torch")


def test_unknown_policy():
    with pytest.raises(ValueError, match="ties must be one of even, first"):
        ties.reduce_max(torch.zeros(2), ties="last")
