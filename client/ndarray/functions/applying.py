"""Calling a Python function on parts of a tensor. The function gets tensors, so its ops stay on the worker too."""

from collections.abc import Callable
from typing import Any

import numpy as np

from teletensor import array_api as xp
from teletensor.client.arrays.arguments import Array, array_like, home_of, integers, one_axis
from teletensor.client.arrays.calls import operand
from teletensor.client.ndarray.table import calling_back, implements
from teletensor.common import dtypes
from teletensor.common.errors import InvalidArgumentError, InvalidTypeError
from teletensor.common.specs import Shape


@implements(np.apply_along_axis)
def apply_along_axis(func1d: Callable[..., Any], axis: int, arr: Array, *args: Any, **kwargs: Any) -> Array:
    x = operand(arr)
    axis = one_axis(axis, x.ndim)
    lines = xp.moveaxis(x, axis, -1)
    if 0 in (outer := lines.shape[:-1]):
        raise InvalidArgumentError(f"Shape {x.shape} has no lines along axis {axis} to apply a function to.")
    results = None
    with calling_back():
        for index in np.ndindex(outer):
            result = _as_array(func1d(lines[index], *args, **kwargs))
            if results is None:  # As in NumPy, the first result decides the dtype and shape.
                results = _buffer_for(result, (*outer, *result.shape), x)
            results[index] = result
    assert results is not None
    added = range(results.ndim - len(outer))
    return np.moveaxis(results, [len(outer) + at for at in added], [axis + at for at in added])


@implements(np.apply_over_axes)
def apply_over_axes(func: Callable[[Array, int], Any], a: Array, axes: Any) -> Array:
    x = operand(a)
    rank = x.ndim
    for given in integers(axes, "axes"):
        axis = one_axis(given, rank)
        with calling_back():
            x = _as_array(func(x, axis))
        if x.ndim == rank - 1:
            x = np.expand_dims(x, axis)
        elif x.ndim != rank:
            raise InvalidArgumentError(f"The function must keep or remove its axis, but gave shape {x.shape}.")
    return x


def _as_array(result: Any) -> Array:
    """A function's result. One that no tensor can hold, such as None or a string, becomes NumPy's array."""
    try:
        return array_like(result)
    except InvalidTypeError:
        return np.asanyarray(result)


def _buffer_for(first: Array, shape: Shape, x: Array) -> Array:
    if isinstance(first, np.ndarray) and (type(first) is not np.ndarray or first.dtype not in dtypes.ALL):
        return np.zeros_like(first, shape=shape)
    return xp.empty(shape, dtype=first.dtype, device=home_of(x))
