"""Reading chosen elements."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from teletensor import array_api as xp
from teletensor.client.arrays.arguments import Array, array_like, flattened, placed, shared_home, truth
from teletensor.client.arrays.calls import cast_together, operand
from teletensor.client.arrays.elementwise import weak_or_array
from teletensor.client.arrays.outputs import written
from teletensor.client.arrays.searching import as_indices, bounded, take_in_mode
from teletensor.client.ndarray.functions.coordinates import flatnonzero, within
from teletensor.client.ndarray.table import calling_back, implements
from teletensor.client.tensor.interpreter import is_tracing
from teletensor.client.tensor.operand import Operand
from teletensor.client.tensor.scalars import scalar_if
from teletensor.common import dtypes
from teletensor.common.errors import InvalidArgumentError, InvalidTypeError


@implements(np.take)
def take(a: Array, indices: Any, axis: int | None = None, out: Any = None, mode: str = "raise") -> Array:
    return written(out, take_in_mode(beside(a, indices), indices, axis, mode))


@implements(np.take_along_axis)
def take_along_axis(arr: Array, indices: Any, axis: int | None = -1) -> Array:
    x = beside(arr, indices)
    return xp.take_along_axis(flattened(x), indices) if axis is None else xp.take_along_axis(x, indices, axis=axis)


@implements(np.compress)
def compress(condition: Any, a: Array, axis: int | None = None, out: Any = None) -> Array:
    condition = array_like(condition)
    if isinstance(condition, Operand) and condition.known_shape is None:
        return take(a, flatnonzero(condition), axis, out)
    if condition.ndim != 1:
        raise InvalidArgumentError(f"`condition` must be a vector, not of shape {condition.shape}.")
    return take(a, np.flatnonzero(condition), axis, out)


@implements(np.extract)
def extract(condition: Any, arr: Array) -> Array:
    return take(arr, np.flatnonzero(array_like(condition)))


@implements(np.choose)
def choose(a: Array, choices: Any, out: Any = None, mode: str = "raise") -> Array:
    picks = as_indices(a).astype(dtypes.INT64, copy=False)
    if isinstance(choices, Operand | np.ndarray):
        table = beside(choices, picks)
    elif options := list(map(weak_or_array, choices)):
        with placed(shared_home(picks, *options)):
            table = xp.stack(xp.broadcast_arrays(*cast_together("Pack", options, xp.result_type(*options))))
    else:
        raise InvalidArgumentError("There must be at least one choice.")
    count, *shape = table.shape
    xp.broadcast_shapes(picks.shape, shape)  # As indices, a mismatch would be an `IndexError`.
    picks = within(picks, count) if mode == "raise" else bounded(picks, count, mode)
    with placed(shared_home(table)):
        grid = [xp.arange(size)[(..., *[None] * (len(shape) - 1 - axis))] for axis, size in enumerate(shape)]
    return written(out, table[(picks, *grid)])


@implements(np.select)
def select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Array:
    conditions, choices = list(map(array_like, condlist)), list(map(weak_or_array, [*choicelist, default]))
    if not conditions or len(conditions) != len(choices) - 1:
        raise InvalidArgumentError("There must be as many choices as conditions, and at least one.")
    if any(condition.dtype != dtypes.BOOL for condition in conditions):
        raise InvalidTypeError("The conditions must be boolean.")
    with placed(shared_home(*conditions, *choices)):
        *choices, chosen = cast_together("SelectV2", choices, xp.result_type(*choices))
        for condition, choice in zip(conditions[::-1], choices[::-1], strict=True):
            chosen = xp.where(condition, choice, chosen)
    return scalar_if(False, chosen)


@implements(np.piecewise)
def piecewise(x: Array, condlist: Any, funclist: Sequence[Any], *args: Any, **kw: Any) -> Array:
    x, conditions = beside(x, condlist), truth(array_like(condlist))
    if not conditions.ndim or (conditions.ndim == 1 and x.ndim):
        conditions = conditions[None]
    masks = list(conditions)
    if len(funclist) == len(masks) + 1:
        masks.append(~conditions.any(axis=0))
    elif len(funclist) != len(masks):
        raise InvalidArgumentError(f"{len(masks)} conditions take as many functions or one more, not {len(funclist)}.")
    result = xp.zeros_like(x)
    with calling_back() if any(map(callable, funclist)) else contextlib.nullcontext():
        for mask, piece in zip(masks, funclist, strict=True):
            if not callable(piece):
                result[mask] = piece
                continue
            values = x[mask]
            if is_tracing() or values.size:  # A function need not cope with no elements.
                result[mask] = piece(values, *args, **kw)
    return result


def beside(value: Any, other: Any) -> Array:
    """`value` as an operand. If it is on the client, it is uploaded to where `other` is."""
    if isinstance(value, Operand):
        return value
    with placed(shared_home(other)):
        return operand(value)
