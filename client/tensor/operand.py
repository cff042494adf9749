"""Operators and views with NumPy's semantics, for everything that can be an op's input."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import numpy as np

from teletensor.client.dispatch.handles import Device, ResourceSpec
from teletensor.client.dispatch.placer import DeviceLike
from teletensor.client.dispatch.plans import Call, call_of
from teletensor.client.tensor.indexing import Indexable, items_of, known_shape_of, select
from teletensor.client.tensor.rearrangements import (
    Broadcast,
    Diagonal,
    Index,
    Permute,
    Rearrangement,
    Reshape,
    integers,
)
from teletensor.client.tensor.ufuncs import CALLS, COMPARISONS, lower, without_casts
from teletensor.client.tensor.values import WEAK_TYPES, host_array
from teletensor.common import dtypes
from teletensor.common.dtypes import DType
from teletensor.common.errors import Error, InvalidArgumentError
from teletensor.common.layout import row_major
from teletensor.common.ops import OPS
from teletensor.common.ops.attrs import Attrs
from teletensor.common.ops.registry import Op


class Evaluator(Protocol):
    """Runs ops in a session, or adds them to a graph. Results are its own kind of operand."""

    # When operands of two evaluators meet, the one that defers captures the other's.
    defers: bool

    def apply(self, call: Call, operands: Sequence[Any], device: Device | None = None) -> Any:
        """The result of a ufunc or a simple op, or NotImplemented if an operator does not take an operand."""

    def run(self, op: Op, inputs: Sequence[Any], attrs: Attrs, device: DeviceLike | None = None) -> list[Any]:
        """An op's outputs. Inputs are as for `execute`."""

    def colocate(self, op_type: str, operands: list[Any], device: Device | None) -> list[Any]:
        """Brings operands to where one op on all of them would run, so that casts on the way do not sway placement."""


def _binary(ufunc: np.ufunc) -> tuple[Callable[["Operand", Any], Any], Callable[["Operand", Any], Any]]:
    """An operator, and its reflected form."""
    call = CALLS[ufunc]
    return (
        lambda self, other: self.evaluator.apply(call, (self, other)),
        lambda self, other: self.evaluator.apply(call, (other, self)),
    )


def _unary(ufunc: np.ufunc) -> Callable[["Operand"], Any]:
    call = CALLS[ufunc]
    return lambda self: self.evaluator.apply(call, (self,))


