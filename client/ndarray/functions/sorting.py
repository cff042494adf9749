"""Sorting and searching."""

from typing import Any

import numpy as np

from teletensor import array_api as xp
from teletensor.client.arrays.arguments import (
    Array,
    array_like,
    flattened,
    integer,
    is_on_older_worker,
    one_axis,
    together,
)
from teletensor.client.arrays.calls import call, operand
from teletensor.client.ndarray.methods import is_stable
from teletensor.client.ndarray.table import implements
from teletensor.client.tensor.operand import Operand
from teletensor.common import dtypes
from teletensor.common.errors import InvalidArgumentError, InvalidTypeError, UnimplementedError
from teletensor.common.ops.families.array_ordering import check_ranks


@implements(np.sort)
def sort(
    a: Array, axis: int | None = -1, kind: str | None = None, order: None = None, *, stable: bool | None = None
) -> Array:
    x, axis = _with_axis(a, axis)
    return xp.sort(x, axis=axis, stable=is_stable(kind, stable, order))


@implements(np.partition)
def partition(a: Array, kth: Any, axis: int | None = -1, kind: str = "introselect", order: None = None) -> Array:
    return _partitioned("ArrayPartition", a, kth, axis, kind, order)


@implements(np.argpartition)
def argpartition(a: Array, kth: Any, axis: int | None = -1, kind: str = "introselect", order: None = None) -> Array:
    x = operand(a)
    x = flattened(x) if x.known_shape == () else x
    return _partitioned("ArrayArgPartition", x, kth, axis, kind, order)


@implements(np.lexsort)
def lexsort(keys: Any, axis: int = -1) -> Array:
    """Sorts by each key in turn. The sorts are stable, so the last key counts most."""
    if not (columns := together(*keys)):
        raise InvalidTypeError("There must be at least one key.")
    if len({column.shape for column in columns}) > 1:
        raise InvalidArgumentError("All keys must have the same shape.")
    order = xp.argsort(columns[0], axis=axis)
    if not columns[0].ndim:
        return order[0]
    for column in columns[1:]:
        order = xp.take_along_axis(
            order, xp.argsort(xp.take_along_axis(column, order, axis=axis), axis=axis), axis=axis
        )
    return order


@implements(np.sort_complex)
def sort_complex(a: Array) -> Array:
    x = xp.sort(a)
    is_narrow = x.dtype.kind in "iu" and x.dtype.itemsize <= 2
    return x if x.dtype.kind == "c" else x.astype(dtypes.COMPLEX64 if is_narrow else dtypes.COMPLEX128)


@implements(np.searchsorted)
def searchsorted(a: Array, v: Any, side: str = "left", sorter: Any = None) -> Array:
    return xp.searchsorted(a, v, side=side, sorter=sorter)


def _with_axis(a: Any, axis: int | None) -> tuple[Array, int]:
    return (flattened(operand(a)), 0) if axis is None else (operand(a), integer(axis, "axis"))


def _partitioned(op_type: str, a: Any, kth: Any, axis: int | None, kind: str, order: None) -> Array:
    x, axis = _with_axis(a, axis)
    if kind != "introselect" or order is not None:
        raise InvalidArgumentError(
            "The only kind of partition is 'introselect', and tensors have no fields to order by."
        )
    if (ranks := array_like(kth)).dtype.kind not in "iu":
        raise InvalidTypeError(f"`kth` takes integers, not {ranks.dtype}.")
    if is_on_older_worker(x):
        raise UnimplementedError("This worker is too old to partition.")
    if x.known_shape is not None and not isinstance(ranks, Operand):
        check_ranks(ranks, x.shape, one_axis(axis, x.ndim))
    return call(op_type, x, ranks.astype(dtypes.INT64, copy=False), axis=axis)
