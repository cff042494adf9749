"""Shapes and axes as users give them, checked by NumPy's rules."""

import functools
import math
import operator
from collections.abc import Iterable
from typing import Any

from teletensor.common.errors import InvalidArgumentError, InvalidTypeError
from teletensor.common.ops.rules import broadcast_shapes
from teletensor.common.specs import Shape, check_shape


def integers(name: str, arguments: tuple[Any, ...]) -> Shape:
    """From a method's `*arguments`, which are integers or one sequence of them."""
    only = arguments[0] if len(arguments) == 1 else None
    try:
        is_sequence = isinstance(only, Iterable) and getattr(only, "ndim", None) != 0
        return tuple(map(operator.index, only if is_sequence else arguments))  # type: ignore[arg-type]
    except TypeError:
        shown = arguments if only is None else only
        raise InvalidTypeError(f"`{name}` takes an integer or a tuple of them, not {shown!r:.80}.") from None


@functools.lru_cache(maxsize=4096)
def permutation(axes: Shape | None, shape: Shape) -> Shape:
    rank = len(shape)
    if axes is None:
        return tuple(reversed(range(rank)))
    order = tuple(axis + rank if axis < 0 else axis for axis in axes)
    if sorted(order) != list(range(rank)):
        raise InvalidArgumentError(f"The axes {axes} must name each axis of shape {shape} once.")
    return order


@functools.lru_cache(maxsize=4096)
def reshaped(shape: Shape, wanted: Shape) -> Shape:
    """Works out a size of -1."""
    size, known = math.prod(shape), math.prod(filter((-1).__ne__, wanted))
    result = tuple(size // known if each == -1 and known else each for each in wanted)
    if wanted.count(-1) > 1 or min(result, default=0) < 0 or math.prod(result) != size:
        raise InvalidArgumentError(f"The {size} elements of shape {shape} do not fit shape {wanted}.")
    check_shape(result)
    return result


def stretched(shape: Shape, wanted: Shape) -> Shape:
    check_shape(wanted)
    if broadcast_shapes(shape, wanted) != wanted:
        raise InvalidArgumentError(f"Shape {shape} does not broadcast to {wanted}.")
    return wanted
