import itertools

import numpy as np
import pytest
from numpy import inf, nan

from teletensor.common.errors import InvalidArgumentError
from tests.support.ops.examples import assert_values, f32, i32, result
from tests.support.ops.harness import evaluate

TABLE = [[1, 2, 3], [4, 5, 6]]


@pytest.mark.parametrize(
    ("name", "x", "axes", "expected"),
    [
        ("Sum", TABLE, -1, [6, 15]),
        ("Sum", TABLE, [1, 0], 21),
        ("Sum", TABLE, i32(), TABLE),
        ("Sum", np.uint8([200, 100]), 0, 44),
        ("Sum", np.ones((1024, 2), "bfloat16"), 0, [1024, 1024]),
        ("Prod", TABLE, 0, [4, 10, 18]),
        ("Mean", f32(1, 2), 0, 1.5),
        ("Mean", np.int8([[-100, -101], [100, 101]]), 1, [-100, 100]),
        ("Mean", np.uint64([2**63 + 1]), 0, np.uint64(2**63 + 1)),
        ("Mean", np.full(4, 60000, "float16"), 0, 60000),
        ("Max", [[1, 2], [nan, 3]], 1, [2, nan]),
        ("Min", [[1, 2], [3, nan]], 1, [1, nan]),
        ("All", [[True, False], [True, True]], 1, [False, True]),
        ("Any", [[True, False], [False, False]], 1, [True, False]),
        ("ArgMax", [[1, 3, 3], [2, 2, 0]], -1, [1, 0]),
        ("ArgMin", [[1, 0, 0], [2, 2, 3]], 1, [1, 0]),
        ("ArgMax", [[1, nan, 2], [nan, nan, nan]], 1, [2, 0]),
        ("ArgMin", np.array([nan, 1, 0], "bfloat16"), 0, 2),
        ("Cumsum", np.uint8([200, 100]), 0, [200, 44]),
    ],
)
def test_values(name, x, axes, expected):
    assert_values(result(name, x, axes), expected)


@pytest.mark.parametrize(
    ("name", "dtype", "expected"),
    [
        ("Sum", "float32", 0),
        ("Prod", "float32", 1),
        ("Mean", "float32", nan),
        ("Mean", "int32", 0),
        ("Max", "bfloat16", -inf),
        ("Max", "int8", -128),
        ("Min", "float64", inf),
        ("Min", "uint16", 65535),
        ("All", "bool", True),
        ("Any", "bool", False),
    ],
)
def test_reducing_no_elements(name, dtype, expected):
    assert_values(result(name, np.zeros((0, 2), dtype), 0, keep_dims=True), [[expected, expected]])


@pytest.mark.parametrize(
    ("exclusive", "reverse", "sums", "products"),
    [
        (False, False, [2, 5, 9], [2, 6, 24]),
        (True, False, [0, 2, 5], [1, 2, 6]),
        (False, True, [9, 7, 4], [24, 12, 4]),
        (True, True, [7, 4, 0], [12, 4, 1]),
    ],
)
def test_scans(exclusive, reverse, sums, products):
    assert_values(result("Cumsum", [[2, 3, 4]], -1, exclusive=exclusive, reverse=reverse), [sums])
    assert_values(result("Cumprod", [[2, 3, 4]], 1, exclusive=exclusive, reverse=reverse), [products])


@pytest.mark.parametrize(
    ("name", "x", "axes", "complaint"),
    [
        ("Sum", TABLE, [1, -1], "an axis twice"),
        ("Sum", TABLE, 2, "out of range"),
        ("Sum", 1.0, 0, "rank 0"),
        ("ArgMax", f32(), 0, "no elements"),
        ("ArgMin", TABLE, [0], "must be a scalar"),
        ("Cumsum", 1.0, 0, "out of range"),
    ],
)
def test_refusals(name, x, axes, complaint):
    with pytest.raises(InvalidArgumentError, match=complaint):
        result(name, x, axes)


def test_an_index_must_fit_the_output_type():
    assert_values(result("ArgMax", np.arange(2**15), 0, output_type="int16"), 2**15 - 1)
    with pytest.raises(InvalidArgumentError, match="int16 cannot index 32769"):
        result("ArgMax", np.arange(2**15 + 1), 0, output_type="int16")


@pytest.mark.parametrize("name", ["Sum", "Max", "Min"])
@pytest.mark.parametrize("shape", [(300, 3), (5000, 32), (3, 100, 2), (256, 1, 40), (256, 1)])
def test_many_short_rows(name, shape):
    x = np.random.default_rng(0).normal(size=shape).astype("float32")
    x.flat[[5, 70, 200]] = np.nan, np.inf, -np.inf
    for axis, keep_dims in itertools.product([0, -1, x.ndim - 1], [False, True]):
        with np.errstate(invalid="ignore"):
            expected = getattr(np, name.lower())(x.astype("float64"), axis, keepdims=keep_dims).astype("float32")
        (actual,) = evaluate(name, x, [axis], keep_dims=keep_dims)
        np.testing.assert_allclose(actual, expected, atol=2e-4, strict=True)
