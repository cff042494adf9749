"""New tensors from a description of them. Workers make the elements, so nothing of their size is uploaded."""

from collections.abc import Callable
from typing import Any

import numpy as np

from teletensor import array_api as xp
from teletensor.client.arrays.arguments import Array, array_like, home_of, integer, integers, placed, shared_home
from teletensor.client.arrays.calls import operand
from teletensor.client.arrays.checks import required
from teletensor.client.arrays.elementwise import weak_or_array
from teletensor.client.ndarray.functions.conversion import device_of, native
from teletensor.client.ndarray.orders import copied, has_known_order, in_order, memory_axes, order_letter
from teletensor.client.ndarray.table import calling_back, implements
from teletensor.client.tensor.open_sessions import evaluator_for
from teletensor.client.tensor.operand import Operand
from teletensor.common.errors import InvalidArgumentError
from teletensor.common.specs import Shape


@implements(np.full, creates=True)
def full(shape: Any, fill_value: Any, dtype: Any = None, order: Any = "C", *, device: Any = None) -> Array:
    sizes = integers(shape, "shape")
    axes = _reversed_axes(sizes) if order_letter(order, allowed="CF") == "F" else None
    return _filled(sizes, fill_value, native(dtype), axes, device_of(device))


@implements(np.zeros, np.empty, creates=True)
def zeros(shape: Any, dtype: Any = None, order: Any = "C", *, device: Any = None) -> Array:
    return full(shape, 0.0, dtype, order, device=device)


@implements(np.ones, creates=True)
def ones(shape: Any, dtype: Any = None, order: Any = "C", *, device: Any = None) -> Array:
    return full(shape, 1.0, dtype, order, device=device)


@implements(np.full_like, creates=True)
def full_like(
    a: Array,
    fill_value: Any,
    dtype: Any = None,
    order: Any = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: Any = None,
) -> Array:
    a, order, device = array_like(a), order_letter(order, "K"), device_of(device)
    dtype = a.dtype if dtype is None else native(dtype)
    if shape is None and isinstance(a, Operand) and order != "F" and (a.known_shape is None or home_of(a) is None):
        return xp.full_like(a, fill_value, dtype=dtype, device=device)  # The worker will know the shape.
    sizes = a.shape if shape is None else integers(shape, "shape")
    home = home_of(a)
    device = evaluator_for(home).placer.requested(device) if home and device else device or home
    if order != "K" or len(sizes) != a.ndim:
        is_fortran = order == "F" or (order == "A" and memory_axes(a, "A") is not None)
        axes = _reversed_axes(sizes) if is_fortran else None
    else:
        axes = memory_axes(a, "K")
    return _filled(sizes, fill_value, dtype, axes, device, order in "CF" or has_known_order(a))


@implements(np.zeros_like, np.empty_like, creates=True)
def zeros_like(
    a: Array, dtype: Any = None, order: Any = "K", subok: bool = True, shape: Any = None, *, device: Any = None
) -> Array:
    return full_like(a, 0, dtype, order, subok, shape, device=device)


@implements(np.ones_like, creates=True)
def ones_like(
    a: Array, dtype: Any = None, order: Any = "K", subok: bool = True, shape: Any = None, *, device: Any = None
) -> Array:
    return full_like(a, 1, dtype, order, subok, shape, device=device)


@implements(np.arange, creates=True)
def arange(start: Any = None, stop: Any = None, step: Any = None, dtype: Any = None, *, device: Any = None) -> Array:
    bounds = 0 if start is None and stop is not None else start, stop, 1 if step is None else step
    return xp.arange(*bounds, dtype=native(dtype), device=device_of(device) or shared_home(*bounds))


@implements(np.linspace, creates=True)
def linspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
    *,
    device: Any = None,
) -> Any:
    start, stop, num = weak_or_array(start), weak_or_array(stop), integer(num, "num")
    values = xp.linspace(start, stop, num, dtype=native(dtype), device=device_of(device), endpoint=endpoint)
    values = xp.moveaxis(values, 0, axis) if axis else values
    if not retstep:
        return values
    working, intervals = xp.result_type(start, stop, 1.0), num - bool(endpoint)
    span = array_like(stop).astype(working) - array_like(start).astype(working)
    return values, span / intervals if intervals > 0 else np.nan


