"""The ops behind NumPy's indexing, views and assignment.

Most views need none of these, since any input can be a view, and ArrayCopy and ArrayAssign read and write one.
ArrayView and ArrayWrite carry the layout in their attrs instead. Graphs, gradients and older workers need them.
`indices` are NumPy's integer arrays and masks, for consecutive axes from `axis` on.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from teletensor.common import dtypes
from teletensor.common.dtypes import DType
from teletensor.common.errors import InvalidArgumentError, InvalidTypeError, OutOfRangeError
from teletensor.common.layout import Layout, row_major
from teletensor.common.ops import attrs, index_gradients, rules
from teletensor.common.ops.attrs import Attr
from teletensor.common.ops.gradients import ZERO
from teletensor.common.ops.registry import Array, Family, Namespace, Operand, Origin
from teletensor.common.specs import Shape, check_shape

FAMILY = Family("NumPy's indexing", origin=Origin.TELETENSOR)

_LAYOUT = {"shape": attrs.integers(), "strides": attrs.integers()}
_INDICES = {
    "Tindices": Attr("type", allowed=(dtypes.BOOL, *dtypes.INTEGERS), is_list=True),
    "axis": attrs.integer(0, minimum=0),
}
_ANY_COUNT = -1  # In a shape, the number of elements that a mask selects.


def check_layout(x: Operand, layout: Layout) -> None:
    """Checks all but the offset."""
    rules.require(len(layout.shape) == len(layout.strides), "shape and strides must be equally long")
    if check_shape(layout.shape):
        lowest, highest = layout.bounds
        if highest - lowest >= x.size or max(map(abs, layout.strides), default=0) > 2 * x.size:
            raise InvalidArgumentError(
                f"strides {layout.strides} take shape {layout.shape} outside of x, of shape {x.shape}"
            )


def view_of(xp: Namespace, x: Array, offset: Array, shape: Shape, strides: Shape) -> Array:
    """For a layout that has passed `check_layout`."""
    if 0 in shape:
        return xp.empty(shape, dtype=x.dtype)
    layout = Layout(shape, strides, int(offset))
    lowest, highest = layout.bounds
    if lowest < 0 or highest >= x.size:
        raise OutOfRangeError(f"offset {layout.offset} takes the view outside of x, of shape {x.shape}")
    return xp.strided(x, layout)


def _view_shape(x: Operand, offset: Operand, *, shape: Shape, strides: Shape) -> Shape:
    rules.require_rank("offset", offset, 0)
    check_layout(x, Layout(shape, strides, 0))
    return shape


def _view_gradient(xp: Namespace, g: Array, x_shape: Shape, offset: Array, shape: Shape, strides: Shape) -> Any:
    if not Layout(shape, strides, 0).is_nested:  # Windows overlap, and each element gets the sum over them.
        positions = offset
        for size, stride in zip(shape, strides, strict=True):
            positions = positions[..., None] + xp.arange(size) * stride
        return index_gradients.into_view(xp, g, np.int64(0), [positions], shape=(math.prod(x_shape),), strides=(1,))
    if repeated := Layout(shape, strides, 0).repeated_axes:
        g = xp.op("Sum", g, repeated, keep_dims=True)
    if g.size != math.prod(x_shape):
        return index_gradients.into_view(xp, g, offset, [], shape=g.shape, strides=strides)
    # Every element is there once, so the gradient is just the opposite view.
    forwards = g[(*(slice(None, None, -1 if stride < 0 else 1) for stride in strides), ...)]
    return forwards.transpose(sorted(range(g.ndim), key=lambda axis: -abs(strides[axis]))).reshape(x_shape)


@FAMILY.op(
    "ArrayView",
    "x: T, offset: int64 -> view: T",
    attrs={"T": attrs.dtype(), **_LAYOUT, "copy": attrs.flag(False)},
    shape=_view_shape,
    grad={"x": _view_gradient},
    is_view=True,
    touches_part=True,
)
def array_view(xp: Namespace, x: Array, offset: Array, *, shape: Shape, strides: Shape, copy: bool) -> Array:
    """Element `i` of the result is element `offset + dot(i, strides)` of `x` in row-major order. With `copy`, the
    result has memory of its own, and so does not keep that of `x` from being freed or overwritten."""
    if not shape and 0 <= (position := int(offset)) < x.size:
        return xp.element(x, position)
    view = view_of(xp, x, offset, shape, strides)
    return xp.asarray(view, copy=True) if copy else view


@FAMILY.op(
    "ArrayCopy",
    "x: T -> y: T",
    attrs={"T": attrs.dtype(), "may_share": attrs.flag(False)},
    shape=rules.unchanged,
    grad={"x": lambda xp, g: g},
    is_elementwise=True,
    stays_whole=lambda bound: bound["may_share"],
    is_row_major=True,
    takes_out=True,
)
def array_copy(xp: Namespace, x: Array, out: Array = None, *, may_share: bool) -> Array:
    """`x`, which is usually a view, as a tensor with memory of its own. With `may_share`, nothing is copied."""
    if out is not None:
        out[...] = x
        return out
    return x if may_share else xp.asarray(x, copy=True, order="C")


def _assign_shape(x: Operand, value: Operand) -> Shape:
    shape = x.shape
    if (value_shape := value.shape) and value_shape != shape:
        _check_value(value, shape)
    if value.dtype.kind == "c":
        _check_imaginary_part(x, value)
    return shape


@FAMILY.op(
    "ArrayAssign",
    "x: T, value: Tvalue -> y: T",
    attrs={"T": attrs.dtype(), "Tvalue": attrs.dtype()},
    shape=_assign_shape,
    grad={"value": lambda xp, g: g},
    is_elementwise=True,
    takes_out=True,
)
def array_assign(xp: Namespace, x: Array, value: Array, out: Array = None, *, T: DType) -> Array:
    """`value`, cast and broadcast to the dtype and shape of `x`. As an update of `x`, it is `x[...] = value`."""
    if value.dtype != T:
        value = xp.astype(xp.asarray(value), T)
    if out is None:
        out = xp.empty(x.shape, dtype=T)
    elif value.ndim == 1 and value.strides != out.strides and xp.may_share_memory(value, out):
        value = value.copy()  # NumPy guards every other overlap itself.
    out[...] = value
    return out


def _selected_shape(shape: Shape, indices: Sequence[Operand | Array], axis: int) -> Shape:
    """The shape of `x[:, ..., *indices]`, which holds `_ANY_COUNT` if that depends on a mask."""
    index_shapes, has_mask, end = [], False, axis
    for index in indices:
        is_mask = index.dtype == dtypes.BOOL
        start, end = end, end + (index.ndim if is_mask else 1)
        if end > len(shape):
            raise OutOfRangeError(f"an index of shape {index.shape} at axis {start} does not fit shape {shape}")
        if is_mask and any(size not in (0, had) for size, had in zip(index.shape, shape[start:end], strict=True)):
            raise OutOfRangeError(f"a mask of shape {index.shape} does not match axes of sizes {shape[start:end]}")
        index_shapes.append((1,) if is_mask else index.shape)
        has_mask |= is_mask
    try:
        selected = rules.broadcast_shapes(*index_shapes)
    except InvalidArgumentError as error:
        raise OutOfRangeError(f"as indices, {error}") from None
    if has_mask and selected[-1] == 1:
        selected = (*selected[:-1], _ANY_COUNT)
    return shape[:axis] + selected + shape[end:]


def _checked_positions(xp: Namespace, shape: Shape, indices: Sequence[Array], axis: int) -> list[Array]:
    """One integer array per indexed axis, all in range."""
    rules.require(all(index.ndim or index.dtype != dtypes.BOOL for index in indices), "a mask needs at least one axis")
    positions = [at for index in indices for at in (xp.nonzero(index) if index.dtype == dtypes.BOOL else (index,))]
    _selected_shape(shape, positions, axis)
    for size, at in zip(shape[axis:], positions, strict=False):
        for extreme in xp.extremes(at) if at.size else ():
            if not -size <= extreme < size:
                raise OutOfRangeError(f"index {extreme} is out of bounds for an axis of size {size}")
    return positions


def _gather_shape(x: Operand, indices: list[Operand], *, axis: int) -> Shape | None:
    rules.require(indices, "it takes at least one index")
    shape = _selected_shape(x.shape, indices, axis)
    return None if _ANY_COUNT in shape else shape


@FAMILY.op(
    "ArrayGather",
    "x: T, indices: Tindices -> y: T",
    attrs={"T": attrs.dtype(), **_INDICES},
    shape=_gather_shape,
    grad={"x": index_gradients.array_gather},
    is_lean=True,
)
def array_gather(xp: Namespace, x: Array, indices: list[Array], *, axis: int) -> Array:
    """NumPy's `x[:, ..., *indices]` with `axis` colons. An index is a mask, or integers that may be negative."""
    try:
        return x[(*[slice(None)] * axis, *indices)]
    except IndexError as error:
        _checked_positions(xp, x.shape, indices, axis)  # It costs a pass, so it only runs to name the cause.
        raise OutOfRangeError(str(error)) from None


