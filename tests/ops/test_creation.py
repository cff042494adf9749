import numpy as np
import pytest
from hypothesis import strategies as st

from teletensor.common import dtypes
from tests.support.ops.drawing import assert_refused, ints, tensor, values_of
from tests.support.ops.harness import Call, allowed, arrays, calls_of, evaluate, shapes


@calls_of("ZerosLike", "OnesLike")
def likenesses(draw, op):
    return Call([tensor(draw, op, draw(shapes()))])


@calls_of("Fill")
def fills(draw, op):
    return Call([ints(draw, op, "index_type", draw(shapes())), tensor(draw, op, ())])


@calls_of("Range")
def ranges(draw, op):
    dtype = draw(allowed(op, "Tidx"))
    low, high = sorted(draw(arrays(dtype, (2,), -20, 20)))
    step = draw(arrays(dtype, (), 1, 3))
    downwards = dtype.kind != "u" and draw(st.booleans())
    return Call([np.asarray(value, dtype) for value in ((high, low, -step) if downwards else (low, high, step))])


@calls_of("OneHot")
def one_hots(draw, op):
    indices = tensor(draw, op, draw(shapes(max_rank=3)), "TI")
    on, off = tensor(draw, op, (2,))
    return Call([indices, np.int32(draw(st.integers(0, 5))), on, off], {"axis": draw(st.integers(-1, indices.ndim))})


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
