"""`x[index] = value`, and the in-place operators.

Most writes are one op that updates a view. The rest go through `ArrayWrite`: those with index arrays, those that are
traced or taped, and those on older workers.
"""

import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from teletensor.client.dispatch.plans import Call, call_of
from teletensor.client.support.interrupts import uninterrupted
from teletensor.client.tensor import foreign, narrowing
from teletensor.client.tensor.eager import Remote
from teletensor.client.tensor.indexing import IndexArray, holds_operands, items_of, known_shape_of, select
from teletensor.client.tensor.interpreter import TRACE, adopted, is_tracing
from teletensor.client.tensor.operand import Operand, cast, run_op
from teletensor.client.tensor.projections import Projection
from teletensor.client.tensor.rearrangements import Index
from teletensor.client.tensor.scalars import scalar_if
from teletensor.client.tensor.storage import Region, Storage, View
from teletensor.client.tensor.ufuncs import CALLS
from teletensor.client.tensor.values import WEAK_TYPES, host_array, is_masked, on_host
from teletensor.client.tensor.views import PendingView, Pick
from teletensor.common import dtypes
from teletensor.common.dtypes import DType
from teletensor.common.errors import InvalidArgumentError, InvalidTypeError
from teletensor.common.layout import indexed
from teletensor.common.ops import OPS
from teletensor.common.specs import Shape

_ASSIGN = Call(OPS["ArrayAssign"], updates=True)
_READ_ONLY = "This view is read-only, as is any of a broadcast, a diagonal or a variable. Use copy()."


def assign(x: Remote, index: Any, value: Any) -> None:
    region = x.region
    if region.shape is None:
        if type(region) is Projection and region.conversion.write:
            _assign_to_source(region, index, value)
            return
        x = _standing_for(x)
        region = x.resolved(settle=True)
    indices: list[IndexArray] = []
    axis = 0
    assert region.shape is not None
    if layout := indexed(region.shape, region.strides or region.layout.strides, region.offset, index):
        shape, strides, offset = layout
        target = View(region.storage, shape, strides, offset, region.is_writable)
    else:
        target, indices, axis = _selected(x, index)
    if not target.is_writable:
        raise InvalidArgumentError(_READ_ONLY)
    if type(value) is not type(x):
        if isinstance(value, np.generic) and value.dtype is not target.type.dtype and _are_integers(indices):
            value = _checked_scalar(value, x.dtype)
        value = _source(value, x)
    elif (
        type(written := value.region) is View
        and written.storage is target.storage
        and (written.shape, written.strides, written.offset) == layout
    ):
        return  # The last step of `x[i] += y`, whose view has been written through already.
    elif written.type.dtype is not target.type.dtype and _are_integers(indices):
        value = narrowing.checked_on_worker(value, x.dtype)
    evaluator = x.evaluator
    if indices or evaluator.apply(_ASSIGN, (type(x)(target, evaluator), value), target.type.device) is NotImplemented:
        _write_by_op(x, target, value, indices, axis)


def add_at(x: Remote, index: Any, value: Any) -> None:
    """`x[index] += value`, except that an element which the index repeats is added to each time."""
    x = _standing_for(x) if x.region.shape is None else x
    x.resolved(settle=True)
    target, indices, axis = _selected(x, index)
    if not target.is_writable:
        raise InvalidArgumentError(_READ_ONLY)
    _write_by_op(x, target, _source(value, x), indices, axis, accumulate=True)


def update_in_steps(x: Remote, ufunc: np.ufunc, other: Any) -> Any:
    """`x = ufunc(x, other)` as an op and a write, keeping dtype, shape and device. Returns `x` or NotImplemented.

    As in NumPy, another library's operand may answer with a result of its own instead.
    """
    if foreign.needs_arrays(other):
        return _update_on_client(x, ufunc, other)
    if type(x.region) is Projection:
        with x.root.lock:
            if (result := _updated(x, ufunc, other)) is not NotImplemented:
                assign(x, ..., result)
        return result if result is NotImplemented else x
    if is_tracing() and not x.root.is_real and (picked := _picked_from(x)):  # The layout would need a value.
        parent, items = picked
        if (result := _updated(x, ufunc, other)) is NotImplemented:
            return result
        assign(parent, items, result)
        x.region = parent[items].region
        return x
    target = _standing_for(x)
    if not isinstance(target.region, Storage):
        target.resolved(settle=True)  # The write would wait for this, where it must not.
    root = target.root
    with root.lock:
        while True:
            before = weakref.ref(root.handle)
            if (result := _updated(target, ufunc, other)) is NotImplemented:
                return result
            if is_tracing() and result.known_shape is None and target.known_shape is not None:
                assign(target, ..., result)  # This has the worker check the shape.
                return x
            with root.device.link.issuer.lock, uninterrupted():
                if before() is root.handle:  # Otherwise a signal handler has written to it meanwhile.
                    replace(target, _committed(target, result))
                    return x


