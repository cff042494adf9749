import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from teletensor.common import dtypes
from tests.support.ops.calls import STRATEGIES
from tests.support.ops.drawing import assert_refused, values_of
from tests.support.ops.harness import evaluate


@given(STRATEGIES["Where"])
def test_where_lists_coordinates_in_row_major_order(call):
    x = call.inputs[0].T
    assert values_of("Where", x) == [[list(point) for point in np.ndindex(x.shape) if x[point]]]


def test_where_counts_nan_and_not_negative_zero():
    assert values_of("Where", np.array([-0.0, np.nan], dtypes.BFLOAT16)) == [[[1]]]


def test_list_diff_keeps_order_and_repeats():
    assert values_of("ListDiff", [5, 1, 5, 2, 0], [2, 1, 7]) == [[5, 5, 0], [0, 2, 4]]


@pytest.mark.parametrize(
    "x",
    [
        np.int32([]),
        np.int32([3, 1, 3, 2, 1]),
        np.int64([2**63 - 1, -(2**63), 2**63 - 1]),
        np.uint64([2**63, 2**63 - 1, 2**63]),
        np.arange(300).astype("int8"),
        np.array([True, False, True]),
        np.array([2j, 1, 2j]),
    ],
)
def test_unique_keeps_the_order_of_first_appearance(x):
    distinct = list(dict.fromkeys(x.tolist()))
    assert values_of("Unique", x) == [distinct, [distinct.index(value) for value in x.tolist()]]


@pytest.mark.parametrize("dtype", [dtypes.BFLOAT16, dtypes.FLOAT64, dtypes.COMPLEX64])
def test_in_a_set_nan_equals_nothing_and_the_zeros_are_equal(dtype):
    x = np.array([np.nan, -0.0, 0.0, np.nan, 1], dtype)
    assert values_of("Unique", x)[1] == [0, 1, 1, 2, 3]
    assert values_of("ListDiff", x, x[:2])[1] == [0, 3, 4]


@given(st.lists(st.sampled_from([-math.inf, -0.0, 0.0, 1.0, math.inf, math.nan]), min_size=6, max_size=6), st.data())
def test_top_k_puts_nan_first_and_gives_ties_to_the_lower_index(row, data):
    x, k = np.array([row, row[::-1], range(6)]), data.draw(st.integers(1, 6))
    expected = [sorted(range(6), key=lambda i, r=r: (0, 0) if math.isnan(r[i]) else (1, -r[i]))[:k] for r in x]
    values, indices = evaluate("TopKV2", x, k)
    assert indices.tolist() == expected
    np.testing.assert_array_equal(values, np.take_along_axis(x, indices, axis=1))


def test_top_k_orders_the_ends_of_an_integer_dtype():
    assert values_of("TopKV2", np.int8([-128, 127, 0, 127]), 3) == [[127, 127, 0], [1, 3, 2]]
    assert values_of("TopKV2", np.uint8([0, 255, 0]), 2) == [[255, 0], [1, 0]]


def test_refusals_say_what_is_wrong():
    assert_refused("x must be a vector", "Unique", [[1]])
    assert_refused("y must be a vector", "ListDiff", [1], 1)
    assert_refused("k = 3 is not in [0, 2]", "TopKV2", [1, 2], 3)
    assert_refused("int16 cannot index 40000 elements", "TopKV2", np.zeros(40000), 1, index_type="int16")


def test_ties_count_as_in_the_top_k_and_bad_rows_do_not():
    predictions = np.float32([[1, 1, 0], [1, 1, 0], [1, np.nan, 0], [1, 1, 0]])
    assert values_of("InTopKV2", predictions, np.int32([1, 2, 0, 3]), np.int32(1)) == [[True, False, False, False]]
