"""NumPy's basic indexing as the inputs and attrs of `StridedSlice`."""

import operator
from typing import Any

import numpy as np

from teletensor.common.dtypes import HostArray
from teletensor.common.errors import InvalidArgumentError, OutOfRangeError, UnimplementedError
from teletensor.common.specs import Shape

_FAR = 2**62  # Past the end of any axis, and still an int64.


def strided_slice(index: Any, shape: Shape | None) -> tuple[list[HostArray], dict[str, int]]:
    items = index if isinstance(index, tuple) else (index,)
    masks = dict.fromkeys(("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask"), 0)
    bounds = np.tile(np.array([[0], [0], [1]], np.int64), len(items))
    for position, item in enumerate(items):
        bit = 1 << position
        if item is None:
            masks["new_axis_mask"] |= bit
        elif item is Ellipsis:
            masks["ellipsis_mask"] |= bit
        elif isinstance(item, slice):
            masks["begin_mask"] |= bit * (item.start is None)
            masks["end_mask"] |= bit * (item.stop is None)
            bounds[:, position] = _integer(item.start, 0), _integer(item.stop, 0), _integer(item.step, 1)
            if bounds[2, position] == 0:
                raise InvalidArgumentError("A slice's step cannot be zero.")
        else:
            masks["shrink_axis_mask"] |= bit
            bounds[:2, position] = _integer(item, 0), _integer(item, 0) + 1
    if masks["ellipsis_mask"].bit_count() > 1:
        raise OutOfRangeError("An index can have only one ellipsis.")
    if shape is not None:
        _check_against(shape, [item for item in items if item is not None])
    return list(bounds), masks


def _check_against(shape: Shape, items: list[Any]) -> None:
    spanned = len(shape) - sum(item is not Ellipsis for item in items)
    if spanned < 0:
        raise OutOfRangeError(f"Too many indices for a tensor of shape {shape}.")
    axis = 0
    for item in items:
        if item is not Ellipsis and not isinstance(item, slice) and not -shape[axis] <= item < shape[axis]:
            raise OutOfRangeError(f"Index {item} is out of bounds for axis {axis} with size {shape[axis]}.")
        axis += spanned if item is Ellipsis else 1


def _integer(item: Any, default: int) -> int:
    if item is None:
        return default
    if isinstance(item, bool) or not isinstance(item, int | np.integer):
        raise UnimplementedError(
            f"An index is made of integers, slices, None and ..., not {type(item).__name__}. "
            "To index by an array, use the ops GatherV2 or GatherNd."
        )
    return max(-_FAR, min(operator.index(item), _FAR))
