import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

from tests.support.ops.drawing import assert_refused, either_sign, ints, tensor, values_of
from tests.support.ops.harness import Call, allowed, calls_of, evaluate, shapes

X = np.arange(12).reshape(3, 4)


def encode(subscript, dtype="int32"):
    """Gives begin, end and strides, and the masks, for what Python has between the brackets."""
    masks = dict.fromkeys(["begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask"], 0)
    entries = []
    for position, item in enumerate(subscript if isinstance(subscript, tuple) else (subscript,)):
        if isinstance(item, slice):
            entries.append((item.start or 0, item.stop or 0, item.step or 1))
            masks["begin_mask"] |= (item.start is None) << position
            masks["end_mask"] |= (item.stop is None) << position
        else:
            entries.append((item if isinstance(item, int) else 0, 0, 1))
            masks[{...: "ellipsis_mask", None: "new_axis_mask"}.get(item, "shrink_axis_mask")] |= 1 << position
    return list(np.array(entries, dtype).reshape(-1, 3).T), masks


@calls_of("Slice")
def slices(draw, op):
    shape, dtype = draw(shapes()), draw(allowed(op, "Index"))
    begin = [draw(st.integers(0, size)) for size in shape]
    sizes = [draw(st.integers(-1, size - start)) for size, start in zip(shape, begin, strict=True)]
    return Call([tensor(draw, op, shape), np.array(begin, dtype), np.array(sizes, dtype)])


@calls_of("StridedSlice", "StridedSliceGrad")
def strided_slices(draw, op):
    shape, dtype = draw(shapes()), draw(allowed(op, "Index"))
    x, subscript = tensor(draw, op, shape), draw(basic_indices(shape, allow_newaxis=True))
    bounds, masks = encode(subscript, dtype)
    if op.name == "StridedSlice":
        return Call([x, *bounds], masks)
    return Call([np.array(shape, dtype), *bounds, np.asarray(x[subscript])], masks)


@calls_of("ReverseV2")
def reversals(draw, op):
    shape = draw(shapes())
    chosen = [axis for axis in range(len(shape)) if draw(st.booleans())]
    return Call([tensor(draw, op, shape), ints(draw, op, "Tidx", either_sign(draw, chosen, len(shape)))])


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
