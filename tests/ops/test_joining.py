import numpy as np
import pytest
from hypothesis import strategies as st

from tests.support.ops.drawing import assert_refused, axes, ints, tensor, values_of
from tests.support.ops.harness import Call, allowed, arrays, calls_of, evaluate, shapes

X = np.arange(6).reshape(2, 3)


def resized(shape, axis, size):
    sizes = list(shape)
    sizes[axis] = size
    return tuple(sizes)


def shape_and_axis(draw):
    shape = draw(shapes(min_rank=1))
    return shape, draw(axes(len(shape)))


@calls_of("ConcatV2", "ConcatOffset")
def concatenations(draw, op):
    shape, axis = shape_and_axis(draw)
    parts = [resized(shape, axis, size) for size in draw(shapes(min_rank=2))]
    if op.name == "ConcatOffset":
        return Call([np.int32(axis), list(ints(draw, op, "shape_type", parts))])
    dtype = draw(allowed(op))
    return Call([[draw(arrays(dtype, part)) for part in parts], ints(draw, op, "Tidx", axis)])


@calls_of("Pack")
def stacks(draw, op):
    shape = draw(shapes())
    values = draw(st.lists(arrays(draw(allowed(op)), shape), min_size=1, max_size=3))
    return Call([values], {"axis": draw(axes(len(shape) + 1))})


@calls_of("Unpack")
def unstackings(draw, op):
    shape, axis = shape_and_axis(draw)
    return Call([tensor(draw, op, shape)], {"num": shape[axis], "axis": axis})


@calls_of("Split")
def even_splits(draw, op):
    (shape, axis), count = shape_and_axis(draw), draw(st.integers(1, 3))
    return Call([np.int32(axis), tensor(draw, op, resized(shape, axis, shape[axis] * count))], {"num_split": count})


@calls_of("SplitV")
def uneven_splits(draw, op):
    (shape, axis), sizes = shape_and_axis(draw), draw(shapes(min_rank=1))
    x = tensor(draw, op, resized(shape, axis, sum(sizes)))
    if draw(st.booleans()):
        sizes = resized(sizes, draw(axes(len(sizes))), -1)
    return Call([x, ints(draw, op, "Tlen", sizes), np.int32(axis)], {"num_split": len(sizes)})


@calls_of("Tile")
def tilings(draw, op):
    shape = draw(shapes())
    return Call([tensor(draw, op, shape), draw(arrays(draw(allowed(op, "Tmultiples")), (len(shape),), 0, 3))])


@calls_of("Pad", "PadV2")
def paddings(draw, op):
    x = tensor(draw, op, draw(shapes()))
    widths = draw(arrays(draw(allowed(op, "Tpaddings")), (x.ndim, 2), 0, 2))
    return Call([x, widths, draw(arrays(x.dtype, ()))] if op.name == "PadV2" else [x, widths])


def test_joining():
    assert values_of("ConcatV2", [X, X[:, :0], X[:, :1]], -1) == [[[0, 1, 2, 0], [3, 4, 5, 3]]]
    assert values_of("ConcatOffset", np.int32(-1), [[2, 3], [2, 0], [2, 1]]) == [[0, 0], [0, 3], [0, 3]]
    assert values_of("Pack", list(X), axis=-1) == [[[0, 3], [1, 4], [2, 5]]]


@pytest.mark.usefixtures("numpy_only")
def test_pieces_are_views():
    for pieces, expected in [
        (evaluate("Unpack", X, num=3, axis=-1), [[0, 3], [1, 4], [2, 5]]),
        (evaluate("Split", np.int32(0), X, num_split=2), [[[0, 1, 2]], [[3, 4, 5]]]),
        (evaluate("SplitV", X, [-1, 1], np.int32(-1), num_split=2), [[[0, 1], [3, 4]], [[2], [5]]]),
    ]:
        assert [piece.tolist() for piece in pieces] == expected
        assert all(np.shares_memory(piece, X) for piece in pieces)


def test_split_sizes_may_add_up_to_more_than_their_dtype_holds():
    pieces = evaluate("SplitV", np.zeros(400), np.int8([100, 100, -1]), np.int32(0), num_split=3)
    assert [len(piece) for piece in pieces] == [100, 100, 200]


def test_a_single_part_may_be_the_remainder():
    assert values_of("SplitV", X, [-1], np.int32(0), num_split=1) == [X.tolist()]


def test_tile_repeats_the_whole_tensor():
    assert values_of("Tile", [[1, 2]], [2, 2]) == [[[1, 2, 1, 2], [1, 2, 1, 2]]]


def test_an_empty_tiling_allocates_nothing():
    assert evaluate("Tile", X, [2**50, 0])[0].shape == (2**51, 0)


def test_padding():
    assert values_of("Pad", [[7]], [[1, 0], [0, 2]]) == [[[0, 0, 0], [7, 0, 0]]]
    assert values_of("PadV2", [7], [[1, 2]], 2**62 + 1) == [[2**62 + 1, 7, 2**62 + 1, 2**62 + 1]]


def test_refusals_say_what_is_wrong():
    assert_refused("shapes (2, 3) and (3, 2) may differ only along axis 0", "ConcatV2", [X, X.T], 0)
    assert_refused("use Pack", "ConcatV2", [1, 2], 0)
    assert_refused("does not fit in int32", "ConcatOffset", np.int32(0), [np.int32([2**30])] * 3)
    assert_refused("num is 3", "Unpack", X, num=3)
    assert_refused("does not divide into 2 equal parts", "Split", np.int32(1), X, num_split=2)
    assert_refused("does not cut an axis of size 3", "SplitV", X, [4, -1], np.int32(1), num_split=2)
    assert_refused("a value per axis", "Tile", X, [2])
    assert_refused("must not be negative", "Pad", X, [[0, 0], [-1, 1]])
