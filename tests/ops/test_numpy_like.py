import numpy as np
import pytest

from teletensor.errors import InvalidArgumentError
from tests.support.ops.harness import evaluate


def test_an_integer_zero_divisor_gives_zero_as_in_numpy():
    assert evaluate("ArrayBinary", [7, -7, 7], [2, 2, 0], function="floor_divide", Tout="int64")[0].tolist() == [
        3,
        -4,
        0,
    ]


def test_only_the_listed_functions_can_be_named():
    with pytest.raises(InvalidArgumentError, match="cannot be 'load'"):
        evaluate("ArrayUnary", np.ones(1), function="load", Tout="float64")
