"""`x[index] = value`, and the in-place operators."""

import math
from typing import Any

import numpy as np

from teletensor.client.tensor.indexing import items_of, select
from teletensor.client.tensor.interpreter import TRACE
from teletensor.client.tensor.operand import WEAK_TYPES, Operand
from teletensor.client.tensor.values import host_array
from teletensor.client.tensor.views import Viewable
from teletensor.common import dtypes
from teletensor.common.dtypes import DType
from teletensor.common.errors import InvalidArgumentError, InvalidTypeError
from teletensor.common.specs import Shape


def assign(x: Viewable, index: Any, value: Any) -> None:
    items, is_basic = items_of(index)
    x = x._traced()
    layout = x._settled_layout()
    if is_basic:
        view, indices, axis = x._view_at(layout.indexed(items)), [], 0
    else:
        for item in () if TRACE.get() else items:
            getattr(item, "shape", None)  # The write would wait for one that is unknown in any case.
        selection = select(x, items)
        view, indices, axis = selection.part._view_at(selection.part._layout()), selection.indices, selection.axis
    if not view.is_writable:
        raise InvalidArgumentError(
            "This view is read-only, as is any of a broadcast, a diagonal or a variable. Use copy()."
        )
    value = _source(value, x)
    if isinstance(value, Viewable) and value._root is view.base:
        if is_basic and value._view == view:
            return  # The last step of `x[i] += y`, whose view has been written through already.
        value = value.copy()
    shape, strides, offset = view.layout
    if _needs_worker(shape, axis, value, indices):
        value, indices = _checked(x, shape, axis, value, indices)
    view.base._overwrite(
        "ArrayWrite", (np.int64(offset), value, indices), {"shape": shape, "strides": strides, "axis": axis}
    )


def update(x: Viewable, ufunc: np.ufunc, other: Any) -> bool:
    """`x = ufunc(x, other)` in place, keeping dtype, shape and device. False if the operator does not take `other`."""
    x = x._traced()
    with x._evaluator.device(x._device):
        result = x._operate(ufunc, other, False)
        if result is NotImplemented:
            return False
        if not isinstance(result, Viewable):
            raise InvalidTypeError(f"{other!r:.80} belongs to a graph, so it cannot update a tensor.")
        # With a scalar the shape cannot change, so one that depends on data need not be waited for.
        may_grow = _shape_if_known(other) != ()
        is_checked_later = may_grow and TRACE.get() is not None and result._known_shape is None
        if is_checked_later and x._known_shape is None:  # The op fails if the result has grown.
            result, is_checked_later = _with_shape_of(x, result), False
        elif may_grow and not is_checked_later and result.shape != x.shape:
            raise InvalidArgumentError(f"A result of shape {result.shape} does not fit in place of {x.shape}.")
        if result.dtype != x.dtype:
            if not np.can_cast(result.dtype, x.dtype, "same_kind"):
                raise InvalidTypeError(f"A {result.dtype} result does not fit in place of {x.dtype}.")
            result = result.astype(x.dtype)
    if is_checked_later:
        assign(x, ..., result)
    else:
        replace(x, result)
    return True


def replace(x: Viewable, value: Viewable) -> None:
    """`x[...] = value`, for a value with the dtype, shape and device of `x`."""
    if x._view is None:
        x._rebind(value)
    else:
        assign(x, ..., value)


def _with_shape_of(x: Viewable, value: Viewable) -> Any:
    return x._evaluator._apply("BroadcastTo", value, x._evaluator._apply("Shape", x, out_type=dtypes.INT64))


def _source(value: Any, x: Viewable) -> Any:
    if isinstance(value, Operand):
        value = value._as_input(x._evaluator, False)
        return value._traced() if isinstance(value, Viewable) else value
    if type(value) in WEAK_TYPES or isinstance(value, list | tuple):
        if not _holds_operands(value):
            return _converted(value, x.dtype)
        return x.__array_namespace__().asarray(value, device=x._device)
    return host_array(value)


def _holds_operands(value: Any) -> bool:
    return any(map(_holds_operands, value)) if isinstance(value, list | tuple) else isinstance(value, Operand)


def _converted(value: Any, dtype: DType) -> Any:
    try:
        with np.errstate(over="ignore"):
            return np.asarray(value, dtype)
    except (TypeError, ValueError, OverflowError) as error:
        kind = InvalidTypeError if isinstance(error, TypeError) else InvalidArgumentError
        raise kind(f"{value!r:.80} cannot be stored as {dtype}: {error}") from None


def _shape_if_known(value: Any) -> Any:
    return () if type(value) in WEAK_TYPES else value._known_shape if isinstance(value, Operand) else np.shape(value)


def _needs_worker(shape: Shape, axis: int, value: Any, indices: list[Any]) -> bool:
    """Whether the write could still fail once the client has passed it."""
    value_shape = _shape_if_known(value)
    remote = [index for index in indices if isinstance(index, Operand)]
    if value_shape is None or not remote:
        return value_shape is None
    mask = remote[0]
    if len(indices) > 1 or mask.dtype != dtypes.BOOL or mask._known_shape is None:
        return True
    trailing = len(shape) - axis - mask.ndim
    return math.prod(value_shape[: len(value_shape) - trailing][-1:]) != 1 and len(value_shape) > trailing


def _checked(x: Viewable, shape: Shape, axis: int, value: Any, indices: list[Any]) -> tuple[Any, list[Any]]:
    """Has the worker check a write first, so that a bad one leaves the tensor as it is. Gives its inputs as tensors."""
    session, device = x._evaluator, x._device
    value, *indices = (item if isinstance(item, Operand) else session.put(item, device) for item in (value, *indices))
    checked = value
    if TRACE.get() is not None and value._known_shape is not None:
        # Only the shape counts. Without the value, the check may be able to run ahead of the function.
        checked = session._apply_all("BroadcastTo", (np.False_, np.array(value.shape, np.int64)), {}, device)[0]
    (check,) = session._apply_all("ArrayCheckWrite", (checked, indices), {"shape": shape, "axis": axis}, device)
    if trace := TRACE.get():
        trace.checks.append(check)
        # The write then fails with the check, and is no second failure for `sync()` to raise.
        value = session.op_builder("Identity").add_input(value).add_control_input(check).build().output()
    else:
        session._dispatcher.wait(check._handle)
    return value, indices
