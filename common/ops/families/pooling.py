"""Maxima and means over sliding windows.

Both are separable, so an op pools one axis after another. All axes are treated alike, which also covers both layouts
and pooling across channels.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from teletensor.common import dtypes
from teletensor.common.dtypes import HostArray
from teletensor.common.ops import attrs, rules
from teletensor.common.ops.attrs import Attrs
from teletensor.common.ops.registry import Array, Family, Namespace, Operand
from teletensor.common.ops.sweeps import RANK, Run, Sweep, pads_per_axis, require_per_axis, sweep
from teletensor.common.specs import Shape

FAMILY = Family("Pooling", widen=True)

_WINDOW = {"ksize": attrs.integers(minimum=RANK), "strides": attrs.integers(minimum=RANK)}
_AVG_ATTRS = _WINDOW | {
    "padding": attrs.string(allowed=("SAME", "VALID")),
    "data_format": attrs.string("NHWC", ("NHWC", "NCHW")),
    "T": attrs.dtype(dtypes.FLOATS),
}
_MAX_WINDOW = _WINDOW | {
    "padding": attrs.string(allowed=("SAME", "VALID", "EXPLICIT")),
    "explicit_paddings": attrs.integers(()),
}
_with_avg_window = attrs.as_keywords(*_WINDOW, "padding", "data_format")
_with_max_window = attrs.as_keywords(*_MAX_WINDOW, "data_format")


def _sweeps(
    shape: Shape, ksize: Shape, strides: Shape, padding: str, data_format: str, explicit_paddings: Shape = ()
) -> list[Sweep]:
    rules.require(len(shape) == RANK, f"the input must have rank {RANK}, but has shape {shape}")
    require_per_axis("ksize", ksize)
    require_per_axis("strides", strides)
    pads = pads_per_axis(padding, explicit_paddings, data_format)
    rules.require(
        all(pad is None or max(pad) < taps for pad, taps in zip(pads, ksize, strict=True)),
        f"explicit_paddings {list(explicit_paddings)} must be smaller than ksize {list(ksize)}",
    )
    return list(map(sweep, shape, ksize, strides, pads))


def _pooled_shape(sweeps: Sequence[Sweep]) -> Shape:
    return tuple(along.windows for along in sweeps)


def _require_pooled(name: str, operand: Operand, pooled: Shape) -> None:
    rules.require(operand.shape == pooled, f"{name} must have the pooled shape {pooled}, but has {operand.shape}")


def _passes(sweeps: Sequence[Sweep]) -> list[tuple[int, Sweep]]:
    """The axes to pool. Axes that padding lengthens come last, so no intermediate is larger than input or output."""
    passes = [(axis, along) for axis, along in enumerate(sweeps) if not along.is_identity]
    return sorted(passes, key=lambda item: item[1].windows > item[1].size)


def _indices(axis: int, run: Run) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
    """Indexes a run in the pooled tensor and in the input. A single window keeps its axis, and so broadcasts."""
    windows = slice(run.windows, run.windows + 1) if isinstance(run.windows, int) else run.windows
    before, after = (slice(None),) * axis, (slice(None),) * (RANK - 1 - axis)
    return (*before, windows, *after), (*before, run.inputs, *after)


def _by_images(xp: Namespace, pool: Callable[..., Array], sweeps: Sequence[Sweep], *batches: Array) -> Array:
    """`pool(*batches)`, a few images at a time so that they stay in cache, unless windows span several images."""
    count, step = sweeps[0].size, xp.cached_elements // max(sweeps[1].size * sweeps[2].size * sweeps[3].size, 1) or 1
    if count <= step or not sweeps[0].is_identity:
        return pool(*batches)
    for first in range(0, count, step):
        part = pool(*(batch[first : first + step] for batch in batches))
        if not first:
            output = xp.empty((count, *part.shape[1:]), dtype=part.dtype)
        output[first : first + step] = part
    return output


def _window_sums(xp: Namespace, x: Array, sweeps: Sequence[Sweep]) -> Array:
    for axis, along in _passes(sweeps):
        sums = xp.zeros(rules.resized(x.shape, axis, along.windows), dtype=x.dtype)
        for run in along.runs():
            windows, inputs = _indices(axis, run)
            sums[windows] += xp.sum(x[inputs], axis=axis, keepdims=True) if isinstance(run.windows, int) else x[inputs]
        x = sums
    return x


def _spread(xp: Namespace, shares: Array, sweeps: Sequence[Sweep]) -> Array:
    """Adds each window's share to all its inputs."""
    for axis, along in reversed(_passes(sweeps)):
        spread = xp.zeros(rules.resized(shares.shape, axis, along.size), dtype=shares.dtype)
        for run in along.runs():
            windows, inputs = _indices(axis, run)
            spread[inputs] += shares[windows]
        shares = spread
    return shares


