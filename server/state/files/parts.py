"""Reads a part of a stored tensor in blocks, so that no more than the part and a block are ever in memory."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from teletensor.common import dtypes
from teletensor.common.chunks import CHUNK_BYTES
from teletensor.common.dtypes import HostArray
from teletensor.common.layout import Layout, row_major
from teletensor.common.ops.state import Part
from teletensor.server.state.files.headers import Stored

# Fills a buffer with the bytes at a position. The positions of one tensor's calls only ever grow.
Source: TypeAlias = Callable[[memoryview, int], None]

_PAGE_BYTES = 4096  # A shorter gap is read rather than skipped, since the system reads whole pages anyway.


def read_whole(source: Source, stored: Stored, array: HostArray) -> None:
    """`array` has the stored dtype and order, so the bytes go straight into it."""
    elements = array.ravel("K")
    content = elements.view(np.uint8).data
    for start in range(0, len(content), CHUNK_BYTES):
        source(content[start : start + CHUNK_BYTES], stored.start + start)
    _make_native(elements, stored)


def blocks(source: Source, stored: Stored, part: Part) -> Iterator[tuple[tuple[slice, ...], HostArray]]:
    """Reads a part. Yields each block's place within the part and its values, which last until the next."""
    width = stored.element.itemsize
    axes = range(len(part))[:: -1 if stored.is_column_major else 1]  # In the file's order, slowest first.
    strides = row_major(tuple(stored.shape[axis] for axis in axes)).strides
    flips: Any = tuple(slice(None, None, -1 if taken.step < 0 else 1) for taken in part)
    pending = [[part[axis][flips[axis]] for axis in axes]] if all(part) else []
    buffer = np.empty(min(stored.end - stored.start, CHUNK_BYTES) // width, stored.element)
    while pending:
        block = pending.pop()
        starts, run, packed = _runs(block, strides, width)
        if math.prod(map(len, starts)) * run * width > CHUNK_BYTES:
            pending += reversed(_halves(block))
            continue
        elements = buffer[: packed.bounds[1] + 1]
        content, size = elements.view(np.uint8).data, run * width
        for number, start in enumerate(map(sum, itertools.product(*starts))):
            source(content[number * size : (number + 1) * size], stored.start + start * width)
        _make_native(elements, stored)
        values = np.ndarray(packed.shape, stored.element, elements, 0, [stride * width for stride in packed.strides])
        yield tuple(map(_place, part, [block[axis] for axis in axes])), values.transpose(axes)[(*flips, ...)]


def _runs(block: list[range], strides: tuple[int, ...], width: int) -> tuple[list[range], int, Layout]:
    """Covers a block with equally long runs of adjacent elements.

    Returns ranges whose items add up to each run's start, the length of a run, and the layout of the block within
    the runs once they are joined.
    """
    starts: list[range] = []
    packed: list[int] = []
    first, run, count = 0, 1, 1
    for taken, stride in zip(reversed(block), reversed(strides), strict=True):
        first += taken.start * stride
        step = taken.step * stride if len(taken) > 1 else 0
        if not step or (count == 1 and (step - run) * width < _PAGE_BYTES):
            packed.append(step)
            run += (len(taken) - 1) * step
        else:
            packed.append(count * run)
            starts.append(range(0, len(taken) * step, step))
            count *= len(taken)
    return [range(first, first + 1), *reversed(starts)], run, Layout(tuple(map(len, block)), tuple(packed[::-1]), 0)


def _halves(block: list[range]) -> list[list[range]]:
    axis, taken = next((axis, taken) for axis, taken in enumerate(block) if len(taken) > 1)
    middle = len(taken) // 2
    return [[*block[:axis], half, *block[axis + 1 :]] for half in (taken[:middle], taken[middle:])]


def _place(whole: range, piece: range) -> slice:
    start = min(whole.index(piece[0]), whole.index(piece[-1]))
    return slice(start, start + len(piece))


def _make_native(elements: HostArray, stored: Stored) -> None:
    if stored.is_swapped:
        elements.byteswap(inplace=True)
    if elements.dtype == dtypes.BOOL:
        content = elements.view(np.uint8)
        np.minimum(content, 1, out=content)  # NumPy computes nonsense with any other byte.
