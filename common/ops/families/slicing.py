"""Ops that take a regular part of a tensor, as a view."""

from collections.abc import Callable
from types import EllipsisType
from typing import Any, TypeAlias

from teletensor.common import dtypes
from teletensor.common.dtypes import HostArray
from teletensor.common.ops import attrs, rules
from teletensor.common.ops.attrs import Attrs
from teletensor.common.ops.gradients import AddInto
from teletensor.common.ops.registry import Array, Family, Namespace, Operand
from teletensor.common.specs import Shape

FAMILY = Family("Slicing")

_Subscript: TypeAlias = tuple[int | slice | EllipsisType | None, ...]

_MASK_ATTRS = {f"{name}_mask": attrs.integer(0) for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")}
_with_masks = attrs.as_keywords(*_MASK_ATTRS)


def _slice_shape(x: Operand, begin: HostArray, size: HostArray) -> Shape:
    starts, counts = rules.int_vector("begin", begin), rules.int_vector("size", size)
    rules.require(len(starts) == len(counts) == x.ndim, f"begin and size must each have a value per axis of {x.shape}")
    shape = []
    for axis, (start, count, extent) in enumerate(zip(starts, counts, x.shape, strict=True)):
        rules.require(0 <= start <= extent, f"begin[{axis}] = {start} is not in [0, {extent}]")
        rules.require(-1 <= count <= extent - start, f"size[{axis}] = {count} is not in [-1, {extent - start}]")
        shape.append(extent - start if count == -1 else count)
    return tuple(shape)


def _spans(begin: HostArray, size: HostArray) -> _Subscript:
    pairs = zip(begin.tolist(), size.tolist(), strict=True)
    return tuple([slice(start, None if count == -1 else start + count) for start, count in pairs])


def _adding_at(subscript: _Subscript, g: Array) -> AddInto:
    def add(total: Array) -> None:
        total[subscript] += g

    return AddInto(add)


@FAMILY.op(
    "Slice",
    "input: T, const begin: Index, const size: Index -> output: T",
    attrs={"T": attrs.dtype(), "Index": attrs.dtype(dtypes.INDICES)},
    shape=_slice_shape,
    grad={"input": lambda xp, g, begin, size: _adding_at(_spans(begin, size), g)},
    is_view=True,
)
def _slice(xp: Namespace, x: Array, begin: HostArray, size: HostArray) -> Array:
    """Takes `size[i]` elements from `begin[i]` on along each axis. A size of -1 takes all that are left."""
    return x[_spans(begin, size)]


def _subscript(begin: HostArray, end: HostArray, strides: HostArray, masks: Attrs) -> _Subscript:
    """Decodes a strided slice into a Python subscript."""
    open_begin, open_end, ellipsis, new_axis, shrink = map(masks.__getitem__, _MASK_ATTRS)
    items: list[int | slice | EllipsisType | None] = []
    bit = 1
    for start, stop, step in zip(begin.tolist(), end.tolist(), strides.tolist(), strict=True):
        if ellipsis & bit:
            items.append(...)
        elif new_axis & bit:
            items.append(None)
        elif shrink & bit:
            items.append(start)
        else:
            items.append(slice(None if open_begin & bit else start, None if open_end & bit else stop, step))
        bit <<= 1
    return tuple(items)


def _sliced_shape(shape: Shape, begin: HostArray, end: HostArray, strides: HostArray, masks: Attrs) -> Shape:
    rules.require(
        begin.ndim == 1 and begin.shape == end.shape == strides.shape,
        f"begin, end and strides must be vectors of one length, not {begin.shape}, {end.shape} and {strides.shape}",
    )
    rules.require(begin.size < 64, f"the masks have bits for 63 entries, but begin has {begin.size}")
    items = _subscript(begin, end, strides, masks)
    rules.require(items.count(...) <= 1, "ellipsis_mask marks more than one entry")
    indexed = len(items) - items.count(...) - items.count(None)
    rules.require(indexed <= len(shape), f"{indexed} axes are indexed, but shape {shape} has only {len(shape)}")
    result: list[int] = []
    sizes = iter(shape)
    for entry, (item, step) in enumerate(zip(items, strides.tolist(), strict=True)):
        if item is ...:
            result += [next(sizes) for _ in range(len(shape) - indexed)]
        elif item is None:
            result.append(1)
        elif isinstance(item, slice):
            rules.require(step != 0, f"strides[{entry}] must not be zero")
            result.append(len(range(next(sizes))[item]))
        else:
            size = next(sizes)
            rules.require(step > 0, f"strides[{entry}] = {step} must be positive, as the entry is a single index")
            rules.require(-size <= item < size, f"index {item} is out of range for an axis of size {size}")
    return (*result, *sizes)


@_with_masks
def _strided_slice_shape(x: Operand, begin: HostArray, end: HostArray, strides: HostArray, **masks: int) -> Shape:
    return _sliced_shape(x.shape, begin, end, strides, masks)


def _through_subscript(use: Callable[[_Subscript, Array], Any]) -> Callable[..., Any]:
    def gradient(
        xp: Namespace, g: Array, begin: HostArray, end: HostArray, strides: HostArray, all_attrs: Attrs
    ) -> Any:
        return use(_subscript(begin, end, strides, all_attrs), g)

    return gradient


@FAMILY.op(
    "StridedSlice",
    "input: T, const begin: Index, const end: Index, const strides: Index -> output: T",
    attrs={"T": attrs.dtype(), "Index": attrs.dtype((dtypes.INT16, *dtypes.INDICES)), **_MASK_ATTRS},
    shape=_strided_slice_shape,
    grad={"input": _through_subscript(_adding_at)},
    is_view=True,
)
@_with_masks
def _strided_slice(
    xp: Namespace, x: Array, begin: HostArray, end: HostArray, strides: HostArray, **masks: int
) -> Array:
    """Python's subscript, whose entry `i` is `begin[i]:end[i]:strides[i]`. Bit `i` of a mask leaves that bound open
    (`begin_mask`, `end_mask`), or makes the entry `...` (`ellipsis_mask`), `None` (`new_axis_mask`) or the single
    index `begin[i]` (`shrink_axis_mask`)."""
    return xp.asarray(x)[_subscript(begin, end, strides, masks)]


@_with_masks
def _strided_slice_grad_shape(
    shape: HostArray, begin: HostArray, end: HostArray, strides: HostArray, dy: Operand, **masks: int
) -> Shape:
    whole = rules.shape_vector("shape", shape)
    part = _sliced_shape(whole, begin, end, strides, masks)
    rules.require(dy.shape == part, f"dy must have the slice's shape, {part}, but has shape {dy.shape}")
    return whole


@FAMILY.op(
    "StridedSliceGrad",
    "const shape: Index, const begin: Index, const end: Index, const strides: Index, dy: T -> output: T",
    attrs={"T": attrs.dtype(), "Index": attrs.dtype(dtypes.INDICES), **_MASK_ATTRS},
    shape=_strided_slice_grad_shape,
    grad={"dy": _through_subscript(lambda subscript, g: g[subscript])},
)
@_with_masks
def _strided_slice_grad(
    xp: Namespace, shape: HostArray, begin: HostArray, end: HostArray, strides: HostArray, dy: Array, **masks: int
) -> Array:
    """Gives zeros of shape `shape`, with `dy` in the part that StridedSlice would take."""
    output = xp.zeros(tuple(shape.tolist()), dtype=dy.dtype)
    output[_subscript(begin, end, strides, masks)] = dy
    return output


def _reverse_shape(x: Operand, axis: HostArray) -> Shape:
    axes = rules.int_vector("axis", axis)
    distinct = {rules.axis_index(each, x.ndim) for each in axes}
    rules.require(len(distinct) == len(axes), f"axis {axes} names an axis twice")
    return x.shape


@FAMILY.op(
    "ReverseV2",
    "tensor: T, const axis: Tidx -> output: T",
    attrs={"Tidx": attrs.index_dtype(), "T": attrs.dtype()},
    shape=_reverse_shape,
    grad={"tensor": lambda xp, g, axis: xp.op("ReverseV2", g, axis)},
    is_view=True,
)
def _reverse(xp: Namespace, x: Array, axis: HostArray) -> Array:
    """Reverses the order of the elements along each axis in `axis`."""
    return xp.flip(x, axis=tuple(axis.tolist())) if axis.size else x
