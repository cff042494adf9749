"""Writes through integer indices that may repeat, which the array API standard leaves out."""

import math
from typing import Literal, TypeAlias

import numpy as np

from teletensor.common import dtypes
from teletensor.common.dtypes import HostArray
from teletensor.common.errors import InvalidArgumentError
from teletensor.server.devices.numpy.sets import unique

__all__ = ["scatter_into"]

Combine: TypeAlias = Literal["update", "add", "subtract", "multiply", "divide", "minimum", "maximum"]

_SMALL = 256  # Up to this many elements, preparing a faster path costs more than it saves.
_BLOCK = 2**15  # Flat positions are computed for this many elements at a time, so that they stay in the cache.
_WORTH_A_PRODUCT = 2**17


def scatter_into(target: HostArray, index: tuple[HostArray, ...], updates: HostArray, combine: Combine) -> None:
    """Combines `updates` into `target[index]`, in place. Repeated indices accumulate, and the last "update" wins.

    `index` has an array for each of one or more leading axes. The arrays broadcast together, and the caller has
    checked that they are in range; negative ones count from the end. `updates` has the target's dtype, and
    broadcasts to the shape of `target[index]`.

    Integers divide toward zero. A zero among their divisors raises before anything is written.
    """
    index, updates = _as_list(target, index, updates)
    if updates.size == 0:
        return
    if combine == "update":
        target[index] = updates
    elif combine == "divide" and target.dtype in dtypes.INTEGERS:
        _divide_integers(target, index, updates)
    elif updates.size <= _SMALL or not target.flags.c_contiguous:
        apply_at(getattr(np, combine), target, index, updates)
    else:
        updates = updates.reshape(len(updates), -1)
        _combine_rows(target.reshape(-1, updates.shape[1]), _row_numbers(target, index), updates, getattr(np, combine))


def apply_at(ufunc: np.ufunc, target: HostArray, index: tuple[HostArray, ...], updates: HostArray) -> None:
    """`ufunc.at` with vectors of positions. It holds the GIL, so it gets a block at a time."""
    if updates.size <= _BLOCK:
        ufunc.at(target, index, updates)
        return
    step = max(_BLOCK // updates[0].size, 1)
    for start in range(0, len(updates), step):
        part = slice(start, start + step)
        ufunc.at(target, tuple(positions[part] for positions in index), updates[part])


def _as_list(
    target: HostArray, index: tuple[HostArray, ...], updates: HostArray
) -> tuple[tuple[HostArray, ...], HostArray]:
    """Flattens the index into contiguous vectors. NumPy visits it in memory order, which decides the last update."""
    if len({positions.shape for positions in index}) > 1:
        index = np.broadcast_arrays(*index)
    outer, inner = index[0].shape, target.shape[len(index) :]
    if updates.shape != outer + inner:
        updates = np.broadcast_to(updates, outer + inner)
    return tuple(positions.ravel() for positions in index), updates.reshape(math.prod(outer), *inner)


def _row_numbers(target: HostArray, index: tuple[HostArray, ...]) -> HostArray:
    if len(index) == 1:
        return index[0].astype(np.intp, copy=False)
    return np.asarray(np.ravel_multi_index(index, target.shape[: len(index)], mode="wrap"))


def _combine_rows(matrix: HostArray, rows: HostArray, updates: HostArray, ufunc: np.ufunc) -> None:
    """`ufunc.at` is several times faster on a vector than on a matrix, so rows are taken apart into elements."""
    elements, width = matrix.reshape(-1), matrix.shape[1]
    is_sum = ufunc in (np.add, np.subtract) and matrix.dtype in (dtypes.FLOAT32, dtypes.FLOAT64)
    if width == 1:
        apply_at(ufunc, elements, (rows,), updates[:, 0])
    elif width >= _BLOCK // 16:  # Rows so long that a call for each is cheap.
        for row, update in zip(rows.tolist(), updates, strict=True):
            ufunc(matrix[row], update, out=matrix[row])
    elif is_sum and updates.size >= max(_WORTH_A_PRODUCT, matrix.size // 4):
        ufunc(matrix, _sum_by_row(rows % len(matrix), updates, len(matrix)), out=matrix)
    else:
        columns, step = np.arange(width), _BLOCK // width
        for start in range(0, len(rows), step):
            positions = rows[start : start + step, None] * width + columns
            ufunc.at(elements, positions.ravel(), updates[start : start + step].ravel())


def _sum_by_row(rows: HostArray, updates: HostArray, count: int) -> HostArray:
    """Multiplies by a sparse matrix with a single one in each column, which adds whole rows in compiled code."""
    from scipy.sparse import csc_array

    ones = np.ones(len(rows), updates.dtype)
    return np.asarray(csc_array((ones, rows, np.arange(len(rows) + 1)), shape=(count, len(rows))) @ updates)


def _divide_integers(target: HostArray, index: tuple[HostArray, ...], divisors: HostArray) -> None:
    """NumPy only rounds down, so magnitudes and signs are handled separately."""
    if not divisors.all():
        raise InvalidArgumentError("integer division by zero: the updates hold a 0")
    rows = np.ravel_multi_index(index, target.shape[: len(index)], mode="wrap")
    _, first, slots = unique(rows, return_index=True, return_inverse=True)
    touched = tuple(positions[first] for positions in index)
    dividends = target[touched]
    unsigned = np.dtype(f"u{target.itemsize}")  # It holds the magnitude of the lowest integer too.
    magnitudes, signs = np.abs(dividends).astype(unsigned), np.sign(dividends)
    apply_at(np.floor_divide, magnitudes, (slots,), np.abs(divisors).astype(unsigned))
    apply_at(np.multiply, signs, (slots,), np.sign(divisors))
    target[touched] = magnitudes.astype(target.dtype) * signs
