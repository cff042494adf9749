import numpy as np
import pytest

from teletensor.common import dtypes
from teletensor.common.errors import ResourceExhaustedError
from tests.support.ops.drawing import assert_refused, values_of
from tests.support.ops.harness import evaluate


def test_segment_sum_leaves_zeros_for_missing_ids():
    assert values_of("SegmentSum", [1, 2, 4], [1, 1, 3]) == [[0, 3, 0, 4]]
    assert evaluate("SegmentSum", np.zeros((0, 2)), np.int32([]))[0].shape == (0, 2)


def test_unsorted_segments_leave_out_negative_ids():
    data, ids = np.int8([[1, 2], [4, 8]]), [[2, -1], [0, 2]]
    assert values_of("UnsortedSegmentSum", data, ids, 3) == [[4, 0, 9]]
    assert values_of("UnsortedSegmentMax", data, ids, 3) == [[4, -128, 8]]
    assert values_of("UnsortedSegmentSum", data, [-1, -2], 0) == [[]]


def test_a_scalar_id_moves_the_whole_tensor():
    assert values_of("UnsortedSegmentSum", [1, 2], 1, 2) == [[[0, 0], [1, 2]]]


def test_a_sum_of_halves_does_not_stall():
    ones, ids = np.ones(3000, "float16"), np.zeros(3000, int)
    assert values_of("SegmentSum", ones, ids) == values_of("UnsortedSegmentSum", ones, ids, 1) == [[3000]]


@pytest.mark.parametrize(("dtype", "lowest"), [(dtypes.FLOAT16, -65504.0), (dtypes.BFLOAT16, -255 * 2.0**120)])
def test_a_segment_maximum_keeps_nan_and_starts_from_the_lowest_finite_value(dtype, lowest):
    (output,) = evaluate("UnsortedSegmentMax", np.array([np.nan, 1, 1, np.nan, -np.inf], dtype), [0, 0, 1, 1, 2], 4)
    np.testing.assert_array_equal(output.astype(float), [np.nan, np.nan, lowest, lowest])


def test_dynamic_stitch_lets_the_last_index_win_and_fills_gaps_with_zeros():
    assert values_of("DynamicStitch", [np.int32([3, 1]), np.int32(1)], [[1, 2], 9]) == [[0, 9, 0, 1]]


def test_an_id_that_asks_for_too_much_memory_is_a_typed_error():
    assert_refused("more elements than any machine", "SegmentSum", [1.0], [2**63 - 1])
    with pytest.raises(ResourceExhaustedError, match="too large"):
        evaluate("SegmentSum", [1.0], [2**58])


def test_refusals_say_what_is_wrong():
    assert_refused("must be sorted, but 0 follows 1", "SegmentSum", [1, 2], [1, 0])
    assert_refused("segment_ids[0] = -1 must not be negative", "SegmentSum", [1, 2], [-1, 0])
    assert_refused("segment id 2 is not in [0, 2)", "UnsortedSegmentSum", [1, 2], [-1, 2], 2)
    assert_refused("must begin with its ids' shape, (1,)", "UnsortedSegmentMax", [1, 2], [0], 2)
    assert_refused("indices[0][1] = -2 is not in [0, 1)", "DynamicStitch", [np.int32([0, -2])], [[1, 2]])
    assert_refused("must have one shape", "DynamicStitch", [np.int32(0), np.int32(1)], [[1, 2], [3]])
