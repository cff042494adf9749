"""Edge cases of the ops behind `linalg`, `fft`, `special`, `random` and the statistics."""

import numpy as np
import pytest

from teletensor.errors import LinAlgError
from tests.support.ops.calls.scientific import SEED
from tests.support.ops.drawing import assert_refused
from tests.support.ops.harness import evaluate


@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_an_svd_of_what_is_not_finite_fails(value):
    with pytest.raises(LinAlgError, match="did not converge"):
        evaluate("ArraySvd", np.diag([value, 1, 1]), Tout="float64")


def test_a_long_batch_of_empty_matrices_takes_no_time():
    x = np.empty((2**40, 0, 0))
    assert evaluate("ArrayCholesky", x)[0].shape == x.shape
    assert evaluate("ArraySvd", x, Tout="float64")[1].shape == (2**40, 0)
    assert evaluate("ArrayEigh", x, Tout="float64")[0].shape == (2**40, 0)


def test_only_the_listed_functions_can_be_named():
    assert_refused("cannot be 'test'", "ArraySpecialUnary", np.ones(1), function="test")
    assert_refused("cannot be 'bytes'", "ArrayRandom", np.array([1]), SEED, [], distribution="bytes")


def test_bincount_refuses_what_has_no_bin():
    assert_refused("negative, or not below 3", "ArrayBincount", np.array([-1]), np.int64(1), np.int64(3))
    assert_refused("negative, or not below 3", "ArrayBincount", np.array([3]), np.int64(1), np.int64(3))
