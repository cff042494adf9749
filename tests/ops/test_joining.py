import numpy as np
import pytest

from tests.support.ops.drawing import assert_refused, values_of
from tests.support.ops.harness import evaluate

X = np.arange(6).reshape(2, 3)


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
