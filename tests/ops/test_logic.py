import numpy as np
import pytest
from numpy import inf, nan

from teletensor.common.errors import InvalidArgumentError
from tests.support.ops.examples import assert_values, f32, i32, result

PAIRS = [f32(1, 2, 3, nan), f32(2, 2, 2, nan)]
SQUARES = [[[1, 2], [3, 4]], [[5, 6], [7, 8]]]


@pytest.mark.parametrize(
    ("name", "inputs", "expected"),
    [
        ("Less", PAIRS, [1, 0, 0, 0]),
        ("LessEqual", PAIRS, [1, 1, 0, 0]),
        ("Greater", PAIRS, [0, 0, 1, 0]),
        ("GreaterEqual", PAIRS, [0, 1, 1, 0]),
        ("Equal", PAIRS, [0, 1, 0, 0]),
        ("NotEqual", PAIRS, [1, 0, 1, 1]),
        ("IsFinite", [f32(1, -inf, nan)], [1, 0, 0]),
        ("IsInf", [f32(1, -inf, nan)], [0, 1, 0]),
        ("IsNan", [f32(1, -inf, nan)], [0, 0, 1]),
        ("LogicalNot", [[True, False]], [0, 1]),
        ("LogicalAnd", [[[True], [False]], [True, False]], [[1, 0], [0, 0]]),
        ("LogicalOr", [[[True], [False]], [True, False]], [[1, 1], [1, 0]]),
        ("Invert", [np.uint8([0, 5])], [255, 250]),
        ("BitwiseAnd", [0b1100, 0b1010], 0b1000),
        ("BitwiseOr", [0b1100, 0b1010], 0b1110),
        ("BitwiseXor", [0b1100, 0b1010], 0b0110),
        ("LeftShift", [i32(1), i32(-1, 3, 31, 40)], [1, 8, -(2**31), -(2**31)]),
        ("RightShift", [i32(-8), i32(-1, 2, 40)], [-8, -2, -1]),
        ("RightShift", [np.uint8(255), np.uint8(200)], 1),
        ("Select", [False, *SQUARES], [[5, 6], [7, 8]]),
        ("Select", [[True, False], *SQUARES], [[1, 2], [7, 8]]),
        ("SelectV2", [[True, False], *SQUARES], [[1, 6], [3, 8]]),
    ],
)
def test_values(name, inputs, expected):
    assert_values(result(name, *inputs), expected)


@pytest.mark.parametrize(("name", "answer"), [("Equal", False), ("NotEqual", True)])
def test_incompatible_shapes_can_compare_as_unequal(name, answer):
    assert_values(result(name, [1, 2], [1, 2, 3], incompatible_shape_error=False), answer)
    assert_values(result(name, [1, 2], [1], incompatible_shape_error=False), [not answer, answer])
    with pytest.raises(InvalidArgumentError, match="do not broadcast"):
        result(name, [1, 2], [1, 2, 3])


def test_select_does_not_broadcast_its_condition():
    with pytest.raises(InvalidArgumentError, match="one element per row"):
        result("Select", [[True, False]], *SQUARES)


@pytest.mark.parametrize(("values", "found"), [([1, nan], "NaN"), ([-inf], "Inf"), ([nan, inf], "Inf and NaN")])
def test_check_numerics_says_what_it_found(values, found):
    with pytest.raises(InvalidArgumentError, match=f"loss: the tensor has {found} values"):
        result("CheckNumerics", values, message="loss")
