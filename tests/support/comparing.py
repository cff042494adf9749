"""Evaluates one expression twice, on NumPy's arrays and on tensors, and compares everything that it gives."""

import contextlib
import warnings

import numpy as np

import teletensor as tt
from teletensor.common import dtypes
from tests.support.helpers import assert_same
from tests.support.ops.harness import is_numpy

SHAPES = {"s": (), "v": (4,), "w": (4,), "m": (3, 4), "n": (4, 4), "t": (2, 3, 4), "e": (0, 4)}
# Workers sum 16-bit floats in float32, whereas NumPy sums them in 16 bits.
TOLERANCES = {"bfloat16": 0.1, "float16": 0.02, "float32": 1e-5, "complex64": 1e-5}
# Libraries differ in the signs of the vectors that these return.
FACTORIZATIONS = ("eigh(", "qr(", "svd(")
# How NumPy refuses a call. InvalidArgumentError and OutOfRangeError derive from these; InternalError does not.
REFUSALS = (TypeError, ValueError, IndexError, OverflowError)


def lines(text):
    return [item.strip() for line in text.splitlines() for item in line.split(" ; ") if item.strip()]


def samples(dtype):
    """The arrays that expressions can name. They hold few distinct values, so that there are ties and zeros."""
    random, dtype = np.random.default_rng(7), np.dtype(dtype)
    low, high, step = (0, 2, 1) if dtype.kind == "b" else (0, 5, 1) if dtype.kind == "u" else (-3, 4, 0.75)
    arrays = {"i": np.array([2, -1, 0, 2]), "mask": np.array([True, False, False, True]), "f": np.linspace(-1, 2, 4)}
    for name, shape in SHAPES.items():
        real, imag = random.integers(low, high, (2, *shape)) * step
        arrays[name] = np.array(real + 1j * imag if dtype.kind == "c" else real, dtype)
    return arrays


def compare(session, expression, dtype, stays_remote=True):
    """Returns whether NumPy had a result. Where NumPy refuses, tensors may give a result or refuse, but not crash."""
    arrays = samples(dtype)
    code = compile(expression, expression, "eval")
    tensors = {name: session.put(array) for name, array in arrays.items() if name in code.co_names}
    shared = {"np": np, "h": arrays["w"].copy(), "dtype": np.dtype(dtype)}

    def on_tensors():
        return eval(code, {"xp": tt.array_api, **shared, **tensors})

    with warnings.catch_warnings(action="ignore"):
        try:
            expected = eval(code, {"xp": np, **shared, **arrays})
        except REFUSALS:
            assert_no_crash(session, on_tensors, list(tensors.values()))
            return False
        actual = on_tensors()
        if dtype == "bfloat16" and stays_remote:
            halves = samples("float16")
            names = {"xp": np, "np": np, "h": halves["w"].copy(), "dtype": dtypes.FLOAT16, **halves}
            expected = promoted_as_float16(expected, eval(code, names))
    if getattr(expected, "dtype", None) == np.dtype(object) and stays_remote:
        assert_no_crash(session, lambda: actual, [])
        return False  # NumPy falls back to Python objects for bfloat16 with a wide integer.
    tolerance = TOLERANCES.get(np.dtype(dtype).name, 1e-12)
    if not is_numpy() and isinstance(expected, tuple) and any(name in expression for name in FACTORIZATIONS):
        actual, expected = (tuple(map(abs, parts)) for parts in (actual, expected))
    assert_alike(actual, expected, stays_remote, tolerance)
    for name, tensor in tensors.items():  # An operand changes exactly if NumPy's does.
        assert_alike(tensor, arrays[name], True, tolerance)
    return True


def promoted_as_float16(result, in_float16):
    """NumPy widens bfloat16 at every turn. Its `result` gets the dtypes that the same call has for float16."""
    if isinstance(result, list | tuple):
        return (list if isinstance(result, list) else tuple)(map(promoted_as_float16, result, in_float16))
    if isinstance(result, np.dtype):
        return promoted_as_float16(np.empty(0, result), np.empty(0, in_float16)).dtype
    if not isinstance(result, np.ndarray | np.generic) or result.dtype in (in_float16.dtype, object):
        return result
    return result.astype(dtypes.BFLOAT16 if in_float16.dtype == dtypes.FLOAT16 else in_float16.dtype)


def assert_no_crash(session, call, operands):
    """Each failure, at the call or on the worker, is a refusal, and the session still works afterwards."""
    refusing = contextlib.suppress(*REFUSALS, tt.errors.UnimplementedError)
    result = None
    with refusing:
        result = call()
    for tensor in tensors_in([result, operands]):
        with refusing:
            read = tensor.numpy()
            assert (read.dtype, read.shape) == (tensor.dtype, tensor.shape)
    with refusing:
        session.sync()  # Raises the failures of ops whose results were dropped.
    assert_same(session.put(1) + 1, 2)


def tensors_in(value):
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, tt.Tensor) else []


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
    """Compares each expression, and returns those that NumPy refuses."""
    refused, failures = [], []
    for expression in expressions:
        try:
            if not compare(session, expression, dtype, stays_remote):
                refused.append(expression)
        except Exception as error:
            failures.append(f"{expression}: {error!r:.300}")
    assert not failures, "\n".join(failures)
    return refused
