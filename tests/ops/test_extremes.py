"""The ends of the floating range, against exact arithmetic."""

import os
from fractions import Fraction
from functools import partial

import mpmath
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gradmark.ops import sorting, surrogate, ties, window
from support.catalogue import assert_near, gradient

DOUBLE, LOWEST = torch.float64, torch.finfo(torch.float64).min
TRITON = ["triton", "triton, long rows"] if os.environ.get("TRITON_INTERPRET") == "1" else []
SOLVERS = ["eager", "numba", "cpp", *TRITON]
# The interpreter takes half a second for each call of the one-launch kernel.
with_drawn_rows = pytest.mark.parametrize(
    "solver",
    [pytest.param(x, marks=[pytest.mark.thorough] if x == "triton" else []) for x in SOLVERS],
    indirect=True,
)


@pytest.fixture(params=SOLVERS)
def solver(request, monkeypatch):
    if request.param.endswith("long rows"):
        monkeypatch.setattr("gradmark.ops.sorting.triton_kernels.SHORT_ROW", 0)
        monkeypatch.setattr("gradmark.ops.sorting.triton_kernels.RUN", 16)
    name = request.param.partition(",")[0]
    return lambda function, *options: (
        lambda x: getattr(sorting, function)(x, *options, implementation=name)
    )


@pytest.mark.parametrize(
    ("call", "x", "expected"),
    [
        (["isotonic_regression"], [1e17, -1e17, 1, 2], [0, 0, 1, 2]),
        (["isotonic_regression"], [1e17, 3, -1e17, 2], [1, 1, 1, 2]),
        (["isotonic_regression"], [1e308, 0, 0], [1e308 / 3] * 3),
        (["soft_sort"], [LOWEST, 1, LOWEST, 2], [LOWEST / 2] * 4),
        (["soft_sort"], [-1e308, 1e308], [-0.5, 0.5]),
        (["soft_sort"], [-1e17, 3, 1e17], [0, 1, 2]),
        (["soft_rank", "l2", 1e-300], [0, 1e-300], [1, 2]),
        (["soft_sort", "kl", 1e20], [0, 1e-20, 3e-20], [1e-20 / 3, 4e-20 / 3, 7e-20 / 3]),
    ],
    ids=str,
)
def test_values(solver, call, x, expected):
    assert_near(solver(*call)(torch.tensor(x, dtype=DOUBLE)), expected, rtol=1e-14)


@pytest.mark.parametrize(
    ("call", "cotangent", "expected"),
    [
        (["isotonic_regression"], [1e308, 1e308], [1e308, 1e308]),
        (["soft_rank", "l2", 4], [1.5e308, 1e308], [6.25e306, -6.25e306]),
        (["soft_sort", "kl", 1e20], [1e308, 1e308], [1e308 * 0.5378828427, 1e308 * 1.4621171573]),
    ],
    ids=str,
)
def test_gradients(solver, call, cotangent, expected):
    cotangent = torch.tensor(cotangent, dtype=DOUBLE)
    assert_near(gradient(solver(*call), [2, 1], cotangent, DOUBLE)[1], expected, rtol=1e-9)


def pooled(z, w, level):
    """The textbook solver: each element's level, and the positions in its block."""
    blocks = []
    for position in range(len(z)):
        block = [position]
        while blocks and level(z, w, blocks[-1]) <= level(z, w, block):
            block = blocks.pop() + block
        blocks.append(block)
    return [(level(z, w, block), block) for block in blocks for _ in block]


def mean_level(z, w, block):
    return sum(z[i] - w[i] for i in block) / len(block)


def log_level(z, w, block):
    def log_sum(terms):
        top = max(terms[i] for i in block)
        return top + mpmath.log(sum(mpmath.exp(max(terms[i] - top, -9999)) for i in block))

    return log_sum(z) - log_sum(w)


EXPONENTS = st.sampled_from([-300, -20, -8, 0, 8, 17, 150, 289])


@st.composite
def problems(draw):
    """Values at two scales, with a strength that makes the smaller one matter."""
    scale, other = (10.0 ** draw(EXPONENTS) for _ in "ab")
    size = st.sampled_from([scale, scale, other, 1.9e307])
    values = draw(
        st.lists(st.builds(lambda a, b: a * b, st.integers(-9, 9), size), min_size=2, max_size=9)
    )
    return values, scale * draw(st.sampled_from([1, 2.7, 9]))


@with_drawn_rows
@settings(max_examples=25)
@given(problem=problems(), regularization=st.sampled_from(["l2", "kl"]))
def test_ranks_are_right_to_rounding(solver, problem, regularization):
    values, strength = problem
    x = sorted(values, reverse=True)
    with mpmath.workdps(700):
        z, ranks = [mpmath.mpf(each) / strength for each in x], range(len(x), 0, -1)
        if regularization == "l2":
            exact = [a - v for a, (v, _) in zip(z, pooled(z, ranks, mean_level), strict=True)]
        else:
            levels = pooled(z, [*map(mpmath.log, ranks)], log_level)
            exact = [mpmath.exp(a - v) for a, (v, _) in zip(z, levels, strict=True)]
    actual = solver("soft_rank", regularization, strength)(torch.tensor(x, dtype=DOUBLE))
    assert_near(actual, [*map(float, exact)], rtol=1e-13)


