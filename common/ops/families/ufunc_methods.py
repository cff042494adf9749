"""The methods of NumPy's binary ufuncs, for the functions that have no op of their own such as `Sum` or `Cumsum`."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from teletensor.common.dtypes import DType, HostArray
from teletensor.common.errors import InvalidTypeError, OutOfRangeError
from teletensor.common.ops import attrs, rules
from teletensor.common.ops.attrs import Attrs
from teletensor.common.ops.derivatives import nonzero
from teletensor.common.ops.families.numpy_like import BINARY_FUNCTIONS
from teletensor.common.ops.gradients import Partials, Unknown
from teletensor.common.ops.registry import Array, Family, Namespace, Operand, Origin
from teletensor.common.specs import Shape

FAMILY = Family("Methods of NumPy's ufuncs", origin=Origin.TELETENSOR)

_ATTRS = {"function": attrs.string(allowed=BINARY_FUNCTIONS), "T": attrs.dtype()}
_ALONG_AXIS = {**_ATTRS, "axis": attrs.integer(0)}
_EXTREMES = ("maximum", "minimum", "fmax", "fmin")

# The derivative of a result `y` with respect to one of the terms `x` that it combines.
_SLOPES: dict[str, Callable[[Namespace, Array, Array], Array]] = {
    "hypot": lambda xp, x, y: x / nonzero(y),
    "logaddexp": lambda xp, x, y: xp.exp(x - y),
    "logaddexp2": lambda xp, x, y: 2 ** (x - y),
}


def _gradient(method: str, inputs: str, known: Mapping[str, Partials]) -> Callable[[Attrs], Partials]:
    def partials(given: Attrs) -> Partials:
        missing = Unknown(f"{given['function']}.{method} has no gradient")
        return known.get(given["function"]) or dict.fromkeys(inputs.split(), missing)

    return partials


def _require_closed(function: str, dtype: DType) -> None:
    """A result is the next step's operand, so it must have the operands' dtype."""
    try:
        is_closed = set(getattr(np, function).resolve_dtypes((dtype, dtype, None))) == {dtype}
    except TypeError:
        is_closed = False
    if not is_closed:
        raise InvalidTypeError(f"{function} does not map two {dtype} values to a third")


def _reduce_shape(
    x: Operand, axes: HostArray, where: Operand, initial: list[Operand], *, function: str, keep_dims: bool
) -> Shape:
    _require_closed(function, x.dtype)
    rules.require(rules.broadcast(x, where) == x.shape, f"a mask of shape {where.shape} exceeds shape {x.shape}")
    rules.require([it.shape for it in initial] in ([], [()]), "there is at most one initial value, a scalar")
    return rules.reduced("axes", x.shape, rules.int_vector("axes", axes), keep_dims)


def _reduce_by_x(
    xp: Namespace, g: Array, x: Array, axes: HostArray, where: Array, y: Array, function: str, keep_dims: bool
) -> Array:
    g, y = (it if keep_dims else xp.expand_dims(it, axis=tuple(axes.tolist())) for it in (g, y))
    return xp.where(where, g * _SLOPES[function](xp, x, y), 0)


def _reduce_by_initial(xp: Namespace, g: Array, initial: list[Array], y: Array, function: str) -> list[Array]:
    return [g * _SLOPES[function](xp, start, y) for start in initial]


@FAMILY.op(
    "ArrayUfuncReduce",
    "x: T, const axes: Tidx, where: bool, initial: N * T -> y: T",
    attrs={**_ATTRS, "keep_dims": attrs.flag(False), "Tidx": attrs.index_dtype(), "N": attrs.integer(minimum=0)},
    shape=_reduce_shape,
    grad=_gradient("reduce", "x initial", {it: {"x": _reduce_by_x, "initial": _reduce_by_initial} for it in _SLOPES}),
)
def reduce(
    xp: Namespace, x: Array, axes: HostArray, where: Array, initial: list[Array], *, function: str, keep_dims: bool
) -> Array:
    """NumPy's `function.reduce` over the elements for which `where` is true, with or without an `initial` value."""
    options: dict[str, Any] = {"initial": initial[0]} if initial else {}
    if where.ndim or not where:
        options["where"] = where
    return xp.ufunc_method(function, "reduce", x, axis=tuple(axes.tolist()), keepdims=keep_dims, **options)


def _accumulate_shape(x: Operand, *, function: str, axis: int) -> Shape:
    _require_closed(function, x.dtype)
    rules.axis_index(axis, x.ndim)
    return x.shape


def _running_extreme_gradient(xp: Namespace, g: Array, x: Array, y: Array, axis: int) -> Array:
    """Each result is a copy of the latest element that set or equalled the record."""
    g, x, y = (xp.moveaxis(it, axis, -1) for it in (g, x, y))
    serials = xp.arange(x.size).reshape(x.shape)
    sources = xp.op("ArrayUfuncAccumulate", xp.where(x == y, serials, -1), function="maximum", axis=-1)
    return xp.moveaxis(xp.op("UnsortedSegmentSum", g, sources, x.size).reshape(x.shape), -1, axis)


