"""NumPy's products, reductions and orderings, and the linear algebra for which TensorFlow has the same results."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from teletensor.client.tensorflow.elementwise import bits_of, widened
from teletensor.client.tensorflow.indexing import broadcast, convert, move_axes
from teletensor.client.tensorflow.items import Remote, constant
from teletensor.client.tensorflow.requests import Request
from teletensor.common import dtypes
from teletensor.common.dtypes import DType, HostArray
from teletensor.common.errors import InvalidArgumentError, LinAlgError, UnimplementedError
from teletensor.common.ops import rules


def matmul(tf: Request, x: Remote, y: Remote) -> Remote:
    batch = rules.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    shape = batch + x.shape[-2:-1] + (y.shape[-1:] if len(y.shape) > 1 else ())
    left = x if len(x.shape) > 1 else tf.reshape(x, (1, x.size))
    right = y if len(y.shape) > 1 else tf.reshape(y, (y.size, 1))
    wide = (tf.cast(it, dtypes.INT64) if it.dtype.kind in "biu" else widened(tf, it) for it in (left, right))
    return tf.cast(tf.reshape(tf("BatchMatMulV2", *wide), shape), x.dtype)


def reduce(tf: Request, x: Remote, axes: HostArray, *, function: str, keep_dims: bool) -> Remote:
    rows, shape = _rows(tf, x, axes, keep_dims)
    if function == "count_nonzero":
        return tf.reshape(tf("Sum", tf.cast(convert(tf, rows, dtypes.BOOL), dtypes.INT64), (1,)), shape)
    if function not in ("argmax", "argmin"):
        raise UnimplementedError(f"TensorFlow has no {function} for this. Use Max or Min, or a teletensor worker")
    keys = _order(tf, rows, nan_first=function == "argmin")
    return tf.reshape(tf("ArgMax" if function == "argmax" else "ArgMin", keys, np.int32(1)), shape)


def variance(tf: Request, x: Remote, axes: HostArray, correction: Remote, *, keep_dims: bool, Tout: DType) -> Remote:
    rows, shape = _rows(tf, widened(tf, x), axes, keep_dims)
    deviations = tf("Sub", rows, tf("Mean", rows, (1,), keep_dims=True))
    if x.dtype.kind == "c":
        deviations = tf("ComplexAbs", deviations, Tout=dtypes.real_of(x.dtype))
    freedom = max(rows.shape[1] - float(tf.value_of(correction)), 0)
    return tf.cast(tf.reshape(tf("RealDiv", tf("Sum", tf("Square", deviations), (1,)), freedom), shape), Tout)


def sort(tf: Request, x: Remote, *, axis: int, descending: bool) -> Remote:
    def sorted_rows(rows: Remote) -> Remote:
        return tf("GatherV2", rows, _ranking(tf, rows, descending), np.int32(1), batch_dims=1)

    return _along(tf, x, axis, sorted_rows) if x.size else x


def argsort(tf: Request, x: Remote, *, axis: int, descending: bool) -> Remote:
    if not x.size:
        return constant(np.empty(x.shape, np.int64))
    return _along(tf, x, axis, lambda rows: tf.cast(_ranking(tf, rows, descending), dtypes.INT64))


def search_sorted(tf: Request, ordered: Remote, values: Remote, *, side: str) -> Remote:
    if not (ordered.size and values.size):
        return tf("Fill", values.shape, 0)
    keys = [_order(tf, tf.reshape(x, (1, x.size))) for x in (ordered, values)]
    op_type = "LowerBound" if side == "left" else "UpperBound"
    (found,) = tf.foreign(op_type, keys, [(dtypes.INT64, keys[1].shape)], T=dtypes.INT64, out_type=dtypes.INT64)
    return tf.reshape(found, values.shape)


def repeat(tf: Request, x: Remote, repeats: Remote, total: HostArray, *, axis: int) -> Remote:
    tf.require(tf("GreaterEqual", repeats, 0), InvalidArgumentError("repeats must not be negative"))
    added = tf("Sum", tf.reshape(repeats, (repeats.size,)), (0,))
    tf.require(tf("Equal", added, int(total)), InvalidArgumentError(f"repeats do not add up to {total}"))
    size = x.shape[axis]
    ends = tf("Cumsum", broadcast(tf, tf.reshape(repeats, (repeats.size,)), (size,)), np.int32(0))
    places = tf("Range", 0, int(total) * (size if repeats.size == 1 else 1), 1)
    return tf("GatherV2", x, search_sorted(tf, ends, places, side="right"), np.int64(axis))


def solve(tf: Request, matrix: Remote, rhs: Remote) -> Remote:
    batch = rules.broadcast_shapes(matrix.shape[:-2], rhs.shape[:-2])
    operands = [broadcast(tf, x, batch + x.shape[-2:]) for x in (matrix, rhs)]
    return tf("MatrixSolve", *operands)


def cholesky(tf: Request, x: Remote) -> Remote:
    """TensorFlow gives NaN where it fails."""
    factor = tf("Cholesky", x)
    tf.require(tf("Equal", factor, factor), LinAlgError("the matrix is not positive definite"))
    return factor


def _rows(tf: Request, x: Remote, axes: HostArray, keep_dims: bool) -> tuple[Remote, tuple[int, ...]]:
    """A matrix with a row for each result of a reduction, and the shape of the results."""
    reduced = sorted({axis % len(x.shape) for axis in axes.reshape(-1).tolist()})
    kept = [axis for axis in range(len(x.shape)) if axis not in reduced]
    sizes = tuple(math.prod(x.shape[axis] for axis in part) for part in (kept, reduced))
    shape = tuple(1 if axis in reduced else size for axis, size in enumerate(x.shape) if keep_dims or axis in kept)
    return tf.reshape(move_axes(tf, x, kept + reduced), sizes), shape


def _along(tf: Request, x: Remote, axis: int, transform: Callable[[Remote], Remote]) -> Remote:
    axis %= len(x.shape)
    order = [*range(axis), *range(axis + 1, len(x.shape)), axis]
    moved = move_axes(tf, x, order)
    rows = transform(tf.reshape(moved, (x.size // x.shape[axis], x.shape[axis])))
    return move_axes(tf, tf.reshape(rows, moved.shape), np.argsort(order).tolist())


def _ranking(tf: Request, rows: Remote, descending: bool) -> Remote:
    """TopKV2 keeps the order of equal elements."""
    keys = _order(tf, rows)
    return tf.run("TopKV2", [keys if descending else tf("Invert", keys), np.int32(rows.shape[1])], {})[1]


def _order(tf: Request, x: Remote, nan_first: bool = False) -> Remote:
    """Integer keys that sort as NumPy sorts `x`. TensorFlow defines no order for NaN."""
    limits = np.iinfo(np.int64)
    if x.dtype.kind == "c":
        raise UnimplementedError("TensorFlow does not order complex numbers. Use a teletensor worker, or .numpy()")
    if x.dtype.kind in "biu":
        keys = tf.cast(x, dtypes.INT64)
        return tf("BitwiseXor", keys, limits.min) if x.dtype == dtypes.UINT64 else keys
    x = widened(tf, x)
    pattern = bits_of(tf, x)
    size = tf.cast(tf("BitwiseAnd", pattern, np.iinfo(pattern.dtype).max), dtypes.INT64)
    keys = tf("SelectV2", tf("Less", pattern, 0), tf("Neg", size), size)
    return tf("SelectV2", tf("IsNan", x), limits.min if nan_first else limits.max, keys)


REWRITES: dict[str, Callable[..., Any]] = {
    "ArrayMatMul": matmul,
    "ArrayReduce": reduce,
    "ArrayVariance": variance,
    "ArraySort": sort,
    "ArrayArgSort": argsort,
    "ArraySearchSorted": search_sorted,
    "ArrayRepeat": repeat,
    "ArraySolve": solve,
    "ArrayCholesky": cholesky,
}