def _window_sizes(xp: Namespace, sweeps: Sequence[Sweep], like: Array) -> Array:
    """How many elements of the input each window has, in a shape that broadcasts to the pooled one."""
    ones = xp.ones(tuple(1 if along.is_identity else along.size for along in sweeps), dtype=like.dtype)
    return _window_sums(xp, ones, sweeps)


def _maxima_along(xp: Namespace, x: Array, axis: int, along: Sweep) -> Array:
    maxima = xp.full(rules.resized(x.shape, axis, along.windows), dtypes.LOWEST.get(x.dtype, -math.inf), dtype=x.dtype)
    for run in along.runs():
        windows, inputs = _indices(axis, run)
        found = xp.max(x[inputs], axis=axis, keepdims=True) if isinstance(run.windows, int) else x[inputs]
        xp.maximum_into(maxima[windows], found)
    return maxima


def _window_maxima(xp: Namespace, x: Array, sweeps: Sequence[Sweep]) -> Array:
    for axis, along in _passes(sweeps):
        x = _maxima_along(xp, x, axis, along)
    return x


def _only_first(xp: Namespace, mask: Array, axis: int) -> Array:
    """Keeps only the first true element along an axis, which must have one. A cumulative sum would be far slower."""
    size = mask.shape[axis]
    countdown = xp.astype(xp.arange(size, 0, -1), np.min_scalar_type(size))
    ranks = mask * xp.reshape(countdown, (size,) + (1,) * (RANK - 1 - axis))
    return ranks == xp.max(ranks, axis=axis, keepdims=True)


def _route_to_maxima(xp: Namespace, grad: Array, x: Array, passes: Sequence[tuple[int, Sweep]]) -> Array:
    """The gradient of pooling `x` by `passes`, in that order. Along each axis, a window's first maximum wins."""
    if not passes:
        return grad
    axis, along = passes[0]
    routed = xp.zeros(x.shape, dtype=x.dtype)
    if along.windows > 2 * along.size:
        # Tie-breaking fixes the order of passes, so an axis that padding lengthens cannot go last. Split it instead.
        for some, part in along.split(along.size):
            routed += _route_to_maxima(xp, grad[(*[slice(None)] * axis, some, ...)], x, [(axis, part), *passes[1:]])
        return routed
    maxima = _maxima_along(xp, x, axis, along)
    grad = _route_to_maxima(xp, grad, maxima, passes[1:])
    unclaimed = xp.ones(maxima.shape, dtype=dtypes.BOOL)
    # A product is several times faster than `where` on an irregular mask, but 0 * inf is not 0.
    is_finite, has_nan = bool(xp.all(xp.isfinite(grad))), bool(xp.any(xp.isnan(maxima)))
    for run in along.runs():
        windows, inputs = _indices(axis, run)
        wins = x[inputs] == maxima[windows]
        if has_nan:
            wins |= xp.isnan(x[inputs])
        if isinstance(run.windows, int):
            wins = _only_first(xp, wins, axis)
        else:
            wins &= unclaimed[windows]
            unclaimed[windows] ^= wins
        routed[inputs] += grad[windows] * xp.astype(wins, x.dtype) if is_finite else xp.where(wins, grad[windows], 0)
    return routed


@_with_avg_window
def _avg_pool_shape(value: Operand, **window: Any) -> Shape:
    return _pooled_shape(_sweeps(value.shape, **window))


def _avg_pool_gradient(xp: Namespace, g: Array, value_shape: Shape, all_attrs: Attrs) -> Array:
    return xp.op("AvgPoolGrad", np.array(value_shape, np.int32), g, **all_attrs)


@FAMILY.op(
    "AvgPool",
    "value: T -> output: T",
    attrs=_AVG_ATTRS,
    shape=_avg_pool_shape,
    grad={"value": _avg_pool_gradient},
)
@_with_avg_window
def avg_pool(xp: Namespace, value: Array, **window: Any) -> Array:
    """The mean of each window of a rank-4 tensor, not counting padding. `ksize` and `strides` have an entry per
    axis, in the order of `data_format`."""
    sweeps = _sweeps(value.shape, **window)
    if 0 in _pooled_shape(sweeps):
        return xp.zeros(_pooled_shape(sweeps), dtype=value.dtype)
    sizes = _window_sizes(xp, sweeps, value)
    return _by_images(xp, lambda images: _window_sums(xp, images, sweeps) / sizes, sweeps, value)


