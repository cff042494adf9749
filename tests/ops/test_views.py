import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from teletensor.common import errors
from tests.support.ops.calls.views import views
from tests.support.ops.harness import evaluate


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
    [(6, [], []), (-1, [], []), (1, [6], [1]), (0, [2], [-1]), (0, [2], [6]), (0, [1], [2**62])],
)
def test_a_layout_never_leaves_its_base(offset, shape, strides):
    with pytest.raises(errors.Error, match="outside"):
        evaluate("ArrayView", np.zeros(6), np.int64(offset), shape=shape, strides=strides)
    with pytest.raises(errors.Error, match="outside"):
        evaluate("ArrayWrite", np.zeros(6), np.int64(offset), 1.0, [], shape=shape, strides=strides)


def test_windows_that_overlap_can_be_read_but_not_written():
    layout = {"shape": [2, 2], "strides": [1, 1]}
    (windows,) = evaluate("ArrayView", np.arange(6), np.int64(3), **layout)
    np.testing.assert_array_equal(windows, [[3, 4], [4, 5]])
    with pytest.raises(errors.InvalidArgumentError, match="overlaps"):
        evaluate("ArrayWrite", np.zeros(6), np.int64(0), 1.0, [], **layout)


def test_accumulating_counts_every_repeat():
    layout = {"shape": [2, 2], "strides": [1, 2], "axis": 1, "accumulate": True}
    (result,) = evaluate("ArrayWrite", np.ones(4), np.int64(0), [[1.0], [5.0]], [np.array([1, -1, 0])], **layout)
    np.testing.assert_array_equal(result, [2, 6, 3, 11])
