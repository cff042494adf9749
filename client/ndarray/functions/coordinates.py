"""Positions in a flattened array, and coordinates along its axes."""

import math
from typing import Any

import numpy as np

from teletensor import array_api as xp
from teletensor.client.arrays.arguments import Array, array_like, flattened, integers, together
from teletensor.client.arrays.calls import call, operand
from teletensor.client.arrays.checks import required
from teletensor.client.arrays.searching import as_indices, bounded
from teletensor.client.ndarray.orders import order_letter
from teletensor.client.ndarray.table import implements
from teletensor.common import dtypes
from teletensor.common.errors import InvalidArgumentError
from teletensor.common.specs import Shape


@implements(np.ravel_multi_index)
def ravel_multi_index(multi_index: Any, dims: Any, mode: Any = "raise", order: Any = "C") -> Array:
    shape, coordinates = _countable(dims), [as_indices(item).astype(dtypes.INT64, copy=False) for item in multi_index]
    modes = mode if isinstance(mode, list | tuple) else [mode] * len(shape)
    if not len(coordinates) == len(modes) == len(shape):
        raise InvalidArgumentError(f"Shape {shape} takes {len(shape)} coordinates, and one mode or as many.")
    axes = list(zip(coordinates, shape, modes, strict=True))
    flat: Array = 0
    fits: Array = np.True_
    for at, size, rule in axes if order_letter(order, allowed="CF") == "C" else axes[::-1]:
        flat = flat * size + bounded(at, size, rule)
        if rule == "raise" or not size:
            fits = fits & (at >= 0) & (at < size)
    return required(flat, fits, f"The coordinates must lie within shape {shape}.")


@implements(np.unravel_index)
def unravel_index(indices: Array, shape: Any, order: Any = "C") -> tuple[Array, ...]:
    sizes = _countable(shape)
    flat = within(as_indices(indices).astype(dtypes.INT64, copy=False), math.prod(sizes))
    return unraveled(flat, sizes) if order_letter(order, allowed="CF") == "C" else unraveled(flat, sizes[::-1])[::-1]


@implements(np.ix_, creates=True)
def ix_(*args: Any) -> tuple[Array, ...]:
    lines = []
    for axis, (given, line) in enumerate(zip(args, together(*args), strict=True)):
        if line.ndim != 1:
            raise InvalidArgumentError(f"ix_ takes vectors, not shape {line.shape}.")
        if isinstance(given, list | tuple) and not given:
            line = line.astype(dtypes.INT64)
        elif line.dtype == dtypes.BOOL:
            (line,) = xp.nonzero(line)
        lines.append(line[tuple(slice(None) if other == axis else None for other in range(len(args)))])
    return tuple(lines)


@implements(np.argwhere)
def argwhere(a: Array) -> Array:
    return call("Where", array_like(a))


@implements(np.flatnonzero)
def flatnonzero(a: Array) -> Array:
    return call("Reshape", argwhere(flattened(operand(a))), (-1,))


def within(indices: Array, size: int) -> Array:
    """For functions that count no index from the end."""
    return required(indices, (indices >= 0) & (indices < size), f"The indices must be from 0 to {size - 1}.")


def unraveled(flat: Array, shape: Shape) -> tuple[Array, ...]:
    """The first coordinate is negative, or out of bounds, exactly if the position is."""
    coordinates: list[Array] = []
    for size in shape[:0:-1]:
        coordinates.append(flat % max(size, 1))
        flat = flat // max(size, 1)
    return (flat, *coordinates[::-1]) if shape else ()


def _countable(dims: Any) -> Shape:
    shape = integers(dims, "shape")
    if min(shape, default=0) < 0 or math.prod(shape) >= 2**63:
        raise InvalidArgumentError(f"The elements of shape {shape} cannot be counted.")
    return shape
