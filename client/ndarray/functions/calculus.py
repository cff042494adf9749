"""Differences, integrals and interpolation of sampled functions."""

import math
from typing import Any

import numpy as np

from teletensor import array_api as xp
from teletensor.client.arrays.arguments import Array, Axes, along, array_like, distinct_axes, one_axis, together
from teletensor.client.arrays.calls import operand
from teletensor.client.arrays.checks import call_recent
from teletensor.client.arrays.elementwise import weak_or_array
from teletensor.client.arrays.floating import floating
from teletensor.client.ndarray.table import implements
from teletensor.client.tensor.operand import Operand
from teletensor.common import dtypes
from teletensor.common.errors import InvalidArgumentError, InvalidTypeError


@implements(np.gradient)
def gradient(f: Array, *varargs: Array, axis: Axes = None, edge_order: int = 1) -> Any:
    f, *_ = together(f, *(it for it in varargs if isinstance(it, Operand)))
    f, spacings = floating(f), list(map(weak_or_array, varargs)) or [1.0]
    axes = distinct_axes(range(f.ndim) if axis is None else axis, f.ndim)
    if len(spacings) == 1 and not np.ndim(spacings[0]):
        spacings *= len(axes)
    if len(spacings) != len(axes):
        raise InvalidTypeError(f"gradient takes one spacing, or one for each of {len(axes)} axes.")
    if edge_order > 2:
        raise InvalidArgumentError(f"`edge_order` is 1 or 2, not {edge_order}.")
    results = tuple(_derivative(f, *pair, edge_order) for pair in zip(axes, spacings, strict=True))
    return results[0] if len(results) == 1 else results


def _derivative(f: Array, axis: int, spacing: Any, edge_order: int) -> Array:
    if f.shape[axis] <= edge_order:
        raise InvalidArgumentError(f"Axis {axis} of shape {f.shape} needs more than {edge_order} elements.")

    def part(start: int | None, stop: int | None) -> Array:
        return along(f, axis, slice(start, stop))

    steps = _steps(spacing, f.shape[axis])
    if not np.ndim(steps):
        inner = (part(2, None) - part(None, -2)) / (2.0 * steps)
        first = second = last = penultimate = steps
    else:
        steps = steps[(..., *[None] * (f.ndim - 1 - axis))]
        back, ahead = steps[:-1], steps[1:]
        # With even steps the middle sample has no weight, so it must not pass on a NaN.
        middle = np.where((back == ahead).all(), 0, part(1, -1)) * ((ahead - back) / (back * ahead))
        inner = middle + (back / ahead * part(2, None) - ahead / back * part(None, -2)) / (back + ahead)
        first, second, penultimate, last = steps[:1], steps[1:2], steps[-2:-1], steps[-1:]
    if edge_order == 1:
        head, tail = (part(1, 2) - part(0, 1)) / first, (part(-1, None) - part(-2, -1)) / last
    else:
        head = _end_slope(part(0, 1), part(1, 2), part(2, 3), first, second)
        tail = -_end_slope(part(-1, None), part(-2, -1), part(-3, -2), last, penultimate)
    return xp.concat([head, inner, tail], axis=axis).astype(f.dtype, copy=False)


def _steps(spacing: Any, count: int) -> Any:
    """One step, or a vector of the steps between coordinates."""
    if not np.ndim(spacing):
        return spacing
    if spacing.shape != (count,):
        raise InvalidArgumentError(f"Coordinates of shape {spacing.shape} do not fit an axis of size {count}.")
    steps = np.diff(spacing.astype(dtypes.FLOAT64) if spacing.dtype.kind in "iu" else spacing)
    return steps[0] if not isinstance(steps, Operand) and (steps == steps[0]).all() else steps


def _end_slope(end: Array, near: Array, far: Array, step: Any, next_step: Any) -> Array:
    """The slope, at its first point, of the parabola through three."""
    slope, next_slope = (near - end) / step, (far - near) / next_step
    return slope - (next_slope - slope) * (step / (step + next_step))


@implements(np.trapezoid)
def trapezoid(y: Array, x: Array = None, dx: Any = 1.0, axis: int = -1) -> Array:
    y, *samples = together(y) if x is None else together(y, x)
    widths = weak_or_array(dx)
    for x in samples:
        trailing = y.ndim - 1 - one_axis(axis, y.ndim)
        widths = xp.diff(x)[(..., *[None] * trailing)] if x.ndim == 1 else xp.diff(x, axis=axis)
    return (widths * (along(y, axis, slice(1, None)) + along(y, axis, slice(-1))) / 2.0).sum(axis)


@implements(np.ediff1d)
def ediff1d(ary: Array, to_end: Array = None, to_begin: Array = None) -> Array:
    flat = operand(ary).ravel()
    parts = [array_like(it) for it in (to_begin, flat[1:] - flat[:-1], to_end) if it is not None]
    if not all(dtypes.can_cast(it.dtype, flat.dtype, "same_kind") for it in parts):
        raise InvalidTypeError(f"`to_begin` and `to_end` must be of a kind that {flat.dtype} can hold.")
    return xp.concat([it.astype(flat.dtype, copy=False) for it in parts], axis=None)


@implements(np.unwrap)
def unwrap(p: Array, discont: Any = None, axis: int = -1, *, period: Any = 2 * math.pi) -> Array:
    p = operand(p)
    jumps, dtype = xp.diff(p, axis=axis), xp.result_type(p, period)
    is_whole = dtype.kind in "iu"
    half = period // 2 if is_whole else period / 2
    wrapped = (jumps + half) % period - half
    if not (is_whole and period % 2):  # A jump of half a period keeps its direction.
        wrapped = xp.where((wrapped == -half) & (jumps > 0), half, wrapped)
    corrections = xp.where(abs(jumps) < (period / 2 if discont is None else discont), 0, wrapped - jumps)
    parts = along(p, axis, slice(1)), along(p, axis, slice(1, None)) + corrections.cumsum(axis)
    return xp.concat([it.astype(dtype, copy=False) for it in parts], axis=axis)


@implements(np.interp)
def interp(x: Array, xp: Array, fp: Array, left: Any = None, right: Any = None, period: Any = None) -> Array:
    x, points, values = together(x, xp, fp)
    if x.dtype.kind == "c" or points.dtype.kind == "c":
        raise InvalidTypeError("Only the values to interpolate may be complex.")
    x, points = (it.astype(dtypes.FLOAT64, copy=False) for it in (x, points))
    values = values.astype(dtypes.COMPLEX128 if values.dtype.kind == "c" else dtypes.FLOAT64, copy=False)
    if period is not None:
        return _periodic(x, points, values, abs(period))
    (result,) = call_recent("ArrayInterp", x, points, values)
    for fill, is_beyond, end in ((left, np.less, 0), (right, np.greater, -1)):
        if fill is not None:
            result = np.where(is_beyond(x, points[end]), array_like(fill).astype(values.dtype), result)
    return result


def _periodic(x: Array, points: Array, values: Array, period: Any) -> Array:
    """One period of the samples, with a neighbour from each of the adjoining periods."""
    if period == 0 or points.ndim != 1 or points.shape != values.shape:
        raise InvalidArgumentError("The period must not be zero, and the samples must be two vectors of one length.")
    order = xp.argsort(points % period)
    points, values = points[order] % period, values[order]
    points = xp.concat([points[-1:] - period, points, points[:1] + period])
    return interp(x % period, points, xp.concat([values[-1:], values, values[:1]]))