class Operand(Indexable):
    """A tensor, a variable, or an output in a graph."""

    __slots__ = ()
    evaluator: Evaluator

    @property
    def resource(self) -> ResourceSpec | None:
        """If this is the handle of a variable, how the variable was declared."""
        return None

    def as_input(self, evaluator: Evaluator, is_resource: bool) -> "Operand":
        """What stands for this operand in an op. A variable is its handle or its value, as the op needs."""
        return self

    __add__, __radd__ = _binary(np.add)
    __sub__, __rsub__ = _binary(np.subtract)
    __mul__, __rmul__ = _binary(np.multiply)
    __truediv__, __rtruediv__ = _binary(np.divide)
    __floordiv__, __rfloordiv__ = _binary(np.floor_divide)
    __mod__, __rmod__ = _binary(np.remainder)
    __pow__, __rpow__ = _binary(np.power)
    __matmul__, __rmatmul__ = _binary(np.matmul)
    __and__, __rand__ = _binary(np.bitwise_and)
    __or__, __ror__ = _binary(np.bitwise_or)
    __xor__, __rxor__ = _binary(np.bitwise_xor)
    __lshift__, __rlshift__ = _binary(np.left_shift)
    __rshift__, __rrshift__ = _binary(np.right_shift)
    __lt__, __le__, __eq__ = _binary(np.less)[0], _binary(np.less_equal)[0], _binary(np.equal)[0]
    __gt__, __ge__, __ne__ = _binary(np.greater)[0], _binary(np.greater_equal)[0], _binary(np.not_equal)[0]
    __neg__, __pos__ = _unary(np.negative), _unary(np.positive)
    __abs__, __invert__ = _unary(np.absolute), _unary(np.invert)
    __hash__ = object.__hash__

    def __getitem__(self, index: Any) -> Any:
        items, is_basic = items_of(index)
        if is_basic:
            return self.rearranged(Index(items, copies_element=True))
        part, indices, axis = select(self, items)
        return run_op(evaluator_of([part, *indices]) or self.evaluator, "ArrayGather", part, indices, axis=axis)

    def _stack(self, parts: list[Any], dtype: DType) -> Any:
        evaluator = evaluator_of(parts) or self.evaluator
        return run_op(evaluator, "Pack", cast_all("Pack", parts, [dtype] * len(parts), evaluator))

    @property
    def T(self) -> Any:
        return self.rearranged(Permute(None))

    @property
    def mT(self) -> Any:
        if self.ndim < 2:
            raise InvalidArgumentError(f"mT needs at least 2 dimensions, but the shape is {self.shape}.")
        return self.rearranged(Permute((*range(self.ndim - 2), -1, -2)))

    def transpose(self, *axes: Any) -> Any:
        if not axes or axes[0] is None:
            return self.T
        return self.rearranged(Permute(integers(axes[0] if len(axes) == 1 else axes, "axes")))

    def reshape(self, *shape: Any, order: str = "C", copy: bool | None = None) -> Any:
        given = shape[0] if len(shape) == 1 else shape
        if order == "F":
            return self.T.reshape(integers(given, "shape")[::-1], copy=copy).T
        if order != "C":
            raise InvalidArgumentError(f"Tensors reshape in order 'C' or 'F', not {order!r}.")
        if isinstance(given, Operand) and given.evaluator.defers:
            return run_op(given.evaluator, "Reshape", self, given)
        step = Reshape(integers(given, "shape"), may_copy=copy is None or bool(copy))
        return (self.copy() if copy else self).rearranged(step)

    def astype(self, dtype: Any, copy: bool = True) -> Any:
        if (dtype := dtypes.as_dtype(dtype)) == self.dtype:
            return self.copy() if copy else self
        return cast(self, dtype, self.evaluator)

    def copy(self) -> Any:
        return run_op(self.evaluator, "Identity", self)

    def rearranged(self, step: Rearrangement, device: Device | None = None) -> Any:
        evaluator = self.evaluator
        inputs: Sequence[Any]
        attrs: Attrs = {}
        match step:
            case Index():
                op_type, (inputs, attrs) = "StridedSlice", step.as_strided_slice(self.known_shape)
            case Permute(axes) if axes is None and self.known_shape is None:  # The worker will know the rank.
                rank = run_op(evaluator, "Rank", self, device=device)
                op_type, inputs = "Transpose", [run_op(evaluator, "Range", 0, rank, 1, device=device)[::-1]]
            case Permute(axes):
                op_type, inputs = "Transpose", [np.array(range(self.ndim)[::-1] if axes is None else axes, np.int64)]
            case Reshape(shape) | Broadcast(shape):
                op_type, inputs = "Reshape" if type(step) is Reshape else "BroadcastTo", [np.array(shape, np.int64)]
            case Diagonal():
                shape, strides, offset = step.applied_to(row_major(self.shape if self.ndim else ()))
                op_type, inputs, attrs = "ArrayView", [np.int64(offset)], {"shape": shape, "strides": strides}
        return run_op(evaluator, op_type, self, *inputs, device=device, **attrs)


def run_op(evaluator: Evaluator, op_type: str, /, *inputs: Any, device: DeviceLike | None = None, **attrs: Any) -> Any:
    """An op's first output."""
    op = OPS[op_type]
    if op.is_simple and not isinstance(device, str):
        try:
            call = call_of(op, 0, False, **attrs)
        except (Error, TypeError):
            pass  # The longer way names the op in the error, and takes lists as attrs.
        else:
            return evaluator.apply(call, inputs, device)
    return evaluator.run(op, inputs, attrs, device)[0]


