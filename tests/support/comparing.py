"""Evaluates one expression twice, on NumPy's arrays and on tensors, and compares everything that it gives."""

import warnings

import numpy as np

import teletensor as tt
from teletensor.common import dtypes
from tests.support.helpers import assert_same
from tests.support.ops.harness import is_numpy

SHAPES = {"s": (), "v": (4,), "w": (4,), "m": (3, 4), "n": (4, 4), "t": (2, 3, 4), "e": (0, 4)}
# 16-bit floats are summed in float32 here, and in their own few bits by NumPy.
TOLERANCES = {"bfloat16": 0.1, "float16": 0.02, "float32": 1e-5, "complex64": 1e-5}
# NumPy has no loops of these for bfloat16, and so gives a wider dtype.
WIDEN_BFLOAT16 = ("clip", "vecdot", "degrees", "radians")
# Each library chooses the signs of their vectors.
FACTORIZATIONS = ("eigh(", "qr(", "svd(")


def lines(text):
    return [item.strip() for line in text.splitlines() for item in line.split(" ; ") if item.strip()]


def samples(dtype):
    """Few distinct values, so that there are ties and zeros."""
    random, dtype = np.random.default_rng(7), np.dtype(dtype)
    low, high, step = (0, 2, 1) if dtype.kind == "b" else (0, 5, 1) if dtype.kind == "u" else (-3, 4, 0.75)
    arrays = {"i": np.array([2, -1, 0, 2]), "mask": np.array([True, False, False, True]), "f": np.linspace(-1, 2, 4)}
    for name, shape in SHAPES.items():
        real, imag = random.integers(low, high, (2, *shape)) * step
        arrays[name] = np.array(real + 1j * imag if dtype.kind == "c" else real, dtype)
    return arrays


def compare(session, expression, dtype, stays_remote=True):
    """Where NumPy refuses, tensors may do anything but crash. Gives whether there was a result to compare."""
    arrays = samples(dtype)
    code = compile(expression, expression, "eval")
    tensors = {name: session.put(array) for name, array in arrays.items() if name in code.co_names}
    shared = {"np": np, "h": arrays["w"].copy(), "dtype": np.dtype(dtype)}
    with warnings.catch_warnings(action="ignore"):
        try:
            expected = eval(code, {"xp": np, **shared, **arrays})
        except (TypeError, ValueError, IndexError, OverflowError):
            return False
        actual = eval(code, {"xp": tt.array_api, **shared, **tensors})
    if getattr(expected, "dtype", None) == np.dtype(object) and stays_remote:
        return False  # NumPy's last resort for bfloat16 with a wide integer.
    if dtype == "bfloat16" and any(name in expression for name in WIDEN_BFLOAT16):
        actual = actual.astype(expected.dtype)
    tolerance = TOLERANCES.get(np.dtype(dtype).name, 1e-12)
    if not is_numpy() and isinstance(expected, tuple) and any(name in expression for name in FACTORIZATIONS):
        actual, expected = (tuple(map(abs, parts)) for parts in (actual, expected))
    assert_alike(actual, expected, stays_remote, tolerance)
    for name, tensor in tensors.items():  # Writes must agree too, and so must their absence.
        assert_alike(tensor, arrays[name], True, tolerance)
    return True


def assert_alike(actual, expected, stays_remote, tolerance):
    if isinstance(expected, list | tuple):
        assert isinstance(actual, list if isinstance(expected, list) else tuple)
        for pair in zip(actual, expected, strict=True):
            assert_alike(*pair, stays_remote, tolerance)
    elif not isinstance(expected, np.ndarray | np.generic):
        assert (type(actual), actual) == (type(expected), expected)
    elif isinstance(actual, tt.Tensor):
        if not is_numpy():  # Narrow integers give narrow floats.
            tolerance = max(tolerance, TOLERANCES.get(expected.dtype.name, 0))
        is_exact = expected.dtype not in dtypes.INEXACT
        assert_same(actual, expected, **{} if is_exact else {"rtol": tolerance, "atol": tolerance})
    else:
        assert not stays_remote, "it was computed on the client"
        np.testing.assert_array_equal(actual, expected, strict=True)


def compare_all(session, expressions, dtype, stays_remote=True):
    """Gives the expressions that NumPy refuses."""
    refused, failures = [], []
    for expression in expressions:
        try:
            if not compare(session, expression, dtype, stays_remote):
                refused.append(expression)
        except Exception as error:
            failures.append(f"{expression}: {error!r:.300}")
    assert not failures, "\n".join(failures)
    return refused
