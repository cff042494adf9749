"""Reductions of large row-major arrays, rearranged so that NumPy's inner loops are long.

An inner loop costs 20 to 200 ns to start, and NumPy starts one for each run along the last axis, however short. This
module views an array as `[outer, count, inner]`, reduces the middle axis, and works through `outer` in blocks.
"""

import builtins
import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from teletensor.common.dtypes import BOOL, FLOAT32, FLOAT64, DType, HostArray
from teletensor.common.specs import Shape
from teletensor.server.devices.numpy.blocks import BLOCK

__all__ = ["all", "any", "max", "min", "prod", "sum"]

Axes: TypeAlias = int | tuple[int, ...] | None

_ADD: Any = np.add
_MULTIPLY: Any = np.multiply
_LARGE = 2048
_MIN_ROWS = 256
_NARROW = 32
_SHORT = 128  # NumPy's pairwise sum also adds this many in a row.
_WIDE = 2048  # An inner loop of this many elements hides the cost of starting it.
_LONG = 1 << 16
_MAX_ONES = 1 << 16
_MAX_ROW = 1 << 22  # The partial sums of a row stay too small to count against the worker's memory.


def sum(x: HostArray, axis: Axes = None, dtype: DType | None = None, keepdims: bool = False) -> Any:
    """Sums large float arrays as BLAS products with a vector of ones, in an order at least as accurate as NumPy's."""
    if x.size >= _LARGE and x.dtype in (FLOAT32, FLOAT64) and (dtype is None or dtype == x.dtype):
        return _reduce(np.add, x, axis, keepdims)
    return _ADD.reduce(x, axis, dtype, None, keepdims)


def prod(x: HostArray, axis: Axes = None, dtype: DType | None = None, keepdims: bool = False) -> Any:
    if x.size >= _LONG and x.dtype in (FLOAT32, FLOAT64) and (dtype is None or dtype == x.dtype):
        # Reordering the factors can overflow or underflow where NumPy's order does not. NumPy's is then used.
        with contextlib.suppress(FloatingPointError), np.errstate(over="raise", under="raise"):
            return _reduce(np.multiply, x, axis, keepdims)
    return _MULTIPLY.reduce(x, axis, dtype, None, keepdims)


def _reduction(ufunc: Any, kinds: str) -> Callable[..., Any]:
    def reduction(x: HostArray, axis: Axes = None, keepdims: bool = False) -> Any:
        if x.size >= _LARGE and x.dtype.kind in kinds:
            return _reduce(ufunc, x, axis, keepdims)
        return ufunc.reduce(x, axis, None, None, keepdims)

    return reduction


max, min = _reduction(np.maximum, "iuf"), _reduction(np.minimum, "iuf")
all, any = _reduction(np.logical_and, "b"), _reduction(np.logical_or, "b")


def _reduce(ufunc: np.ufunc, x: HostArray, axis: Axes, keepdims: bool) -> Any:
    # No strategy helps a short vector, and a loop over ever new lengths would miss the cache every time.
    may_pay = (x.ndim > 1 or x.size >= _LONG) and x.flags.c_contiguous
    strategy = _strategy(ufunc, x.shape, axis, keepdims) if may_pay else None
    if strategy is None:
        return ufunc.reduce(x, axis, keepdims=keepdims)
    method, folded, step, shape = strategy
    x = x.reshape(folded)
    if step >= len(x):
        return method(x).reshape(shape)
    result = np.empty(folded[:1] + folded[2:], x.dtype)
    for start in range(0, len(x), step):
        result[start : start + step] = method(x[start : start + step])
    return result.reshape(shape)


