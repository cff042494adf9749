import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import basic_indices

from tests.support.ops.calls.slicing import encode
from tests.support.ops.drawing import assert_refused, values_of
from tests.support.ops.harness import evaluate

X = np.arange(12).reshape(3, 4)


@given(basic_indices((3, 4), allow_newaxis=True))
def test_a_strided_slice_is_pythons_subscript_and_its_gradient_puts_it_back(subscript):
    bounds, masks = encode(subscript, "int64")
    (part,) = evaluate("StridedSlice", X, *bounds, **masks)
    np.testing.assert_array_equal(part, X[subscript], strict=True)
    assert values_of("StridedSliceGrad", X.shape, *bounds, part, **masks) == [(X * np.isin(X, part)).tolist()]


@pytest.mark.parametrize(
    ("name", "inputs", "expected"),
    [
        ("Slice", [[1, 2], [-1, 1]], [[6], [10]]),
        ("StridedSlice", [[2**62, -9], [-(2**62), 9], [-2, 3]], [[8, 11], [0, 3]]),
        ("ReverseV2", [[-1, 0]], [[11, 10, 9, 8], [7, 6, 5, 4], [3, 2, 1, 0]]),
    ],
)
@pytest.mark.usefixtures("numpy_only")
def test_a_slice_is_a_view(name, inputs, expected):
    (output,) = evaluate(name, X, *inputs)
    assert output.tolist() == expected
    assert np.shares_memory(output, X)


def test_an_ellipsis_overrides_a_new_axis_which_overrides_an_index():
    bounds = [1], [2], [1]
    assert evaluate("StridedSlice", X, *bounds, ellipsis_mask=1, new_axis_mask=1)[0].shape == (3, 4)
    assert evaluate("StridedSlice", X, *bounds, new_axis_mask=1, shrink_axis_mask=1)[0].shape == (1, 3, 4)
    assert values_of("StridedSlice", X, *bounds, shrink_axis_mask=1, begin_mask=1) == [[4, 5, 6, 7]]


def test_refusals_say_what_is_wrong():
    assert_refused("begin[0] = -1 is not in [0, 3]", "Slice", X, [-1, 0], [1, 1])
    assert_refused("size[1] = 3 is not in [-1, 2]", "Slice", X, [0, 2], [1, 3])
    assert_refused("strides[0] must not be zero", "StridedSlice", X, [0], [1], [0])
    assert_refused("index 3 is out of range", "StridedSlice", X, [3], [4], [1], shrink_axis_mask=1)
    assert_refused("must be positive", "StridedSlice", X, [1], [0], [-1], shrink_axis_mask=1)
    assert_refused("more than one entry", "StridedSlice", X, [0, 0], [0, 0], [1, 1], ellipsis_mask=3)
    assert_refused("3 axes are indexed", "StridedSlice", X, [0] * 3, [1] * 3, [1] * 3)
    assert_refused("the slice's shape, (2, 4)", "StridedSliceGrad", [3, 4], [0], [2], [1], X)
    assert_refused("names an axis twice", "ReverseV2", X, [1, -1])
