"""Functions that combine the elements along axes. Sums of 16-bit floats are kept in float32 until the end."""

import builtins
from typing import Any

import numpy as np

from teletensor.client.arrays.arguments import (
    Array,
    Axes,
    along,
    array_like,
    flattened,
    integer,
    one_axis,
    reduced_axes,
    truth,
)
from teletensor.client.arrays.calls import call, operand
from teletensor.client.arrays.data_types import finfo
from teletensor.client.arrays.elementwise import flat_at_zero, sqrt
from teletensor.client.arrays.manipulation import concat
from teletensor.client.arrays.outputs import written
from teletensor.client.tensor.operand import Operand
from teletensor.client.tensor.rearrangements import Broadcast
from teletensor.client.tensor.scalars import of_rank_0
from teletensor.common import dtypes
from teletensor.common.errors import InvalidArgumentError

_FEW_DIFFERENCES = 64  # Taking this many, even of nothing, is quicker than a wait for the shape.


def sum(x: Array, /, *, axis: Axes = None, dtype: Any = None, keepdims: bool = False) -> Array:
    x = _accumulator(x, dtype)
    return _reduce("Any" if x.dtype == dtypes.BOOL else "Sum", x, axis, keepdims)


def prod(x: Array, /, *, axis: Axes = None, dtype: Any = None, keepdims: bool = False) -> Array:
    x = _accumulator(x, dtype)
    return _reduce("All" if x.dtype == dtypes.BOOL else "Prod", x, axis, keepdims)


def mean(x: Array, /, *, axis: Axes = None, dtype: Any = None, keepdims: bool = False) -> Array:
    return _reduce("Mean", _inexact(x) if dtype is None else _accumulator(x, dtype), axis, keepdims)


def var(x: Array, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False) -> Array:
    x = _inexact(x)
    lost = array_like(correction).astype(dtypes.FLOAT64, copy=False)
    return _reduce("ArrayVariance", x, axis, keepdims, lost, Tout=finfo(x).dtype)


def std(x: Array, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False) -> Array:
    return sqrt(flat_at_zero(var(x, axis=axis, correction=correction, keepdims=keepdims)))


def max(x: Array, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    return _extreme("Max", "Any", operand(x), axis, keepdims)


def min(x: Array, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    return _extreme("Min", "All", operand(x), axis, keepdims)


def all(x: Array, /, *, axis: Axes = None, keepdims: bool = False, out: Array = None) -> Array:
    return written(out, _reduce("All", truth(operand(x)), axis, keepdims))


def any(x: Array, /, *, axis: Axes = None, keepdims: bool = False, out: Array = None) -> Array:
    return written(out, _reduce("Any", truth(operand(x)), axis, keepdims))


def argmax(x: Array, /, *, axis: int | None = None, keepdims: bool = False) -> Array:
    return _locate("argmax", x, axis, keepdims)


def argmin(x: Array, /, *, axis: int | None = None, keepdims: bool = False) -> Array:
    return _locate("argmin", x, axis, keepdims)


def count_nonzero(x: Array, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    return _reduce("ArrayReduce", operand(x), axis, keepdims, function="count_nonzero", Tout=dtypes.INT64)


def cumulative_sum(x: Array, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False) -> Array:
    return _scan("Cumsum", _accumulator(x, dtype), axis, 0 if include_initial else None)


def cumulative_prod(x: Array, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False) -> Array:
    return _scan("Cumprod", _accumulator(x, dtype), axis, 1 if include_initial else None)


def diff(x: Array, /, n: int = 1, axis: int = -1, *, prepend: Array = None, append: Array = None) -> Array:
    x, n = operand(x), integer(n, "n")
    if n < 0:
        raise InvalidArgumentError(f"`n` must not be negative, but is {n}.")
    if n and (prepend is not None or append is not None):
        x = concat([_edge(part, x, axis) for part in (prepend, x, append) if part is not None], axis=axis)
    for _ in range(n if n < _FEW_DIFFERENCES else builtins.min(n, x.shape[one_axis(axis, x.ndim)])):
        later, earlier = along(x, axis, slice(1, None)), along(x, axis, slice(-1))
        x = later != earlier if x.dtype == dtypes.BOOL else later - earlier
    return x


def _accumulator(x: Array, dtype: Any) -> Array:
    x = operand(x)
    if dtype is None and x.dtype.kind in "biu":
        dtype = dtypes.UINT64 if x.dtype.kind == "u" else dtypes.INT64
    return x if dtype is None else x.astype(dtype, copy=False)


def _inexact(x: Array) -> Array:
    x = operand(x)
    return x.astype(dtypes.FLOAT64) if x.dtype.kind in "biu" else x


def _reduce(op_type: str, x: Array, axis: Axes, keepdims: bool, *inputs: Any, **attrs: Any) -> Array:
    result = call(op_type, x, reduced_axes(x, axis), *inputs, keep_dims=bool(keepdims), **attrs)
    return of_rank_0(result) if axis is None and not keepdims else result


def _extreme(op_type: str, for_bools: str, x: Array, axis: Axes, keepdims: bool) -> Array:
    if x.dtype.kind == "c":
        return _reduce("ArrayReduce", x, axis, keepdims, function=op_type.lower(), Tout=x.dtype)
    if x.known_shape is None or 0 in x.known_shape:
        x = call("RequireNonEmpty", x, reduced_axes(x, axis))
    return _reduce(for_bools if x.dtype == dtypes.BOOL else op_type, x, axis, keepdims)


def _locate(function: str, x: Array, axis: int | None, keepdims: bool) -> Array:
    axis = None if axis is None else integer(axis, "axis")
    return _reduce("ArrayReduce", operand(x), axis, keepdims, function=function, Tout=dtypes.INT64)


def _scan(op_type: str, x: Array, axis: int | None, initial: int | None) -> Array:
    if x.dtype == dtypes.BOOL:
        return truth(_scan(op_type, x.astype(dtypes.INT64), axis, initial))
    if x.known_shape == ():
        x = flattened(x)
    if axis is None and x.ndim > 1:
        raise InvalidArgumentError(f"A tensor of shape {x.shape} needs an `axis` to accumulate along.")
    axis = 0 if axis is None else integer(axis, "axis")
    totals = call(op_type, x, np.int64(axis))
    if initial is None:
        return totals
    paddings = np.zeros((x.ndim, 2), np.int64)
    paddings[axis, 0] = 1
    return call("PadV2", totals, paddings, np.array(initial, x.dtype))


def _edge(part: Any, x: Array, axis: int) -> Array:
    """A scalar stands for a whole slice of `x`."""
    part = array_like(part)
    if part.ndim:
        return part
    axis = one_axis(axis, x.ndim)
    shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    return part.rearranged(Broadcast(shape)) if isinstance(part, Operand) else np.broadcast_to(part, shape)