@implements(np.logspace, creates=True)
def logspace(
    start: Any, stop: Any, num: int = 50, endpoint: bool = True, base: Any = 10.0, dtype: Any = None, axis: int = 0
) -> Array:
    start, stop, base = map(weak_or_array, (start, stop, base))
    if np.ndim(base):
        rank = max(map(np.ndim, (start, stop, base)))
        start, stop, base = (x[(None,) * (rank - x.ndim) + (...,)] for x in map(array_like, (start, stop, base)))
        base = np.expand_dims(base, axis)
    powers = base ** linspace(start, stop, num, endpoint, axis=axis, device=shared_home(start, stop, base))
    return powers if dtype is None else powers.astype(native(dtype), copy=False)


@implements(np.geomspace, creates=True)
def geomspace(start: Any, stop: Any, num: int = 50, endpoint: bool = True, dtype: Any = None, axis: int = 0) -> Array:
    start, stop = array_like(start), array_like(stop)
    working = xp.result_type(start, stop, 1.0, float if dtype is None else native(dtype))
    start, stop = (
        required(x, x != 0, "A geometric sequence cannot include zero.").astype(working) for x in (start, stop)
    )
    # The sequence is turned so that it starts at a positive number, and turned back at the end.
    direction = np.sign(start)
    first, last = start / direction, stop / direction
    values = logspace(np.log10(first), np.log10(last), num, endpoint, dtype=working)
    if num:  # The logarithms have rounded the ends.
        values[0] = first
    if num > 1 and endpoint:
        values[-1] = last
    return xp.moveaxis(values * direction, 0, axis).astype(working if dtype is None else dtype, copy=False)


@implements(np.eye, creates=True)
def eye(N: int, M: int | None = None, k: int = 0, dtype: Any = float, order: Any = "C", *, device: Any = None) -> Array:
    is_fortran, k = order_letter(order, allowed="CF") == "F", integer(k, "k")
    return in_order(
        lambda shape: xp.eye(*shape, k=-k if is_fortran else k, dtype=native(dtype), device=device_of(device)),
        integers((N, N if M is None else M), "shape"),
        (1, 0) if is_fortran else None,
    )


@implements(np.identity, creates=True)
def identity(n: int, dtype: Any = None) -> Array:
    return eye(n, dtype=dtype)


@implements(np.tri, creates=True)
def tri(N: int, M: int | None = None, k: int = 0, dtype: Any = float) -> Array:
    rows, columns = xp.arange(N), xp.arange(N if M is None else M)
    return (rows[:, None] + k >= columns).astype(float if dtype is None else native(dtype), copy=False)


@implements(np.indices, creates=True)
def indices(dimensions: Any, dtype: Any = int, sparse: bool = False) -> Any:
    shape, dtype = integers(dimensions, "dimensions"), native(dtype)
    if min(shape, default=0) < 0:
        raise InvalidArgumentError(f"The sizes {shape} must not be negative.")
    lines = meshgrid(*(xp.arange(size, dtype=dtype) for size in shape), copy=False, sparse=sparse, indexing="ij")
    return lines if sparse else xp.stack(lines) if lines else zeros(0, dtype)


@implements(np.fromfunction, creates=True)
def fromfunction(function: Callable[..., Any], shape: Any, *, dtype: Any = float, **kwargs: Any) -> Any:
    grids = indices(shape, dtype)
    with calling_back():
        return function(*grids, **kwargs)


@implements(np.meshgrid, creates=True)
def meshgrid(*xi: Array, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> tuple[Array, ...]:
    if indexing not in ("xy", "ij"):
        raise InvalidArgumentError(f"`indexing` is 'xy' or 'ij', not {indexing!r}.")
    axes = list(range(len(xi)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    with placed(shared_home(*xi)):
        lines = tuple(
            operand(x).reshape([-1 if other == axis else 1 for other in range(len(xi))])
            for x, axis in zip(xi, axes, strict=True)
        )
    grids = lines if sparse else xp.broadcast_arrays(*lines)
    return tuple(copied(grid, "C") for grid in grids) if copy else grids


def _reversed_axes(shape: Shape) -> Shape | None:
    return tuple(range(len(shape)))[::-1] if len(shape) > 1 else None


def _filled(shape: Shape, value: Any, dtype: Any, axes: Shape | None, device: Any, is_known: bool = True) -> Array:
    def make(stored: Shape) -> Array:
        if axes is None or not np.ndim(fill := weak_or_array(value)):
            return xp.full(stored, value, dtype=dtype, device=device)
        return xp.full(shape, fill, dtype=dtype, device=device).transpose(axes).copy()

    return in_order(make, shape, axes, is_known)