def _running_log_sum_gradient(xp: Namespace, g: Array, x: Array, y: Array, axis: int) -> Array:
    """Sums `g * exp(x - y)` over the later results, in logarithms so as not to overflow. Those need positive terms."""

    def later_sums(terms: Array) -> Array:
        logarithms = xp.flip(xp.log(terms) - y, axis=axis)
        sums = xp.op("ArrayUfuncAccumulate", logarithms, function="logaddexp", axis=axis)
        return xp.exp(x + xp.flip(sums, axis=axis))

    shift = xp.op("StopGradient", 2 * xp.abs(g) + xp.finfo(g.dtype).tiny)
    return later_sums(g + shift) - later_sums(shift)


@FAMILY.op(
    "ArrayUfuncAccumulate",
    "x: T -> y: T",
    attrs=_ALONG_AXIS,
    shape=_accumulate_shape,
    grad=_gradient(
        "accumulate",
        "x",
        {"logaddexp": {"x": _running_log_sum_gradient}} | {it: {"x": _running_extreme_gradient} for it in _EXTREMES},
    ),
    is_lean=True,
)
def accumulate(xp: Namespace, x: Array, *, function: str, axis: int) -> Array:
    """NumPy's `function.accumulate`: the running results along an axis."""
    return xp.ufunc_method(function, "accumulate", x, axis=axis) if x.size else x


def _by_terms(xp: Namespace, function: str, g: Array, terms: Array, groups: Array, y: Array) -> Array:
    """The gradient of rows of terms, each of which went into the row of `y` that `groups` names."""
    if function == "add":
        return g[groups]
    if function in _SLOPES:
        return g[groups] * _SLOPES[function](xp, terms, y[groups])
    is_extreme = (terms == y[groups]).astype(g.dtype)  # Tied terms share the gradient evenly.
    return is_extreme * (g / nonzero(xp.op("UnsortedSegmentSum", is_extreme, groups, y.shape[0])))[groups]


_OF_GROUPS = ("add", *_EXTREMES, *_SLOPES)


def _reduceat_shape(x: Operand, starts: Operand, *, function: str, axis: int) -> Shape:
    _require_closed(function, x.dtype)
    rules.require_rank("starts", starts, 1)
    return rules.resized(x.shape, rules.axis_index(axis, x.ndim), starts.size)


def _reduceat_gradient(xp: Namespace, g: Array, x: Array, starts: Array, y: Array, function: str, axis: int) -> Array:
    """Stretches may overlap, so the terms of each are listed separately."""
    g, x, y = (xp.moveaxis(it, axis, 0) for it in (g, x, y))
    lengths = xp.maximum(xp.diff(starts, append=x.shape[0]), 1)
    groups = xp.repeat(xp.arange(starts.shape[0]), lengths)
    serials = xp.cumulative_sum(xp.ones_like(groups), axis=0) - 1
    positions = serials + (starts + lengths - xp.cumulative_sum(lengths))[groups]
    by_terms = _by_terms(xp, function, g, x[positions], groups, y)
    return xp.moveaxis(xp.op("UnsortedSegmentSum", by_terms, positions, x.shape[0]), 0, axis)


def _require_within(xp: Namespace, positions: Array, size: int) -> None:
    if not xp.all_in_range(positions, size):
        raise OutOfRangeError(f"an index is negative, or out of bounds for an axis of size {size}")


@FAMILY.op(
    "ArrayUfuncReduceAt",
    "x: T, starts: int64 -> y: T",
    attrs=_ALONG_AXIS,
    shape=_reduceat_shape,
    grad=_gradient("reduceat", "x", {it: {"x": _reduceat_gradient} for it in _OF_GROUPS}),
)
def reduceat(xp: Namespace, x: Array, starts: Array, *, function: str, axis: int) -> Array:
    """NumPy's `function.reduceat`: a reduction from each start to the next. If that is not ahead, the one element."""
    _require_within(xp, starts, x.shape[axis])
    if not (x.size and starts.size):
        return xp.zeros(rules.resized(x.shape, axis % x.ndim, starts.size), dtype=x.dtype)
    return xp.ufunc_method(function, "reduceat", x, starts, axis=axis)


def _at_shape(x: Operand, positions: Operand, values: Operand, *, function: str) -> Shape:
    _require_closed(function, x.dtype)
    rules.require_rank("x", x, 1)
    rules.require_rank("positions", positions, 1)
    rules.same(positions, values)
    return x.shape


def _at_gradient(
    xp: Namespace, g: Array, x: Array, positions: Array, values: Array, y: Array, function: str
) -> tuple[Array, Array]:
    size = x.shape[0]
    both = _by_terms(xp, function, g, xp.concat([x, values]), xp.concat([xp.arange(size), positions]), y)
    return both[:size], both[size:]


_AT: Partials = {
    "x": lambda xp, g, x, positions, values, y, function: _at_gradient(xp, g, x, positions, values, y, function)[0],
    "values": lambda xp, g, x, positions, values, y, function: _at_gradient(xp, g, x, positions, values, y, function)[
        1
    ],
}


@FAMILY.op(
    "ArrayUfuncAt",
    "x: T, positions: int64, values: T -> y: T",
    attrs=_ATTRS,
    shape=_at_shape,
    grad=_gradient("at", "x values", dict.fromkeys(_OF_GROUPS, _AT)),
)
def at(xp: Namespace, x: Array, positions: Array, values: Array, *, function: str) -> Array:
    """A vector after NumPy's `function.at(x, positions, values)`, which applies every value where positions repeat."""
    _require_within(xp, positions, x.size)
    return xp.ufunc_method(function, "at", x, positions, values)
