"""Ops that create a tensor from a shape, a range or indices."""

import math

import numpy as np

from teletensor.common import dtypes
from teletensor.common.dtypes import HostArray
from teletensor.common.errors import InvalidArgumentError
from teletensor.common.ops import attrs, elementwise, rules
from teletensor.common.ops.gradients import ZERO
from teletensor.common.ops.registry import Array, Family, Namespace, Operand
from teletensor.common.specs import Shape

FAMILY = Family("Creation")
UNARY = elementwise.unary(FAMILY)

UNARY.add(
    "ZerosLike",
    dtypes.ALL,
    "zeros_like",
    "Gives zeros of the input's shape and dtype.",
    grad=ZERO,
    stays_whole=lambda _: True,
)
UNARY.add("OnesLike", dtypes.ALL, "ones_like", "Gives ones of the input's shape and dtype.", grad=ZERO)


def _require_single(name: str, operand: Operand | HostArray) -> None:
    """TensorFlow accepts a vector of one element as a scalar in these ops, and old graphs rely on it."""
    if operand.shape not in ((), (1,)):
        raise InvalidArgumentError(f"{name} must be a scalar, but has shape {operand.shape}")


def _fill_shape(dims: HostArray, value: Operand) -> Shape:
    _require_single("value", value)
    return rules.shape_vector("dims", dims if dims.ndim else dims[None])


@FAMILY.op(
    "Fill",
    "const dims: index_type, value: T -> output: T",
    attrs={"T": attrs.dtype(), "index_type": attrs.index_dtype()},
    shape=_fill_shape,
    grad={"value": lambda xp, g: g},
    is_lean=True,
)
def _fill(xp: Namespace, dims: HostArray, value: Array) -> Array:
    """Gives a tensor of shape `dims` whose every element is the scalar `value`."""
    return xp.full(tuple(dims.ravel().tolist()), xp.reshape(value, ()) if value.ndim else value, dtype=value.dtype)


def _range_length(start: HostArray, limit: HostArray, delta: HostArray) -> float:
    """The number of steps, which is not finite if a float range has no end."""
    if start.dtype.kind in "iu":
        return -((int(start.item()) - int(limit.item())) // int(delta.item()))
    # The quotient is rounded in the range's own dtype: in a wider one, float32's 0.3 / 0.1 would be more than 3.
    with np.errstate(all="ignore"):
        return float(np.ceil((limit - start) / delta).item())


def _range_shape(start: HostArray, limit: HostArray, delta: HostArray) -> Shape:
    for name, value in (("start", start), ("limit", limit), ("delta", delta)):
        _require_single(name, value)
    first, last, step = start.item(), limit.item(), delta.item()
    rules.require(step != 0, "delta must not be zero")
    if not (first <= last if step > 0 else first >= last):
        raise InvalidArgumentError(f"steps of {step} do not lead from {first} to {last}")
    length = _range_length(start, limit, delta)
    if not math.isfinite(length):
        raise InvalidArgumentError(f"the steps of {step} from {first} to {last} are too many to count")
    return (int(length),)


_RANGE_DTYPES = tuple(dtype for dtype in dtypes.REALS if dtype != dtypes.UINT8)


@FAMILY.op(
    "Range",
    "const start: Tidx, const limit: Tidx, const delta: Tidx -> output: Tidx",
    attrs={"Tidx": attrs.dtype(_RANGE_DTYPES, dtypes.INT32)},
    shape=_range_shape,
    grad={"start": lambda xp, g: g, "delta": lambda xp, g: g * xp.arange(g.size)},
    is_lean=True,
)
def _range(xp: Namespace, start: HostArray, limit: HostArray, delta: HostArray) -> Array:
    """Counts from `start` in steps of `delta`, stopping short of `limit`. The steps must lead towards `limit`."""
    dtype = dtypes.FLOAT32 if start.dtype in dtypes.HALVES else start.dtype
    # Step numbers and products may wrap round in a narrow integer, but the sums fit, and so come out right.
    values = xp.arange(int(_range_length(start, limit, delta)), dtype=dtype)
    first, step = start.item(), delta.item()
    if (first, step) != (0, 1):
        values *= step
        values += first
    return xp.astype(values, start.dtype, copy=False)


def _one_hot_shape(indices: Operand, depth: HostArray, on_value: Operand, off_value: Operand, *, axis: int) -> Shape:
    rules.require_rank("on_value", on_value, 0)
    rules.require_rank("off_value", off_value, 0)
    size = rules.int_scalar("depth", depth)
    rules.require(size >= 0, f"depth must not be negative, but is {size}")
    rules.require(-1 <= axis <= indices.ndim, f"axis {axis} is not in [-1, {indices.ndim}]")
    axis %= indices.ndim + 1
    return (*indices.shape[:axis], size, *indices.shape[axis:])


def _is_hot(xp: Namespace, indices: Array, depth: HostArray, axis: int) -> Array:
    return xp.op("OneHot", indices, depth, np.True_, np.False_, axis=axis)


@FAMILY.op(
    "OneHot",
    "indices: TI, const depth: int32, on_value: T, off_value: T -> output: T",
    attrs={
        "axis": attrs.integer(-1),
        "T": attrs.dtype(),
        "TI": attrs.dtype((dtypes.UINT8, dtypes.INT8, *dtypes.INDICES), dtypes.INT64),
    },
    shape=_one_hot_shape,
    grad={
        "on_value": lambda xp, g, indices, depth, axis: xp.where(_is_hot(xp, indices, depth, axis), g, 0),
        "off_value": lambda xp, g, indices, depth, axis: xp.where(_is_hot(xp, indices, depth, axis), 0, g),
    },
)
def _one_hot(xp: Namespace, indices: Array, depth: HostArray, on_value: Array, off_value: Array, *, axis: int) -> Array:
    """Adds an axis of size `depth` at `axis` (-1: last), holding `on_value` at each index and `off_value` elsewhere.
    An index outside `[0, depth)` gives `off_value` throughout."""
    axis %= indices.ndim + 1
    before, size, after = indices.shape[:axis], depth.item(), indices.shape[axis:]
    classes = xp.reshape(xp.astype(indices, xp.int64, copy=False), (math.prod(before), math.prod(after)))
    rows, columns = classes.shape
    output = xp.full(rows * size * columns, off_value, dtype=off_value.dtype)
    if output.size:
        positions = xp.arange(0, rows * size, size)[:, None] + classes
        if columns > 1:
            positions = positions * columns + xp.arange(columns)
        output[positions if xp.all_in_range(classes, size) else positions[(classes >= 0) & (classes < size)]] = on_value
    return xp.reshape(output, (*before, size, *after))
