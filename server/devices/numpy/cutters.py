"""Cuts the arrays of a formula into blocks."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from teletensor.common.dtypes import HostArray
from teletensor.common.layout import Layout, row_major
from teletensor.common.specs import Shape
from teletensor.server.devices.numpy.grids import Index, Order
from teletensor.server.devices.numpy.strides import strided

# Takes the arrays of a run. The function that it returns gives each value's part of a block, or None for a temporary.
Cutter: TypeAlias = Callable[[Sequence[Any]], Callable[[Index], list[Any]]]

SHORT_ROW = 1024  # On shorter rows, NumPy spends much of its time between them.
_MOST_GAPS = 0.4


class Access(NamedTuple):
    """One of a run's arrays, or a view of one that is row-major. `shape` is the view's."""

    array: int
    shape: Shape
    layout: Layout | None = None

    def collides_with(self, written: "Access") -> bool:
        """Whether writing one block of `written` might change what another block reads here."""
        ours, theirs = self.layout or row_major(self.shape), written.layout or row_major(written.shape)
        if self.array != written.array or ours == theirs:
            return False
        return ours.bounds[0] <= theirs.bounds[1] and theirs.bounds[0] <= ours.bounds[1]


def collide(operand: HostArray, written: HostArray) -> bool:
    """`Access.collides_with`, for arrays."""
    if not np.may_share_memory(operand, written):
        return False
    return (operand.shape, operand.strides, operand.ctypes.data) != (
        written.shape,
        written.strides,
        written.ctypes.data,
    )


def aligned(array: HostArray, rank: int, order: Order) -> HostArray:
    """With the axes of a formula's blocks. A scalar stays one."""
    if 0 < array.ndim < rank:
        array = array[(None,) * (rank - array.ndim)]
    return array.transpose(order) if order and array.ndim else array


def plain_cutter(accesses: Sequence[Access | None], shape: Shape, order: Order, cut_rank: int) -> Cutter:
    """`shape` has its axes in `order`, and an index covers the first `cut_rank` of them."""
    leading = shape[:cut_rank]

    def bind(arrays: Sequence[Any]) -> Callable[[Index], list[Any]]:
        wholes = [access and _array_of(access, arrays, len(shape), order) for access in accesses]
        varying = []
        for value, array in enumerate(wholes):
            if array is not None and array.ndim:
                if array.shape[:cut_rank] == leading:
                    varying.append((value, array))
                elif max(array.shape[:cut_rank]) > 1:
                    varying.append((value, np.broadcast_to(array, leading + array.shape[cut_rank:])))

        def cut(index: Index) -> list[Any]:
            values = wholes.copy()
            for value, array in varying:
                values[value] = array[index]
            return values

        return cut

    return bind


def tiling_cutter(cutter: Cutter, rows: Sequence[int], length: int) -> Cutter:
    """Repeats these values down blocks of up to `length` rows. NumPy is several times slower if it broadcasts them."""

    def bind(arrays: Sequence[Any]) -> Callable[[Index], list[Any]]:
        plain = cutter(arrays)
        first = plain((slice(1),))
        try:
            tiles = [(value, first[value].repeat(length, 0)) for value in rows]
        except MemoryError:  # A write in place must work on a full worker.
            return plain

        def cut(index: Index) -> list[Any]:
            values, count = plain(index), index[0].stop - index[0].start
            for value, tile in tiles:
                values[value] = tile[:count]
            return values

        return cut

    return bind


def stencil_strides(reads: Sequence[Access], shape: Shape, order: Order) -> Shape | None:
    """The strides that all these views share, if those leave short rows with small gaps between them."""
    layouts = [access.layout for access in reads if access.shape]
    if len(shape) < 2 or shape[-1] >= SHORT_ROW or not layouts or (first := layouts[0]) is None:
        return None
    if any(layout is None or layout[:2] != first[:2] for layout in layouts) or len(first.shape) != len(shape):
        return None
    sizes, strides, _ = first.permuted(order) if order else first
    span = 1
    for size, stride in zip(reversed(sizes), reversed(strides), strict=True):
        if size > 1 and stride < span:
            return None
        span += (size - 1) * stride
    return strides if sizes == shape and 1 < span / math.prod(shape) <= 1 + _MOST_GAPS else None


def stencil_cutter(
    accesses: Sequence[Access | None], written: Sequence[int], shape: Shape, order: Order, strides: Shape
) -> Cutter:
    """Gives each view that is read as one vector, gaps included. NumPy is two or three times as fast on that.

    The values in `written` keep their shape, for `without_gaps`.
    """
    reads = [(value, access) for value, access in enumerate(accesses) if access and value not in written]
    vectors = [(value, access.array, access.layout.offset) for value, access in reads if access.layout and access.shape]
    wholes = [(value, access) for value, access in enumerate(accesses) if access and not access.shape]
    outs = [(value, access) for value, access in enumerate(accesses) if access and value in written]

    def bind(arrays: Sequence[Any]) -> Callable[[Index], list[Any]]:
        scalars: list[Any] = [None] * len(accesses)
        for value, access in wholes:
            scalars[value] = _array_of(access, arrays, len(shape), order)
        flats = [(value, arrays[array].ravel(), offset) for value, array, offset in vectors]
        targets = [(value, _array_of(access, arrays, len(shape), order)) for value, access in outs]

        def cut(index: Index) -> list[Any]:
            start, end = 0, 1
            for axis, stride in enumerate(strides):
                is_cut = axis < len(index)
                start += index[axis].start * stride if is_cut else 0
                end += ((index[axis].stop if is_cut else shape[axis]) - 1) * stride
            values = scalars.copy()
            for value, flat, offset in flats:
                values[value] = flat[offset + start : offset + end]
            for value, target in targets:
                values[value] = target[index]
            return values

        return cut

    return bind


def without_gaps(strides: Shape, vector: HostArray, out: HostArray) -> None:
    out[...] = np.ndarray(out.shape, out.dtype, vector, 0, [stride * out.itemsize for stride in strides])


def _array_of(access: Access, arrays: Sequence[Any], rank: int, order: Order) -> Any:
    array = arrays[access.array]
    return aligned(strided(array, access.layout) if access.layout else array, rank, order)
