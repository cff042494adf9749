import numpy as np
import pytest

from teletensor.common.errors import UnimplementedError
from tests.support.ops.drawing import assert_refused, values_of
from tests.support.ops.examples import i32, result


def test_shifts_along_one_axis_add_up():
    assert values_of("Roll", i32(1, 2, 3, 4), i32(2, -5), i32(0, -1)) == [[4, 1, 2, 3]]


def test_each_place_in_a_block_becomes_a_batch_and_comes_back():
    batches = result("SpaceToBatchND", i32([1, 2, 3]), i32(2), i32([1, 0]))
    assert batches.tolist() == [[0, 2], [1, 3]]
    assert values_of("BatchToSpaceND", batches, i32(2), i32([1, 0])) == [[[1, 2, 3]]]
    assert_refused("no multiple of block 2", "SpaceToBatchND", i32([1, 2, 3]), i32(2), i32([0, 0]))


def test_diagonals():
    one, least, nine = np.int32(1), np.int32(-1), np.int32(9)
    matrix = result("MatrixDiagV3", i32(1, 2), one, np.int32(2), least, nine)
    assert matrix.tolist() == [[9, 1, 9], [9, 9, 2]]
    assert values_of("MatrixDiagPartV3", matrix, one, nine) == [[1, 2]]
    assert values_of("MatrixSetDiagV3", matrix, i32(0), least) == [[[9, 1, 9], [0, 9, 2]]]
    with pytest.raises(UnimplementedError, match="one diagonal at a time"):
        result("MatrixDiagPartV3", matrix, i32(0, 1), nine)
