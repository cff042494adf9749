"""Tensors from a description of them. Workers make the elements, so nothing of their size is uploaded."""

import math
from typing import Any

import numpy as np

from teletensor.client.arrays.arguments import Array, Ints, array_like, home_of, integer, integers, placed
from teletensor.client.arrays.calls import call, holds_operands, operand
from teletensor.client.arrays.conversion import asarray
from teletensor.client.arrays.data_types import result_type
from teletensor.client.arrays.elementwise import floor, where
from teletensor.client.dispatch.placer import DeviceLike
from teletensor.client.tensor.open_sessions import evaluator_for
from teletensor.client.tensor.operand import Operand
from teletensor.client.tensor.values import WEAK_TYPES, on_host
from teletensor.common import dtypes
from teletensor.common.dtypes import DType, as_dtype
from teletensor.common.errors import InvalidArgumentError


def full(shape: Ints, fill_value: Any, *, dtype: Any = None, device: DeviceLike | None = None) -> Array:
    return _filled(integers(shape, "shape"), fill_value, None if dtype is None else as_dtype(dtype), device)


def zeros(shape: Ints, *, dtype: Any = None, device: DeviceLike | None = None) -> Array:
    return full(shape, 0.0, dtype=dtype, device=device)


def ones(shape: Ints, *, dtype: Any = None, device: DeviceLike | None = None) -> Array:
    return full(shape, 1.0, dtype=dtype, device=device)


def empty(shape: Ints, *, dtype: Any = None, device: DeviceLike | None = None) -> Array:
    """Zeros, which cost a worker no more, and show nothing of what its memory held before."""
    return zeros(shape, dtype=dtype, device=device)


def full_like(x: Array, /, fill_value: Any, *, dtype: Any = None, device: DeviceLike | None = None) -> Array:
    x = array_like(x)
    home = home_of(x)
    is_left_to_worker = isinstance(x, Operand) and (home is None or x.known_shape is None)
    shape = call("Shape", x, out_type=dtypes.INT64) if is_left_to_worker else x.shape
    if home is not None and isinstance(device, str):
        device = evaluator_for(home).placer.requested(device)  # A name means a device of the same session.
    return _filled(shape, fill_value, as_dtype(x.dtype if dtype is None else dtype), device or home)


def zeros_like(x: Array, /, *, dtype: Any = None, device: DeviceLike | None = None) -> Array:
    return full_like(x, 0, dtype=dtype, device=device)


def ones_like(x: Array, /, *, dtype: Any = None, device: DeviceLike | None = None) -> Array:
    return full_like(x, 1, dtype=dtype, device=device)


def empty_like(x: Array, /, *, dtype: Any = None, device: DeviceLike | None = None) -> Array:
    return zeros_like(x, dtype=dtype, device=device)


def arange(
    start: Any, /, stop: Any = None, step: Any = 1, *, dtype: Any = None, device: DeviceLike | None = None
) -> Array:
    """Bounds that are tensors are read, since they decide the shape."""
    bounds = (0, start, step) if stop is None else (start, stop, step)
    start, stop, step = (bound if type(bound) in WEAK_TYPES else array_like(bound).item() for bound in bounds)
    dtype = result_type(dtypes.INT64, start, stop, step) if dtype is None else as_dtype(dtype)
    count = _count_steps(start, stop, step)
    if dtype is dtypes.INT64 and all(type(bound) is int and abs(bound) < 2**63 for bound in (start, stop, step)):
        return call("Range", np.int64(start), np.int64(stop if count else start), np.int64(step), device=device)
    # NumPy's recipe: the first two elements are rounded to the dtype, and their difference is the step.
    working = dtypes.FLOAT32 if dtype in dtypes.HALVES else dtypes.INT8 if dtype == dtypes.BOOL else dtype
    head = on_host([start, start + step][:count], dtype).astype(working)
    with placed(device), np.errstate(all="ignore"):
        values = arange(count).astype(working, copy=False)
        if count > 1 and head[1] - head[0] != 1:
            values = values * (head[1] - head[0])
        if count > 0 and head[0] != 0:
            values = values + head[0]
        return values.astype(dtype, copy=False)


