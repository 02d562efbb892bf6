import math
from fractions import Fraction
from functools import partial

import pytest
import torch
from scipy import stats

from gradmark.ops import surrogate
from gradmark.ops.surrogate.implementations import LOADERS
from support.catalogue import assert_near, gradient

INF = math.inf


@pytest.fixture(autouse=True)
def _uncompiled():
    with torch.compiler.set_stance("force_eager"):
        yield


def implementations(op):
    return [partial(getattr(surrogate, op), implementation=name) for name in LOADERS[op]]


@pytest.mark.parametrize(
    ("op", "operands", "value", "expected"),
    [
        ("min_first", [3, 1], 1, [10, 0]),
        ("min_first", [INF, 1], 1, [10, 0]),
        ("min_both", [3, -INF], -INF, [10, 10]),
        ("max_split", [1e-8, -1e8], 1e-8, [5, 5]),
        ("max_proportional", [3, 1], 3, [7.5, 2.5]),
        ("max_proportional", [0, 0], 0, [0, 0]),
        ("max_proportional", [1e-10, 0], 1e-10, [1, 0]),
        ("gauss_max", [1, 1], 1, [5, 5]),
        ("gauss_max", [0, 12], 12, [9.865876e-9, 10]),
        ("gauss_max", [-INF, 2], 2, [0, 10]),
        ("gauss_max", [-INF, -INF], -INF, [5, 5]),
    ],
)
def test_binary_rules(op, operands, value, expected):
    for function in implementations(op):
        if function.keywords["implementation"] == "straight_through" and operands == [-INF, -INF]:
            continue  # it has no way to see a tie in inf − inf; docs/ops.md says so
        actual = gradient(lambda x, f=function: f(x[0], x[1]), operands, 10.0)
        assert_near(actual[0], value, rtol=0)
        assert_near(actual[1], expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("op", "row", "value", "expected"),
    [
        ("amin_broadcast", [3, 1, INF], 1, [10, 10, 10]),
        ("amax_broadcast", [3, 1, -INF], 3, [10, 10, 10]),
        ("amax_proportional", [3, 1, 0], 3, [7.5, 2.5, 0]),
        ("amax_proportional", [0, 0], 0, [0, 0]),
        ("amax_proportional_unclamped", [0, 0], 0, [5, 5]),
        ("amax_proportional_unclamped", [3 * 2**-140, 2**-140], 3 * 2**-140, [7.5, 2.5]),
    ],
)
def test_reduction_rules(op, row, value, expected):
    for function in implementations(op):
        actual = gradient(partial(function, dim=0), row, 10.0)
        assert_near(actual[0], value, rtol=0)
        assert_near(actual[1], expected)


def test_gauss_max_keeps_its_tail_in_float32():
    d = torch.linspace(-12.5, 12.5, 2001)
    for function in implementations("gauss_max"):
        _, da = gradient(lambda a, f=function: f(a, 0.0, 1.0), d, torch.ones_like(d))
        assert_near(da, stats.norm.cdf(d.double()), rtol=1e-4)


@pytest.mark.parametrize("op", ["max_proportional", "amax_proportional"])
def test_the_floor_survives_half_precision(op):
    for function in implementations(op):
        second = 0 if op.startswith("a") else torch.zeros(2).half()
        _, da = gradient(lambda a, f=function, b=second: f(a, b), [0, 0], dtype=torch.float16)
        assert da.tolist() == [0, 0]


def test_binary_ops_broadcast():
    a, b = torch.rand(3, 1, requires_grad=True), torch.rand(4, requires_grad=True)
    for function in implementations("max_proportional"):
        da, db = torch.autograd.grad(function(a, b).sum(), (a, b))
        assert_near(da, (a / (a + b)).sum(1, keepdim=True).detach())
        assert_near(db, (b / (a + b)).sum(0).detach())


@pytest.mark.parametrize("by", ["var", "std"])
@pytest.mark.parametrize("dims", [1, (0, 2), (2, 1, 0)], ids=str)
def test_normalize_gradient(by, dims):
    g = torch.randn(3, 4, 5, dtype=torch.float64)
    spread = getattr(g.numpy(), by)(dims, ddof=1, keepdims=True)
    expected = (g.numpy() - g.numpy().mean(dims, keepdims=True)) / (2.5 * (spread + 1e-9))
    for function in implementations("normalize_gradient"):
        normalize = partial(function, dims=dims, scale=2.5, by=by)
        assert_near(gradient(normalize, g, g, torch.float64)[1], expected, 1e-12)


@pytest.mark.parametrize("cotangent", [[0.7], [0.1] * 7, [1e8 + 8] * 1001], ids=len)
def test_a_constant_cotangent_normalizes_to_zero(cotangent):
    for function in implementations("normalize_gradient"):
        assert not gradient(partial(function, dims=0), cotangent, cotangent)[1].any()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda x: surrogate.gauss_max(x, x, sigma=0), "sigma"),
        (lambda x: surrogate.normalize_gradient(x, 0, 0.0), "scale"),
        (lambda x: surrogate.normalize_gradient(x, 0, 1.0, by="mad"), "by must be"),
        (lambda x: surrogate.normalize_gradient(x, (0, -2)), "only once"),
        (lambda x: surrogate.amax_broadcast(x, 2), "out of range"),
        (lambda x: surrogate.min_both(x, x.T), "do not broadcast"),
    ],
)
def test_bad_arguments(call, cause):
    with pytest.raises(ValueError, match=cause):
        call(torch.zeros(2, 3))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("offset", "size"), [(0, 1), (1e6, 1), (0, 1e36), (0, 1e-20), (3, 0)])
def test_the_fused_normalizer_keeps_its_digits(dtype, offset, size):
    g = (offset + size * torch.randn(3, 333, dtype=torch.float64)).to(dtype)
    g[1, 0] = offset + 99 * size  # the element that the sums are taken from
    exact = [[Fraction(x) for x in row] for row in g.tolist()]
    centred = torch.tensor(
        [[float(x - mean) for x in row] for row in exact for mean in [sum(row) / 333]],
        dtype=torch.float64,
    )
    expected = centred / (centred.std(1, keepdim=True) + 1e-9)
    _, actual = gradient(
        lambda x: surrogate.normalize_gradient(x, 1, by="std", implementation="cpp"), g, g, dtype
    )
    eps = torch.finfo(dtype).eps
    assert_near(actual, expected, rtol=8 * eps, atol=8 * eps * float(expected.abs().max()))
