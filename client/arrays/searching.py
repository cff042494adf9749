"""Functions that sort, search and pick elements, and treat a tensor as a set."""

from typing import Any, NamedTuple

from teletensor.client.arrays import elementwise
from teletensor.client.arrays.arguments import Array, along, array_like, flattened, home_of, integer, one_axis
from teletensor.client.arrays.calls import call, call_all, operand
from teletensor.client.arrays.creation import arange
from teletensor.client.arrays.elementwise import promoted
from teletensor.client.tensor.operand import Operand
from teletensor.common import dtypes
from teletensor.common.errors import InvalidArgumentError, InvalidTypeError
from teletensor.common.ops.attrs import Attrs


class UniqueAll(NamedTuple):
    values: Array
    indices: Array
    inverse_indices: Array
    counts: Array


class UniqueCounts(NamedTuple):
    values: Array
    counts: Array


class UniqueInverse(NamedTuple):
    values: Array
    inverse_indices: Array


def sort(x: Array, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Array:
    return call("ArraySort", operand(x), axis=integer(axis, "axis"), descending=bool(descending), stable=bool(stable))


def argsort(x: Array, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Array:
    x, axis = operand(x), integer(axis, "axis")
    x = flattened(x) if x.known_shape == () else x
    return call("ArrayArgSort", x, axis=axis, descending=bool(descending), stable=bool(stable))


def searchsorted(x1: Array, x2: Any, /, *, side: str = "left", sorter: Array = None) -> Array:
    ordered = array_like(x1) if sorter is None else take(x1, sorter)
    return call("ArraySearchSorted", *promoted("ArraySearchSorted", [ordered, array_like(x2)]), side=side)


def nonzero(x: Array, /) -> tuple[Array, ...]:
    x = operand(x)
    if not x.ndim:
        raise InvalidArgumentError("A scalar has no indices. Reshape it to a vector first.")
    return tuple(call_all("Unpack", call("Where", x), num=x.ndim, axis=1))


def where(condition: Array, x1: Any = None, x2: Any = None, /) -> Array:
    """With only a condition it is `nonzero`, as in NumPy."""
    return nonzero(condition) if x1 is None and x2 is None else elementwise.where(condition, x1, x2)


def isin(x1: Any, x2: Any, /, *, invert: bool = False) -> Array:
    return call("ArrayIsIn", array_like(x1), array_like(x2), invert=bool(invert))


def unique_all(x: Array, /) -> UniqueAll:
    return unique(x, index=True, inverse=True, counts=True)


def unique_counts(x: Array, /) -> UniqueCounts:
    found = unique(x, counts=True)
    return UniqueCounts(found.values, found.counts)


def unique_inverse(x: Array, /) -> UniqueInverse:
    found = unique(x, inverse=True)
    return UniqueInverse(found.values, found.inverse_indices)


def unique_values(x: Array, /) -> Array:
    """In ascending order, as are the values that the other `unique_` functions give."""
    return unique(x).values


def unique(
    x: Array, index: bool = False, inverse: bool = False, counts: bool = False, equal_nan: bool = False
) -> UniqueAll:
    wanted: Attrs = {"return_index": bool(index), "return_inverse": bool(inverse), "return_counts": bool(counts)}
    return UniqueAll(*call_all("ArrayUnique", operand(x), equal_nan=bool(equal_nan), **wanted))


def take(x: Array, indices: Any, /, *, axis: int | None = None) -> Array:
    x, indices = operand(x), as_indices(indices)
    taken = flattened(x)[indices] if axis is None else along(x, axis, indices)
    return taken if isinstance(indices, Operand) or indices.ndim else taken.copy()


def take_along_axis(x: Array, indices: Any, /, *, axis: int = -1) -> Array:
    x, indices = operand(x), as_indices(indices)
    if indices.ndim != x.ndim:
        raise InvalidArgumentError(f"Indices of shape {indices.shape} must have the rank of shape {x.shape}.")
    return x[positions_along(x, indices, one_axis(axis, x.ndim))]


def take_in_mode(x: Array, indices: Any, axis: int | None, mode: str) -> Array:
    """`take`, with NumPy's choice of what an index that is out of bounds means."""
    x = flattened(x) if axis is None or x.known_shape == () else x
    if mode == "raise" and type(indices) is int:
        taken = along(x, axis or 0, indices)
        return taken if taken.known_shape == () else taken.copy()
    if mode != "raise":
        indices = bounded(as_indices(indices), x.shape[one_axis(axis or 0, x.ndim)], mode)
    return take(x, indices, axis=axis or 0)


def bounded(indices: Array, size: int, mode: str) -> Array:
    """Indices that are wrapped or clipped to an axis. For the mode "raise", that is left to whatever uses them."""
    if mode not in ("raise", "wrap", "clip"):
        raise InvalidArgumentError(f"`mode` is 'raise', 'wrap' or 'clip', not {mode!r:.80}.")
    wide, last = indices.astype(dtypes.INT64, copy=False), max(size - 1, 0)
    return wide if mode == "raise" else wide % (last + 1) if mode == "wrap" else wide.clip(0, last)


def positions_along(x: Array, indices: Array, axis: int) -> tuple[Array, ...]:
    """The index that picks `indices` along one axis, and goes through all of the others."""
    return tuple(indices if other == axis else _positions(x, other) for other in range(x.ndim))


def _positions(x: Array, axis: int) -> Array:
    return arange(x.shape[axis], device=home_of(x))[(..., *[None] * (x.ndim - 1 - axis))]


def as_indices(value: Any) -> Array:
    indices = array_like(value)
    if indices.dtype.kind in "iu":
        return indices
    if indices.dtype == dtypes.BOOL or (not isinstance(indices, Operand) and not indices.size):
        return indices.astype(dtypes.INT64)
    raise InvalidTypeError(f"Indices must be integers, not {indices.dtype}.")
