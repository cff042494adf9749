"""NumPy's memory orders.

A storage is row-major, so a tensor in any other order is a transposed view of one. What was put, created or copied has
the order that it would have in NumPy. An op's result is always row-major, whereas NumPy's takes after the inputs. Where
that could change values, as in `ravel("K")`, there is a warning.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.lib.stride_tricks import as_strided

from teletensor.client.arrays.arguments import Array
from teletensor.client.support import callsite
from teletensor.client.tensor.eager import Remote
from teletensor.client.tensor.interpreter import is_tracing
from teletensor.client.tensor.rearrangements import Reshape
from teletensor.client.tensor.storage import Storage, View
from teletensor.client.tensor.views import PendingView
from teletensor.common.errors import InvalidArgumentError, InvalidTypeError
from teletensor.common.layout import Layout, row_major
from teletensor.common.specs import Shape

T = TypeVar("T")

_RAVEL = Reshape((-1,), ravels=True)


def order_letter(order: Any, default: str = "C", allowed: str = "CFAK") -> str:
    if order is None:
        return default
    if not isinstance(order, str):
        raise InvalidTypeError(f"`order` takes a string, not {order!r:.80}.")
    if order.upper() not in tuple(allowed):
        raise InvalidArgumentError(f"`order` is one of {', '.join(map(repr, allowed))}, not {order!r:.80}.")
    return order.upper()


def layout_of(x: Array) -> Layout:
    """For a NumPy array too. It waits for a shape that depends on data."""
    if isinstance(x, np.ndarray):
        return Layout(x.shape, tuple(stride // x.itemsize for stride in x.strides), 0)
    return x.resolved(settle=True).layout if isinstance(x, Remote) else row_major(x.shape)


def is_contiguous(x: Array, order: str) -> bool:
    return (layout_of(x) if order == "C" else layout_of(x).permuted(range(x.ndim)[::-1])).is_row_major


def has_known_order(x: Array) -> bool:
    """Whether NumPy would have the axes of `x` in the same order in memory."""
    if isinstance(x, np.ndarray):
        return True
    if x.known_shape is None:
        return False
    if not isinstance(x, Remote) or isinstance(x.region, PendingView):
        return _is_line(x.shape)
    return x.root.has_known_order or _is_line(x.shape) or _is_line(x.root.shape or ())


def with_known_order(x: T, is_known: bool = True) -> T:
    """Notes that a new tensor is laid out as it would be in NumPy."""
    if isinstance(x, Remote):
        x.root.has_known_order = is_known
    return x


def memory_axes(x: Array, order: str) -> Shape | None:
    """The axes of `x` from the slowest to the fastest, in the given order. None stands for row-major."""
    if order == "A":
        order = "F" if _is_strided(x) and is_contiguous(x, "F") and not is_contiguous(x, "C") else "C"
    if order == "F":
        return tuple(range(x.ndim))[::-1] if x.ndim > 1 else None
    if order == "C" or not _is_strided(x) or is_contiguous(x, "C"):
        return None
    strides = layout_of(x).strides
    return _unless_ascending(sorted(range(x.ndim), key=lambda axis: -abs(strides[axis])))


def in_order(make: Callable[[Shape], Array], shape: Shape, axes: Shape | None, is_known: bool = True) -> Array:
    """A new tensor with its axes in this order in memory. `make` gets the shape of the storage."""
    if axes is None:
        return with_known_order(make(shape), is_known)
    stored = with_known_order(make(tuple(shape[axis] for axis in axes)), is_known)
    return stored.transpose(sorted(range(len(axes)), key=axes.__getitem__))


def rebuilt(x: Array, order: str, convert: Callable[[Array], Array]) -> Array:
    """`convert(x)` in the given order, where `convert` makes a new tensor element by element."""
    if order == "C" or (order == "K" and type(getattr(x, "region", None)) is Storage):  # The usual cases, unrolled.
        return with_known_order(convert(x), order == "C" or x.region.has_known_order)
    is_known = order == "F" or has_known_order(x)
    if (axes := memory_axes(x, order)) is None:
        return with_known_order(convert(x), is_known)
    return in_order(lambda _: convert(x.transpose(axes)), x.shape, axes, is_known)


def copied(x: Array, order: str) -> Array:
    return rebuilt(x, order, lambda stored: stored.copy())


def is_in_order(x: Array, order: str) -> bool:
    """Whether a conversion to this order can return `x` as it is."""
    if order == "K" or (order != "F" and not (isinstance(x, Remote) and type(x.region) is not Storage)):
        return True
    if isinstance(x, Remote) and isinstance(x.region, PendingView) and is_tracing():
        return False  # A trace cannot wait for its layout.
    return any(is_contiguous(x, letter) for letter in ("CF" if order == "A" else order))


def index_order(x: Array, order: Any) -> str:
    """The order, "C" or "F", in which `reshape` reads the elements."""
    if (order := order_letter(order, allowed="CFA")) != "A":
        return str(order)
    warn_unless_known(x, "A")
    return "C" if memory_axes(x, "A") is None else "F"


def raveled(x: Array, order: Any) -> Array:
    if order != "C":
        x = _as_in_memory(x) if order_letter(order) == "K" else x.T if index_order(x, order) == "F" else x
    return x.rearranged(_RAVEL)


def _as_in_memory(x: Array) -> Array:
    warn_unless_known(x, "K")
    if not _is_strided(x) or is_contiguous(x, "C"):
        return x
    # NumPy's iterator has its own rule for broadcast axes. It looks at strides alone, so the elements need not exist.
    shape, strides, _ = layout_of(x)
    phantom = as_strided(np.empty(1, np.int8), [min(size, 2) for size in shape], strides)
    visited = np.nditer([phantom, None], order="K").operands[1].strides
    return x.transpose(sorted(range(x.ndim), key=lambda axis: -visited[axis]))


def warn_unless_known(x: Array, order: str) -> None:
    if isinstance(x, Remote) and not is_tracing():
        x.resolved(settle=True)
    if not has_known_order(x):
        message = (
            f"Order {order!r} takes the result of an op to be row-major. In NumPy it may not be, if it was computed "
            "from a transpose or picked by an index array. Pass order 'C' or 'F', or call copy() first."
        )
        callsite.warn(RuntimeWarning(message))


def _is_strided(x: Array) -> bool:
    """Whether `x` may be anything but row-major. It never waits."""
    return isinstance(x, np.ndarray) or (isinstance(x, Remote) and x.resolved() is x.region and type(x.region) is View)


def _is_line(shape: Shape) -> bool:
    return 0 in shape or sum(size > 1 for size in shape) < 2


def _unless_ascending(axes: list[int]) -> Shape | None:
    return None if axes == sorted(axes) else tuple(axes)
