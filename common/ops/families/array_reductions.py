"""NumPy's reductions that TensorFlow lacks, or computes with other results."""

import math

from teletensor.common import dtypes
from teletensor.common.dtypes import DType, HostArray
from teletensor.common.errors import InvalidArgumentError
from teletensor.common.ops import attrs, batches, rules
from teletensor.common.ops.derivatives import conj, times
from teletensor.common.ops.families.reductions import extreme_gradient
from teletensor.common.ops.gradients import ZERO
from teletensor.common.ops.registry import Array, Family, Namespace, Operand, Origin
from teletensor.common.specs import Shape

FAMILY = Family("NumPy's semantics", origin=Origin.TELETENSOR, is_lean=True, batch_axes=batches.before_given_axes)

_SEARCHES = ("argmax", "argmin")
_EXTREMES = ("max", "min")
_OF_EXTREME = {"x": lambda xp, g, x, axes, y: extreme_gradient(xp, g, x, axes, y)}


def _reduce_shape(x: Operand, axes: HostArray, *, function: str, keep_dims: bool, Tout: DType) -> Shape:
    shape, given = x.shape, rules.int_vector("axes", axes)
    result = rules.reduced("axes", shape, given, keep_dims)
    dtype = x.dtype if function in _EXTREMES else dtypes.INT64
    if Tout != dtype:
        raise InvalidArgumentError(f"{function} gives {dtype}, not {Tout}")
    if function in _SEARCHES and len(given) not in (1, len(shape)):
        raise InvalidArgumentError(f"{function} takes one axis or all, not {len(given)} of {len(shape)}")
    if 0 in shape and function != "count_nonzero":
        rules.require(all(shape[axis] for axis in given), f"an empty axis has no {function}: {shape}")
    return result


@FAMILY.op(
    "ArrayReduce",
    "x: T, const axes: Tidx -> y: Tout",
    attrs={
        "function": attrs.string(allowed=(*_SEARCHES, *_EXTREMES, "count_nonzero")),
        "keep_dims": attrs.flag(False),
        "T": attrs.dtype(),
        "Tidx": attrs.index_dtype(),
        "Tout": attrs.dtype(default=dtypes.INT64),
    },
    shape=_reduce_shape,
    grad=lambda given: _OF_EXTREME if given["function"] in _EXTREMES else ZERO,
    reduces=lambda bound: bound["function"] if bound["function"] in _EXTREMES else None,
)
def array_reduce(xp: Namespace, x: Array, axes: HostArray, *, function: str, keep_dims: bool, Tout: DType) -> Array:
    """The array API standard's reduction `function`, with NumPy's result: NaN is both the largest and the smallest
    element, and complex numbers are ordered by their real parts first. Over all axes, the index is a flat one."""
    axis = None if axes.size == x.ndim else axes.item() if axes.size == 1 else tuple(axes.tolist())
    if x.dtype == dtypes.BFLOAT16:
        x = xp.astype(x, dtypes.FLOAT32)
    return xp.asarray(getattr(xp, function)(x, axis=axis, keepdims=keep_dims), dtype=Tout)


def _variance_shape(x: Operand, axes: HostArray, correction: Operand, *, keep_dims: bool, Tout: DType) -> Shape:
    rules.require_rank("correction", correction, 0)
    return rules.reduced("axes", x.shape, rules.int_vector("axes", axes), keep_dims)


def _variance_gradient(xp: Namespace, g: Array, x: Array, axes: HostArray, correction: Array, keep_dims: bool) -> Array:
    axis = tuple(axes.tolist())
    scale = (2 / (math.prod(x.shape[item] for item in axis) - correction)).astype(g.dtype)
    deviations = x - xp.mean(x, axis=axis, keepdims=True)
    # Equal values all deviate by the rounding error of their mean, which `std` would scale up to the order of 1.
    deviations = deviations - xp.mean(deviations, axis=axis, keepdims=True)
    return times(xp, times(xp, g if keep_dims else xp.expand_dims(g, axis=axis), scale), conj(deviations))


def _correction_gradient(
    xp: Namespace, g: Array, x_shape: Shape, axes: HostArray, correction: Array, y: Array
) -> Array:
    return g * y / (math.prod(x_shape[axis] for axis in axes.tolist()) - correction)


@FAMILY.op(
    "ArrayVariance",
    "x: T, const axes: Tidx, correction: float64 -> y: Tout",
    attrs={
        "keep_dims": attrs.flag(False),
        "T": attrs.dtype(dtypes.INEXACT),
        "Tidx": attrs.index_dtype(),
        "Tout": attrs.dtype(dtypes.FLOATS),
    },
    shape=_variance_shape,
    grad={"x": _variance_gradient, "correction": _correction_gradient},
    widen=True,
)
def array_variance(
    xp: Namespace, x: Array, axes: HostArray, correction: Array, *, keep_dims: bool, Tout: DType
) -> Array:
    """The sum of squared distances from the mean over the given axes, divided by their count minus `correction`."""
    axis = tuple(axes.tolist())
    count = math.prod([x.shape[item] for item in axis])
    deviations = x - xp.sum(x, axis=axis, keepdims=True) / count
    if x.dtype.kind == "c":
        deviations = xp.square(xp.real(deviations)) + xp.square(xp.imag(deviations))
    else:
        deviations *= deviations
    total = xp.sum(deviations, axis=axis, keepdims=keep_dims)
    return xp.asarray(total / max(count - float(correction), 0), dtype=Tout)
