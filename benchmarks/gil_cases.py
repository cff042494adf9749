"""Calls of any size for `gil.py`: the ops that `kernel_cases.py` lacks, other dtypes, and shapes with tiny results.

NumPy decides whether to release the GIL by the size of a loop or of its result. So one long row, or a thin matrix, can
hold it where a square one does not.
"""

import math

import numpy as np

from benchmarks.kernel_cases import Variable, below, case, each, ints, normal, positive
from teletensor.common import dtypes
from teletensor.common.ops import OPS
from teletensor.common.ops.families import special
from teletensor.common.ops.families.distributions import PARAMETER_COUNTS
from teletensor.common.ops.families.numpy_random import pack_state

DTYPES = "float32", "float16", "bfloat16", "complex64", "int64", "bool"


def longs(*values):
    return np.int64(values)


def choices(op, attr):
    return OPS[op].attrs[attr].allowed


def by_dtype(n):
    for name in DTYPES:
        x = (below(n, n) if name == "int64" else normal(n) > 0 if name == "bool" else normal(n)).astype(name)
        for it in _of_vector(x, name):
            if x.dtype in OPS[it.op].attrs.get("T", OPS[it.op].attrs.get("Tx")).allowed:
                yield it


def _of_vector(x, label):
    n, zero, few = len(x), np.int32(0), np.sort(x[:100])
    positions, rows = below(n, n).astype("int64"), x.reshape(4, -1)
    yield from each("ArraySort ArrayArgSort Unique ZerosLike ArrayCopy L2Loss", label, x)
    yield from each("ArrayPartition ArrayArgPartition", label, x, np.int64(n // 2))
    yield from each("Sum Prod Max Mean Cumsum Cumprod ArgMax", label, x, zero)
    yield from each("ArrayMatMul AddV2 Mul Equal ListDiff", label, x, x)
    yield case("ArraySearchSorted", label, few, x)
    yield case("ArrayIsIn", label, x, x[: n // 2])
    yield case("ArrayUnique", label, x)
    yield case("ArrayUnique", f"{label}, all results", x, return_index=True, return_inverse=True, return_counts=True)
    yield case("ArrayRepeat", label, x, np.int64(2), np.int64(2), axis=0)
    yield case("ArrayRepeat", f"{label}, by element", x, np.ones(n, "int64"), np.int64(n), axis=0)
    yield case("ArrayReduce", label, x, longs(0), function="count_nonzero", Tout=dtypes.INT64)
    yield case("ArrayMedian", label, x, axis=0)
    yield case("ArrayQuantile", label, x, np.float64(0.3), axis=0, method="lower")
    yield case("ArrayBincount", label, positions, x, np.int64(n))
    yield case("ArrayConvolve", label, x, few[:8])
    yield case("ArrayHistogram", label, x, few, [], Tout=dtypes.INT64)
    yield case("ArrayMatMul", f"{label}, thin", rows, rows.T)
    yield case("ArrayMatMul", f"{label}, 20 x 20", x[: n // 20 * 20].reshape(20, -1), x[: n // 20 * 20].reshape(-1, 20))
    yield case("MatMul", f"{label}, thin", rows, rows, transpose_b=True)
    yield case("Einsum", f"{label}, thin", [rows, rows], equation="ij,ij->i")
    yield case("Cumsum", f"{label}, long rows", rows, np.int32(1))
    yield case("ArrayUfuncReduce", label, x, longs(0), np.True_, [], function="maximum")
    yield case("ArrayUfuncAccumulate", label, x, function="maximum", axis=0)
    yield case("ArrayUfuncReduceAt", label, x, longs(0, n // 2), function="maximum", axis=0)
    yield case("ArrayUfuncReduceAt", f"{label}, short runs", x, np.arange(0, n, 2), function="maximum", axis=0)
    yield case("ArrayUfuncAt", label, x, positions, x, function="maximum")
    yield case("ArrayGather", label, x, [positions], axis=0)
    yield case("ArrayGather", f"{label}, long rows", rows, [longs(3, 1, 0, 2)], axis=0)
    yield case("ArrayView", label, x, np.int64(n - 1), shape=(n,), strides=(-1,), copy=True)
    yield case("ArrayAssign", label, x, x)
    for adds in False, True:
        layout = {"shape": (n,), "strides": (1,), "axis": 0, "accumulate": adds}
        yield case("ArrayWrite", label + ", adding" * adds, x.copy(), np.int64(0), x, [positions], **layout)
    yield case("TopKV2", label, x, np.int32(100))
    yield case("UnsortedSegmentSum", label, x, positions, np.int32(n))
    yield case("UnsortedSegmentMax", f"{label}, long rows", rows, longs(0, 1, 0, 1), np.int32(2))
    yield case("Tile", label, x, ints(2))
    yield case("Where", label, x)
    yield case("RandomShuffle", label, x)


def matrices(n):
    """Work grows faster than the elements, so a square matrix has a quarter of them."""
    side = math.isqrt(n) // 2
    for name in "float64", "complex64":
        square, tall = normal((side, side)).astype(name), normal((n // 64, 64)).astype(name)
        definite = square + square.T + side * np.eye(side, dtype=name)
        real = {"Tout": dtypes.real_of(square.dtype)}
        yield from each("ArrayCholesky Cholesky MatrixInverse MatrixDeterminant", name, definite)
        yield from each("ArraySolve MatrixSolve MatrixTriangularSolve", name, definite, square)
        yield case("ArraySlogdet", name, square, **real)
        yield case("MatrixDeterminant", f"{name}, a batch", normal((n // 65536, 256, 256)).astype(name))
        yield case("ArrayEigh", name, definite, **real)
        yield case("ArraySpectrum", f"eigvalsh, {name}", definite, function="eigvalsh", **real)
        for label, x in (name, square), (f"{name}, thin", tall), (f"{name}, wide", tall.T):
            yield from each("ArrayQr", label, x)
            yield case("ArraySvd", label, x, full_matrices=False, **real)
            yield case("ArraySpectrum", f"svdvals, {label}", x, function="svdvals", **real)
            yield case("ArrayPinv", label, x, np.float64(1e-9))
        small, wide = square[:500, :500], {"Tout": dtypes.complex_of(square.dtype)}  # The most that NumPy counts small.
        yield case("ArrayEig", name, small, **wide)
        yield case("ArraySpectrum", f"eigvals, {name}", small, function="eigvals", **wide)


def elementwise(n):
    x, p = normal(n), positive(n) / 2
    for count, functions in special.FUNCTIONS.items():
        for function in functions:
            yield case(special.OP_TYPES[count], function, *[p[: n // 4]] * count, function=function)
    yield from each("ArrayFrexp ArraySpacing", "", x)
    yield case("ArrayLdexp", "", x, below(8, n).astype("int64"))
    yield case("ArrayBitCount", "", below(n, n))
    yield case("ArrayUnary", "", x, function="tanh", Tout=x.dtype)
    yield case("ArrayBinary", "", x, p, function="hypot", Tout=x.dtype)
    yield case("ArrayVariance", "", x, longs(0), np.float64(0), Tout=x.dtype)
    yield case("ArrayInterp", "", x.astype("float64"), np.linspace(-3, 3, n), x.astype("float64"))
    yield case("ArrayMixedMatMul", "thin", x.reshape(4, -1), x.astype("bfloat16").reshape(-1, 4))
    yield case("ArrayBincount", "counts", below(n, n).astype("int64"), np.int64(1), np.int64(n))
    yield case("ArrayMedian", "with NaN", np.where(x > 2, np.nan, x), axis=0, skip_nan=True)
    yield case("SoftmaxCrossEntropyWithLogits", "one row", x[None], p[None])
    yield case("ResourceScatterMul", "elements", Variable(x), below(n, n), p)
    for function, dtype in ("rfft", dtypes.COMPLEX64), ("fft", dtypes.COMPLEX64), ("irfft", dtypes.FLOAT32):
        yield case("ArrayFft", function, x, function=function, Tout=dtype)


def random(n):
    shape, seed, half = longs(n), longs(1, 2), np.float64(0.5)
    for name in choices("ArrayRandom", "distribution"):
        parameters = [np.float64(1)] * PARAMETER_COUNTS[name]
        yield case("ArrayRandom", name, shape, seed, parameters, distribution=name, dtype=dtypes.FLOAT64)
    yield case("ArrayRandomIntegers", "", shape, seed, np.int64(0), np.int64(n), dtype=dtypes.INT64)
    for replaces in True, False:
        for p in [], [np.full(2 * n, half / n)]:
            label = f"replace={replaces}" + ", weighted" * len(p)
            yield case("ArrayRandomChoice", label, shape, seed, np.int64(2 * n), p, replace=replaces)
    for make in np.random.default_rng, np.random.RandomState:
        state = pack_state(make(1))
        for method, parameters, dtype in (
            ("normal", [half, half], dtypes.FLOAT64),
            ("gamma", [np.full(n, half), half], dtypes.FLOAT64),
            ("permutation", [np.int64(n)], dtypes.INT64),
            ("choice", [np.int64(n), np.False_], dtypes.INT64),
        ):
            label = f"{method}, {make.__name__}"
            yield case("ArrayNumpyRandom", label, shape, state, parameters, method=method, dtype=dtype)


def cases(n):
    for group in by_dtype, matrices, elementwise, random:
        yield from group(n)