def _update_on_client(x: Remote, ufunc: np.ufunc, other: Any) -> Any:
    array = np.array(x)
    before = array.tobytes()
    result = foreign.operate(ufunc, (array, other), in_place=True)
    if result is array or array.tobytes() != before:  # pandas writes to the array, and returns its own object.
        assign(x, ..., array)
    return x if result is array else result


def _assign_to_source(projection: Projection, index: Any, value: Any) -> None:
    source, write = projection.source, projection.conversion.write
    assert write is not None
    # What index arrays select may have no shape yet, so for those all of the source is rewritten.
    outer, inner = (index, ...) if items_of(index)[1] else (..., index)
    with projection.root.lock:
        old = source[outer]
        new = scalar_if(False, projection.conversion.read(old).copy())
        new[inner] = value
        projection.forget()
        source[outer] = write(old, new)


def _picked_from(x: Remote) -> tuple[Remote, tuple[Any, ...]] | None:
    """`parent` and `items`, if `x` is `parent[items]` and those are surely scalars."""
    if not (isinstance(x.region, PendingView) and isinstance(x.region.origin, tuple)):
        return None
    parent, step = x.region.origin
    if isinstance(step, Pick) and all(it.settled_as_scalar() for it in step.items if isinstance(it, Remote)):
        return type(x)(parent, x.evaluator), step.items
    return None


def _updated(x: Remote, ufunc: np.ufunc, other: Any) -> Any:
    evaluator, device = x.evaluator, x.region.type.device
    result = evaluator.apply(CALLS[ufunc], (x, other), device)
    if result is NotImplemented:
        return result
    if not isinstance(result, Remote):
        raise InvalidTypeError(f"{other!r:.80} belongs to a graph, so it cannot update a tensor.")
    # With a scalar the shape cannot change, so one that depends on data need not be waited for.
    if isinstance(other, list | tuple) or known_shape_of(other) != ():
        if not is_tracing() or result.known_shape is not None:
            if result.shape != x.shape:
                raise InvalidArgumentError(f"A result of shape {result.shape} does not fit in place of {x.shape}.")
        elif x.known_shape is None:  # This op fails if the result has grown.
            shape = run_op(evaluator, "Shape", x, out_type=dtypes.INT64, device=device)
            result = run_op(evaluator, "BroadcastTo", result, shape, device=device)
    if not dtypes.can_cast(result.dtype, x.dtype, "same_kind"):
        raise InvalidTypeError(f"A {result.dtype} result does not fit in place of {x.dtype}.")
    return cast(result, x.dtype, evaluator, device)


def _committed(x: Remote, value: Remote) -> Remote:
    """`value` as the replacement for `x`, which can be recovered if the value turns out to have failed."""
    evaluator, old = x.evaluator, x.region
    if (
        not isinstance(old, Storage)
        or is_tracing()
        or not (evaluator.dispatcher.asynchronous and old.device.link.recovers)
    ):
        return value
    new = value.snapshot()
    return type(x)(Storage.of(evaluator.dispatcher.commit(old.handle, new.handle), new.tracked), evaluator)


def replace(x: Remote, value: Remote) -> None:
    """`x[...] = value`, for a value with the dtype, shape and device of `x`."""
    if isinstance(x.region, Storage):
        adopted(x.region).storage.rebind(value.snapshot())
    else:
        assign(x, ..., value)


def overwrite(op_type: str, x: Remote, *inputs: Any, **attrs: Any) -> None:
    """Binds a whole tensor to the output of an op that overwrites its first input."""
    evaluator = x.evaluator
    call, operands = evaluator.checked(OPS[op_type], (x, *inputs), attrs)
    evaluator.interpret(call, evaluator.inputs_of(operands), x.region.type.device, writes=True)


def _standing_for(x: Remote) -> Remote:
    """In a trace, the tensor that takes the writes to a real one."""
    return type(x)(adopted(x.resolved()), x.evaluator) if is_tracing() and x.root.is_real else x


def _selected(x: Remote, index: Any) -> tuple[View, list[IndexArray], int]:
    """The view to write to, the index arrays within it, and their first axis."""
    items, is_basic = items_of(index)
    if x.settled_as_scalar():  # Indexing it would give a copy.
        x = type(x)(View(x.root, (), (), 0), x.evaluator)
    if is_basic:
        return x.rearranged(Index(items)).region, [], 0
    for item in () if is_tracing() else items:
        getattr(item, "shape", None)  # The write would wait for an unknown shape in any case.
    part, indices, axis = select(x, items)
    region: Region = part.region
    return View(region.storage, *region.layout, region.is_writable), indices, axis


