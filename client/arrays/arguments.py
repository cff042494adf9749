"""Shapes and axes as users pass them, and what several sections of the namespace ask about an operand."""

import contextlib
import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

from teletensor.client.arrays.calls import call, holds_operands, stacked
from teletensor.client.dispatch.handles import Device
from teletensor.client.dispatch.placer import DeviceLike, Scope
from teletensor.client.tensor.open_sessions import evaluator_for
from teletensor.client.tensor.operand import Operand
from teletensor.client.tensor.rearrangements import integers as integers
from teletensor.client.tensor.values import host_array
from teletensor.common import dtypes
from teletensor.common.errors import InvalidArgumentError, InvalidTypeError
from teletensor.common.ops.rules import axis_index

# A tensor, a variable or a graph's output. As an argument, also a NumPy array or a Python number.
Array: TypeAlias = Any
Ints: TypeAlias = int | Sequence[int]
Axes: TypeAlias = Ints | None


def integer(value: Any, name: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise InvalidTypeError(f"`{name}` takes integers, not {value!r:.80}.") from None


def one_axis(axis: Any, rank: int) -> int:
    return axis_index(integer(axis, "axis"), rank)


def distinct_axes(axis: Ints, rank: int) -> tuple[int, ...]:
    axes = tuple([axis_index(item, rank) for item in integers(axis, "axis")])
    if len(set(axes)) < len(axes):
        raise InvalidArgumentError(f"{axis} names an axis twice.")
    return axes


def reduced_axes(x: Array, axis: Axes) -> Any:
    """A reduction's axes input. Where the rank is not known yet, the worker lists them."""
    if axis is not None:
        return integers(axis, "axis")
    if (shape := x.known_shape) is not None:
        return tuple(range(len(shape)))
    return call("Range", 0, call("Rank", x), 1)


def along(x: Array, axis: int, index: Any) -> Array:
    """`x`, indexed along one axis."""
    axis = integer(axis, "axis") if x.known_shape is None else one_axis(axis, x.ndim)
    return x[(*[slice(None)] * axis, index) if axis >= 0 else (..., index, *[slice(None)] * (-1 - axis))]


def flattened(x: Array) -> Array:
    """For an op's input: unlike a view, it never waits for the shape."""
    shape = x.known_shape
    return x if shape is not None and len(shape) == 1 else call("Reshape", x, (-1,))


def array_like(value: Any) -> Array:
    """An operand or a NumPy array. The array is not uploaded yet, so that the op can send it to its own device."""
    if isinstance(value, Operand):
        return value
    return stacked(value) if holds_operands(value) else host_array(value)


def truth(x: Array) -> Array:
    return x if x.dtype == dtypes.BOOL else x.astype(dtypes.BOOL)


def home_of(x: Array) -> DeviceLike | None:
    """Where to make a tensor that goes with `x`: where the scope says, and otherwise next to `x`."""
    device: Device | None = getattr(x, "device", None) if isinstance(x, Operand) else None
    return device and (evaluator_for(device).placer.requested(None) or device)


def placed(device: DeviceLike | None) -> contextlib.AbstractContextManager[Any]:
    """A scope that keeps all the ops of one function on `device`, whatever the enclosing scope says."""
    return contextlib.nullcontext() if device is None else Scope(evaluator_for(device).placer, device)


def shared_home(*values: Any) -> DeviceLike | None:
    """The home of the first tensor among the values."""
    return next(filter(None, map(home_of, values)), None)


def together(*values: Any) -> list[Array]:
    """The values as operands. Those on the client are uploaded to where the others are."""
    arrays = list(map(array_like, values))
    home = shared_home(*arrays)
    return [x if isinstance(x, Operand) else evaluator_for(home).put(x, home) for x in arrays]


def is_on_older_worker(x: Array) -> bool:
    """Whether `x` is on a worker of the first release or of TensorFlow, which lack the ops that came later."""
    home = home_of(x)
    return isinstance(home, Device) and not home.is_current
