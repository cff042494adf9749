import numpy as np
import pytest

from teletensor.common import dtypes
from tests.support.ops.drawing import assert_refused, values_of
from tests.support.ops.harness import evaluate


def test_constant_tensors():
    assert values_of("ZerosLike", [np.nan, np.inf]) == [[0, 0]]
    assert values_of("OnesLike", [False]) == [[True]]
    assert values_of("Fill", [1, 2], np.uint64(2**64 - 1)) == [[[2**64 - 1] * 2]]
    assert values_of("Fill", 2, [7]) == [[7, 7]]


@pytest.mark.parametrize(
    ("dtype", "bounds"),
    [
        ("int32", (3, 3, 1)),
        ("int32", (7, -3, -3)),
        ("int8", (-128, 127, 1)),
        ("int8", (127, -128, -128)),
        ("int64", (-(2**63), 1, 2**62)),
        ("uint64", (2**64 - 4, 2**64 - 1, 2)),
    ],
)
def test_an_integer_range_is_exact_to_the_ends_of_its_dtype(dtype, bounds):
    assert values_of("Range", *np.array(bounds, dtype)) == [list(range(*bounds))]


def test_a_float_range_is_counted_in_its_own_dtype_and_does_not_drift():
    assert len(evaluate("Range", *np.float32([0, 0.3, 0.1]))[0]) == 3
    assert evaluate("Range", *np.float32([0, 1000, 0.1]))[0][-1] == np.float32(9999) * np.float32(0.1)
    assert evaluate("Range", *np.array([0, 1024, 1], dtypes.BFLOAT16))[0][1000] == 1000


def test_one_hot_is_all_off_for_an_index_out_of_range():
    assert values_of("OneHot", [1, -1, 2], np.int32(2), 5, 3) == [[[3, 5], [3, 3], [3, 3]]]
    assert values_of("OneHot", [1, 0, 0], np.int32(2), 1, 0, axis=0) == [[[0, 1, 1], [1, 0, 0]]]


def test_one_hot_may_be_deeper_than_its_indices_can_count():
    assert np.flatnonzero(evaluate("OneHot", np.uint8(4), np.int32(300), 1, 0)[0]).tolist() == [4]


def test_refusals_say_what_is_wrong():
    assert_refused("value must be a scalar", "Fill", [2], [1, 2])
    assert_refused("delta must not be zero", "Range", 0, 1, 0)
    assert_refused("steps of 1 do not lead from 3 to 0", "Range", 3, 0, 1)
    assert_refused("do not lead", "Range", 0.0, np.nan, 1.0)
    assert_refused("too many to count", "Range", 0.0, np.inf, 1.0)
    assert_refused("axis -2 is not in [-1, 1]", "OneHot", [0], np.int32(2), 1, 0, axis=-2)
