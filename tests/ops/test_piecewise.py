import pytest
import torch
from hypothesis import given
from hypothesis.extra.numpy import mutually_broadcastable_shapes

from gradmark.ops.piecewise import piecewise_linear
from gradmark.ops.piecewise.registered import LADDER
from support.catalogue import OPS, assert_near, gradient


@pytest.fixture(params=LADDER, scope="module")
def function(request):
    with torch.compiler.set_stance("force_eager"):
        yield lambda *arguments: piecewise_linear(*arguments, implementation=request.param)


def test_dx_depends_on_the_cotangent(function):
    assert_near(gradient(lambda x: function(x, 0.5, 2.0), [-2, 3], [10, 100])[1], [5, 200])


def test_the_slope_does_not_cancel(function):
    value, dx = gradient(lambda x: function(x, 1.0, 1e-8), [1.0])
    assert_near(torch.cat([value, dx]), [1e-8, 1e-8])


def test_zero_is_on_the_positive_side(function):
    assert_near(gradient(lambda x: function(x, 0.5, 2.0), [0.0, -0.0], [1, 1])[1], [2, 2])


def assert_matches_reference(function, shapes):
    arguments = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    actual, expected = function(*arguments), OPS["piecewise_linear"].reference(*arguments)
    g = torch.randn_like(expected)
    torch.testing.assert_close(
        (actual, *torch.autograd.grad(actual, arguments, g)),
        (expected, *torch.autograd.grad(expected, arguments, g)),
    )


@given(mutually_broadcastable_shapes(num_shapes=3, max_dims=4, min_side=0, max_side=4))
def test_any_broadcast(function, shapes):
    assert_matches_reference(function, shapes.input_shapes)


@pytest.mark.parametrize(
    "shapes",
    [[(5000, 1), (1, 1), (1, 1)], [(300, 7), (7,), (7,)], [(2, 3, 4100), (3, 1), ()]],
    ids=str,
)
def test_several_tiles(function, shapes):
    assert_matches_reference(function, shapes)


def test_shapes_that_do_not_broadcast(function):
    with pytest.raises(ValueError, match="do not broadcast"):
        function(torch.zeros(2, 3), torch.zeros(2), torch.zeros(3))
