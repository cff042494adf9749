"""Reductions and scans. Results keep the input's dtype, so integers wrap; 16-bit floats accumulate in float32."""

import math
from collections.abc import Callable
from typing import Any

from teletensor.common import dtypes
from teletensor.common.dtypes import DType, HostArray
from teletensor.common.errors import InvalidArgumentError
from teletensor.common.ops import attrs, batches, rules
from teletensor.common.ops.derivatives import over, times
from teletensor.common.ops.gradients import Partials
from teletensor.common.ops.registry import Array, Family, K, Kernel, Namespace, Operand
from teletensor.common.specs import Shape

FAMILY = Family("Reductions and scans", is_lean=True)


def _axes(indices: HostArray) -> tuple[int, ...]:
    return tuple((indices if indices.ndim == 1 else indices.ravel()).tolist())


def _reduced_shape(x: Operand, indices: HostArray, *, keep_dims: bool) -> Shape:
    shape = x.shape
    if indices.size > len(shape):
        raise InvalidArgumentError(f"a tensor of rank {x.ndim} cannot be reduced over {indices.size} axes")
    return rules.reduced("reduction_indices", shape, _axes(indices), keep_dims)


def _reduction(name: str, allowed: tuple[DType, ...] | None = None, **fields: Any) -> Callable[[K], K]:
    """Declares a reduction of the `allowed` dtypes, or else of bools."""
    element, type_attr = ("T", {"T": attrs.dtype(allowed)}) if allowed else ("bool", {})
    return FAMILY.op(
        name,
        f"input: {element}, const reduction_indices: Tidx -> output: {element}",
        attrs={"keep_dims": attrs.flag(False), **type_attr, "Tidx": attrs.index_dtype()},
        shape=_reduced_shape,
        batch_axes=batches.before_given_axes,
        widen=True,
        **fields,
    )


def _with_kept_axes(reduced: Array, shape: Shape, indices: HostArray) -> Array:
    axes = {axis % len(shape) for axis in _axes(indices)}
    return reduced.reshape([1 if axis in axes else size for axis, size in enumerate(shape)])


def _sum_gradient(xp: Namespace, g: Array, input_shape: Shape, reduction_indices: HostArray) -> Array:
    return xp.broadcast_to(_with_kept_axes(g, input_shape, reduction_indices), input_shape)


@_reduction("Sum", dtypes.NUMBERS, grad={"input": _sum_gradient}, reduces=lambda _: "sum")
def reduce_sum(xp: Namespace, x: Array, indices: HostArray, *, keep_dims: bool) -> Array:
    """The sum over the given axes, which `keep_dims` leaves in place with size 1. An empty list reduces nothing."""
    return xp.sum(x, axis=_axes(indices), dtype=x.dtype, keepdims=keep_dims)


def _prod_gradient(xp: Namespace, g: Array, input: Array, reduction_indices: HostArray) -> Array:
    """The product of the earlier factors times that of the later ones. Dividing the total would fail at zeros."""
    axes = _axes(reduction_indices)
    front = tuple(range(len(axes)))
    moved = xp.moveaxis(input, axes, front)
    rows = moved.reshape(math.prod(moved.shape[: len(axes)]), g.size)
    before, after = (xp.op("Cumprod", rows, 0, exclusive=True, reverse=reverse) for reverse in (False, True))
    return xp.moveaxis(times(xp, g.reshape(g.size), before * after).reshape(moved.shape), front, axes)


@_reduction("Prod", dtypes.NUMBERS, grad={"input": _prod_gradient})
def reduce_prod(xp: Namespace, x: Array, indices: HostArray, *, keep_dims: bool) -> Array:
    """The product over the given axes."""
    return xp.prod(x, axis=_axes(indices), dtype=x.dtype, keepdims=keep_dims)


def _mean_gradient(xp: Namespace, g: Array, input_shape: Shape, reduction_indices: HostArray) -> Array:
    count = math.prod([input_shape[axis] for axis in _axes(reduction_indices)])
    return _sum_gradient(xp, g * (1 / max(count, 1)), input_shape, reduction_indices)  # float16 may not hold the count.


