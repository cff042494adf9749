"""Diagonals and triangles, and their indices."""

from collections.abc import Callable
from typing import Any

import numpy as np

from teletensor import array_api as xp
from teletensor.client.arrays.arguments import Array, flattened, home_of, integer, integers, placed
from teletensor.client.arrays.calls import call, operand
from teletensor.client.ndarray.functions.strides import strided
from teletensor.client.ndarray.functions.writing import target_of, write_flat
from teletensor.client.ndarray.orders import layout_of
from teletensor.client.ndarray.table import calling_back, implements
from teletensor.client.tensor.projections import Projection
from teletensor.common.errors import InvalidArgumentError
from teletensor.common.layout import row_major


@implements(np.diag)
def diag(v: Array, k: int = 0) -> Array:
    v = operand(v)
    if v.ndim not in (1, 2):
        raise InvalidArgumentError(f"diag takes a vector or a matrix, not shape {v.shape}.")
    return v.diagonal(k) if v.ndim == 2 else diagflat(v, k)


@implements(np.diagflat)
def diagflat(v: Array, k: int = 0) -> Array:
    v, k = flattened(operand(v)), integer(k, "k")
    size = v.shape[0] + abs(k)
    columns = call("PadV2", v, np.array([[max(k, 0), max(-k, 0)]]), v.dtype.type(0))
    with placed(home_of(v)):
        return xp.where(xp.eye(size, k=k, dtype=bool), columns, v.dtype.type(0))


@implements(np.fill_diagonal)
def fill_diagonal(a: Array, val: Any, wrap: bool = False) -> None:
    a = target_of(a)
    if a.ndim < 2 or (a.ndim > 2 and len(set(a.shape)) > 1):
        raise InvalidArgumentError(f"Only a matrix, or a tensor with equal sizes, has a diagonal. Not shape {a.shape}.")
    if wrap and a.ndim == 2:
        write_flat(a, slice(None, None, a.shape[1] + 1), val)
    elif type(a.region) is Projection:  # It cannot be written to by strides.
        step = sum(row_major(a.shape).strides)
        write_flat(a, slice(0, step * min(a.shape), step), val)
    else:
        write_flat(strided(a, (min(a.shape),), (sum(layout_of(a).strides),), True), slice(None), val)


@implements(np.tril)
def tril(m: Array, k: int = 0) -> Array:
    return xp.tril(m, k=k)


@implements(np.triu)
def triu(m: Array, k: int = 0) -> Array:
    return xp.triu(m, k=k)


@implements(np.diag_indices, creates=True)
def diag_indices(n: int, ndim: int = 2) -> tuple[Array, ...]:
    return (xp.arange(n),) * ndim


@implements(np.diag_indices_from)
def diag_indices_from(arr: Array) -> tuple[Array, ...]:
    if arr.ndim < 2 or len(set(arr.shape)) > 1:
        raise InvalidArgumentError(f"It takes at least 2 dimensions of equal size, not shape {arr.shape}.")
    with placed(home_of(arr)):
        return diag_indices(arr.shape[0], arr.ndim)


@implements(np.tril_indices, creates=True)
def tril_indices(n: int, k: int = 0, m: int | None = None) -> tuple[Array, Array]:
    rows, columns, k = _matrix(n, m, k)
    counts = xp.clip(xp.arange(k + 1, k + 1 + rows), 0, columns)
    return _runs(0, counts, _count_on_or_below(rows, columns, k))


@implements(np.triu_indices, creates=True)
def triu_indices(n: int, k: int = 0, m: int | None = None) -> tuple[Array, Array]:
    rows, columns, k = _matrix(n, m, k)
    starts = xp.clip(xp.arange(k, k + rows), 0, columns)
    return _runs(starts, columns - starts, rows * columns - _count_on_or_below(rows, columns, k - 1))


@implements(np.tril_indices_from)
def tril_indices_from(arr: Array, k: int = 0) -> tuple[Array, Array]:
    return _of_matrix(tril_indices, arr, k)


@implements(np.triu_indices_from)
def triu_indices_from(arr: Array, k: int = 0) -> tuple[Array, Array]:
    return _of_matrix(triu_indices, arr, k)


@implements(np.mask_indices, creates=True)
def mask_indices(n: int, mask_func: Callable[[Array, Any], Array], k: Any = 0) -> tuple[Array, ...]:
    ones = xp.ones((n, n), dtype=int)
    with calling_back():
        return xp.nonzero(mask_func(ones, k))


def _matrix(n: int, m: int | None, k: int) -> tuple[int, int, int]:
    """The sizes, and of the diagonals that are as good as `k`, the one nearest to the matrix."""
    rows, columns = (max(size, 0) for size in integers((n, n if m is None else m), "shape"))
    return rows, columns, min(max(integer(k, "k"), -rows), columns)


def _count_on_or_below(rows: int, columns: int, k: int) -> int:
    def growing(count: int) -> int:
        """The sum of 1, 2, ... `count`, where no term exceeds `columns`."""
        short = min(max(count, 0), columns)
        return short * (short + 1) // 2 + max(count - columns, 0) * columns

    return growing(rows + k) - growing(k)


def _runs(starts: Array, counts: Array, total: int) -> tuple[Array, Array]:
    """The coordinates of a run of columns in each row. Given their number, the shape does not wait for the worker."""
    rows = call("ArrayRepeat", xp.arange(counts.shape[0]), counts, np.int64(total))
    return rows, xp.arange(total) + (starts + counts - xp.cumulative_sum(counts))[rows]


def _of_matrix(indices: Callable[[int, int, int], tuple[Array, Array]], arr: Array, k: int) -> tuple[Array, Array]:
    if arr.ndim != 2:
        raise InvalidArgumentError(f"It takes a matrix, not shape {arr.shape}.")
    with placed(home_of(arr)):
        return indices(arr.shape[0], k, arr.shape[1])