@functools.lru_cache(maxsize=256)
def _strategy(
    ufunc: np.ufunc, shape: Shape, axis: Axes, keepdims: bool
) -> tuple[Callable[[HostArray], HostArray], Shape, int, Shape] | None:
    """Returns a reducing function, its input's shape, the block length and the result's shape, or None to use NumPy."""
    axes = sorted(np.lib.array_utils.normalize_axis_tuple(range(len(shape)) if axis is None else axis, len(shape)))
    if not axes or axes[-1] - axes[0] >= len(axes):
        return None
    before, after = shape[: axes[0]], shape[axes[-1] + 1 :]
    outer, count, inner = math.prod(before), math.prod(shape[axes[0] : axes[-1] + 1]), math.prod(after)
    reduced = before + (1,) * (len(axes) * keepdims) + after
    # Folding needs as much memory as the rows themselves, and the other methods a small part of that.
    step = builtins.max(BLOCK * (1 if inner == 1 and ufunc is not np.add else 8) // (count * inner), 1)
    if inner > 1 or (ufunc is np.multiply and count >= _LONG):
        if ufunc is np.add:
            pays = count >= _NARROW and outer * count >= _MIN_ROWS
        else:
            pays = count >= _NARROW and outer * count >= 4 * _MIN_ROWS and inner <= _SHORT
        return (functools.partial(_reduce_columns, ufunc), (outer, count, inner), step, reduced) if pays else None
    if count <= _SHORT:
        pays = count > 1 and outer >= _MIN_ROWS
    else:  # NumPy vectorises the other reductions of a long row.
        pays = ufunc in (np.add, np.multiply) and count <= _MAX_ROW and outer * count >= _LONG
    along = _sum_rows if ufunc is np.add else functools.partial(_along_rows, ufunc)
    return (along, (outer, count), step, reduced) if pays else None


def _reduce_columns(ufunc: np.ufunc, x: HostArray) -> Any:
    """Lays several narrow rows side by side as one wide row, reduces those, and then the parts of the result."""
    outer, count, inner = x.shape
    rows_per_line = builtins.min(_WIDE // inner, math.isqrt(count))
    if rows_per_line < 2 or (ufunc is np.add and count <= (_MAX_ONES if inner >= _NARROW else _WIDE)):
        return _reduce_middle(ufunc, x)
    whole = count - count % rows_per_line
    parts = _reduce_middle(ufunc, x[:, :whole].reshape(outer, -1, rows_per_line * inner)).reshape(
        outer, rows_per_line, inner
    )
    ufunc(parts[:, : count - whole], x[:, whole:], out=parts[:, : count - whole])
    return _reduce_middle(ufunc, parts)


def _reduce_middle(ufunc: np.ufunc, x: HostArray) -> Any:
    count = x.shape[1]
    return _ones(x.dtype)[:count] @ x if ufunc is np.add and count <= _MAX_ONES else ufunc.reduce(x, 1)


def _sum_rows(rows: HostArray) -> Any:
    height, width = rows.shape
    ones = _ones(rows.dtype)
    if width <= _SHORT:
        return rows @ ones[:width]
    pieces, rest = divmod(width, _SHORT)
    if not rest:
        return _sum_rows((rows.reshape(-1, _SHORT) @ ones[:_SHORT]).reshape(height, pieces))
    sums = np.empty((height, pieces + 1), rows.dtype)
    cut, out = rows[:, :-rest].reshape(height, pieces, _SHORT), sums[:, :-1]
    if pieces < height:  # BLAS is called once per item of the first axis.
        cut, out = cut.swapaxes(0, 1), out.T
    np.matmul(cut, ones[:_SHORT], out=out)
    np.matmul(rows[:, -rest:], ones[:rest], out=sums[:, -1])
    return _sum_rows(sums)


def _along_rows(ufunc: np.ufunc, rows: HostArray) -> Any:
    """Narrows the rows while that is cheap, and then reduces the columns of their transpose."""
    if rows.dtype == BOOL:
        while rows.shape[1] % 8 == 0:
            rows = rows.view(np.uint64) != 0 if ufunc is np.logical_or else (~rows).view(np.uint64) == 0
    while rows.shape[1] % 8 == 0 and rows.shape[1] >= 8 * _SHORT:  # Each eighth is still a long loop.
        rows = ufunc.reduce(rows.reshape(len(rows), 8, -1), 1)
    while rows.shape[1] >= _NARROW:
        rows = _fold_in_eight(ufunc, rows)
    return ufunc.reduce(np.ascontiguousarray(rows.T))


def _fold_in_eight(ufunc: np.ufunc, rows: HostArray) -> HostArray:
    """Each fold combines the whole array with a shifted copy in one loop. Results that mix two rows are discarded."""
    eighth, rest = divmod(rows.shape[1], 8)
    folded, buffers = rows.reshape(-1), [np.empty(rows.size, rows.dtype) for _ in range(2)]
    for shift, buffer in zip((4 * eighth, 2 * eighth, eighth), (*buffers, buffers[0]), strict=True):
        folded = ufunc(folded[:-shift], folded[shift:], out=buffer[: len(folded) - shift])
    narrow: HostArray = buffers[0].reshape(rows.shape)[:, :eighth]
    return np.concatenate([narrow, rows[:, -rest:]], axis=1) if rest else narrow


@functools.cache
def _ones(dtype: DType) -> HostArray:
    return np.ones(_MAX_ONES, dtype)