def evaluator_of(items: Iterable[Any]) -> Evaluator | None:
    """None if there is no operand among the items."""
    evaluator = None
    for item in items:
        if isinstance(item, Operand) and (evaluator is None or item.evaluator.defers):
            evaluator = item.evaluator
    return evaluator


def suits_operators(item: object) -> bool:
    return isinstance(item, (Operand, np.ndarray, np.generic, int, float, complex, list, tuple, range))


def apply_ufunc(ufunc: np.ufunc, given: Sequence[Any], evaluator: Evaluator) -> Any:
    """Unlike an operator, this takes all that NumPy can turn into an array."""
    result = evaluator.apply(CALLS[ufunc], given)
    return lower_and_run(ufunc, given, evaluator) if result is NotImplemented else result


def lower_and_run(
    ufunc: np.ufunc, given: Sequence[Any], evaluator: Evaluator, device: Device | None = None, is_recent: bool = False
) -> Any:
    """A ufunc as its casts and its op, one after the other. With `is_recent`, no worker is of the first release."""
    operands = [as_operand(item, evaluator) for item in given]
    if ufunc in COMPARISONS:
        operands = [_comparable(item, other) for item, other in zip(operands, reversed(operands), strict=True)]
    lowering = lower(ufunc, kinds := list(map(kind_of, operands)), list(map(rank_of, operands)))
    lowering = without_casts(lowering, kinds) if is_recent else lowering
    inputs = cast_all(lowering.op.name, operands, lowering.input_dtypes, evaluator, device)
    return evaluator.run(lowering.op, inputs, lowering.attrs, device)[0]


def cast_all(
    op_type: str, given: Sequence[Any], wanted: Sequence[DType], evaluator: Evaluator, device: Device | None = None
) -> list[Any]:
    """The inputs of one op, in the dtypes that it takes. NumPy and Python values stay on the host, as arrays."""
    operands = [as_operand(item, evaluator) for item in given]
    for item, dtype in zip(operands, wanted, strict=True):
        if isinstance(item, Operand) and item.dtype != dtype:
            operands = evaluator.colocate(op_type, operands, device)
            break
    return [cast(item, dtype, evaluator, device) for item, dtype in zip(operands, wanted, strict=True)]


def cast(item: Any, dtype: DType, evaluator: Evaluator, device: Device | None = None) -> Any:
    if not isinstance(item, Operand):
        try:
            return np.asarray(item, dtype)
        except (OverflowError, TypeError):
            message = f"The Python integer {item} does not fit {dtype}. Widen with astype()."
            raise InvalidArgumentError(message) from None
    if item.dtype == dtype:
        return item
    if item.dtype.kind == "c" and dtype == dtypes.BOOL:  # Cast looks only at the real part.
        return run_op(evaluator, "NotEqual", item, np.zeros((), item.dtype), device=device)
    return run_op(evaluator, "Cast", item, DstT=dtype, device=device)


def as_operand(item: Any, evaluator: Evaluator) -> Any:
    """An operand that has a value, a Python number, or a NumPy array."""
    if isinstance(item, Operand):
        return item.as_input(evaluator, False)
    return item if type(item) in WEAK_TYPES else host_array(item)


def kind_of(item: Any) -> Any:
    return type(item) if type(item) in WEAK_TYPES else dtypes.as_dtype(item.dtype)


def rank_of(item: Any) -> int | None:
    shape = known_shape_of(item)
    return None if shape is None else len(shape)


def _comparable(item: Any, other: Any) -> Any:
    """NumPy compares integers with any Python integer, even one that their dtype cannot hold."""
    if type(item) is int and type(other) not in WEAK_TYPES and other.dtype.kind in "iu":
        limits = np.iinfo(other.dtype)
        if not limits.min <= item <= limits.max:
            return np.array(np.inf if item > 0 else -np.inf)
    return item
