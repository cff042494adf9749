"""NumPy's statistics beyond the standard. Where NumPy warns and gives NaN, these only give NaN."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from teletensor.client.arrays import reductions
from teletensor.client.arrays.arguments import Array, Axes, array_like, distinct_axes, flattened, integer, reduced_axes
from teletensor.client.arrays.calls import call, operand
from teletensor.client.arrays.data_types import result_type
from teletensor.client.arrays.elementwise import abs, clip, conj, isnan, maximum, promoted, real, sqrt, where
from teletensor.client.arrays.floating import floating, floating_together
from teletensor.client.arrays.manipulation import concat, expand_dims, moveaxis, squeeze
from teletensor.client.tensor.rearrangements import Diagonal
from teletensor.client.tensor.values import WEAK_TYPES
from teletensor.common import dtypes
from teletensor.common.errors import InvalidArgumentError, InvalidTypeError
from teletensor.common.ops.families.statistics import PICKING_METHODS


def median(x: Array, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    return _order_statistic("ArrayMedian", [floating(x)], axis, keepdims)


def nanmedian(x: Array, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    return _order_statistic("ArrayMedian", [floating(x)], axis, keepdims, skip_nan=True)


def quantile(x: Array, /, q: Array, axis: Axes = None, *, method: str = "linear", keepdims: bool = False) -> Array:
    return _order_statistic("ArrayQuantile", _quantile_inputs(x, q, method), axis, keepdims, method=method)


def nanquantile(x: Array, /, q: Array, axis: Axes = None, *, method: str = "linear", keepdims: bool = False) -> Array:
    inputs = _quantile_inputs(x, q, method)
    return _order_statistic("ArrayQuantile", inputs, axis, keepdims, method=method, skip_nan=True)


def percentile(x: Array, /, q: Array, axis: Axes = None, *, method: str = "linear", keepdims: bool = False) -> Array:
    return quantile(x, _fraction(q), axis, method=method, keepdims=keepdims)


def nanpercentile(x: Array, /, q: Array, axis: Axes = None, *, method: str = "linear", keepdims: bool = False) -> Array:
    return nanquantile(x, _fraction(q), axis, method=method, keepdims=keepdims)


def nansum(x: Array, /, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    return reductions.sum(_without_nan(operand(x), 0), axis=axis, dtype=dtype, keepdims=keepdims)


def nanmean(x: Array, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    x = floating(x)
    return _nan_average(_without_nan(x, 0), isnan(x), axis, 0, keepdims)


def nanvar(x: Array, /, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False) -> Array:
    x = floating(x)
    missing = isnan(x)
    deviations = where(missing, 0, x - nanmean(x, axis, keepdims=True))
    return _nan_average(abs(deviations) ** 2, missing, axis, ddof, keepdims)


def nanstd(x: Array, /, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False) -> Array:
    return sqrt(nanvar(x, axis, ddof=ddof, keepdims=keepdims))


def nanmin(x: Array, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    return _nan_extreme(reductions.min, math.inf, operand(x), axis, keepdims)


def nanmax(x: Array, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    return _nan_extreme(reductions.max, -math.inf, operand(x), axis, keepdims)


def average(x: Array, /, axis: Axes = None, weights: Array = None, *, keepdims: bool = False) -> Array:
    """`weights` has the shape of `x`, or of its `axis`. Weights that sum to zero give an infinity or NaN."""
    if weights is None:
        return reductions.mean(x, axis=axis, keepdims=keepdims)
    x, weights = map(operand, floating_together("Mul", x, weights))
    if weights.shape != x.shape:
        axes = () if axis is None else distinct_axes(axis, x.ndim)
        if axis is None or weights.shape != tuple(x.shape[item] for item in axes):
            raise InvalidArgumentError(f"Weights of shape {weights.shape} do not fit axis {axis} of shape {x.shape}.")
        weights = moveaxis(weights.reshape(*weights.shape, *[1] * (x.ndim - len(axes))), range(len(axes)), axes)
    total, scale = (reductions.sum(terms, axis=axis, keepdims=keepdims) for terms in (x * weights, weights))
    return total / scale


def cov(m: Array, y: Array = None, rowvar: bool = True, bias: bool = False, ddof: int | None = None) -> Array:
    """In double precision, as in NumPy."""
    parts = [_variables(operand(part), rowvar) for part in (m, y) if part is not None]
    rows = parts[0] if y is None else concat(parts)
    rows = rows.astype(result_type(rows, dtypes.FLOAT64), copy=False)
    centered = rows - reductions.mean(rows, axis=1, keepdims=True)
    freedom = rows.shape[1] - (int(not bias) if ddof is None else ddof)
    return squeeze(centered @ conj(centered).mT / max(freedom, 0))


def corrcoef(x: Array, y: Array = None, rowvar: bool = True) -> Array:
    covariance = cov(x, y, rowvar)
    if not covariance.ndim:
        return covariance / covariance
    spread = sqrt(real(covariance.rearranged(Diagonal(0))))
    result = covariance / spread[:, None] / spread
    return result if result.dtype.kind == "c" else clip(result, -1, 1)  # Rounding can take a value past -1 or 1.


def bincount(x: Array, /, weights: Array = None, minlength: int = 0) -> Array:
    x = operand(x)
    if x.dtype.kind not in "biu":
        raise InvalidTypeError(f"bincount counts integers, not {x.dtype}.")
    if weights is not None and array_like(weights).dtype.kind == "c":
        raise InvalidTypeError("bincount takes real weights, not complex ones.")
    weights = np.int64(1) if weights is None else array_like(weights).astype(dtypes.FLOAT64, copy=False)
    if (minlength := integer(minlength, "minlength")) < 0:
        raise InvalidArgumentError(f"`minlength` must not be negative, but is {minlength}.")
    x = x.astype(dtypes.INT64, copy=False)
    largest = call("Max", x, reduced_axes(x, None))  # Unlike `max`, this takes an empty tensor.
    return call("ArrayBincount", x, weights, maximum(largest, minlength - 1) + 1)


def convolve(a: Array, v: Array, /, mode: str = "full") -> Array:
    vectors = [x if x.ndim else x[None] for x in map(array_like, (a, v))]
    return call("ArrayConvolve", *promoted("ArrayConvolve", vectors), mode=mode)


def _order_statistic(op_type: str, inputs: list[Array], axis: Axes, keepdims: bool, **attrs: Any) -> Array:
    """The ops work along one axis, so several are merged first."""
    x, *others = inputs
    if axis is None:
        result = call(op_type, flattened(x), *others, **attrs)
    elif type(axis) is int:
        result = call(op_type, x, *others, axis=axis, **attrs)
    else:
        axes = distinct_axes(axis, x.ndim)
        kept, moved = x.ndim - len(axes), moveaxis(x, axes, range(-len(axes), 0))
        result = call(op_type, moved.reshape(*moved.shape[:kept], math.prod(moved.shape[kept:])), *others, **attrs)
    if not keepdims:
        return result
    axes = distinct_axes(range(x.ndim) if axis is None else axis, x.ndim)
    return expand_dims(result, [item - x.ndim for item in axes])  # From the end: the quantiles' own axis comes first.


def _quantile_inputs(x: Array, q: Array, method: str) -> list[Array]:
    x = operand(x)
    if method not in PICKING_METHODS:
        x = floating(x)
        x = x if type(q) in WEAK_TYPES else x.astype(result_type(x, array_like(q)), copy=False)
    return [x, array_like(q).astype(dtypes.FLOAT64, copy=False)]


def _fraction(percent: Array) -> Array:
    return (percent if type(percent) in WEAK_TYPES else array_like(percent)) / 100


def _without_nan(x: Array, filler: float) -> Array:
    return where(isnan(x), x.dtype.type(filler), x) if x.dtype in dtypes.INEXACT else x


def _nan_average(terms: Array, missing: Array, axis: Axes, ddof: float, keepdims: bool) -> Array:
    wide = result_type(terms, dtypes.FLOAT32)  # A 16-bit float cannot hold a large count.
    count = reductions.sum(~missing, axis=axis, keepdims=keepdims).astype(dtypes.real_of(wide)) - ddof
    total = reductions.sum(terms, axis=axis, dtype=wide, keepdims=keepdims)
    return (total / where(count > 0, count, math.nan)).astype(terms.dtype, copy=False)


def _nan_extreme(reduce: Callable[..., Array], filler: float, x: Array, axis: Axes, keepdims: bool) -> Array:
    result = reduce(_without_nan(x, filler), axis=axis, keepdims=keepdims)
    if x.dtype not in dtypes.INEXACT:
        return result
    return where(reductions.all(isnan(x), axis=axis, keepdims=keepdims), x.dtype.type(math.nan), result)


def _variables(x: Array, rowvar: bool) -> Array:
    """One variable per row."""
    if x.ndim > 2:
        raise InvalidArgumentError(f"Observations are a vector or a matrix, not of shape {x.shape}.")
    return x.reshape(1, -1) if x.ndim < 2 else x if rowvar else x.mT
