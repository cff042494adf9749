"""`pad`. Each mode makes what comes after the end of the first axis, and the start is the end of the reversed axis."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from teletensor import array_api as xp
from teletensor.client.arrays.arguments import Array, array_like, home_of, one_axis, placed
from teletensor.client.arrays.calls import call, operand
from teletensor.client.ndarray.table import calling_back, implements
from teletensor.client.tensor.narrowing import checked_on_worker
from teletensor.client.tensor.operand import Operand
from teletensor.client.tensor.scalars import scalar_if
from teletensor.common.dtypes import FLOATS, HostArray
from teletensor.common.errors import InvalidArgumentError, InvalidTypeError


@implements(np.pad)
def pad(array: Array, pad_width: Any, mode: Any = "constant", **kwargs: Any) -> Array:
    x = operand(array)
    widths = _widths(pad_width, x.ndim)
    if callable(mode):
        return _padded_by_function(x, widths, mode, kwargs)
    if not isinstance(mode, str) or mode not in _MODES:
        raise InvalidArgumentError(f"{mode!r:.80} is not one of the modes {', '.join(_MODES)}.")
    extend, keyword, default = _MODES[mode]
    if unknown := kwargs.keys() - {keyword}:
        raise InvalidArgumentError(f"The mode {mode!r} does not take {', '.join(sorted(unknown))}.")
    setting = kwargs.get(keyword, default)
    if extend is _constant and not (value := array_like(setting)).ndim:
        return scalar_if(False, call("PadV2", x, widths, _stored(checked_on_worker(value, x.dtype), x)))
    settings = [(setting, setting)] * x.ndim if setting is None or isinstance(setting, str) else _pairs(setting, x.ndim)
    padded = x
    with placed(home_of(x)):
        for axis, (before, after) in enumerate(widths.tolist()):
            if not (before or after):
                continue
            if not x.shape[axis] and extend is not _constant:
                raise InvalidArgumentError(f"The mode {mode!r} cannot extend axis {axis} of shape {x.shape}.")
            lines = xp.moveaxis(padded, axis, 0)
            head = [extend(lines[::-1], before, settings[axis][0])[::-1]] if before else []
            tail = [extend(lines, after, settings[axis][1])] if after else []
            padded = xp.concat([xp.moveaxis(part, 0, axis) for part in (*head, lines, *tail)], axis=axis)
    return scalar_if(False, x.copy()) if padded is x else padded


def _widths(given: Any, rank: int) -> HostArray:
    if type(given) is int and 0 <= given < 2**63:
        return np.full((rank, 2), given, np.int64)
    if isinstance(given, dict):
        by_axis = {one_axis(axis, rank): np.broadcast_to(width, 2) for axis, width in given.items()}
        given = [by_axis.get(axis, (0, 0)) for axis in range(rank)]
    widths = array_like(given)
    if widths.dtype.kind != "i":
        raise InvalidTypeError(f"`pad_width` takes signed integers, not {widths.dtype}.")
    pairs: HostArray = _pairs(widths if isinstance(widths, np.ndarray) else widths.numpy(), rank).astype(np.int64)
    if (pairs < 0).any():
        raise InvalidArgumentError(f"`pad_width` must not be negative, but is {pairs.tolist()}.")
    return pairs


def _pairs(given: Any, rank: int) -> Array:
    """For each axis, a value for its start and one for its end."""
    values = array_like(given)
    try:
        return np.broadcast_to(values, (rank, 2))
    except ValueError:
        raise InvalidArgumentError(f"Shape {values.shape} does not give a pair for each of {rank} axes.") from None


def _stored(value: Array, x: Array) -> Array:
    if isinstance(value, Operand):
        return value.astype(x.dtype, copy=False)
    cell = np.empty((), x.dtype)
    cell[...] = value[()]  # Unlike a cast, this refuses to make an integer of NaN.
    return cell


def _padded_by_function(x: Array, widths: HostArray, function: Callable[..., Any], kwargs: dict[str, Any]) -> Array:
    padded = pad(x, widths)
    for axis, pair in enumerate(widths.tolist()):
        lines = xp.moveaxis(padded, axis, -1)
        with calling_back():
            for index in np.ndindex(lines.shape[:-1]):
                function(lines[index], tuple(pair), axis, kwargs)
    return padded


def _stretched(edge: Array, x: Array, width: int) -> Array:
    return xp.broadcast_to(edge, (width, *x.shape[1:]))


def _constant(x: Array, width: int, value: Any) -> Array:
    return _stretched(_stored(array_like(value), x), x, width)


def _edge(x: Array, width: int, _: None) -> Array:
    return _stretched(x[-1:], x, width)


def _ramp(x: Array, width: int, end: Any) -> Array:
    return xp.linspace(end, x[-1, ...], width, dtype=x.dtype, endpoint=False)[::-1]


def _statistic(function: Callable[..., Array], x: Array, width: int, length: Any) -> Array:
    count = x.shape[0] if length is None else min(round(float(length)), x.shape[0])
    if count < 0:
        raise InvalidArgumentError(f"`stat_length` must not be negative, but is {length}.")
    value = function(x[x.shape[0] - count :], axis=0, keepdims=True)
    is_rounded = x.dtype.kind in "iu" and value.dtype in FLOATS
    return _stretched((xp.round(value) if is_rounded else value).astype(x.dtype, copy=False), x, width)


def _wrapped(x: Array, width: int, _: None) -> Array:
    length = x.shape[0]
    return (x if width <= length else xp.tile(x, (-(-width // length), *[1] * (x.ndim - 1))))[:width]


def _mirrored(skipped: int, x: Array, width: int, reflect_type: str) -> Array:
    """Mirrors all that there is, but for `skipped` elements at the edge, until there is enough."""
    length = x.shape[0]
    if length == 1:
        return _edge(x, width, None)
    while True:
        missing = length + width - x.shape[0]
        image = x[::-1][skipped : skipped + missing]
        if reflect_type == "odd":
            image = (2 * x[-1:] - image).astype(x.dtype, copy=False)
        if image.shape[0] == width:
            return image
        x = xp.concat([x, image])
        if image.shape[0] == missing:
            return x[length:]


# Each mode's function, and the name and default of its one keyword.
_MODES: dict[str, tuple[Callable[[Array, int, Any], Array], str, Any]] = {
    "constant": (_constant, "constant_values", 0),
    "empty": (_constant, "", 0),
    "edge": (_edge, "", None),
    "linear_ramp": (_ramp, "end_values", 0),
    "maximum": (functools.partial(_statistic, xp.max), "stat_length", None),
    "mean": (functools.partial(_statistic, xp.mean), "stat_length", None),
    "median": (functools.partial(_statistic, xp.median), "stat_length", None),
    "minimum": (functools.partial(_statistic, xp.min), "stat_length", None),
    "reflect": (functools.partial(_mirrored, 1), "reflect_type", "even"),
    "symmetric": (functools.partial(_mirrored, 0), "reflect_type", "even"),
    "wrap": (_wrapped, "", None),
}
