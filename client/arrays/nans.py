"""NumPy's reductions that skip NaN. Where NumPy warns of a slice without numbers and gives NaN, these only give NaN."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from teletensor.client.arrays import elementwise, folds, reductions
from teletensor.client.arrays.arguments import Array, Axes
from teletensor.client.arrays.calls import operand
from teletensor.client.arrays.checks import required
from teletensor.common import dtypes
from teletensor.common.errors import InvalidTypeError


def nansum(
    x: Array,
    /,
    axis: Axes = None,
    dtype: Any = None,
    out: Array = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Array = True,
) -> Array:
    return folds.reduce(np.add, _filled(x, 0), axis, dtype, out, keepdims, initial, where)


def nanprod(
    x: Array,
    /,
    axis: Axes = None,
    dtype: Any = None,
    out: Array = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Array = True,
) -> Array:
    return folds.reduce(np.multiply, _filled(x, 1), axis, dtype, out, keepdims, initial, where)


def nancumsum(x: Array, /, axis: int | None = None, dtype: Any = None, out: Array = None) -> Array:
    return _filled(x, 0).cumsum(axis, dtype, out)


def nancumprod(x: Array, /, axis: int | None = None, dtype: Any = None, out: Array = None) -> Array:
    return _filled(x, 1).cumprod(axis, dtype, out)


def nanmin(
    x: Array, /, axis: Axes = None, out: Array = None, keepdims: bool = False, initial: Any = None, where: Array = True
) -> Array:
    return folds.reduce(np.fmin, x, axis, None, out, keepdims, initial, where)


def nanmax(
    x: Array, /, axis: Axes = None, out: Array = None, keepdims: bool = False, initial: Any = None, where: Array = True
) -> Array:
    return folds.reduce(np.fmax, x, axis, None, out, keepdims, initial, where)


def nanargmin(x: Array, /, axis: int | None = None, *, keepdims: bool = False) -> Array:
    return _located(reductions.argmin, math.inf, operand(x), axis, keepdims)


def nanargmax(x: Array, /, axis: int | None = None, *, keepdims: bool = False) -> Array:
    return _located(reductions.argmax, -math.inf, operand(x), axis, keepdims)


def nanmean(
    x: Array, /, axis: Axes = None, dtype: Any = None, out: Array = None, keepdims: bool = False, *, where: Array = True
) -> Array:
    x = operand(x)
    return folds.mean(x, axis, dtype, out, keepdims, _counted(x, dtype, out, where))


def nanvar(
    x: Array,
    /,
    axis: Axes = None,
    dtype: Any = None,
    out: Array = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: Array = True,
    mean: Array = None,
    correction: float | None = None,
) -> Array:
    x = operand(x)
    lowest = math.nan if x.dtype in dtypes.INEXACT else 0
    counted = _counted(x, dtype, out, where)
    return folds.var(x, axis, dtype, out, folds.lost_freedom(ddof, correction), keepdims, counted, mean, lowest)


def nanstd(
    x: Array,
    /,
    axis: Axes = None,
    dtype: Any = None,
    out: Array = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: Array = True,
    mean: Array = None,
    correction: float | None = None,
) -> Array:
    return folds.root(nanvar(x, axis, dtype, out, ddof, keepdims, where=where, mean=mean, correction=correction), out)


def _filled(x: Array, filler: float) -> Array:
    x = operand(x)
    return elementwise.where(elementwise.isnan(x), x.dtype.type(filler), x) if x.dtype in dtypes.INEXACT else x


def _counted(x: Array, dtype: Any, out: Array, where: Array) -> Array:
    """The `where` of the plain reduction."""
    if x.dtype not in dtypes.INEXACT:
        return where
    if any(it is not None and dtypes.as_dtype(it) not in dtypes.INEXACT for it in (dtype, getattr(out, "dtype", None))):
        raise InvalidTypeError(f"For {x.dtype} values, `dtype` and `out` must be inexact too.")
    return x == x if where is True else (x == x) & folds.mask_for(x, where)


def _located(search: Callable[..., Array], filler: float, x: Array, axis: int | None, keepdims: bool) -> Array:
    if x.dtype in dtypes.INEXACT:
        x = required(_filled(x, filler), reductions.any(x == x, axis=axis), "All-NaN slice encountered")
    return search(x, axis=axis, keepdims=keepdims)
