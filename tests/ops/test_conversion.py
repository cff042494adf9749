import numpy as np
import pytest
from numpy import inf, nan

from teletensor.common import dtypes
from tests.support.ops.examples import assert_values, f32, result


@pytest.mark.parametrize("source", dtypes.ALL, ids=str)
def test_every_cast_keeps_zero_and_one(source):
    for target in dtypes.ALL:
        for truncate in False, True:
            assert_values(result("Cast", np.array([0, 1], source), DstT=target, Truncate=truncate), [0, 1])


@pytest.mark.parametrize(
    ("x", "target", "expected"),
    [
        ([-1.9, 1.9], "int32", [-1, 1]),
        ([257, -1], "uint8", [1, 255]),
        ([0.5, nan, -0.0], "bool", [True, True, False]),
        ([1e6], "float16", [inf]),
        ([2 + 3j], "float32", [2]),
        ([1j, 1], "bool", [False, True]),
    ],
)
def test_cast(x, target, expected):
    assert_values(result("Cast", x, DstT=target), expected)


@pytest.mark.parametrize(
    ("source", "target", "spacing", "direction"),
    [
        ("float32", "bfloat16", 2**-7, -1),
        ("float64", "float16", 2**-10, 1),
        ("complex128", "complex64", 2**-23, 1 - 1j),
    ],
)
def test_truncate_rounds_toward_zero(source, target, spacing, direction):
    x = np.array((1 + 0.75 * spacing) * direction, source)
    assert_values(result("Cast", x, DstT=target), (1 + spacing) * direction)
    assert_values(result("Cast", x, DstT=target, Truncate=True), direction)


def test_truncate_keeps_a_nan_whose_payload_it_drops():
    assert_values(result("Cast", np.uint32([0x7F800001]).view("float32"), DstT="bfloat16", Truncate=True), [nan])


def test_an_infinite_part_leaves_the_other_alone():
    z = result("Complex", f32(1, 2), np.float32(inf))
    assert_values(result("Real", z), [1, 2])
    assert_values(result("Imag", z), [inf, inf])


def test_magnitude_and_conjugate():
    assert_values(result("ComplexAbs", 3 - 4j), 5)
    assert_values(result("Conj", 3 - 4j), 3 + 4j)


def test_a_bitcast_splits_and_joins_elements():
    parts = result("Bitcast", np.float32(1), type="uint16")
    assert parts.tolist() == [0, 0x3F80]
    assert result("Bitcast", np.stack([parts, parts], axis=1).T, type="float32").tolist() == [1, 1]
