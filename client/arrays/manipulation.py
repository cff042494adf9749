"""Functions that rearrange elements. What is a view in NumPy is one here, and costs no op."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from teletensor.client.arrays.arguments import (
    Array,
    Axes,
    Ints,
    along,
    array_like,
    distinct_axes,
    flattened,
    integer,
    integers,
    one_axis,
)
from teletensor.client.arrays.calls import call, operand
from teletensor.client.arrays.elementwise import promoted, weak_or_array
from teletensor.client.tensor.operand import Operand
from teletensor.client.tensor.rearrangements import Broadcast
from teletensor.common import dtypes
from teletensor.common.errors import InvalidArgumentError, InvalidTypeError
from teletensor.common.ops import rules
from teletensor.common.specs import Shape


def reshape(x: Array, /, shape: Ints, *, copy: bool | None = None) -> Array:
    return operand(x).reshape(integers(shape, "shape"), copy=copy)


def permute_dims(x: Array, /, axes: Sequence[int]) -> Array:
    return operand(x).transpose(integers(axes, "axes"))


def matrix_transpose(x: Array, /) -> Array:
    return operand(x).mT


def moveaxis(x: Array, source: Ints, destination: Ints, /) -> Array:
    x = operand(x)
    sources, destinations = distinct_axes(source, x.ndim), distinct_axes(destination, x.ndim)
    if len(sources) != len(destinations):
        raise InvalidArgumentError(f"The axes {source} and their destinations {destination} must be equally many.")
    moved = dict(zip(destinations, sources, strict=True))
    staying = (axis for axis in range(x.ndim) if axis not in sources)
    return x.transpose(tuple(moved[axis] if axis in moved else next(staying) for axis in range(x.ndim)))


def expand_dims(x: Array, /, axis: Ints = 0) -> Array:
    x, given = operand(x), integers(axis, "axis")
    rank = x.ndim + len(given)
    axes = distinct_axes(given, rank)
    return x[(*[None if axis in axes else slice(None) for axis in range(rank)], ...)]


def squeeze(x: Array, /, axis: Axes = None) -> Array:
    x = operand(x)
    axes = [axis for axis, size in enumerate(x.shape) if size == 1] if axis is None else distinct_axes(axis, x.ndim)
    if any(x.shape[axis] != 1 for axis in axes):
        raise InvalidArgumentError(f"Only axes of size 1 can be squeezed, not {axis} of shape {x.shape}.")
    return x[(*[0 if axis in axes else slice(None) for axis in range(x.ndim)], ...)] if x.ndim else x


def flip(x: Array, /, *, axis: Axes = None) -> Array:
    x = operand(x)
    axes = range(x.ndim) if axis is None else distinct_axes(axis, x.ndim)
    return x[(*[slice(None, None, -1 if axis in axes else 1) for axis in range(x.ndim)], ...)]


def unstack(x: Array, /, *, axis: int = 0) -> tuple[Array, ...]:
    x = operand(x)
    return tuple(along(x, axis, position) for position in range(x.shape[one_axis(axis, x.ndim)]))


def broadcast_shapes(*shapes: Ints) -> Shape:
    return rules.broadcast_shapes(*(integers(shape, "shapes") for shape in shapes))


def broadcast_to(x: Array, /, shape: Ints) -> Array:
    return operand(x).rearranged(Broadcast(integers(shape, "shape")))


def broadcast_arrays(*arrays: Array) -> tuple[Array, ...]:
    operands = list(map(operand, arrays))
    shape = rules.broadcast_shapes(*(x.shape for x in operands))
    return tuple(x if x.shape == shape else x.rearranged(Broadcast(shape)) for x in operands)


def concat(arrays: Sequence[Array], /, *, axis: int | None = 0) -> Array:
    parts = _parts("ConcatV2", list(map(weak_or_array, arrays)))
    if axis is None:
        parts, axis = [flattened(part) if isinstance(part, Operand) else part.ravel() for part in parts], 0
    if len(parts) == 1:
        one_axis(axis, parts[0].ndim)
        return operand(parts[0]).copy()
    return call("ConcatV2", parts, np.int64(integer(axis, "axis")))


def stack(arrays: Sequence[Array], /, *, axis: int = 0) -> Array:
    return call("Pack", _parts("Pack", list(map(array_like, arrays))), axis=integer(axis, "axis"))


def tile(x: Array, repetitions: Ints, /) -> Array:
    x, counts = operand(x), integers(repetitions, "repetitions")
    missing = len(counts) - x.ndim
    return call("Tile", x[(*[None] * missing, ...)] if missing > 0 else x, (1,) * -missing + counts)


def repeat(x: Array, repeats: Any, /, *, axis: int | None = None) -> Array:
    x, counts = operand(x), array_like(repeats)
    if counts.dtype.kind not in "biu" and (isinstance(counts, Operand) or counts.size):
        raise InvalidTypeError(f"`repeats` takes integers, not {counts.dtype}.")
    if axis is None:
        x, axis = flattened(x), 0
    counts = counts.astype(dtypes.INT64, copy=False)
    return call("ArrayRepeat", x, counts, counts.sum(), axis=integer(axis, "axis"))


def roll(x: Array, /, shift: Ints, *, axis: Axes = None) -> Array:
    x = operand(x)
    if axis is None:
        return roll(flattened(x), shift, axis=0).reshape(x.shape)
    shifts, axes = integers(shift, "shift"), integers(axis, "axis")
    (count,) = rules.broadcast_shapes((len(shifts),), (len(axes),))
    rolled = x
    for position in range(count):
        axis = one_axis(axes[position % len(axes)], x.ndim)
        if cut := -shifts[position % len(shifts)] % (x.shape[axis] or 1):
            rolled = concat([along(rolled, axis, slice(cut, None)), along(rolled, axis, slice(cut))], axis=axis)
    return x.copy() if rolled is x else rolled


def _parts(op_type: str, parts: list[Array]) -> list[Array]:
    if not parts:
        raise InvalidArgumentError("There must be at least one array to join.")
    return promoted(op_type, parts)
