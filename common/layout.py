"""Where a view's elements lie among those of its base. This is NumPy's stride arithmetic, counted in elements."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from types import EllipsisType
from typing import Any, NamedTuple, TypeAlias

from teletensor.common.errors import Error, InvalidArgumentError, InvalidTypeError, OutOfRangeError
from teletensor.common.specs import Shape

BasicIndex: TypeAlias = Sequence[int | slice | EllipsisType | None]
BASIC_TYPES = frozenset({int, slice, type(None), EllipsisType})


class Layout(NamedTuple):
    """Element `i` of the view is element `offset + dot(i, strides)` of the base, in row-major order."""

    shape: Shape
    strides: tuple[int, ...]
    offset: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bounds(self) -> tuple[int, int]:
        """The lowest and highest position, if there are any."""
        back, forth = _reach(self.shape, self.strides)
        return self.offset + back, self.offset + forth

    @property
    def repeated_axes(self) -> tuple[int, ...]:
        """The axes that broadcasting has stretched."""
        return tuple(axis for axis, size in enumerate(self.shape) if size > 1 and not self.strides[axis])

    @property
    def is_nested(self) -> bool:
        """Whether each axis steps over all the finer ones. Then only `repeated_axes` visit an element twice."""
        span = 0
        for stride, size in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if size > 1 and 0 < stride <= span:
                return False
            span += (size - 1) * stride
        return True

    @property
    def is_row_major(self) -> bool:
        """Whether the elements are adjacent and in order."""
        steps = zip(self.shape, self.strides, row_major(self.shape).strides, strict=True)
        return 0 in self.shape or all(size == 1 or stride == wanted for size, stride, wanted in steps)

    @property
    def may_overlap(self) -> bool:
        """Whether it may visit an element twice, as a broadcast or a sliding window does."""
        return 0 not in self.shape and (bool(self.repeated_axes) or not self.is_nested)

    def permuted(self, axes: Sequence[int]) -> "Layout":
        shape, strides, offset = self
        return Layout(tuple([shape[axis] for axis in axes]), tuple([strides[axis] for axis in axes]), offset)

    def reshaped(self, shape: Shape) -> "Layout | None":
        """For a shape of the same size. None if it joins axes that do not follow each other, which takes a copy."""
        if 0 in shape or self.strides == row_major(self.shape).strides:
            return Layout(shape, row_major(shape).strides, self.offset)
        axes = [(size, stride) for size, stride in zip(self.shape, self.strides, strict=True) if size > 1]
        strides = []
        left, step = 1, 0  # What remains to be cut up of the run of old axes in hand, and its stride.
        for size in reversed(shape):
            while left % size:
                outer_size, outer_stride = axes.pop()
                if left == 1:
                    step = outer_stride
                elif outer_stride != left * step:
                    return None
                left *= outer_size
            strides.append(step)
            left, step = left // size, step * size
        return Layout(shape, tuple(reversed(strides)), self.offset)

    def broadcast(self, shape: Shape) -> "Layout":
        kept = (0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True))
        return Layout(shape, (0,) * (len(shape) - len(self.shape)) + tuple(kept), self.offset)

    def diagonal(self, above: int) -> "Layout":
        """Of the last two axes."""
        *outer, rows, columns = self.shape
        *strides, down, across = self.strides
        count = max(0, min(rows + min(above, 0), columns - max(above, 0)))
        start = above * across if above > 0 else -above * down
        return Layout((*outer, count), (*strides, down + across if count > 1 else 0), self.offset + start)

    def within(self, outer: "Layout") -> "Layout | None":
        """This view of a tensor that is itself the view `outer`. None if strides cannot describe it."""
        if 0 in self.shape:
            return self
        start = _unravel(self.offset, outer.shape)
        moves = [
            [
                there - here
                for here, there in zip(start, _unravel(self.offset + stride * (size > 1), outer.shape), strict=True)
            ]
            for size, stride in zip(self.shape, self.strides, strict=True)
        ]
        for axis, size in enumerate(outer.shape):
            lowest, highest = Layout(self.shape, tuple(move[axis] for move in moves), start[axis]).bounds
            if lowest < 0 or highest >= size:  # The view runs off one of the outer rows, into the next.
                return None
        strides = tuple(_dot(move, outer.strides) for move in moves)
        return Layout(self.shape, strides, outer.offset + _dot(start, outer.strides))


def indexed(sizes: Shape, steps: Shape, offset: int, index: Any) -> tuple[Shape, Shape, int] | None:
    """The layout of `view[index]`. None unless the index is made of Python integers, slices, None and `...`.

    It takes and gives plain tuples, since making a `Layout` would take as long as the arithmetic.
    """
    shape: Shape = ()
    strides: Shape = ()
    axis = 0
    try:
        if type(item := index) is slice and len(sizes) == 1 and index.step is None:  # The commonest case, unrolled.
            start, stop, _ = index.indices(sizes[0])
            return (stop - start if stop > start else 0,), steps, offset + start * steps[0]
        items = index if type(index) is tuple else (index,)
        for item in items:
            if type(item) is slice:
                start, stop, step = item.indices(sizes[axis])
                count = stop - start if step == 1 and stop >= start else len(range(start, stop, step))
                shape += (count,)
                strides += (steps[axis] * step if count > 1 else steps[axis],)
                offset += start * steps[axis]
            elif type(item) is int:
                if not -sizes[axis] <= item < sizes[axis]:
                    raise OutOfRangeError(f"Index {item} is out of bounds for axis {axis} with size {sizes[axis]}.")
                offset += (item if item >= 0 else item + sizes[axis]) * steps[axis]
            elif item is None:
                shape += (1,)
                strides += (0,)
                continue
            elif item is Ellipsis and BASIC_TYPES.issuperset(map(type, items)):
                end = axis + spanned_by_ellipsis(items, sizes)
                shape += sizes[axis:end]
                strides += steps[axis:end]
                axis = end
                continue
            else:
                return None
            axis += 1
    except Error:
        raise
    except IndexError:
        raise _too_many(sizes) from None
    except (TypeError, ValueError):
        bounds_of(item, 0)  # Raises the same mistake as one of our errors.
        raise
    if axis < len(sizes):
        shape += sizes[axis:]
        strides += steps[axis:]
    return shape, strides, offset


@functools.lru_cache(maxsize=4096)
def row_major(shape: Shape) -> Layout:
    strides: Shape = ()
    step = 1
    for size in reversed(shape):
        strides, step = (step, *strides), step * size
    return Layout(shape, strides, 0)


def joins_axes(old: Shape, new: Shape) -> bool:
    """Only such a reshape is a view for some strides and a copy for others."""
    return not {1, *itertools.accumulate(old, operator.mul)} <= {1, *itertools.accumulate(new, operator.mul)}


def spanned_by_ellipsis(index: BasicIndex, shape: Shape) -> int:
    if index.count(...) > 1:
        raise OutOfRangeError("An index can have only one ellipsis.")
    spanned = len(shape) - (len(index) - index.count(None) - 1)
    if spanned < 0:
        raise _too_many(shape)
    return spanned


def bounds_of(item: slice, size: int) -> tuple[int, int, int]:
    try:
        return item.indices(size)
    except TypeError:
        raise InvalidTypeError(f"A slice's bounds are integers or None, but it is {item!r:.80}.") from None
    except ValueError:
        raise InvalidArgumentError("A slice's step cannot be zero.") from None


@functools.lru_cache(maxsize=4096)
def _reach(shape: Shape, strides: tuple[int, ...]) -> tuple[int, int]:
    spans = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return sum(min(span, 0) for span in spans), sum(max(span, 0) for span in spans)


def _too_many(shape: Shape) -> OutOfRangeError:
    return OutOfRangeError(f"Too many indices for a tensor of shape {shape}.")


def _unravel(position: int, shape: Shape) -> list[int]:
    return [position // stride % size for size, stride in zip(shape, row_major(shape).strides, strict=True)]


def _dot(index: Sequence[int], strides: Sequence[int]) -> int:
    return sum(at * stride for at, stride in zip(index, strides, strict=True))