@with_drawn_rows
@settings(max_examples=25)
@given(problem=problems(), regularization=st.sampled_from(["l2", "kl"]))
def test_sorts_are_right_to_the_rounding_of_their_own_block(solver, problem, regularization):
    values, step = problem
    x, strength = sorted(values), min(1 / step, 1e290)
    with mpmath.workdps(700):
        z = [mpmath.mpf(len(x) - i) / strength for i in range(len(x))]
        levels = pooled(
            z, [-mpmath.mpf(a) for a in x], log_level if regularization == "kl" else mean_level
        )
        exact = [float(v - a) for a, (v, _) in zip(z, levels, strict=True)]
    actual = solver("soft_sort", regularization, strength)(torch.tensor(values, dtype=DOUBLE))
    for got, wanted, (_, block) in zip(actual.tolist(), exact, levels, strict=True):
        assert abs(got - wanted) <= 1e-13 * max(max(abs(x[i]), abs(exact[i])) for i in block)


@with_drawn_rows
@settings(max_examples=25)
@given(problem=problems())
def test_isotonic_regression_keeps_what_large_values_leave_when_they_cancel(solver, problem):
    x = problem[0]
    levels = pooled([-Fraction(each) for each in x], [0] * len(x), mean_level)
    actual = solver("isotonic_regression")(torch.tensor(x, dtype=DOUBLE))
    for got, (level, block) in zip(actual.tolist(), levels, strict=True):
        noise = min(1e-29 * max(map(abs, x)), 1e-15 * max(abs(x[i]) for i in block))
        assert got == pytest.approx(-float(level), rel=1e-15, abs=noise)


@pytest.mark.parametrize("implementation", ["eager", "cpp"])
@pytest.mark.parametrize("dtype", [torch.float32, DOUBLE])
@settings(max_examples=25)
@given(
    digits=st.lists(st.integers(1, 9), min_size=2, max_size=40),
    size=st.sampled_from([0.1, 1e-3, 1e-19, 1e-30]),
)
def test_surrogates_survive_sums_that_overflow(implementation, dtype, digits, size):
    x = torch.tensor(digits, dtype=dtype) * (size * torch.finfo(dtype).max)
    exact, options = [*map(mpmath.mpf, x.tolist())], {"implementation": implementation}
    shares = [float(each / sum(exact)) for each in exact]
    for function in (surrogate.amax_proportional, surrogate.amax_proportional_unclamped):
        assert_near(gradient(lambda a, f=function: f(a, 0, **options), x, 1, dtype)[1], shares)
    of_two = gradient(lambda a: surrogate.max_proportional(*a, **options), x[:2], 1, dtype)[1]
    assert_near(of_two, [float(each / sum(exact[:2])) for each in exact[:2]])

    signs = torch.tensor([(-1) ** i for i in range(len(x))])
    signed = [*map(mpmath.mpf, (x * signs).tolist())]
    centred = [each - sum(signed) / len(x) for each in signed]
    variance = sum(each**2 for each in centred) / (len(x) - 1)
    for by, spread in (("std", mpmath.sqrt(variance)), ("var", variance)):
        expected = [float(each / (spread + 1e-9)) for each in centred]
        function = partial(surrogate.normalize_gradient, dims=0, by=by, **options)
        actual = gradient(function, x, x * signs, dtype)[1]
        assert_near(actual, expected, rtol=1e-5, atol=1e-5 * max(map(abs, expected)))


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda x: surrogate.gauss_max(x, x, 1e-50), ValueError, "sigma must be above 0, and from"),
        (lambda x: surrogate.normalize_gradient(x, 0, 1e-50), ValueError, "scale must be"),
        (lambda x: sorting.soft_permute_by_column(x, 1e-50), ValueError, "temperature must be"),
        (lambda x: sorting.soft_rank(x, "l2", 1e-310), ValueError, "0, or from 1e-300"),
        (lambda x: sorting.soft_sort(x, descending="no"), TypeError, "True or False, not 'no'"),
        (lambda x: sorting.isotonic_regression(x, "decreasing"), TypeError, "increasing must be"),
    ],
)
def test_what_cannot_be_honoured_is_refused(call, error, text):
    with pytest.raises(error, match=text):
        call(torch.ones(2, 2))


def test_numpys_integers_and_booleans_are_taken():
    def results(zero, two, yes):
        return [
            sorting.soft_sort(x, dim=zero, descending=yes),
            sorting.soft_sort_by_column(x, column=zero),
            ties.reduce_max(x, zero),
            surrogate.amax_broadcast(x, (zero,)),
            window.window_max(x[0], two),
        ]

    x = torch.randn(3, 4)
    torch.testing.assert_close(results(np.int64(0), np.int64(2), np.True_), results(0, 2, True))
