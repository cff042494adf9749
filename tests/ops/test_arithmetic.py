import numpy as np
import pytest
from numpy import inf, nan

from teletensor.common.errors import InvalidArgumentError
from tests.support.ops.calls.arithmetic import DIVISIONS
from tests.support.ops.examples import assert_values, f32, i32, result


@pytest.mark.parametrize(
    ("name", "inputs", "expected"),
    [
        ("Abs", [i32(-3, 2)], [3, 2]),
        ("Neg", [i32(-3, 2)], [3, -2]),
        ("Sign", [f32(-3, 0, 2, nan)], [-1, 0, 1, nan]),
        ("Sign", [[-2j, 0]], [-1j, 0]),
        ("Square", [np.uint8([3, 17])], [9, 33]),
        ("Ceil", [f32(-1.5, 1.5)], [-1, 2]),
        ("Floor", [f32(-1.5, 1.5)], [-2, 1]),
        ("Round", [f32(-2.5, 0.5, 1.5, 2.6)], [-2, 0, 2, 3]),
        ("Round", [[2**62 + 1]], [2**62 + 1]),
        ("AddV2", [[[10], [20]], [1, 2]], [[11, 12], [21, 22]]),
        ("AddN", [[i32(1, 2), i32(10, 20), i32(100, 200)]], [111, 222]),
        ("Sub", [np.uint8(1), np.uint8(2)], 255),
        ("Mul", [f32(2, 0), f32(3, inf)], [6, nan]),
        ("Maximum", [f32(1, nan, 1), f32(2, 1, nan)], [2, nan, nan]),
        ("Minimum", [f32(1, nan, 1), f32(2, 1, nan)], [1, nan, nan]),
        ("SquaredDifference", [i32(1), i32(4)], [9]),
        ("SquaredDifference", [2 + 2j, 1 + 0j], 5),
        ("Pow", [i32(0, -2), i32(0, 3)], [1, -8]),
        ("Pow", [f32(2, -8), f32(-1, 0.5)], [0.5, nan]),
        ("Div", [i32(7, -7, 7, -7), i32(2, 2, -2, -2)], [3, -3, -3, 3]),
        ("Div", [[2**62 + 3], [2]], [2**61 + 1]),
        ("Div", [i32(-(2**31)), i32(-1)], [-(2**31)]),
        ("RealDiv", [f32(1, -1, 0), f32(2, 0, 0)], [0.5, -inf, nan]),
        ("Reciprocal", [f32(4, 0)], [0.25, inf]),
        ("Reciprocal", [i32(1, -1, -2)], [1, -1, 0]),
        ("FloorDiv", [i32(7, -7), i32(-2, 2)], [-4, -4]),
        ("FloorDiv", [1.0, 0.1], 10),
        ("FloorDiv", [3 - 3j, 2 + 0j], 1 - 2j),
        ("FloorMod", [i32(7, -7), i32(-3, 3)], [-2, 2]),
        ("Mod", [i32(7, -7, -(2**31)), i32(-3, 3, -1)], [1, -1, 0]),
        ("DivNoNan", [f32(1, nan, 1), f32(0, 0, 2)], [0, 0, 0.5]),
        ("MulNoNan", [f32(inf, nan, 0, 2), f32(0, 0, inf, 3)], [0, 0, nan, 6]),
        ("Xdivy", [f32(0, 0, 1), f32(0, nan, 0)], [0, 0, inf]),
        ("Xlogy", [f32(0, 0, 1, 5), f32(0, -1, 0, 1)], [0, 0, -inf, 0]),
        ("Xlog1py", [f32(0, 1, 5), f32(-1, -1, 0)], [0, -inf, 0]),
        ("ClipByValue", [f32(-1, 1, 5, nan), np.float32(0), f32(2, 2, 3, 2)], [0, 1, 3, nan]),
        ("ClipByValue", [[0, 5], 3, 1], [3, 3]),
        ("ClipByValue", [[5 + 5j, -1 + 2j], 0j, 1 + 3j], [1 + 3j, 2j]),
    ],
)
def test_values(name, inputs, expected):
    assert_values(result(name, *inputs), expected)


@pytest.mark.parametrize("name", DIVISIONS)
def test_an_integer_zero_divisor_is_refused_only_if_something_is_divided(name):
    with pytest.raises(InvalidArgumentError, match="division by zero"):
        result(name, i32(1, 2), i32(1, 0))
    assert_values(result(name, i32(), i32(0)), [])


@pytest.mark.parametrize(
    ("name", "inputs", "complaint"),
    [
        ("Reciprocal", [i32(0)], "division by zero"),
        ("Pow", [i32(2, 2), i32(1, -3)], "holds -3"),
        ("AddV2", [f32(1, 2), f32(1, 2, 3)], "do not broadcast"),
        ("AddN", [[f32(1, 2), f32(1)]], "must be equal"),
        ("ClipByValue", [[1, 2], [0], 3], "clip_value_min must be a scalar"),
    ],
)
def test_refusals(name, inputs, complaint):
    with pytest.raises(InvalidArgumentError, match=complaint):
        result(name, *inputs)
