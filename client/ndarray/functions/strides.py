"""Views with strides of the caller's choosing, and whether views overlap."""

from typing import Any

import numpy as np
from numpy.lib import stride_tricks

from teletensor.client.arrays.arguments import Array, integers, is_on_older_worker, one_axis
from teletensor.client.arrays.calls import call, operand
from teletensor.client.ndarray.orders import is_contiguous, layout_of
from teletensor.client.ndarray.table import implements
from teletensor.client.tensor.eager import Remote
from teletensor.client.tensor.projections import Projection
from teletensor.client.tensor.storage import View
from teletensor.common.errors import InvalidArgumentError, UnimplementedError
from teletensor.common.layout import Layout, row_major
from teletensor.common.specs import Shape, check_shape


@implements(stride_tricks.sliding_window_view)
def sliding_window_view(
    x: Array, window_shape: Any, axis: Any = None, *, subok: bool = False, writeable: bool = False
) -> Array:
    x, windows = operand(x), integers(window_shape, "window_shape")
    axes = range(x.ndim) if axis is None else [one_axis(item, x.ndim) for item in integers(axis, "axis")]
    if len(windows) != len(axes):
        raise InvalidArgumentError(f"The window {windows} must have one size for each of the axes {tuple(axes)}.")
    shape, strides = list(x.shape), layout_of(x).strides
    for at, size in zip(axes, windows, strict=True):
        if not 0 <= size <= shape[at]:
            raise InvalidArgumentError(f"The window {windows} does not fit shape {x.shape}.")
        shape[at] -= size - 1
    return strided(x, (*shape, *windows), (*strides, *(strides[at] for at in axes)), writeable)


@implements(stride_tricks.as_strided)
def as_strided(x: Array, shape: Any = None, strides: Any = None, subok: bool = False, writeable: bool = True) -> Array:
    """Strides are in bytes. Unlike NumPy's, it refuses to leave the memory that `x` is a view of."""
    x = operand(x)
    sizes = x.shape if shape is None else integers(shape, "shape")
    if strides is None:
        steps = row_major(sizes).strides if is_contiguous(x, "C") else layout_of(x).strides
    elif any(stride % x.itemsize for stride in integers(strides, "strides")):
        raise InvalidArgumentError(f"The strides {strides} must be whole elements, of {x.itemsize} bytes each.")
    else:
        steps = tuple(stride // x.itemsize for stride in integers(strides, "strides"))
    if len(steps) != len(sizes):
        raise InvalidArgumentError(f"Shape {sizes} must have as many axes as the strides {strides}.")
    return strided(x, sizes, steps, writeable)


def strided(x: Array, shape: Shape, strides: Shape, is_writable: bool) -> Array:
    """A view that starts where `x` does, with strides in elements. It is read-only if it visits an element twice."""
    is_empty = not check_shape(shape)
    strides = tuple(0 if size == 1 or is_empty else stride for size, stride in zip(shape, strides, strict=True))
    layout = Layout(shape, strides, layout_of(x).offset)
    if not layout.is_nested and is_on_older_worker(x):
        raise UnimplementedError("This worker is too old for views that overlap themselves.")
    if not isinstance(x, Remote):
        return call("ArrayView", x, np.int64(0), shape=shape, strides=strides)
    if type(projection := x.region) is Projection:
        return projection.viewed(x, lambda whole: strided(whole, shape, strides, False), commutes=False)
    region = x.resolved(settle=True)
    lowest, highest = layout.bounds
    if not is_empty and (lowest < 0 or highest >= region.storage.size):
        raise InvalidArgumentError(
            f"A view of shape {shape} would reach from element {lowest} to {highest} of {region.storage.size}."
        )
    is_writable = is_writable and region.is_writable and (is_empty or not layout.may_overlap)
    return type(x)(View(region.storage, *layout, bool(is_writable)), x.evaluator)


@implements(np.shares_memory, np.may_share_memory)
def shares_memory(a: Array, b: Array, /, max_work: Any = -1) -> bool:
    """Whether a write to one could show in the other."""
    if not (isinstance(a, Remote) and isinstance(b, Remote)):
        return a is b
    if type(a.region) is Projection or type(b.region) is Projection:
        a, b = (x.region.source if type(x.region) is Projection else x for x in (a, b))
        return shares_memory(a, b, max_work)
    regions = a.resolved(settle=True), b.resolved(settle=True)
    if regions[0].storage is not regions[1].storage:
        return False
    # NumPy's solver looks at addresses alone, so the elements need not exist.
    memory = stride_tricks.as_strided(np.empty(1, np.int8), (regions[0].storage.size,), (1,))
    layouts = [region.layout for region in regions]
    first, second = (stride_tricks.as_strided(memory[offset:], shape, strides) for shape, strides, offset in layouts)
    return np.shares_memory(first, second, max_work=max_work)
