import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

from teletensor.common.errors import InvalidArgumentError, UnimplementedError
from teletensor.common.ops import OPS
from tests.support.ops.calls.pooling import draw_pooling
from tests.support.ops.harness import evaluate
from tests.support.ops.windows import reads

many_examples = settings(max_examples=max(100, settings().max_examples))


def windows_of(pooled_shape, axes):
    elements = [[reads(i, *axis)[1] for i in range(count)] for count, axis in zip(pooled_shape, axes, strict=True)]
    for at in np.ndindex(pooled_shape):
        yield at, np.ix_(*(along[i] for along, i in zip(elements, at, strict=True)))


@many_examples
@given(data=st.data())
def test_means_follow_the_definition(data):
    x, grad, attrs, axes = draw_pooling(data.draw, OPS["AvgPool"], "float64")
    y, dx = np.zeros_like(grad), np.zeros_like(x)
    for at, window in windows_of(grad.shape, axes):
        y[at] = x[window].mean()
        dx[window] += grad[at] / x[window].size
    assert_allclose(evaluate("AvgPool", x, **attrs)[0], y, atol=1e-12)
    assert_allclose(evaluate("AvgPoolGrad", np.int32(x.shape), grad, **attrs)[0], dx, atol=1e-12)


@many_examples
@given(data=st.data())
def test_maxima_follow_the_definition_and_ties_go_to_the_first(data):
    x, grad, attrs, axes = draw_pooling(data.draw, OPS["MaxPool"], "int32")
    y, dx, positions = np.zeros_like(grad), np.zeros_like(x), np.arange(x.size).reshape(x.shape)
    for at, window in windows_of(grad.shape, axes):
        y[at] = x[window].max()
        dx.flat[positions[window].flat[x[window].argmax()]] += grad[at]
    assert_array_equal(evaluate("MaxPool", x, **attrs)[0], y)
    assert_array_equal(evaluate("MaxPoolGrad", x, y, grad, **attrs)[0], dx)


@pytest.mark.parametrize("copies", [1, 4], ids=["fewer windows than taps", "more windows than taps"])
@pytest.mark.parametrize(
    ("window", "maximum", "grad", "routed"),
    [
        ([1, nan, nan], nan, 5, [0, 5, 0]),
        ([-inf, -inf, -inf], -inf, 5, [5, 0, 0]),
        ([1, 2, 2], 2, inf, [0, inf, 0]),
    ],
)
def test_maxima_with_values_that_are_not_finite(copies, window, maximum, grad, routed):
    attrs = {"ksize": [1, 1, 3, 1], "strides": [1, 1, 3, 1], "padding": "VALID"}
    x = np.float32(window * copies).reshape(1, 1, -1, 1)
    [y] = evaluate("MaxPool", x, **attrs)
    assert_array_equal(y.ravel(), [maximum] * copies)
    assert_array_equal(evaluate("MaxPoolGrad", x, y, np.full_like(y, grad), **attrs)[0].ravel(), routed * copies)


def test_pooling_across_channels():
    x = np.int8([-1, -5, 2, 3]).reshape(1, 1, 1, 4)
    assert_array_equal(
        evaluate("MaxPool", x, ksize=[1, 1, 1, 2], strides=[1, 1, 1, 2], padding="VALID")[0].ravel(), [-1, 3]
    )


def test_padding_may_be_longer_than_the_input():
    x = np.float32([-2, -1]).reshape(1, 1, 2, 1)
    attrs = {
        "ksize": [1, 1, 6, 1],
        "strides": [1] * 4,
        "padding": "EXPLICIT",
        "explicit_paddings": [0, 0, 0, 0, 5, 5, 0, 0],
    }
    [y] = evaluate("MaxPool", x, **attrs)
    assert_array_equal(y.ravel(), [-2] + [-1] * 6)
    assert_array_equal(evaluate("MaxPoolGrad", x, y, np.ones_like(y), **attrs)[0].ravel(), [1, 6])


@pytest.mark.parametrize(("name", "expected"), [("AvgPool", 1.5), ("MaxPool", 3)])
def test_a_huge_window_costs_no_more_than_the_input(name, expected):
    [y] = evaluate(
        name, np.arange(4.0).reshape(1, 2, 2, 1), ksize=[1, 2**62, 2**62, 1], strides=[1] * 4, padding="SAME"
    )
    assert_array_equal(y.ravel(), [expected] * 4)


@pytest.mark.parametrize(
    ("attrs", "error", "complaint"),
    [
        ({"ksize": [1, 9, 1, 1]}, InvalidArgumentError, "spans 9 does not fit"),
        ({"ksize": [1] * 5}, InvalidArgumentError, "ksize must be 4 positive numbers"),
        ({"padding": "EXPLICIT", "explicit_paddings": [0, 0, 1, 0, 0, 0, 0, 0]}, InvalidArgumentError, "smaller than"),
        ({"data_format": "NCHW_VECT_C"}, UnimplementedError, "NCHW_VECT_C"),
    ],
)
def test_bad_geometry_is_explained(attrs, error, complaint):
    with pytest.raises(error, match=complaint):
        evaluate("MaxPool", np.ones((1, 2, 2, 1)), **{"ksize": [1] * 4, "strides": [1] * 4, "padding": "VALID"} | attrs)