def _check_value(value: Operand | Array, selected: Shape) -> None:
    padded = (1,) * (value.ndim - len(selected)) + selected
    pairs = zip(reversed(value.shape), reversed(padded), strict=False)
    if any(size not in (1, wanted) and wanted != _ANY_COUNT for size, wanted in pairs):
        shown = str(selected).replace(str(_ANY_COUNT), "?")
        raise InvalidArgumentError(f"a value of shape {value.shape} does not broadcast to the selected shape, {shown}")


def _write_shape(
    x: Operand, offset: Operand, value: Operand, indices: list[Operand], *, shape: Shape, strides: Shape, axis: int
) -> Shape:
    layout = Layout(shape, strides, 0)
    rules.require_rank("offset", offset, 0)
    check_layout(x, layout)
    rules.require(not layout.may_overlap, "a view that overlaps itself, such as a broadcast, is read-only")
    _check_value(value, _selected_shape(shape, indices, axis))
    _check_imaginary_part(x, value)
    return x.shape


def _check_imaginary_part(x: Operand, value: Operand) -> None:
    if value.dtype.kind == "c" and x.dtype.kind not in "bc":
        raise InvalidTypeError(f"a {value.dtype} value would lose its imaginary part in a {x.dtype} tensor")


def _written_gradient(
    xp: Namespace,
    g: Array,
    offset: Array,
    indices: list[Array],
    shape: Shape,
    strides: Shape,
    axis: int,
    accumulate: bool,
) -> Array:
    part = xp.op("ArrayView", g, offset, shape=shape, strides=strides, copy=not indices)
    if not indices:
        return part
    picked = xp.op("ArrayGather", part, indices, axis=axis)
    if accumulate or all(index.dtype == dtypes.BOOL for index in indices):
        return picked
    # Where an index repeats, only one value stays. Writing serial numbers in the same way shows which.
    serials, stayed = xp.arange(picked.size).reshape(picked.shape), xp.zeros(shape, dtype=dtypes.INT64)
    whole = row_major(shape).strides
    xp.overwrite("ArrayWrite", stayed, np.int64(0), serials, indices, shape=shape, strides=whole, axis=axis)
    return xp.where(xp.op("ArrayGather", stayed, indices, axis=axis) == serials, picked, 0)