@_with_avg_window
def _avg_pool_grad_shape(orig_input_shape: HostArray, grad: Operand, **window: Any) -> Shape:
    shape = rules.shape_vector("orig_input_shape", orig_input_shape)
    _require_pooled("grad", grad, _pooled_shape(_sweeps(shape, **window)))
    return shape


@FAMILY.op(
    "AvgPoolGrad",
    "const orig_input_shape: int32, grad: T -> output: T",
    attrs=_AVG_ATTRS,
    shape=_avg_pool_grad_shape,
    grad={"grad": lambda xp, g, all_attrs: xp.op("AvgPool", g, **all_attrs)},
)
@_with_avg_window
def avg_pool_grad(xp: Namespace, orig_input_shape: HostArray, grad: Array, **window: Any) -> Array:
    """The gradient of `AvgPool`: shares each element of `grad` evenly among the inputs in its window."""
    shape = tuple(orig_input_shape.tolist())
    if 0 in grad.shape:
        return xp.zeros(shape, dtype=grad.dtype)
    sweeps = _sweeps(shape, **window)
    sizes = _window_sizes(xp, sweeps, grad)
    return _by_images(xp, lambda images: _spread(xp, images / sizes, sweeps), sweeps, grad)


@_with_max_window
def _max_pool_shape(x: Operand, **window: Any) -> Shape:
    return _pooled_shape(_sweeps(x.shape, **window))


@FAMILY.op(
    "MaxPool",
    "input: T -> output: T",
    attrs={
        "T": attrs.dtype((*dtypes.SIGNED, dtypes.UINT8, dtypes.UINT16, *dtypes.FLOATS), dtypes.FLOAT32),
        **_MAX_WINDOW,
        "data_format": attrs.string("NHWC", ("NHWC", "NCHW", "NCHW_VECT_C")),
    },
    shape=_max_pool_shape,
    grad={"input": lambda xp, g, input, all_attrs: xp.op("MaxPoolGrad", input, g, g, **all_attrs)},
)
@_with_max_window
def max_pool(xp: Namespace, x: Array, **window: Any) -> Array:
    """The maximum of each window of a rank-4 tensor, or NaN if it has one; padding never wins. `ksize` and `strides`
    have an entry per axis, channels included, in the order of `data_format`; `NCHW_VECT_C` is not supported."""
    sweeps = _sweeps(x.shape, **window)
    if 0 in x.shape + _pooled_shape(sweeps):
        return xp.full(_pooled_shape(sweeps), dtypes.LOWEST.get(x.dtype, -math.inf), dtype=x.dtype)
    return _by_images(xp, lambda images: _window_maxima(xp, images, sweeps), sweeps, x)


@_with_max_window
def _max_pool_grad_shape(x: Operand, orig_output: Operand, grad: Operand, **window: Any) -> Shape:
    pooled = _pooled_shape(_sweeps(x.shape, **window))
    _require_pooled("orig_output", orig_output, pooled)
    _require_pooled("grad", grad, pooled)
    return x.shape


def _at_maxima(xp: Namespace, g: Array, orig_input: Array, all_attrs: Attrs) -> Array:
    """`g` at the first maximum of each window. Pooling the elements' ranks finds that position."""
    if not g.size:
        return None
    order = xp.argsort(orig_input.reshape(-1), descending=True, stable=True)
    ranks = xp.op("InvertPermutation", order).reshape(g.shape)
    best = -xp.op("MaxPool", -ranks, **{**all_attrs, "T": ranks.dtype})
    return g.reshape(-1)[order[best]]


@FAMILY.op(
    "MaxPoolGrad",
    "orig_input: T, orig_output: T, grad: T -> output: T",
    attrs={
        **_MAX_WINDOW,
        "data_format": attrs.string("NHWC", ("NHWC", "NCHW")),
        "T": attrs.dtype(dtypes.REALS, dtypes.FLOAT32),
    },
    shape=_max_pool_grad_shape,
    grad={"grad": _at_maxima},
)
@_with_max_window
def max_pool_grad(xp: Namespace, x: Array, orig_output: Array, grad: Array, **window: Any) -> Array:
    """The gradient of `MaxPool`: gives each element of `grad` to the first maximum of its window, in row-major order.
    Only the shape of `orig_output` matters."""
    if 0 in x.shape + grad.shape:
        return xp.zeros(x.shape, dtype=x.dtype)
    sweeps = _sweeps(x.shape, **window)
    # The axis that is pooled last decides ties first, so row-major order means pooling from the last axis backwards.
    passes = sorted(_passes(sweeps), reverse=True)
    return _by_images(xp, lambda dy, images: _route_to_maxima(xp, dy, images, passes), sweeps, grad, x)
