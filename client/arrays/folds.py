"""Reductions and scans with all of NumPy's arguments. Where an op such as `Sum` can do the work, it does."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from teletensor.client.arrays import elementwise, reductions
from teletensor.client.arrays.arguments import Array, Axes, array_like, distinct_axes, one_axis, reduced_axes
from teletensor.client.arrays.calls import call, operand
from teletensor.client.arrays.checks import call_recent
from teletensor.client.arrays.outputs import written
from teletensor.client.tensor.operand import Operand
from teletensor.client.tensor.ufuncs import FUNCTIONS
from teletensor.common import dtypes
from teletensor.common.dtypes import DType, as_dtype
from teletensor.common.errors import InvalidArgumentError, InvalidTypeError, UnimplementedError

_REDUCTIONS: dict[np.ufunc, Callable[..., Array]] = {
    np.add: reductions.sum,
    np.multiply: reductions.prod,
    np.maximum: reductions.max,
    np.minimum: reductions.min,
    np.logical_and: reductions.all,
    np.logical_or: reductions.any,
}
_SCANS = {np.add: reductions.cumulative_sum, np.multiply: reductions.cumulative_prod}
_EXTREMES: dict[np.ufunc, str] = {np.maximum: "Max", np.minimum: "Min", np.fmax: "Max", np.fmin: "Min"}
_WITHOUT_NAN = {np.fmax: (reductions.max, -math.inf), np.fmin: (reductions.min, math.inf)}


def reduce(
    ufunc: np.ufunc,
    array: Array,
    axis: Axes = 0,
    dtype: Any = None,
    out: Array = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Array = True,
) -> Array:
    x, out = operand(array), None if out is ... else out
    if axis is not None and x.known_shape == () and axis in (0, -1):
        axis = None
    if dtype is None and out is None and initial is None and where is True and ufunc in _REDUCTIONS:
        return _REDUCTIONS[ufunc](x, axis=axis, keepdims=keepdims)
    x = in_working_dtype(ufunc, x, dtype, out)
    start = None if initial is None else _initial(initial, x.dtype)
    mask = None if where is True else mask_for(x, where)
    if mask is not None and start is None and ufunc.identity is None:
        raise InvalidArgumentError(f"{ufunc.__name__} has no identity, so `where` needs `initial`.")
    if ufunc in _EXTREMES and (start is None or x.dtype in dtypes.REALS):
        result = _extreme(ufunc, x if mask is None else elementwise.where(mask, x, start), axis, keepdims, start)
    elif ufunc in _REDUCTIONS and ufunc.identity is not None:
        terms = x if mask is None else elementwise.where(mask, x, x.dtype.type(ufunc.identity))
        options = {"dtype": x.dtype} if ufunc in _SCANS else {}
        result = _REDUCTIONS[ufunc](terms, axis=axis, keepdims=keepdims, **options)
        result = result if start is None else ufunc(start, result)
    else:
        result = _reduce_by_op(ufunc, x, axis, keepdims, start, mask)
    return written(out, result, "unsafe")


def accumulate(
    ufunc: np.ufunc, array: Array, axis: Any = 0, dtype: Any = None, out: Array = None, **options: Any
) -> Array:
    x, axis = operand(array), axis[0] if type(axis) is tuple and len(axis) == 1 else axis
    if ufunc in _SCANS:
        dtype = None if dtype is None and out is None else _working_dtype(ufunc, x.dtype, dtype, _dtype_of(out))
        return written(out, _SCANS[ufunc](x, axis=axis, dtype=dtype, **options), "unsafe")
    x, axis = in_working_dtype(ufunc, x, dtype, out), one_axis(0 if axis is None and x.ndim == 1 else axis, x.ndim)
    (result,) = call_recent("ArrayUfuncAccumulate", x, function=FUNCTIONS[ufunc], axis=axis)
    return written(out, result, "unsafe")


def mean(x: Array, axis: Axes, dtype: Any, out: Array, keepdims: bool, where: Array) -> Array:
    if out is None and where is True:
        return reductions.mean(x, axis=axis, dtype=dtype, keepdims=keepdims)
    x = operand(x)
    result = _average(x, _count(x, axis, keepdims, where), axis, dtype, out, keepdims, where)
    return written(out, result if out is not None else _narrowed(result, x, dtype), "unsafe")


def var(
    x: Array, axis: Axes, dtype: Any, out: Array, ddof: Any, keepdims: bool, where: Array, centre: Array, lowest: float
) -> Array:
    """`centre` is the mean, if the caller has it. `lowest` is the divisor where no degree of freedom is left."""
    x = operand(x)
    if dtype is None and out is None and where is True and centre is None and lowest == 0:
        return reductions.var(x, axis=axis, correction=ddof, keepdims=keepdims)
    if centre is None:
        centre = _average(x, _count(x, axis, True, where), axis, dtype, None, True, where)
    deviations = x - centre if where is True else elementwise.where(mask_for(x, where), x - centre, 0)
    squares = elementwise.real(deviations * deviations.conj())
    freedom = _count(x, axis, keepdims, where) - ddof
    freedom = elementwise.where(freedom > 0, freedom, lowest) if isinstance(freedom, Operand) else max(lowest, freedom)
    result = _average(squares, freedom, axis, dtype, out, keepdims, True)
    return written(out, result if out is not None else _narrowed(result, x, dtype), "unsafe")


def lost_freedom(ddof: Any, correction: Any) -> Any:
    if correction is not None and ddof != 0:
        raise InvalidArgumentError("`ddof` and `correction` mean the same, so give only one.")
    return ddof if correction is None else correction


def root(variance: Array, out: Array) -> Array:
    """A standard deviation, in the dtype of its variance."""
    return written(out, elementwise.sqrt(elementwise.flat_at_zero(variance)).astype(variance.dtype, copy=False))


def in_working_dtype(ufunc: np.ufunc, x: Array, dtype: Any, out: Array) -> Array:
    """As in NumPy, the dtype of `out` takes part in the choice. A sum of float16 into float32 does not overflow."""
    return x.astype(_working_dtype(ufunc, x.dtype, dtype, _dtype_of(out)), copy=False)


def mask_for(x: Array, where: Array) -> Array:
    """The argument `where`, which may be smaller than `x` but not larger."""
    mask = array_like(where)
    if mask.dtype != dtypes.BOOL and isinstance(where, Operand | np.ndarray):
        raise InvalidTypeError(f"`where` takes booleans, not {mask.dtype}.")
    shapes: list[Any] = [it.known_shape if isinstance(it, Operand) else it.shape for it in (x, mask)]
    if None not in shapes and np.broadcast_shapes(*shapes) != shapes[0]:
        raise InvalidArgumentError(f"A `where` of shape {mask.shape} does not broadcast to shape {x.shape}.")
    return mask.astype(dtypes.BOOL, copy=False)


def _dtype_of(out: Array) -> DType | None:
    return None if out is None else as_dtype(out.dtype)


def _working_dtype(ufunc: np.ufunc, given: DType, dtype: Any, out: DType | None) -> DType:
    return _resolve(ufunc, given, None if dtype is None else as_dtype(dtype), out)


@functools.lru_cache(maxsize=1024)
def _resolve(ufunc: np.ufunc, given: DType, dtype: DType | None, out: DType | None) -> DType:
    try:
        loop = dtypes.loop_of(ufunc, (out, given, None), (dtype, None, None), casting="unsafe", reduction=True)
    except TypeError:
        raise InvalidTypeError(f"{ufunc.__name__} cannot reduce {given}. Convert with astype().") from None
    if len(set(loop)) > 1:
        raise UnimplementedError(f"Workers do not reduce {given} by {ufunc.__name__}.")
    return loop[0]


def _initial(value: Any, dtype: DType) -> Array:
    start = value.astype(dtype, copy=False) if isinstance(value, Operand) else np.array(value, dtype)
    if start.ndim:
        raise InvalidArgumentError(f"`initial` is a scalar, not of shape {start.shape}.")
    return start


def _extreme(ufunc: np.ufunc, x: Array, axis: Axes, keepdims: bool, start: Array) -> Array:
    extreme, lowest = _WITHOUT_NAN[np.fmax if _EXTREMES[ufunc] == "Max" else np.fmin]
    missing = elementwise.isnan(x) if ufunc in _WITHOUT_NAN and x.dtype in dtypes.INEXACT else None
    terms = x if missing is None else elementwise.where(missing, x.dtype.type(lowest), x)
    if start is None:
        result = extreme(terms, axis=axis, keepdims=keepdims)
    else:  # Unlike the function, the op takes an empty axis.
        result = call(_EXTREMES[ufunc], terms, reduced_axes(terms, axis), keep_dims=bool(keepdims))
    if missing is not None:
        is_void = reductions.all(missing, axis=axis, keepdims=keepdims)
        result = elementwise.where(is_void, x.dtype.type(math.nan), result)
    return result if start is None else ufunc(start, result)


def _reduce_by_op(ufunc: np.ufunc, x: Array, axis: Axes, keepdims: bool, start: Array, mask: Array) -> Array:
    if x.known_shape is not None and (axis is not None or x.ndim > 1):
        axes = distinct_axes(range(x.ndim) if axis is None else axis, x.ndim)
        # NumPy's own refusals: of several axes if the order matters, and of an empty axis if there is no identity.
        sketch = np.ones([min(size, 1) for size in x.shape], x.dtype)
        options: dict[str, Any] = {} if start is None else {"initial": 1}
        ufunc.reduce(sketch, axes, x.dtype, **options)
    inputs = x, reduced_axes(x, axis), np.True_ if mask is None else mask, [] if start is None else [start]
    return call_recent("ArrayUfuncReduce", *inputs, function=FUNCTIONS[ufunc], keep_dims=bool(keepdims))[0]


def _count(x: Array, axis: Axes, keepdims: bool, where: Array) -> Any:
    if where is True:
        return math.prod(x.shape if axis is None else [x.shape[it] for it in distinct_axes(axis, x.ndim)])
    mask = mask_for(x, where)
    if not isinstance(mask, Operand) or mask.known_shape is None or mask.known_shape != x.known_shape:
        mask = elementwise.where(mask, True, call("ZerosLike", x.astype(dtypes.BOOL, copy=False)))
    return reductions.sum(mask, axis=axis, keepdims=keepdims)


def _average(x: Array, count: Any, axis: Axes, dtype: Any, out: Array, keepdims: bool, where: Array) -> Array:
    """In the dtype of the sum, which is float64 for integers, and float32 for 16-bit floats."""
    if dtype is None and (x.dtype.kind in "biu" or x.dtype in dtypes.HALVES):
        dtype = dtypes.FLOAT32 if x.dtype in dtypes.HALVES else dtypes.FLOAT64
    total = reduce(np.add, in_working_dtype(np.add, x, dtype, out), axis, dtype, None, keepdims, None, where)
    return (total / (count if isinstance(count, Operand) else np.float64(count))).astype(total.dtype, copy=False)


def _narrowed(result: Array, x: Array, dtype: Any) -> Array:
    return result.astype(x.dtype) if dtype is None and x.dtype in dtypes.HALVES else result
