"""The routes by which kernels release the GIL give NumPy's results. `benchmarks/gil.py` measures the holds."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from teletensor.common.ops.families import numpy_random
from teletensor.server.devices.numpy import NUMPY, arrays, lapack, products, scatter, sets
from tests.support.ops.drawing import assert_refused, values_of
from tests.support.ops.harness import evaluate

INEXACT = ["float32", "float64", "complex64", "complex128"]


@pytest.fixture(autouse=True)
def all_inputs_count_as_large(monkeypatch):
    for module, name in (
        (arrays, "_LONG_SCAN"),
        (lapack, "_LONG_WORK"),
        (numpy_random, "_LONG_SHUFFLE"),
        (products, "_LONG_AXIS"),
        (products, "_LONG_WORK"),
        (sets, "_LARGE"),
    ):
        monkeypatch.setattr(module, name, 1)
    monkeypatch.setattr(scatter, "_BLOCK", 16)


def sample(shape, dtype, seed=0):
    real, imaginary = 3 * np.random.default_rng(seed).standard_normal((2, *shape))
    return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def assert_close(found, expected):
    for ours, theirs in zip(*(it if isinstance(it, tuple | list) else [it] for it in (found, expected)), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("dtype", INEXACT)
def test_factorisations(dtype):
    batch = sample((2, 3, 5, 5), dtype)
    batch[0, 0, :, 1] = 0
    for x in batch, batch[1, 1].T:
        assert_close(NUMPY.linalg.det(x), np.linalg.det(x))
        assert_close(NUMPY.linalg.slogdet(x), np.linalg.slogdet(x))
        assert_close(NUMPY.linalg.eigvals(x), np.linalg.eigvals(x))
    for x in batch[1, :, :2], batch[1, 1, :, :2], batch[1]:
        assert_close(NUMPY.linalg.svdvals(x), np.linalg.svdvals(x))
        for mode in "reduced", "complete":
            assert_close(NUMPY.linalg.qr(x, mode), np.linalg.qr(x, mode))


@pytest.mark.parametrize("dtype", ["int64", "int8", "bool", "float32", "complex128"])
@pytest.mark.parametrize("y_shape", [(7,), (7, 2), (3, 1, 7, 2)])
@pytest.mark.parametrize("x_shape", [(7,), (4, 7), (2, 4, 7)])
def test_products(dtype, x_shape, y_shape):
    x, y = sample(x_shape, dtype), sample(y_shape, dtype, 1)
    assert_close(NUMPY.matmul(x, y), x @ y)


@pytest.mark.parametrize("dtype", ["int64", "bool", "float16", "complex64"])
def test_sets(dtype):
    x, members = (
        np.round(sample((20, 9), "complex64" if dtype[0] == "c" else float, it)).astype(dtype) for it in (0, 1)
    )
    if x.dtype.kind in "fc":
        x[0, :3] = members[1, 1] = np.nan
    elif dtype == "int64":
        members[0, 0] = 2**60  # Too far from the others for a table.
    for equal_nan in True, False:
        assert_close(NUMPY.unique(x, equal_nan=equal_nan), np.unique(x, equal_nan=equal_nan))
        assert_close(*(xp.unique(x, True, True, True, equal_nan=equal_nan) for xp in (NUMPY, np)))
    for pool in members[:3], members[:3] + 0.5 * (members[:3].real > 0), np.full(50, np.nan):
        for invert in True, False:
            assert_close(NUMPY.isin(x, pool, invert), np.isin(x, pool, invert=invert))


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("include_initial", [True, False])
def test_scans(axis, include_initial):
    x, options = sample((3, 4, 5), "float32"), {"axis": axis, "dtype": np.float64, "include_initial": include_initial}
    assert_array_equal(NUMPY.cumulative_sum(x, **options), np.cumulative_sum(x, **options), strict=True)
    assert_array_equal(NUMPY.cumulative_prod(x, **options), np.cumulative_prod(x, **options), strict=True)


@pytest.mark.parametrize("row", [(), (3,), (20,)])
def test_updates_at_repeated_positions(row):
    positions, updates, (found, expected) = np.arange(99) % 7, sample((99, *row), "float32"), np.ones((2, 7, *row))
    scatter.apply_at(np.subtract, found, (positions,), updates)
    np.subtract.at(expected, positions, updates)
    assert_array_equal(found, expected)


@pytest.mark.parametrize(("method", "shape"), [("permutation", [1000]), ("choice", [3, 4])])
def test_a_random_state_shuffles_as_numpys_does(method, shape):
    (theirs := np.random.RandomState(1)).normal()  # It now holds a spare normal value too.
    given = [np.int64(1000), np.False_][: len(shape)]
    inputs = np.int64(shape), numpy_random.pack_state(theirs), given
    values, state = evaluate("ArrayNumpyRandom", *inputs, method=method, dtype="int64")
    assert_array_equal(values, theirs.choice(1000, shape, False) if method == "choice" else theirs.permutation(1000))
    assert_array_equal(state, numpy_random.pack_state(theirs))


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        ("hyp1f1", (2, 3, 1e12)),
        ("hyp1f1", (2, 3, np.inf)),
        ("hyp1f1", (3, 3, -1e15)),
        ("hyp1f1", (1e15, 3, -0.3)),
        ("lpmv", (3, 2e9, 0.3)),
        ("yn", (2e9, 1e15)),
        ("zeta", (2, -1e14 - 0.5)),
        ("polygamma", (3, -1e14 - 0.5)),
    ],
)
def test_a_special_function_that_would_run_for_hours_is_refused(function, arguments):
    op = "ArraySpecialTernary" if len(arguments) == 3 else "ArraySpecialBinary"
    assert_refused("the limit is 1e+08", op, *map(np.float64, arguments), function=function)


def test_hyp1f1_takes_any_argument_where_it_is_a_power():
    (values,) = values_of("ArraySpecialTernary", [2.0, -1.0], np.float64(3), [-1e12, 3e12], function="hyp1f1")
    assert_allclose(values, [2e-24, 1 - 1e12])