def _write_by_op(x: Remote, target: View, value: Any, indices: list[IndexArray], axis: int, **attrs: Any) -> None:
    if isinstance(value, Remote) and adopted(value.root).storage is adopted(target.storage).storage:
        value = value.copy()  # Or the op would have to copy all of the storage.
    shape, strides, offset = target.layout
    if _may_fail_on_worker(shape, axis, value, indices):
        value, indices = _checked_on_worker(x, shape, axis, value, indices)
    whole = type(x)(target.storage, x.evaluator)
    overwrite("ArrayWrite", whole, np.int64(offset), value, indices, shape=shape, strides=strides, axis=axis, **attrs)


def _source(value: Any, x: Remote) -> Any:
    if isinstance(value, Operand):
        return value.as_input(x.evaluator, False)
    if type(value) in WEAK_TYPES or isinstance(value, (list, tuple)):
        return _stacked(value, x) if holds_operands(value) else _converted(value, x.dtype)
    try:
        return host_array(value)
    except InvalidTypeError:
        if is_masked(value):
            raise
    return on_host(value, x.dtype)  # NumPy converts objects and strings to the target's dtype.


def _stacked(items: Sequence[Any], x: Remote) -> Any:
    evaluator, device = x.evaluator, x.region.type.device
    parts = [_source(narrowing.checked_on_worker(item, x.dtype), x) for item in items]
    if any(part.dtype.kind == "c" for part in parts) and x.dtype.kind not in "bc":
        raise InvalidTypeError(f"A complex value would lose its imaginary part in a {x.dtype} tensor.")
    return run_op(evaluator, "Pack", [cast(part, x.dtype, evaluator, device) for part in parts], device=device)


def _are_integers(indices: list[IndexArray]) -> bool:
    """Whether NumPy takes them for plain integers. With index arrays, it converts a scalar as it does an array."""
    return all(known_shape_of(index) == () and index.dtype != dtypes.BOOL for index in indices)


def _checked_scalar(value: np.generic, dtype: DType) -> Any:
    return _converted(value.item(), dtype) if narrowing.is_checked(value.dtype, dtype) else value


def _converted(value: Any, dtype: DType) -> Any:
    try:
        if type(value) in WEAK_TYPES and (dtype is dtypes.FLOAT64 or dtype.kind in "biu"):
            return dtype.type(value)  # It cannot overflow to infinity, and `errstate` costs as much as the write.
        with np.errstate(over="ignore"):
            return np.asarray(value, dtype)
    except (TypeError, ValueError, OverflowError) as error:
        kind = InvalidTypeError if isinstance(error, TypeError) else InvalidArgumentError
        raise kind(f"{value!r:.80} cannot be stored as {dtype}: {error}") from None


def _may_fail_on_worker(shape: Shape, axis: int, value: Any, indices: list[IndexArray]) -> bool:
    value_shape = known_shape_of(value)
    remote = [index for index in indices if isinstance(index, Operand)]
    if value_shape is None or not remote:
        return value_shape is None
    mask = remote[0]
    if len(indices) > 1 or mask.dtype != dtypes.BOOL or mask.known_shape is None:
        return True
    trailing = len(shape) - axis - mask.ndim
    return math.prod(value_shape[: len(value_shape) - trailing][-1:]) != 1 and len(value_shape) > trailing


def _checked_on_worker(x: Remote, shape: Shape, axis: int, value: Any, indices: list[Any]) -> tuple[Any, list[Any]]:
    """Has the worker check a write first, so that a bad one leaves the tensor as it is. Returns the inputs."""
    evaluator, device, trace = x.evaluator, x.region.type.device, TRACE.get()
    value, *indices = (item if isinstance(item, Operand) else evaluator.put(item, device) for item in (value, *indices))
    checked = value
    if trace and value.known_shape is not None:
        # Only the shape counts. Without the value, the check may be able to run ahead of the function.
        checked = run_op(evaluator, "BroadcastTo", np.False_, np.array(value.shape, np.int64), device=device)
    check: Storage = run_op(
        evaluator, "ArrayCheckWrite", checked, indices, shape=shape, axis=axis, device=device
    ).region
    if not trace:
        evaluator.dispatcher.wait(check.handle)
        return value, indices
    trace.checks.append(check)
    # The write then fails with the check, and is no second failure for `sync()` to raise.
    (value,) = evaluator.interpret(call_of(OPS["Identity"], 1), [value.resolved()], controls=[check]).outputs
    return evaluator.tensor(value), indices