def _unwritten_gradient(
    xp: Namespace,
    g: Array,
    offset: Array,
    indices: list[Array],
    shape: Shape,
    strides: Shape,
    axis: int,
    accumulate: bool,
) -> Array:
    if not accumulate:
        xp.overwrite("ArrayWrite", g, offset, g.dtype.type(0), indices, shape=shape, strides=strides, axis=axis)
    return g


@FAMILY.op(
    "ArrayWrite",
    "x: T, offset: int64, value: Tvalue, indices: Tindices -> y: T",
    attrs={"T": attrs.dtype(), "Tvalue": attrs.dtype(), **_LAYOUT, **_INDICES, "accumulate": attrs.flag(False)},
    shape=_write_shape,
    grad={"value": _written_gradient, "x": _unwritten_gradient},  # In this order, since the second changes `g`.
    overwrites=True,
    touches_part=True,
)
def array_write(
    xp: Namespace,
    x: Array,
    offset: Array,
    value: Array,
    indices: list[Array],
    *,
    T: DType,
    shape: Shape,
    strides: Shape,
    axis: int,
    accumulate: bool,
) -> Array:
    """`x` after `view[:, ..., *indices] = value`, where the view is ArrayView's and `indices` may be empty. With
    `accumulate` it adds, also where an index repeats. If nothing else refers to `x`, its memory is reused."""
    if value.dtype != T:
        value = xp.astype(xp.asarray(value), T)
    if not (shape or indices or accumulate or value.ndim) and 0 <= (position := int(offset)) < x.size:
        x.reshape(-1)[position] = value
        return x
    view = view_of(xp, x, offset, shape, strides)
    if indices:
        _write_at(xp, view, value, indices, axis, accumulate)
    elif accumulate:
        view += _without_excess_axes(xp, value, view.ndim)
    else:
        view[...] = value
    return x


