import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

from teletensor.common import dtypes
from teletensor.common.errors import InvalidArgumentError
from tests.support.ops.harness import evaluate

CORNERS = np.float32([nan, inf, -inf, 0, -1, 1, 6, 7])


@pytest.mark.parametrize(
    ("name", "attrs", "expected"),
    [
        ("Relu", {}, [nan, inf, 0, 0, 0, 1, 6, 7]),
        ("Relu6", {}, [nan, 6, 0, 0, 0, 1, 6, 6]),
        ("LeakyRelu", {}, [nan, inf, -inf, 0, -0.2, 1, 6, 7]),
        ("LeakyRelu", {"alpha": 2}, [nan, inf, -inf, 0, -2, 1, 6, 7]),
        ("LeakyRelu", {"alpha": 0}, [nan, inf, nan, 0, 0, 1, 6, 7]),
        ("Elu", {}, [nan, inf, -1, 0, 1 / np.e - 1, 1, 6, 7]),
        ("Softplus", {}, [nan, inf, 0, *np.log(1 + np.exp([0, -1, 1, 6, 7]))]),
    ],
)
def test_activations_at_the_corners(name, attrs, expected):
    assert_allclose(evaluate(name, CORNERS, **attrs)[0], expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "attrs", "slopes"),
    [
        ("ReluGrad", {}, [0, 1, 0, 0, 0, 1, 1, 1]),
        ("Relu6Grad", {}, [0, 0, 0, 0, 0, 1, 0, 0]),
        ("LeakyReluGrad", {}, [0.2, 1, 0.2, 0.2, 0.2, 1, 1, 1]),
        ("LeakyReluGrad", {"alpha": 2}, [2, 1, 2, 2, 2, 1, 1, 1]),
        ("EluGrad", {}, [1, 1, -inf, 1, 0, 1, 1, 1]),
        ("SoftplusGrad", {}, [nan, 1, 0, *1 / (1 + np.exp([0, 1, -1, -6, -7]))]),
    ],
)
def test_gradients_at_the_corners(name, attrs, slopes):
    assert_allclose(evaluate(name, np.full_like(CORNERS, 4), CORNERS, **attrs)[0] / 4, slopes, rtol=1e-6)


@pytest.mark.parametrize("dtype", [dtypes.FLOAT32, dtypes.FLOAT64])
def test_small_results_keep_their_precision(dtype):
    x, rtol = -np.geomspace(1e-30, 80, 2000).astype(dtype), 8 * np.finfo(dtype).eps
    assert_allclose(evaluate("Elu", x)[0], np.expm1(x.astype(float)), rtol)
    assert_allclose(evaluate("Softplus", x)[0], np.log1p(np.exp(x.astype(float))), rtol)


def test_a_bias_follows_the_channel_axis():
    zeros, bias = np.zeros((1, 2, 2), "int8"), np.int8([1, 2])
    assert_array_equal(evaluate("BiasAdd", zeros, bias)[0], [[[1, 2], [1, 2]]])
    assert_array_equal(evaluate("BiasAdd", zeros, bias, data_format="NCHW")[0], [[[1, 1], [2, 2]]])
    grad = np.int8([[[1, 2], [3, 4]]])
    assert_array_equal(evaluate("BiasAddGrad", grad)[0], [4, 6])
    assert_array_equal(evaluate("BiasAddGrad", grad, data_format="NCHW")[0], [3, 7])


def test_a_bias_does_not_broadcast():
    with pytest.raises(InvalidArgumentError, match=r"bias must have shape \(3,\)"):
        evaluate("BiasAdd", np.ones((2, 3)), np.ones(1))


def test_a_narrow_bias_gradient_does_not_stall():
    assert_array_equal(evaluate("BiasAddGrad", np.ones((1024, 2), dtypes.BFLOAT16))[0], [1024, 1024])
