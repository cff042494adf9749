"""The calls that make a view in NumPy, as records. Each can be applied to a layout, or expressed as an op."""

import functools
import math
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from teletensor.common.dtypes import HostArray
from teletensor.common.errors import InvalidArgumentError, InvalidTypeError
from teletensor.common.layout import BasicIndex, Layout, bounds_of, indexed, row_major, spanned_by_ellipsis
from teletensor.common.ops.rules import broadcast_shapes
from teletensor.common.specs import MAX_RANK, Shape, check_shape

_FAR = 2**62  # Past the end of any axis, and still an int64.


class Index(NamedTuple):
    """With `copies_element`, a single element is a copy that later writes do not reach, as NumPy's scalar is."""

    items: BasicIndex
    copies_element: bool = False

    def applied_to(self, layout: Layout) -> Layout:
        parts = indexed(*layout, tuple(self.items))
        assert parts is not None
        return Layout(*parts)

    def as_strided_slice(self, shape: Shape | None) -> tuple[list[HostArray], dict[str, int]]:
        """The inputs and attrs of `StridedSlice`."""
        if shape is not None:
            self.applied_to(row_major(shape))  # For NumPy's errors.
        elif ... in self.items:
            spanned_by_ellipsis(self.items, (1,) * MAX_RANK)
        masks = dict.fromkeys(("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask"), 0)
        bounds = np.tile(np.array([[0], [0], [1]], np.int64), len(self.items))
        for position, item in enumerate(self.items):
            bit = 1 << position
            if item is None:
                masks["new_axis_mask"] |= bit
            elif item is Ellipsis:
                masks["ellipsis_mask"] |= bit
            elif isinstance(item, slice):
                bounds_of(item, 0)
                masks["begin_mask"] |= bit * (item.start is None)
                masks["end_mask"] |= bit * (item.stop is None)
                bounds[:, position] = _bound(item.start, 0), _bound(item.stop, 0), _bound(item.step, 1)
            else:
                masks["shrink_axis_mask"] |= bit
                bounds[:2, position] = _bound(item, 0), _bound(item, 0) + 1
        return list(bounds), masks


class Permute(NamedTuple):
    """None reverses the axes."""

    axes: Shape | None

    def applied_to(self, layout: Layout) -> Layout:
        shape, strides, offset = layout
        if self.axes is None:
            return Layout(shape[::-1], strides[::-1], offset)
        if (order := _permutation(self.axes, len(shape))) is None:
            raise InvalidArgumentError(f"The axes {self.axes} must name each axis of shape {shape} once.")
        return layout.permuted(order)


class Reshape(NamedTuple):
    """One size may be -1. With `ravels`, it also copies elements that are evenly spaced but not adjacent."""

    shape: Shape
    may_copy: bool = True
    ravels: bool = False

    def applied_to(self, layout: Layout) -> Layout | None:
        """None if it takes a copy."""
        shape = self.resolved(layout.shape)
        if self.ravels and not layout.is_row_major:
            return None
        if (reshaped := layout.reshaped(shape)) is None and not self.may_copy:
            raise InvalidArgumentError(f"This view of shape {layout.shape} cannot become {shape} without a copy.")
        return reshaped

    def resolved(self, old: Shape) -> Shape:
        shape, size = self.shape, math.prod(old)
        if shape.count(-1) == 1 and (known := -math.prod(shape)):
            at = shape.index(-1)
            shape = (*shape[:at], size // known, *shape[at + 1 :])
        if min(shape, default=0) < 0 or check_shape(shape) != size:
            raise InvalidArgumentError(f"The {size} elements of shape {old} do not fit shape {self.shape}.")
        return shape


class Broadcast(NamedTuple):
    shape: Shape

    def applied_to(self, layout: Layout) -> Layout:
        check_shape(self.shape)
        if broadcast_shapes(layout.shape, self.shape) != self.shape:
            raise InvalidArgumentError(f"Shape {layout.shape} does not broadcast to {self.shape}.")
        return layout.broadcast(self.shape)


class Diagonal(NamedTuple):
    """Of the last two axes."""

    offset: int

    def applied_to(self, layout: Layout) -> Layout:
        if len(layout.shape) < 2:
            raise InvalidArgumentError(f"A diagonal needs at least 2 dimensions, but the shape is {layout.shape}.")
        return layout.diagonal(self.offset)


Rearrangement: TypeAlias = Index | Permute | Reshape | Broadcast | Diagonal
READ_ONLY = (Broadcast, Diagonal)


def integers(value: Any, name: str) -> Shape:
    """A shape or axes as users pass them: one integer, or a sequence of them."""
    if type(value) is int:
        return (value,)
    try:
        if type(value) is not tuple and hasattr(value, "tolist"):
            value = value.tolist()  # For a tensor that is one round trip, rather than one per item.
        return tuple(map(operator.index, value if isinstance(value, Iterable) else (value,)))
    except TypeError:
        raise InvalidTypeError(f"`{name}` takes an integer or a tuple of integers, not {value!r:.80}.") from None


@functools.lru_cache(maxsize=1024)
def _permutation(axes: Shape, rank: int) -> Shape | None:
    order = tuple(axis + rank if axis < 0 else axis for axis in axes)
    return order if sorted(order) == list(range(rank)) else None


def _bound(item: Any, default: int) -> int:
    return default if item is None else max(-_FAR, min(operator.index(item), _FAR))
