"""Views by strides, which the array API standard leaves out."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from teletensor.common.dtypes import HostArray
from teletensor.common.layout import Layout

__all__ = ["element", "strided"]


def element(x: HostArray, position: int) -> Any:
    """A copy of the element at a position in row-major order."""
    return x.flat[position]


def strided(x: HostArray, layout: Layout) -> HostArray:
    """The elements at a layout that the caller has checked to lie within `x`. A view, if `x` is row-major."""
    width = x.itemsize
    if x.flags.c_contiguous:
        return np.ndarray(layout.shape, x.dtype, x, layout.offset * width, [step * width for step in layout.strides])
    if in_bytes := layout.within(Layout(x.shape, x.strides, 0)):
        first = x[tuple(slice(at, None) for at in np.unravel_index(layout.offset, x.shape))]
        return as_strided(first, in_bytes.shape, in_bytes.strides, writeable=False)
    if layout.size * 8 > x.size:
        return strided(np.ascontiguousarray(x), layout)
    grids = np.indices(layout.shape, sparse=True)
    return np.asarray(x.flat[sum(map(np.multiply, grids, layout.strides), layout.offset)])
