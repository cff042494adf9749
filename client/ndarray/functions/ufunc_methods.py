"""The methods of ufuncs."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from teletensor import array_api as xp
from teletensor.client.arrays import folds
from teletensor.client.arrays.arguments import Array, array_like, home_of, one_axis
from teletensor.client.arrays.calls import operand
from teletensor.client.arrays.checks import call_recent, settled
from teletensor.client.arrays.outputs import written
from teletensor.client.ndarray.table import FUNCTIONS
from teletensor.client.tensor.assignment import add_at, assign
from teletensor.client.tensor.eager import Remote
from teletensor.client.tensor.operand import Operand
from teletensor.client.tensor.ufuncs import FUNCTIONS as UFUNCS
from teletensor.common import dtypes
from teletensor.common.errors import InvalidTypeError, OutOfRangeError, UnimplementedError

_KINDS = ((dtypes.BOOL,), dtypes.INTEGERS, dtypes.FLOATS, dtypes.COMPLEX)


def outer(ufunc: np.ufunc, a: Array, b: Array, /, out: Any = None, **options: Any) -> Array:
    a, b = array_like(a), array_like(b)
    return ufunc(a[(..., *[None] * b.ndim)], b, **options, **{} if out is None else {"out": out})


def reduceat(
    ufunc: np.ufunc, array: Array, indices: Array, axis: int = 0, dtype: Any = None, out: Array = None
) -> Array:
    x, starts = folds.in_working_dtype(ufunc, operand(array), dtype, out), array_like(indices)
    axis = one_axis(axis, x.ndim)
    if isinstance(indices, Operand | np.ndarray) and not np.can_cast(starts.dtype, dtypes.INT64):
        raise InvalidTypeError(f"Indices must be integers, not {starts.dtype}.")
    if not isinstance(starts, Operand) and ((starts < 0) | (starts >= x.shape[axis])).any():
        raise OutOfRangeError(f"An index is negative, or out of bounds for an axis of size {x.shape[axis]}.")
    starts = starts.astype(dtypes.INT64, copy=False)
    (result,) = call_recent("ArrayUfuncReduceAt", x, starts, function=UFUNCS[ufunc], axis=axis)
    return written(out, settled(result, IndexError), "unsafe")


def at(ufunc: np.ufunc, a: Array, indices: Any, b: Array = None, /) -> None:
    if not isinstance(a, Remote):
        raise UnimplementedError("Only a tensor is updated on a worker.")
    if ufunc.nin == 1:
        return _apply_at(ufunc, a, indices)
    values = array_like(b)
    working, other, result = dtypes.loop_of(ufunc, (a.dtype, values.dtype, None))
    # NumPy converts to the dtype of `a` after every step. Within one kind of number, once at the end does as well.
    if not (working == other == result and any(result in kind and a.dtype in kind for kind in _KINDS)):
        raise UnimplementedError(f"Workers do not apply {ufunc.__name__}.at to {a.dtype} and {values.dtype}.")
    if ufunc in (np.add, np.subtract) and a.dtype != dtypes.BOOL:
        values = values.astype(a.dtype, copy=False)
        return add_at(a, indices, values if ufunc is np.add else -values)
    positions = _positions(a, indices)
    values = xp.broadcast_to(xp.asarray(values, dtype=result, device=home_of(a)), positions.shape)
    flat = a.reshape(-1).astype(result, copy=False)
    (updated,) = call_recent("ArrayUfuncAt", flat, positions.reshape(-1), values.reshape(-1), function=UFUNCS[ufunc])
    return assign(a, indices, settled(updated, ValueError)[positions])


def _positions(a: Array, indices: Any) -> Array:
    """The flat position of each element that the indices select."""
    return xp.arange(a.size, device=home_of(a)).reshape(a.shape)[indices]


def _apply_at(ufunc: np.ufunc, a: Array, indices: Any) -> None:
    """An element that is selected twice gets the function twice, so this waits to learn the most repeats."""
    counts = xp.bincount(_positions(a, indices).reshape(-1), minlength=a.size).reshape(a.shape)
    for done in range(int(counts.max(initial=0))):
        ufunc(a, out=a, where=counts > done, casting="unsafe")


_ELEMENTWISE = [ufunc for ufunc in UFUNCS if not ufunc.signature]
_BINARY = [ufunc for ufunc in _ELEMENTWISE if ufunc.nin == 2]
_METHODS: list[tuple[Callable[..., Any], list[Any]]] = [
    (folds.reduce, _BINARY),
    (folds.accumulate, _BINARY),
    (reduceat, _BINARY),
    (outer, [*_BINARY, np.divmod, np.ldexp]),
    (at, [*_ELEMENTWISE, np.bitwise_count, np.degrees, np.radians, np.spacing]),
]
FUNCTIONS |= {getattr(it, ours.__name__): functools.partial(ours, it) for ours, ufuncs in _METHODS for it in ufuncs}
