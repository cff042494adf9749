"""How an array is cut into blocks. That depends only on shapes and strides, and never on the number of threads."""

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from teletensor.common.specs import Shape

Index: TypeAlias = tuple[slice, ...]
# An array's axes from the slowest in memory to the fastest.
Order: TypeAlias = tuple[int, ...]
ROW_MAJOR: Order = ()


class Grid(NamedTuple):
    """A block has one position on each of the `outer` axes, one of `cuts` parts of the next, and all of the rest."""

    outer: Shape
    length: int
    cuts: int

    @property
    def blocks(self) -> int:
        return math.prod(self.outer) * self.cuts

    def block(self, number: int) -> Index:
        """Its index, which keeps every axis."""
        outer, length, cuts = self
        number, cut = divmod(number, cuts)
        index: Index = (slice(cut * length // cuts, (cut + 1) * length // cuts),)
        for size in reversed(outer):
            number, position = divmod(number, size)
            index = (slice(position, position + 1), *index)
        return index


@functools.lru_cache(maxsize=256)
def grid_of(shape: Shape, least: int) -> Grid:
    """Blocks of at least `least` elements and under three times as many, or one block for an array that has fewer."""
    inner = 1
    for axis in reversed(range(len(shape))):
        if inner * shape[axis] >= least:
            return Grid(shape[:axis], shape[axis], shape[axis] // -(-least // inner))
        inner *= shape[axis]
    return Grid((), shape[0], 1)


@functools.lru_cache(maxsize=1024)
def order_of(shape: Shape, strides: Shape, result: Shape) -> Order | None:
    """The order of an input, or None if it is broadcast to the result's shape and so has no say in that one's."""
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    if shape != result or not all(strides[axis] for axis in axes):
        return None
    ordered = sorted(axes, key=lambda axis: -abs(strides[axis]))
    return ROW_MAJOR if ordered == axes else (*(axis for axis, size in enumerate(shape) if size == 1), *ordered)


def common_order(orders: Iterable[Order | None]) -> Order:
    """A result takes after its inputs if they agree, as in NumPy."""
    distinct = {order for order in orders if order is not None}
    return distinct.pop() if len(distinct) == 1 else ROW_MAJOR
