import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

from teletensor.common import errors
from teletensor.common.layout import row_major
from tests.support.ops.harness import Call, allowed, arrays, calls_of, evaluate, shapes


@st.composite
def views(draw, min_size=0):
    """A base's shape, a layout of it, and the positions that NumPy's own view holds."""
    shape = draw(shapes(min_size=min_size))
    layout, positions = row_major(shape), np.arange(np.prod(shape, dtype=int)).reshape(shape)
    for _ in range(draw(st.integers(0, 2))):
        index = np.index_exp[draw(basic_indices(layout.shape, allow_newaxis=True, max_dims=5))]
        positions = positions[index if ... in index else (*index, ...)]
        axes = draw(st.permutations(range(positions.ndim)))
        layout, positions = layout.indexed(index).permuted(axes), positions.transpose(axes)
    return shape, layout, positions


def indices_for(draw, shape):
    axis = draw(st.integers(0, len(shape) - 1))
    sizes = shape[axis : draw(st.integers(axis + 1, len(shape)))]
    if 0 in sizes or draw(st.booleans()):
        return [draw(arrays(bool, sizes))], axis
    common = draw(shapes(max_rank=2))
    return [draw(arrays("int64", common[number:], -size, size - 1)) for number, size in enumerate(sizes)], axis


@calls_of("ArrayView")
def view_calls(draw, op):
    shape, layout, _ = draw(views())
    layout = layout.broadcast(draw(shapes(max_rank=1)) + layout.shape)
    attrs = {"shape": layout.shape, "strides": layout.strides, "copy": draw(st.booleans())}
    return Call([draw(arrays(draw(allowed(op)), shape)), np.int64(layout.offset)], attrs)


@calls_of("ArrayGather")
def gather_calls(draw, op):
    x = draw(arrays(draw(allowed(op)), draw(shapes(min_rank=1))))
    indices, axis = indices_for(draw, x.shape)
    return Call([x, indices], {"axis": axis})


@calls_of("ArrayWrite", "ArrayCheckWrite")
def write_calls(draw, op):
    dtype, (shape, layout, positions) = draw(allowed(op)), draw(views())
    indices, axis = indices_for(draw, layout.shape) if layout.shape and draw(st.booleans()) else ([], 0)
    selected = positions[(*[slice(None)] * axis, *indices)].shape
    value = draw(arrays(dtype, selected[draw(st.integers(0, 1)) :]))
    if op.name == "ArrayCheckWrite":
        return Call([value, indices], {"shape": layout.shape, "axis": axis})
    attrs = {"shape": layout.shape, "strides": layout.strides, "axis": axis, "accumulate": draw(st.booleans())}
    return Call([draw(arrays(dtype, shape)), np.int64(layout.offset), value, indices], attrs)


@given(views(), st.data())
def test_a_view_holds_numpys_elements_however_its_base_lies_in_memory(drawn, data):
    shape, layout, positions = drawn
    base = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    flat = data.draw(st.sampled_from([None, (-1,), (1, -1, 1), positions.shape[::-1]]))
    if flat and positions.size:
        flat = positions.reshape(flat).shape
        layout = layout.reshaped(flat)
        assert (layout is not None) == np.shares_memory(positions.reshape(flat), positions)
        positions = positions.reshape(flat)
    spread = np.repeat(base[..., None], 2, -1)[..., 0]
    for x in (base, base.T.copy().T, np.flip(np.flip(base).copy()), spread) if layout else ():
        (view,) = evaluate("ArrayView", x, np.int64(layout.offset), shape=layout.shape, strides=layout.strides)
        np.testing.assert_array_equal(view, positions, strict=True)


def test_a_run_across_the_rows_of_a_transposed_base():
    x = np.arange(400).reshape(20, 20).T
    for count in 5, 300:
        (view,) = evaluate("ArrayView", x, np.int64(18), shape=[count], strides=[1])
        np.testing.assert_array_equal(view, x.ravel()[18 : 18 + count])


@pytest.mark.parametrize(
    ("offset", "shape", "strides"),
    [(6, [], []), (-1, [], []), (1, [6], [1]), (0, [2], [-1]), (0, [2], [6]), (0, [2, 2], [1, 1]), (0, [1], [2**62])],
)
def test_a_layout_never_leaves_its_base(offset, shape, strides):
    with pytest.raises(errors.Error, match=r"outside|interleave"):
        evaluate("ArrayView", np.zeros(6), np.int64(offset), shape=shape, strides=strides)
    with pytest.raises(errors.Error, match=r"outside|interleave"):
        evaluate("ArrayWrite", np.zeros(6), np.int64(offset), 1.0, [], shape=shape, strides=strides)


def test_accumulating_counts_every_repeat():
    layout = {"shape": [2, 2], "strides": [1, 2], "axis": 1, "accumulate": True}
    (result,) = evaluate("ArrayWrite", np.ones(4), np.int64(0), [[1.0], [5.0]], [np.array([1, -1, 0])], **layout)
    np.testing.assert_array_equal(result, [2, 6, 3, 11])
