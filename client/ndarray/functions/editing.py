"""Copies with slices added or taken out."""

from typing import Any

import numpy as np

from teletensor import array_api as xp
from teletensor.client.arrays.arguments import (
    Array,
    along,
    array_like,
    distinct_axes,
    flattened,
    one_axis,
    placed,
    shared_home,
    truth,
)
from teletensor.client.arrays.calls import operand
from teletensor.client.ndarray.functions.conversion import with_rank
from teletensor.client.ndarray.table import implements
from teletensor.client.tensor.operand import Operand
from teletensor.common import dtypes
from teletensor.common.errors import InvalidArgumentError, OutOfRangeError


@implements(np.insert)
def insert(arr: Array, obj: Any, values: Any, axis: int | None = None) -> Array:
    with placed(shared_home(arr, obj, values)):
        x, axis = _with_axis(arr, axis)
        length, new = x.shape[axis], xp.asarray(values, dtype=x.dtype)
        places = _places(obj, length)
        places = np.flatnonzero(places) if places.dtype == dtypes.BOOL else places
        places = _from_start(places, length, length)
        if places.size == 1:  # Any number of slices can go to one place.
            new = with_rank(new, x.ndim)
            new = new if places.ndim else xp.moveaxis(new, 0, axis)
        count = new.shape[axis] if places.size == 1 else places.size
        new = xp.broadcast_to(_without_leading_ones(new, x.ndim), (*x.shape[:axis], count, *x.shape[axis + 1 :]))
        if places.size == 1 and not isinstance(places, Operand):
            cut = places.item()
            return xp.concat([along(x, axis, slice(cut)), new, along(x, axis, slice(cut, None))], axis=axis)
        # A stable sort by place puts each new slice just before the old one that had its place.
        order = xp.argsort(xp.concat([xp.broadcast_to(places, count), xp.arange(length)]))
        return along(xp.concat([new, x], axis=axis), axis, order)


@implements(np.delete)
def delete(arr: Array, obj: Any, axis: int | None = None) -> Array:
    with placed(shared_home(arr, obj)):
        x, axis = _with_axis(arr, axis)
        length = x.shape[axis]
        if isinstance(obj, slice):
            span = range(length)[obj]
            span = span if span.step > 0 else span[::-1]
            if span.step == 1 or len(span) < 2:
                return _without_run(x, axis, span[0] if span else 0, len(span))
            return _without(x, axis, xp.arange(span.start, span.stop, span.step))
        places = _as_places(obj)
        if places.dtype == dtypes.BOOL:
            if places.shape != (length,):
                raise InvalidArgumentError(f"A mask of shape {places.shape} does not match an axis of size {length}.")
            return along(x, axis, ~places) if isinstance(places, Operand) else _without(x, axis, places.nonzero()[0])
        places = _from_start(places, length, length - 1)
        if isinstance(places, Operand):
            if places.known_shape == ():
                return _without(x, axis, places[None])
            return along(x, axis, xp.isin(xp.arange(length), places, invert=True))
        return _without_run(x, axis, places.item(), 1) if places.size == 1 else _without(x, axis, np.unique(places))


@implements(np.trim_zeros)
def trim_zeros(filt: Array, trim: str = "fb", axis: Any = None) -> Array:
    """It waits, since the result is a view whose shape depends on data."""
    x, sides = operand(filt), trim.lower()
    if sides not in ("f", "b", "fb", "bf"):
        raise InvalidArgumentError(f"`trim` is 'f', 'b' or 'fb', not {trim!r:.80}.")
    axes = range(x.ndim) if axis is None else distinct_axes(axis, x.ndim)
    if not axes:
        return x
    spans = dict.fromkeys(axes, slice(0))
    if 0 not in x.shape:
        is_set = truth(x)
        lines = [is_set.any(tuple(other for other in range(x.ndim) if other != axis)) for axis in axes]
        found = xp.asarray([[line.any(), line.argmax(), line.size - line[::-1].argmax()] for line in lines]).tolist()
        for axis, (has_any, start, stop) in zip(axes, found, strict=True):
            if has_any:
                spans[axis] = slice(start if "f" in sides else None, stop if "b" in sides else None)
    return x[tuple(spans.get(axis, slice(None)) for axis in range(x.ndim))]


def _with_axis(arr: Any, axis: int | None) -> tuple[Array, int]:
    x = operand(arr)
    return (flattened(x), 0) if axis is None else (x, one_axis(axis, x.ndim))


def _as_places(obj: Any) -> Array:
    places = array_like(obj)
    if isinstance(obj, list | tuple) and not places.size:
        return places.astype(dtypes.INT64)
    if places.dtype.kind not in "biu":
        raise OutOfRangeError(f"Indices must be integers or booleans, not {places.dtype}.")
    return places


def _places(obj: Any, length: int) -> Array:
    if isinstance(obj, slice):
        span = range(length)[obj]
        return xp.arange(span.start, span.stop, span.step) if len(span) > 1 else np.array(span, dtypes.INT64)
    if (places := _as_places(obj)).ndim > 1:
        raise InvalidArgumentError(f"The places to insert at are a number or a vector, not of shape {places.shape}.")
    return places


def _from_start(places: Array, length: int, last: int) -> Array:
    places = places.astype(dtypes.INT64, copy=False)
    counted = places + (places < 0) * length
    if isinstance(places, Operand):  # Indexing has the worker check them.
        return xp.arange(last + 1)[xp.where(counted < 0, last + 1, counted)]
    if ((counted < 0) | (counted > last)).any():
        raise OutOfRangeError(f"An index is out of bounds for an axis of size {length}.")
    return counted


def _without_leading_ones(x: Array, rank: int) -> Array:
    return x.reshape(x.shape[x.ndim - rank :]) if x.ndim > rank else x


def _without_run(x: Array, axis: int, start: int, count: int) -> Array:
    return xp.concat([along(x, axis, slice(start)), along(x, axis, slice(start + count, None))], axis=axis)


def _without(x: Array, axis: int, places: Array) -> Array:
    """For distinct places in ascending order. The worker finds the others, and their number is known at once."""
    kept = xp.arange(x.shape[axis] - places.size)
    return along(x, axis, kept + xp.searchsorted(places - xp.arange(places.size), kept, side="right"))