def linspace(
    start: Any, stop: Any, /, num: int, *, dtype: Any = None, device: DeviceLike | None = None, endpoint: bool = True
) -> Array:
    num = integer(num, "num")
    if num < 0:
        raise InvalidArgumentError(f"`num` must not be negative, but is {num}.")
    start, stop = (bound if type(bound) in WEAK_TYPES else array_like(bound) for bound in (start, stop))
    working = result_type(start, stop, float(num))
    dtype = working if dtype is None else as_dtype(dtype)
    with placed(device or home_of(start) or home_of(stop)), np.errstate(all="ignore"):
        start, stop = (b.astype(working) if isinstance(b, Operand) else on_host(b, working) for b in (start, stop))
        span, intervals = stop - start, max(num - bool(endpoint), 1)
        positions = arange(num).reshape(-1, *[1] * span.ndim)
        counts, step = positions.astype(working), span / intervals
        underflows = not isinstance(step, Operand) and (step == 0).any()
        values = (counts / intervals * span if underflows else counts * step) + start
        if endpoint and num > 1:
            values = where(positions == num - 1, stop, values)
        return (floor(values) if dtype in dtypes.INTEGERS else values).astype(dtype, copy=False)


def eye(
    n_rows: int, n_cols: int | None = None, /, *, k: int = 0, dtype: Any = None, device: DeviceLike | None = None
) -> Array:
    rows, columns = integers((n_rows, n_rows if n_cols is None else n_cols), "shape")
    if rows < 0 or not 0 <= columns < 2**31:
        raise InvalidArgumentError(f"eye cannot make a matrix of shape {(rows, columns)}.")
    k = _within_reach(integer(k, "k"), rows, columns)
    dtype = as_dtype(dtypes.FLOAT64 if dtype is None else dtype)
    positions = arange(k, k + rows, device=device)
    return call("OneHot", positions, np.int32(columns), dtype.type(1), dtype.type(0), device=device)


def tril(x: Array, /, *, k: int = 0) -> Array:
    x = operand(x)
    return where(_on_or_below(x, integer(k, "k")), x, np.zeros((), x.dtype))


def triu(x: Array, /, *, k: int = 0) -> Array:
    x = operand(x)
    return where(_on_or_below(x, integer(k, "k") - 1), np.zeros((), x.dtype), x)


def meshgrid(*arrays: Array, indexing: str = "xy") -> tuple[Array, ...]:
    if indexing not in ("xy", "ij"):
        raise InvalidArgumentError(f"`indexing` is 'xy' or 'ij', not {indexing!r}.")
    axes = list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    lines = [
        operand(x).reshape([-1 if other == axis else 1 for other in range(len(axes))])
        for x, axis in zip(arrays, axes, strict=True)
    ]
    shape = np.broadcast_shapes(*(line.shape for line in lines))
    return tuple(call("BroadcastTo", line, shape) for line in lines)


def _filled(shape: Any, value: Any, dtype: DType | None, device: DeviceLike | None) -> Array:
    is_remote = isinstance(value, Operand) or holds_operands(value)
    value = asarray(value, dtype=dtype, device=device) if is_remote else on_host(value, dtype)
    if isinstance(value, Operand) or value.ndim:
        return call("BroadcastTo", value, shape, device=device)
    return call("Fill", shape, value, device=device)


def _count_steps(start: Any, stop: Any, step: Any) -> int:
    if step == 0:
        raise InvalidArgumentError("`step` must not be zero.")
    is_exact = all(isinstance(bound, int) for bound in (start, stop, step))
    steps = -((start - stop) // step) if is_exact else (stop - start) / step
    if isinstance(steps, complex) or not -math.inf < steps < 2**63:
        raise InvalidArgumentError(f"The steps of {step} from {start} to {stop} cannot be counted.")
    is_ahead = stop != start and (stop > start) == (step > 0)
    return max(math.ceil(steps), 1) if is_ahead else 0


def _on_or_below(x: Array, diagonal: int) -> Array:
    """A mask for the last two axes. As in NumPy, a vector stands for every row of a square matrix."""
    if not x.ndim:
        raise InvalidArgumentError("A scalar has no triangles.")
    rows, columns = x.shape[-2:] if x.ndim > 1 else x.shape * 2
    diagonal = _within_reach(diagonal, rows, columns)
    with placed(home_of(x)):
        return arange(diagonal, diagonal + rows)[:, None] >= arange(columns)


def _within_reach(diagonal: int, rows: int, columns: int) -> int:
    """All diagonals beyond a corner of the matrix are alike, and the nearest of them fits an int64."""
    return min(max(diagonal, -rows), columns)