@_reduction(
    "Mean",
    dtypes.NUMBERS,
    grad={"input": _mean_gradient},
    reduces=lambda bound: None if bound["T"].kind in "iu" else "mean",
)
def reduce_mean(xp: Namespace, x: Array, indices: HostArray, *, keep_dims: bool, T: DType) -> Array:
    """The mean over the given axes: with no elements it is NaN, or 0 for integers.

    Integers are summed in 64 bits, and their mean rounds toward zero.
    """
    axes = _axes(indices)
    count = x.shape[axes[0]] if len(axes) == 1 else math.prod([x.shape[axis] for axis in axes])
    if T.kind not in "iu":
        return xp.sum(x, axis=axes, keepdims=keep_dims) / count
    total = xp.sum(x, axis=axes, dtype=dtypes.INT64 if T.kind == "i" else dtypes.UINT64, keepdims=keep_dims)
    count = max(count, 1)
    return xp.astype((total - xp.fmod(total, count)) // count, T)


def extreme_gradient(xp: Namespace, g: Array, input: Array, reduction_indices: HostArray, output: Array) -> Array:
    """Tied elements share the gradient evenly."""
    g, output = (_with_kept_axes(each, input.shape, reduction_indices) for each in (g, output))
    is_extreme = (input == output).astype(dtypes.FLOAT32 if g.dtype in dtypes.HALVES else g.dtype)
    ties = xp.op("Sum", is_extreme, reduction_indices, keep_dims=True)
    return is_extreme * over(xp, g.astype(ties.dtype, copy=False), ties)


@_reduction("Max", dtypes.REALS, grad={"input": extreme_gradient}, reduces=lambda _: "max")
def reduce_max(xp: Namespace, x: Array, indices: HostArray, *, keep_dims: bool, T: DType) -> Array:
    """The largest element over the given axes, or NaN if any is. No elements give -inf, or the lowest integer."""
    if 0 in x.shape:
        return xp.full(_reduced_shape(x, indices, keep_dims=keep_dims), dtypes.LOWEST.get(T, -math.inf), dtype=T)
    return xp.max(x, axis=_axes(indices), keepdims=keep_dims)


@_reduction("Min", dtypes.REALS, grad={"input": extreme_gradient}, reduces=lambda _: "min")
def reduce_min(xp: Namespace, x: Array, indices: HostArray, *, keep_dims: bool, T: DType) -> Array:
    """The smallest element over the given axes, or NaN if any is. No elements give inf, or the highest integer."""
    if 0 in x.shape:
        return xp.full(_reduced_shape(x, indices, keep_dims=keep_dims), dtypes.HIGHEST.get(T, math.inf), dtype=T)
    return xp.min(x, axis=_axes(indices), keepdims=keep_dims)


@_reduction("All", reduces=lambda _: "all")
def reduce_all(xp: Namespace, x: Array, indices: HostArray, *, keep_dims: bool) -> Array:
    """Whether every element over the given axes is true."""
    return xp.all(x, axis=_axes(indices), keepdims=keep_dims)


@_reduction("Any", reduces=lambda _: "any")
def reduce_any(xp: Namespace, x: Array, indices: HostArray, *, keep_dims: bool) -> Array:
    """Whether some element over the given axes is true."""
    return xp.any(x, axis=_axes(indices), keepdims=keep_dims)


def _search_shape(x: Operand, dimension: HostArray, *, output_type: DType) -> Shape:
    shape = x.shape
    axis = rules.axis_index(rules.int_scalar("dimension", dimension), len(shape))
    if not shape[axis]:
        raise InvalidArgumentError(f"axis {axis} of shape {shape} has no elements to choose from")
    if shape[axis] - 1 > dtypes.HIGHEST[output_type]:
        raise InvalidArgumentError(f"output_type {output_type} cannot index {shape[axis]} elements")
    return shape[:axis] + shape[axis + 1 :]


def _search(name: str, axis_dtypes: tuple[DType, ...], output_dtypes: tuple[DType, ...]) -> Callable[[K], K]:
    return FAMILY.op(
        name,
        "input: T, const dimension: Tidx -> output: output_type",
        attrs={
            "T": attrs.dtype((*dtypes.REALS, dtypes.BOOL)),
            "Tidx": attrs.dtype(axis_dtypes, dtypes.INT32),
            "output_type": attrs.dtype(output_dtypes, dtypes.INT64),
        },
        shape=_search_shape,
        batch_axes=batches.before_given_axes,
        widen=True,
    )


def _replace_nan(xp: Namespace, x: Array, replacement: float) -> Array:
    if x.dtype.kind == "f" and xp.any(is_nan := xp.isnan(x)):
        return xp.where(is_nan, replacement, x)
    return x


@_search("ArgMax", (dtypes.INT16, *dtypes.INDICES), (dtypes.INT16, dtypes.UINT16, *dtypes.INDICES))
def arg_max(xp: Namespace, x: Array, dimension: HostArray, *, output_type: DType) -> Array:
    """The index of the first largest element along an axis, which must not be empty. NaN counts as -inf."""
    return xp.astype(xp.argmax(_replace_nan(xp, x, -math.inf), axis=int(dimension)), output_type, copy=False)


@_search("ArgMin", dtypes.INDICES, dtypes.INDICES)
def arg_min(xp: Namespace, x: Array, dimension: HostArray, *, output_type: DType) -> Array:
    """The index of the first smallest element along an axis, which must not be empty. NaN counts as inf."""
    return xp.astype(xp.argmin(_replace_nan(xp, x, math.inf), axis=int(dimension)), output_type, copy=False)


def _scan_shape(x: Operand, axis: HostArray) -> Shape:
    shape = x.shape
    rules.axis_index(rules.int_scalar("axis", axis), len(shape))
    return shape


def _scan(name: str, grad: Partials) -> Callable[[K], K]:
    return FAMILY.op(
        name,
        "x: T, const axis: Tidx -> out: T",
        attrs={
            "exclusive": attrs.flag(False),
            "reverse": attrs.flag(False),
            "T": attrs.dtype(dtypes.NUMBERS),
            "Tidx": attrs.index_dtype(),
        },
        shape=_scan_shape,
        batch_axes=batches.before_given_axes,
        grad=grad,
        widen=True,
    )


def _accumulate(xp: Namespace, cumulative: Kernel, x: Array, axis: int, exclusive: bool, reverse: bool) -> Array:
    if 0 in x.shape:
        return x
    if reverse:
        x = xp.flip(x, axis=axis)
    if exclusive:
        x = x[(*[slice(None)] * (axis % x.ndim), slice(-1), ...)]
    result = cumulative(x, axis=axis, dtype=x.dtype, include_initial=exclusive)
    return xp.flip(result, axis=axis) if reverse else result


def _cumsum_gradient(xp: Namespace, g: Array, axis: HostArray, exclusive: bool, reverse: bool) -> Array:
    return xp.op("Cumsum", g, axis, exclusive=exclusive, reverse=not reverse)


@_scan("Cumsum", grad={"x": _cumsum_gradient})
def cumsum(xp: Namespace, x: Array, axis: HostArray, *, exclusive: bool, reverse: bool) -> Array:
    """Running sums along an axis, from its end if `reverse`. `exclusive` leaves each element out of its own sum."""
    return _accumulate(xp, xp.cumulative_sum, x, int(axis), exclusive, reverse)


def _cumprod_gradient(xp: Namespace, g: Array, x: Array, axis: HostArray, exclusive: bool, reverse: bool) -> Array:
    """The product of the earlier factors, times `s[i] = g[i] + x[i + 1] * s[i + 1]`.

    That recurrence is solved in spans that double. Dividing by `x` would take fewer passes, but fails at zeros.
    """
    order = slice(None, None, -1 if reverse else 1)
    sums, x = (xp.moveaxis(each, int(axis), 0)[order] for each in (g, x))
    if exclusive:
        sums = xp.concat([sums[1:], xp.zeros_like(sums[:1])])
    factors, span = x[1:], 1
    while span < len(x):
        sums = xp.concat([sums[:-span] + times(xp, sums[span:], factors), sums[-span:]])
        factors, span = factors[:-span] * factors[span:], 2 * span
    return xp.moveaxis(times(xp, sums, xp.op("Cumprod", x, 0, exclusive=True))[order], 0, int(axis))


@_scan("Cumprod", grad={"x": _cumprod_gradient})
def cumprod(xp: Namespace, x: Array, axis: HostArray, *, exclusive: bool, reverse: bool) -> Array:
    """Running products along an axis, with the attrs of Cumsum."""
    return _accumulate(xp, xp.cumulative_prod, x, int(axis), exclusive, reverse)
