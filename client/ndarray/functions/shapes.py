"""Changes of shape and order, and repetition."""

import math
from typing import Any

import numpy as np

from teletensor import array_api as xp
from teletensor.client.arrays.arguments import (
    Array,
    array_like,
    distinct_axes,
    flattened,
    home_of,
    integer,
    integers,
    one_axis,
    together,
)
from teletensor.client.arrays.calls import operand
from teletensor.client.ndarray.orders import index_order, raveled
from teletensor.client.ndarray.table import implements
from teletensor.client.tensor.scalars import scalar_if
from teletensor.common.errors import InvalidArgumentError, InvalidAxisError, InvalidTypeError
from teletensor.common.specs import check_shape


@implements(np.reshape)
def reshape(a: Array, /, shape: Any, order: Any = "C", *, copy: bool | None = None) -> Array:
    a = operand(a)
    return a.reshape(shape, order=order if order == "C" else index_order(a, order), copy=copy)


@implements(np.ravel)
def ravel(a: Array, order: Any = "C") -> Array:
    return raveled(operand(a), order)


@implements(np.transpose)
def transpose(a: Array, axes: Any = None) -> Array:
    return operand(a).transpose(axes)


@implements(np.moveaxis)
def moveaxis(a: Array, source: Any, destination: Any) -> Array:
    return xp.moveaxis(a, source, destination)


@implements(np.swapaxes)
def swapaxes(a: Array, axis1: int, axis2: int) -> Array:
    return operand(a).swapaxes(axis1, axis2)


@implements(np.rollaxis)
def rollaxis(a: Array, axis: int, start: int = 0) -> Array:
    a, start = operand(a), integer(start, "start")
    axis = one_axis(axis, a.ndim)
    if not -a.ndim <= start <= a.ndim:
        raise InvalidAxisError(f"`start` must be from {-a.ndim} to {a.ndim}, but is {start}.")
    before = start + a.ndim if start < 0 else start
    return xp.moveaxis(a, axis, before - (axis < before))


@implements(np.expand_dims)
def expand_dims(a: Array, axis: Any) -> Array:
    return xp.expand_dims(a, axis)


@implements(np.flip)
def flip(m: Array, axis: Any = None) -> Array:
    flipped = xp.flip(m, axis=axis)
    return flipped[()] if flipped.known_shape == () else flipped


@implements(np.fliplr)
def fliplr(m: Array) -> Array:
    return xp.flip(m, axis=1)


@implements(np.flipud)
def flipud(m: Array) -> Array:
    return xp.flip(m, axis=0)


@implements(np.rot90)
def rot90(m: Array, k: int = 1, axes: Any = (0, 1)) -> Array:
    m = operand(m)
    if len(plane := distinct_axes(axes, m.ndim)) != 2:
        raise InvalidArgumentError(f"A rotation takes two axes, not {axes}.")
    turns = integer(k, "k") % 4
    flipped = xp.flip(m, axis=((), plane[1], plane, plane[0])[turns])
    return flipped.swapaxes(*plane) if turns % 2 else flipped


@implements(np.roll)
def roll(a: Array, shift: Any, axis: Any = None) -> Array:
    shifts = tuple(map(int, np.ravel(shift.tolist() if hasattr(shift, "tolist") else shift).tolist()))
    return xp.roll(a, shifts, axis=axis)


@implements(np.broadcast_to, creates=True)
def broadcast_to(array: Array, shape: Any, subok: bool = False) -> Array:
    return xp.broadcast_to(array, shape)


@implements(np.broadcast_arrays)
def broadcast_arrays(*args: Array, subok: bool = False) -> tuple[Array, ...]:
    return xp.broadcast_arrays(*together(*args))


@implements(np.array_equiv)
def array_equiv(a1: Array, a2: Array) -> bool:
    try:
        first, second = array_like(a1), array_like(a2)
        xp.broadcast_shapes(first.shape, second.shape)
    except InvalidTypeError:
        raise  # NumPy compares what tensors cannot hold.
    except InvalidArgumentError:
        return False
    return bool((first == second).all())


@implements(np.tile, creates=True)
def tile(A: Array, reps: Any) -> Array:
    return scalar_if(False, xp.tile(A, reps))


@implements(np.repeat, creates=True)
def repeat(a: Array, repeats: Any, axis: int | None = None) -> Array:
    repeats = array_like(repeats)
    return xp.repeat(together(a, repeats)[0] if home_of(repeats) else a, repeats, axis=axis)


@implements(np.resize, creates=True)
def resize(a: Array, new_shape: Any) -> Array:
    a, shape = operand(a), integers(new_shape, "new_shape")
    count = check_shape(shape)
    if not math.prod(a.shape):
        return xp.zeros(shape, dtype=a.dtype, device=home_of(a))
    return cycled(a, count).reshape(shape, copy=True)


def cycled(x: Array, count: int) -> Array:
    """A vector of `count` elements: those of `x`, which has some, over and over."""
    x = flattened(x)
    return (x if x.shape[0] >= count else xp.tile(x, -(-count // x.shape[0])))[:count]
