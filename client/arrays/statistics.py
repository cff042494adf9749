"""NumPy's statistics beyond the standard. Where NumPy warns and gives NaN, these only give NaN."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from teletensor.client.arrays import reductions
from teletensor.client.arrays.arguments import (
    Array,
    Axes,
    array_like,
    distinct_axes,
    flattened,
    integer,
    integers,
    reduced_axes,
    together,
)
from teletensor.client.arrays.calls import call, operand
from teletensor.client.arrays.checks import required
from teletensor.client.arrays.creation import full_like
from teletensor.client.arrays.data_types import result_type
from teletensor.client.arrays.elementwise import clip, conj, isnan, maximum, promoted, real, sqrt, weak_or_array, where
from teletensor.client.arrays.floating import floating, floating_together
from teletensor.client.arrays.manipulation import broadcast_to, concat, expand_dims, moveaxis, squeeze
from teletensor.client.arrays.searching import argsort, take_along_axis
from teletensor.client.tensor.rearrangements import Diagonal
from teletensor.client.tensor.values import WEAK_TYPES
from teletensor.common import dtypes
from teletensor.common.errors import FailedPreconditionError, InvalidArgumentError, InvalidTypeError
from teletensor.common.ops.families.statistics import PICKING_METHODS


def median(x: Array, /, axis: Axes = None, *, overwrite_input: bool = False, keepdims: bool = False) -> Array:
    return _median(floating(x), axis, keepdims, False)


def nanmedian(x: Array, /, axis: Axes = None, *, overwrite_input: bool = False, keepdims: bool = False) -> Array:
    return _median(floating(x), axis, keepdims, True)


def _quantile_function(name: str, whole: int, skip_nan: bool) -> Callable[..., Array]:
    def function(
        x: Array,
        /,
        q: Array,
        axis: Axes = None,
        *,
        overwrite_input: bool = False,
        method: str = "linear",
        keepdims: bool = False,
        weights: Array = None,
    ) -> Array:
        x, q = operand(x), weak_or_array(q) if whole == 1 else weak_or_array(q) / whole
        if weights is not None:
            return _weighted_quantile(x, array_like(q), array_like(weights), axis, method, keepdims, skip_nan)
        if method == "linear" and array_like(q).dtype.kind in "iu":  # Of 0 or 1, which NumPy picks.
            method = "lower"
        if method not in PICKING_METHODS:
            x = floating(x)
            x = x if type(q) in WEAK_TYPES else x.astype(result_type(x, q), copy=False)
        q = array_like(q).astype(dtypes.FLOAT64, copy=False)
        flat = q.reshape(-1) if q.ndim == 2 else q
        result = call(
            "ArrayQuantile", _merged(x, axis), flat, axis=_merged_axis(axis), method=method, skip_nan=skip_nan
        )
        return _restored(result.reshape(*q.shape, *result.shape[1:]) if q.ndim == 2 else result, x, axis, keepdims)

    function.__name__ = function.__qualname__ = name
    return function


quantile = _quantile_function("quantile", 1, False)
nanquantile = _quantile_function("nanquantile", 1, True)
percentile = _quantile_function("percentile", 100, False)
nanpercentile = _quantile_function("nanpercentile", 100, True)


def average(
    x: Array, /, axis: Axes = None, weights: Array = None, returned: bool = False, *, keepdims: bool = False
) -> Any:
    """`weights` has the shape of `x`, or of its `axis`. Weights that sum to zero give an infinity or NaN."""
    if weights is None:
        result = reductions.mean(x := operand(x), axis=axis, keepdims=keepdims)
        if not returned:
            return result
        return result, full_like(result, x.size / max(result.size, 1)) + 0  # Of rank 0, a sum is a scalar.
    x, weights = together(*floating_together("Mul", x, weights))
    weights = _aligned(weights, x, axis)
    total, scale = (reductions.sum(terms, axis=axis, keepdims=keepdims) for terms in (x * weights, weights))
    if not returned:
        return total / scale
    return total / scale, broadcast_to(scale, total.shape).copy() if total.ndim else scale


def cov(
    m: Array,
    y: Array = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: Array = None,
    aweights: Array = None,
    *,
    dtype: Any = None,
) -> Array:
    """In double precision by default, as in NumPy."""
    if ddof is not None and ddof != int(ddof):
        raise InvalidArgumentError(f"`ddof` must be a whole number, but is {ddof}.")
    lost = int(not bias) if ddof is None else ddof
    parts = together(m) if y is None else together(m, y)
    rows = _variables(parts[0], rowvar)
    # NumPy takes a `y` of one row for one variable, whatever `rowvar` says.
    rows = rows if y is None else concat([rows, _variables(parts[1], rowvar or parts[1].shape[:1] == (1,))])
    rows = rows.astype(result_type(rows, dtypes.FLOAT64) if dtype is None else dtype, copy=False)
    if fweights is None and aweights is None:
        centered = rows - reductions.mean(rows, axis=1, keepdims=True)
        # BLAS computes only half of the product of a matrix with its own transpose.
        adjoint = conj(centered).mT if centered.dtype.kind == "c" else centered.mT
        return squeeze(centered @ adjoint / max(rows.shape[1] - lost, 0))
    counts, importance = (_observation_weights(it, rows.shape[1]) for it in (fweights, aweights))
    rows = required(rows, counts == counts.round(), "fweights must be whole numbers")
    weights = counts * importance
    rows = required(rows, (counts >= 0) & (importance >= 0), "weights cannot be negative")
    centered = rows - average(rows, 1, weights, keepdims=True).astype(rows.dtype, copy=False)
    freedom = weights.sum() - lost * (weights * importance).sum() / weights.sum()
    return squeeze(centered @ conj(centered * weights).mT / np.maximum(freedom, 0))


def corrcoef(x: Array, y: Array = None, rowvar: bool = True, *, dtype: Any = None) -> Array:
    covariance = cov(x, y, rowvar, dtype=dtype)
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


def _median(x: Array, axis: Axes, keepdims: bool, skip_nan: bool) -> Array:
    result = call("ArrayMedian", _merged(x, axis), axis=_merged_axis(axis), skip_nan=skip_nan)
    return _restored(result, x, axis, keepdims)


def _merged(x: Array, axis: Axes) -> Array:
    """The ops work along one axis, so several are merged into a last one."""
    if axis is None:
        return flattened(x)
    if type(axis) is int:
        return x
    axes = distinct_axes(axis, x.ndim)
    kept, moved = x.ndim - len(axes), moveaxis(x, axes, range(-len(axes), 0))
    return moved.reshape(*moved.shape[:kept], math.prod(moved.shape[kept:]))


def _merged_axis(axis: Axes) -> int:
    return axis if type(axis) is int else -1


def _restored(result: Array, x: Array, axis: Axes, keepdims: bool) -> Array:
    if not keepdims:
        return result
    axes = distinct_axes(range(x.ndim) if axis is None else axis, x.ndim)
    return expand_dims(result, [item - x.ndim for item in axes])  # From the end: the quantiles' own axes come first.


def _aligned(weights: Array, x: Array, axis: Axes) -> Array:
    """Weights that broadcast against `x`."""
    if weights.shape == x.shape:
        return weights
    axes = () if axis is None else distinct_axes(axis, x.ndim)
    if axis is None or weights.shape != tuple(x.shape[item] for item in axes):
        kind = InvalidTypeError if axis is None else InvalidArgumentError
        raise kind(f"Weights of shape {weights.shape} do not fit axis {axis} of shape {x.shape}.")
    return moveaxis(weights.reshape(*weights.shape, *[1] * (x.ndim - len(axes))), range(len(axes)), axes)


def _weighted_quantile(
    x: Array, q: Array, weights: Array, axis: Axes, method: str, keepdims: bool, skip_nan: bool
) -> Array:
    """The first value at which the share of the weight so far reaches `q`."""
    if method != "inverted_cdf":
        raise InvalidArgumentError(f"Only the method 'inverted_cdf' takes weights, not {method!r:.80}.")
    if x.dtype.kind == "c":
        raise InvalidTypeError("Complex numbers have no quantiles.")
    x = required(
        required(x, (q >= 0) & (q <= 1), "quantiles must be from 0 to 1"), weights >= 0, "weights cannot be negative"
    )
    weights = broadcast_to(_aligned(together(x, weights)[1], x, axis), x.shape)
    along = None if axis is None else integers(axis, "axis")
    values, weights = _merged(x, along), _merged(where(isnan(x), 0, weights) if skip_nan else weights, along)
    order = argsort(values)
    values = take_along_axis(values, order)
    totals = reductions.cumulative_sum(take_along_axis(weights, order), axis=-1, dtype=dtypes.FLOAT64)
    shares = totals / totals[..., -1:]
    is_void = isnan(values[..., 0 if skip_nan else -1])
    values = required(values, is_void | ~isnan(shares[..., -1]), "weights must be finite, and not all zero")
    shares, spread = shares.astype(result_type(q, 1.0), copy=False), (..., *[None] * values.ndim)
    passed = reductions.sum((shares < q[spread]) | (shares == 0), axis=-1, keepdims=True)
    picked = take_along_axis(values[(*[None] * q.ndim, ...)], passed.clip(max=values.shape[-1] - 1))[..., 0]
    return _restored(where(is_void, math.nan, picked) if x.dtype in dtypes.FLOATS else picked, x, axis, keepdims)


def _observation_weights(weights: Array, count: int) -> Array:
    if weights is None:
        return np.float64(1)
    if (weights := array_like(weights)).shape != (count,):
        raise FailedPreconditionError(f"There are {count} observations, but the weights have shape {weights.shape}.")
    return weights.astype(dtypes.FLOAT64, copy=False)


def _variables(x: Array, rowvar: bool) -> Array:
    """One variable per row."""
    if x.ndim > 2:
        raise InvalidArgumentError(f"Observations are a vector or a matrix, not of shape {x.shape}.")
    return x.reshape(1, -1) if x.ndim < 2 else x if rowvar else x.mT
