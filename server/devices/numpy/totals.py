"""Reduces an array that comes block by block. The shape alone decides which blocks meet in which order."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from teletensor.common import dtypes
from teletensor.common.dtypes import DType, HostArray
from teletensor.common.specs import Shape
from teletensor.server.devices.numpy import reductions
from teletensor.server.devices.numpy.blocks import BLOCK
from teletensor.server.devices.numpy.casts import astype
from teletensor.server.devices.numpy.grids import Grid, Index

_WHOLE = slice(None)
_MANY_COLUMNS = 512
_THREADED_BLAS = 460_800  # For a matrix with this many elements, OpenBLAS would start threads of its own.


class Reduction(NamedTuple):
    """`kernel` reduces a block and keeps its axes, and `combine` merges two of its results, which have `dtype`."""

    kernel: Callable[..., Any]
    combine: np.ufunc
    dtype: DType
    axes: tuple[int, ...]
    is_mean: bool


def _sum(x: HostArray, axis: tuple[int, ...]) -> Any:
    """Takes the way with the least Python among those that keep up with memory."""
    rows = math.prod([x.shape[each] for each in axis])
    is_matrix = x.dtype in (dtypes.FLOAT32, dtypes.FLOAT64) and x.flags.c_contiguous and x.size < _THREADED_BLAS
    if is_matrix and axis[-1] == len(axis) - 1 and 1 < rows <= x.size // _MANY_COLUMNS:
        return (np.ones(rows, x.dtype) @ x.reshape(rows, -1)).reshape((1,) * len(axis) + x.shape[len(axis) :])
    if is_matrix and (x.dtype == dtypes.FLOAT32 or x.shape[-1] < _MANY_COLUMNS):
        return reductions.sum(x, axis, x.dtype, keepdims=True)
    return np.add.reduce(x, axis, x.dtype, keepdims=True)


_FUNCTIONS: dict[str, tuple[Callable[..., Any], np.ufunc]] = {
    "sum": (_sum, np.add),
    "mean": (_sum, np.add),
    "max": (partial(reductions.max, keepdims=True), np.maximum),
    "min": (partial(reductions.min, keepdims=True), np.minimum),
    "all": (partial(reductions.all, keepdims=True), np.logical_and),
    "any": (partial(reductions.any, keepdims=True), np.logical_or),
}


def reduction_of(function: str, dtype: DType, axes: tuple[int, ...]) -> Reduction:
    """16-bit floats accumulate in float32. No axis is negative."""
    reduce, combine = _FUNCTIONS[function]
    wide = dtypes.FLOAT32 if dtype in dtypes.HALVES else dtype

    def kernel(block: HostArray, axes: tuple[int, ...]) -> Any:
        return reduce(astype(block, wide, copy=False), axes)

    return Reduction(kernel, combine, wide, axes, function == "mean")


class Totals:
    """One reduction under way. `out` has the input's rank.

    The blocks that lead to the same part of `out` are split into runs. A task adds up one run, in order, in a layer of
    its own. There are as many layers as fit in a block, and the last step reduces those.
    """

    def __init__(self, reduction: Reduction, shape: Shape, grid: Grid, out: HostArray) -> None:
        self._reduction, self._grid, self._out = reduction, grid, out
        self._count = math.prod([shape[axis] for axis in reduction.axes])
        sizes = (*grid.outer, grid.cuts)
        self._is_reduced = [axis in reduction.axes for axis in range(len(sizes))]
        numbers = np.arange(grid.blocks).reshape(sizes).transpose(np.argsort(self._is_reduced, stable=True))
        self._groups = numbers.reshape(-1, math.prod(np.compress(self._is_reduced, sizes).tolist()))
        self._runs = min(self._groups.shape[1], max(BLOCK // 2 // out.size, 1))
        self._layers = np.empty((self._runs, *out.shape), reduction.dtype) if self._runs > 1 else None
        self.tasks = len(self._groups) * self._runs

    def add_up(self, task: int, block_at: Callable[[Index], HostArray]) -> None:
        kernel, combine, _, axes, _ = self._reduction
        group, run = divmod(task, self._runs)
        indices = self._indices(group, run)
        index = next(indices)
        total = kernel(block_at(index), axes)
        for later in indices:
            block = block_at(later)
            combine(total, block if block.shape == total.shape else kernel(block, axes), out=total)
        place = tuple([_WHOLE if is_reduced else at for at, is_reduced in zip(index, self._is_reduced, strict=True)])
        if self._layers is None:
            self._out[place] = self._scaled(total)
        else:
            self._layers[run][place] = total

    def finish(self) -> None:
        if self._layers is not None:
            self._out[...] = self._scaled(self._reduction.kernel(self._layers, (0,))[0])

    def _indices(self, group: int, run: int) -> Iterator[Index]:
        numbers = self._groups[group]
        start, end = (at * len(numbers) // self._runs for at in (run, run + 1))
        return map(self._grid.block, numbers[start:end].tolist())

    def _scaled(self, total: HostArray) -> Any:
        return total / self._count if self._reduction.is_mean else total
