"""A basic index as the inputs and attrs of `StridedSlice`, for where there is no layout to work on."""

import operator
from typing import Any

import numpy as np

from teletensor.common.dtypes import HostArray
from teletensor.common.layout import BasicIndex, bounds_of, row_major, spanned_by_ellipsis
from teletensor.common.specs import MAX_RANK, Shape

_FAR = 2**62  # Past the end of any axis, and still an int64.


def strided_slice(items: BasicIndex, shape: Shape | None) -> tuple[list[HostArray], dict[str, int]]:
    if shape is not None:
        row_major(shape).indexed(items)  # For NumPy's errors.
    elif ... in items:
        spanned_by_ellipsis(items, (1,) * MAX_RANK)
    masks = dict.fromkeys(("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask"), 0)
    bounds = np.tile(np.array([[0], [0], [1]], np.int64), len(items))
    for position, item in enumerate(items):
        bit = 1 << position
        if item is None:
            masks["new_axis_mask"] |= bit
        elif item is Ellipsis:
            masks["ellipsis_mask"] |= bit
        elif isinstance(item, slice):
            bounds_of(item, 0)
            masks["begin_mask"] |= bit * (item.start is None)
            masks["end_mask"] |= bit * (item.stop is None)
            bounds[:, position] = _integer(item.start, 0), _integer(item.stop, 0), _integer(item.step, 1)
        else:
            masks["shrink_axis_mask"] |= bit
            bounds[:2, position] = _integer(item, 0), _integer(item, 0) + 1
    return list(bounds), masks


def _integer(item: Any, default: int) -> int:
    return default if item is None else max(-_FAR, min(operator.index(item), _FAR))
