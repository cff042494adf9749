"""Writing to chosen elements."""

from typing import Any

import numpy as np

from teletensor import array_api as xp
from teletensor.client.arrays.arguments import Array, array_like, flattened, home_of, one_axis, placed, truth
from teletensor.client.arrays.calls import holds_operands, operand
from teletensor.client.arrays.elementwise import weak_or_array
from teletensor.client.arrays.searching import as_indices, bounded, positions_along
from teletensor.client.ndarray.functions.coordinates import unraveled
from teletensor.client.ndarray.functions.shapes import cycled
from teletensor.client.ndarray.orders import layout_of
from teletensor.client.ndarray.table import implements
from teletensor.client.tensor.eager import Remote
from teletensor.client.tensor.indexing import known_shape_of
from teletensor.client.tensor.narrowing import is_checked
from teletensor.client.tensor.operand import Operand
from teletensor.client.tensor.projections import Projection
from teletensor.client.tensor.values import WEAK_TYPES, on_host
from teletensor.common import dtypes
from teletensor.common.errors import InvalidArgumentError, InvalidTypeError, OutOfRangeError, UnimplementedError


@implements(np.copyto)
def copyto(dst: Array, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    source = weak_or_array(src)
    dtype = xp.result_type(dst, source) if type(source) in WEAK_TYPES else source.dtype
    if not dtypes.can_cast(dtype, dst.dtype, casting):
        raise InvalidTypeError(f"{dtype} is not copied to {dst.dtype} with {casting!r} casting.")
    if where is True:
        # Unlike an assignment, this lets a scalar wrap around.
        would_be_checked = known_shape_of(source) == () and is_checked(dtype, dst.dtype)
        dst[...] = _stored(source, dst) if dtype.kind == "c" or would_be_checked else source
        return
    if isinstance(where, Operand | np.ndarray) and where.dtype != dtypes.BOOL:
        raise InvalidTypeError(f"`where` must be boolean, not {where.dtype}.")
    _write_where(target_of(dst), array_like(where), _stored(source, dst))


@implements(np.putmask)
def putmask(a: Array, /, mask: Any, values: Any) -> None:
    a = target_of(a)
    mask, values = _mask_for(mask, a), _stored(values, a, "safe")
    if values.size:
        _write_where(a, mask, values.reshape(()) if values.size == 1 else _cycled(values, a.size, a).reshape(a.shape))


@implements(np.place)
def place(arr: Array, mask: Any, vals: Any) -> None:
    a = target_of(arr)
    mask, values = _mask_for(mask, a), _stored(vals, a, "safe")
    if not values.size:
        if mask.any():
            raise InvalidArgumentError("There are no values to place.")
        return
    with placed(home_of(a)):
        mask = operand(mask)
        turns = (xp.cumulative_sum(flattened(mask)) - 1) % values.size
        _write_where(a, mask, flattened(operand(values))[turns].reshape(a.shape))


@implements(np.put)
def put(a: Array, ind: Any, v: Any, mode: str = "raise") -> None:
    a = target_of(a)
    write_flat(a, bounded(as_indices(ind), a.size, mode), v)


@implements(np.put_along_axis)
def put_along_axis(arr: Array, indices: Any, values: Any, axis: int | None) -> None:
    a, indices = target_of(arr), array_like(indices)
    if indices.dtype.kind not in "iu":
        raise OutOfRangeError(f"Indices must be integers, not {indices.dtype}.")
    if indices.ndim != (1 if axis is None else a.ndim):
        raise InvalidArgumentError(f"Indices of shape {indices.shape} do not have the rank for shape {a.shape}.")
    if axis is None:
        a[unraveled(indices, a.shape)] = values
    else:
        a[positions_along(a, indices, one_axis(axis, a.ndim))] = values


def write_flat(a: Array, index: slice | Array, value: Any) -> None:
    """`a.flat[index] = value`, for a slice or for integers. The values are repeated or cut to fit."""
    values, size = _stored(value, a), a.size
    count = len(range(size)[index]) if isinstance(index, slice) else index.size
    if not (values.size and count):
        return
    values = values.reshape(()) if values.size == 1 else _cycled(values, count, a)
    if not isinstance(index, slice):
        index = index.reshape(-1)
    if isinstance(index, slice) and range(size)[index] == range(size):
        a[...] = values.reshape(a.shape) if values.ndim else values
    elif type(a.region) is not Projection and layout_of(a).reshaped((size,)):
        a.reshape(-1)[index] = values
    else:
        positions = xp.arange(*index.indices(size), device=home_of(a)) if isinstance(index, slice) else index
        a[unraveled(positions.astype(dtypes.INT64, copy=False), a.shape)] = values


def target_of(a: Any) -> Array:
    if not isinstance(a, Remote):
        raise UnimplementedError(f"Only a tensor is written to on a worker, not a {type(a).__name__}.")
    return a


def _stored(value: Any, a: Array, casting: Any = "unsafe") -> Array:
    """`value` in the dtype of `a`. As in NumPy, `casting` does not apply to Python's numbers and lists."""
    if isinstance(value, Operand | np.ndarray) and not dtypes.can_cast(value.dtype, a.dtype, casting):
        raise InvalidTypeError(f"{value.dtype} does not become {a.dtype} with {casting!r} casting.")
    if isinstance(value, Operand) or holds_operands(value):
        return array_like(value).astype(a.dtype, copy=False)
    return on_host(value, a.dtype)


def _cycled(values: Array, count: int, a: Array) -> Array:
    if values.size == count:
        return values.reshape(-1)
    with placed(home_of(a)):
        return cycled(operand(values), count)


def _mask_for(mask: Any, a: Array) -> Array:
    mask = truth(array_like(mask))
    if mask.size != a.size:
        raise InvalidArgumentError(f"A mask of shape {mask.shape} must have as many elements as shape {a.shape}.")
    return mask.reshape(a.shape)


def _write_where(a: Array, mask: Array, values: Array) -> None:
    if xp.broadcast_shapes(mask.shape, a.shape) != a.shape:
        raise InvalidArgumentError(f"A mask of shape {mask.shape} does not broadcast to shape {a.shape}.")
    with placed(home_of(a)):
        a[...] = xp.where(mask, values, a)