def _write_at(xp: Namespace, view: Array, value: Array, indices: list[Array], axis: int, accumulate: bool) -> None:
    if _is_one_mask(indices) and not accumulate:  # A mask is much faster than its positions.
        if value.ndim:
            _check_value(value, selected := _counted_shape(xp, view.shape, indices[0], axis))
            value = _without_excess_axes(xp, value, len(selected))
        view[(*[slice(None)] * axis, *indices)] = value
        return
    positions = _checked_positions(xp, view.shape, indices, axis)
    selected = _selected_shape(view.shape, positions, axis)
    _check_value(value, selected)
    updates = xp.broadcast_to(_without_excess_axes(xp, value, len(selected)), selected)
    rank = len(selected) - (view.ndim - len(positions))
    xp.scatter_into(
        xp.moveaxis(view, tuple(range(axis, axis + len(positions))), tuple(range(len(positions)))),
        tuple(positions),
        xp.moveaxis(updates, tuple(range(axis, axis + rank)), tuple(range(rank))),
        "add" if accumulate else "update",
    )


def _is_one_mask(indices: Sequence[Array]) -> bool:
    return len(indices) == 1 and indices[0].dtype == dtypes.BOOL and indices[0].ndim > 0


def _counted_shape(xp: Namespace, shape: Shape, mask: Array, axis: int) -> Shape:
    return (*shape[:axis], int(xp.count_nonzero(mask)), *shape[axis + mask.ndim :])


def _without_excess_axes(xp: Namespace, value: Array, rank: int) -> Array:
    return xp.reshape(value, value.shape[value.ndim - rank :]) if value.ndim > rank else value


def _check_shape(value: Operand, indices: list[Operand], *, shape: Shape, axis: int) -> Shape:
    check_shape(shape)
    _check_value(value, _selected_shape(shape, indices, axis))
    return ()


@FAMILY.op(
    "ArrayCheckWrite",
    "value: T, indices: Tindices -> fits: bool",
    attrs={"T": attrs.dtype(), "shape": attrs.integers(), **_INDICES},
    shape=_check_shape,
    grad=ZERO,
)
def array_check_write(xp: Namespace, value: Array, indices: list[Array], *, shape: Shape, axis: int) -> Array:
    """True, or the failure that ArrayWrite would have on a view of this shape. It puts no tensor at stake."""
    if _is_one_mask(indices):
        _check_value(value, _counted_shape(xp, shape, indices[0], axis))
    else:
        _check_value(value, _selected_shape(shape, _checked_positions(xp, shape, indices, axis), axis))
    return xp.asarray(True)
