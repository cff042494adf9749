import math

import numpy as np
import pytest
from numpy import inf, nan

from teletensor.common.errors import InvalidArgumentError
from tests.support.ops.calls.elementary import FUNCTIONS, FUSED
from tests.support.ops.examples import assert_values, f32, result


@pytest.mark.parametrize(("dtype", "rtol"), [("bfloat16", 1e-2), ("float16", 1e-3), ("float32", 1e-6), (float, 1e-14)])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_agree_with_the_standard_library(name, dtype, rtol):
    points = [2**-12, 0.75, 3.0]
    assert_values(result(name, np.array(points, dtype)), [FUNCTIONS[name](x) for x in points], rtol)


@pytest.mark.parametrize(
    ("name", "inputs", "expected"),
    [
        ("Sigmoid", [f32(-inf, -200, 0, 200, inf, nan)], [0, 0, 0.5, 1, 1, nan]),
        ("Rsqrt", [f32(0, -1, inf)], [inf, nan, 0]),
        ("Log", [f32(0, -1)], [-inf, nan]),
        ("Erf", [f32(-inf, inf, nan)], [-1, 1, nan]),
        ("Atan2", [[1.0, 0.0], [0.0, -1.0]], [math.pi / 2, math.pi]),
        ("ReciprocalGrad", [1 + 1j, 1 + 0j], 2j),
        ("SqrtGrad", [1j, 1 + 0j], 0.5j),
        ("RsqrtGrad", [1j, 1 + 0j], -0.5j),
    ],
)
def test_values(name, inputs, expected):
    assert_values(result(name, *inputs), expected)


@pytest.mark.parametrize("name", FUSED)
def test_fused_gradients_agree_with_finite_differences(name):
    x, dy, step = np.array([0.5, 2.0]), np.array([3.0, -1.0]), 1e-6
    slope = (result(name, x + step) - result(name, x - step)) / (2 * step)
    assert_values(result(f"{name}Grad", result(name, x), dy), slope * dy, rtol=1e-7)


@pytest.mark.parametrize("name", ["ReciprocalGrad", "SqrtGrad", "RsqrtGrad"])
def test_a_zero_gradient_stays_zero_at_a_pole(name):
    assert_values(result(name, f32(0, inf, nan), f32(0, 0, 0)), [0, 0, 0])


def test_fused_gradients_do_not_broadcast():
    with pytest.raises(InvalidArgumentError, match="must be equal"):
        result("TanhGrad", f32(1, 2), f32(1))
