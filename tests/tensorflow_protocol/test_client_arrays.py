"""Operators, indexing and the array API on stock servers: NumPy's result or a refusal, and nothing in between."""

import itertools
import operator

import numpy as np
import pytest

import teletensor as tt
from teletensor.client.tensor.ufuncs import FUNCTIONS as UFUNCS
from teletensor.common import dtypes
from tests.support import expressions, indices
from tests.support.comparing import TOLERANCES, compare, promoted_as_float16
from tests.support.helpers import assert_same
from tests.support.programs import Program
from tests.support.sweeps import sweep

pytestmark = pytest.mark.tensorflow
DTYPES = sweep(dtypes.ALL, quick=[dtypes.BOOL, dtypes.INT32, dtypes.FLOAT32])
MISSING = ("isin", "unique", "cbrt", "nextafter", "gcd", "lcm", "heaviside", "logaddexp2")


def extremes(dtype):
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return np.array([0, 1, 2, 7, 63, 64, limits.max, limits.min, max(limits.min, -1), max(limits.min, -3)], dtype)
    values = np.array([0, -0.0, 1, -1, 0.1, 2.5, -3.5, 0.75, 40, np.inf, -np.inf, np.nan])
    return (values[:-3] + 1j * values[2:-1].clip(-2, 2) if dtype.kind == "c" else values).astype(dtype)


def is_excused(name, dtype):
    is_integer_reciprocal = name == "reciprocal" and dtype.kind in "biu"
    return dtype.kind == "c" or is_integer_reciprocal or any(missing in name for missing in MISSING)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_ufuncs_at_the_extremes(on_stock, dtype):
    row, wrong = extremes(dtype), []
    tolerance = TOLERANCES.get(dtype.name, 1e-5 if dtype.itemsize < 4 else 1e-12)
    for ufunc, name in UFUNCS.items():
        local = [row[:, None], row][-ufunc.nin :]
        if name == "pow" and dtype.kind == "i":
            local[1] = row[:6]
        try:
            with np.errstate(all="ignore"):
                expected = ufunc(*local)
                if dtype == dtypes.BFLOAT16:
                    expected = promoted_as_float16(expected, ufunc(*(x.astype(np.float16) for x in local)))
        except (TypeError, ValueError):
            continue
        try:
            close = max(tolerance, TOLERANCES.get(expected.dtype.name, 0))
            tolerances = {"rtol": close, "atol": close} if expected.dtype in dtypes.INEXACT else {}
            assert_same(ufunc(*map(on_stock.put, local)), expected, **tolerances)
        except tt.errors.UnimplementedError as error:
            wrong += [] if is_excused(name, dtype) else [f"{name}: {error}"]
        except (AssertionError, tt.errors.Error) as error:
            wrong.append(f"{name}: {error}")
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_array_api(on_stock, dtype):
    wrong = []
    for expression in expressions.FUNCTIONS:
        try:
            compare(on_stock, expression, dtype.name)
        except tt.errors.UnimplementedError as error:
            wrong += [] if is_excused(expression, dtype) else [f"{expression}: {error}"]
        except (AssertionError, tt.errors.Error) as error:
            wrong.append(f"{expression}: {error}")
    assert not wrong, "\n".join(wrong)


def test_integers_of_either_sign_compare_exactly(on_stock):
    pair = np.int64([[-1], [0], [2**63 - 1]]), np.uint64([0, 2**63 - 1, 2**63, 2**64 - 1])
    for compared, local in itertools.product([operator.lt, operator.ge, operator.eq], [pair, pair[::-1]]):
        assert_same(compared(*map(on_stock.put, local)), compared(*local))


def test_nan_and_signed_zeros_are_ordered_as_in_numpy(on_stock):
    local = np.float32([0, np.nan, -0.0, -np.inf, 2, -np.nan, 0, -1, np.inf])
    x, xp = on_stock.put(local), tt.array_api
    assert_same(xp.argsort(x), np.argsort(local, stable=True))
    assert_same(xp.argsort(x, descending=True), np.int64([1, 5, 8, 4, 0, 2, 6, 7, 3]))
    assert_same(xp.searchsorted(xp.sort(x), x), np.searchsorted(np.sort(local), local))
    assert [int(x.argmax()), int(x.argmin()), np.isnan(float(x.max())), np.isnan(float(x.min()))] == [1, 1, True, True]


def test_halves_are_summed_in_float32(on_stock):
    assert float(on_stock.put(np.ones(4096, "float16")).cumsum()[-1]) == 4096


def test_linear_algebra(on_stock):
    linalg, local = tt.array_api.linalg, np.array([[4.0, 1], [1, 3]])
    matrix, stack = on_stock.put(local), np.arange(6.0).reshape(3, 2, 1)
    assert_same(linalg.solve(matrix, on_stock.put(stack)), np.linalg.solve(local, stack), rtol=1e-12, atol=1e-12)
    assert_same(linalg.cholesky(matrix), np.linalg.cholesky(local), rtol=1e-12)
    assert_same(linalg.inv(matrix), np.linalg.inv(local), rtol=1e-12)
    for failed in linalg.cholesky(-matrix), linalg.solve(0 * matrix, matrix), linalg.inv(0 * matrix):
        with pytest.raises(np.linalg.LinAlgError):
            failed.numpy()


def test_reading_and_assigning(on_stock):
    grid = indices.GRID
    for index in indices.INDICES:
        tensor, expected, given = on_stock.put(grid), grid.copy(), indices.remote(on_stock, index)
        assert_same(tensor[given], grid[index])
        tensor[given] = expected[index] = -grid[index]
        assert_same(tensor, expected)


def test_bad_indices(on_stock):
    for index in indices.BAD_INDICES:
        indices.assert_index_is_refused(on_stock, index)


@pytest.mark.parametrize("seed", sweep([3, *range(5, 20)], quick=[3, 5]))
def test_random_programs_of_views_and_writes(on_stock, seed):
    program = Program(seed, on_stock.devices[1:])
    for _ in range(150):
        program.advance()
    program.compare()
