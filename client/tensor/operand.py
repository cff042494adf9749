"""Operators and array methods with NumPy's semantics, for everything that can be an op's input."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import numpy as np

from teletensor.client.ndarray.methods import NumpyMethods
from teletensor.client.tensor import shapes
from teletensor.client.tensor.indexing import items_of, select
from teletensor.client.tensor.slicing import strided_slice
from teletensor.client.tensor.ufuncs import COMPARISONS, lower
from teletensor.client.tensor.values import host_array
from teletensor.common import dtypes
from teletensor.common.dtypes import DType
from teletensor.common.errors import FailedPreconditionError, InvalidArgumentError
from teletensor.common.layout import BasicIndex, row_major
from teletensor.common.ops.attrs import Attrs
from teletensor.common.specs import Shape

WEAK_TYPES = frozenset({bool, int, float, complex})


class Evaluator(Protocol):
    """The side of an `ExecutionEnvironment` that operators use. Results are its own kind of operand."""

    # When operands of two environments meet, the one that defers captures the other's.
    _defers: bool

    def _apply(self, op_type: str, *inputs: Any, **attrs: Any) -> Any: ...

    def _apply_all(self, op_type: str, inputs: Sequence[Any], attrs: Attrs, device: Any = None) -> list[Any]: ...

    def _colocate(self, op_type: str, operands: list[Any]) -> list[Any]: ...


def _binary(ufunc: np.ufunc, reflected: bool = False) -> Callable[["Operand", Any], Any]:
    return lambda self, other: self._operate(ufunc, other, reflected)


def _unary(ufunc: np.ufunc) -> Callable[["Operand"], Any]:
    return lambda self: self._transform(ufunc)


class Operand(NumpyMethods):
    """Abstract, but not an `ABC`, whose `isinstance` would cost each op a microsecond or two."""

    __slots__ = ()

    @property
    @abstractmethod
    def dtype(self) -> DType: ...

    @property
    @abstractmethod
    def shape(self) -> Any: ...

    @property
    @abstractmethod
    def _known_shape(self) -> Shape | None:
        """The shape, if that takes no waiting."""

    @property
    @abstractmethod
    def _evaluator(self) -> Evaluator: ...

    def _as_input(self, evaluator: Evaluator, is_resource: bool) -> "Operand":
        """What stands for this operand in an op. A variable is its handle or its value, as the op needs."""
        return self

    def _operate(self, ufunc: np.ufunc, other: Any, reflected: bool) -> Any:
        if not isinstance(other, (Operand, np.ndarray, np.generic, int, float, complex, list, tuple)):
            return NotImplemented
        return _lower_and_apply(ufunc, [other, self] if reflected else [self, other])

    def _transform(self, ufunc: np.ufunc) -> Any:
        return _lower_and_apply(ufunc, [self])

    __add__, __radd__ = _binary(np.add), _binary(np.add, True)
    __sub__, __rsub__ = _binary(np.subtract), _binary(np.subtract, True)
    __mul__, __rmul__ = _binary(np.multiply), _binary(np.multiply, True)
    __truediv__, __rtruediv__ = _binary(np.divide), _binary(np.divide, True)
    __floordiv__, __rfloordiv__ = _binary(np.floor_divide), _binary(np.floor_divide, True)
    __mod__, __rmod__ = _binary(np.remainder), _binary(np.remainder, True)
    __pow__, __rpow__ = _binary(np.power), _binary(np.power, True)
    __matmul__, __rmatmul__ = _binary(np.matmul), _binary(np.matmul, True)
    __and__, __rand__ = _binary(np.bitwise_and), _binary(np.bitwise_and, True)
    __or__, __ror__ = _binary(np.bitwise_or), _binary(np.bitwise_or, True)
    __xor__, __rxor__ = _binary(np.bitwise_xor), _binary(np.bitwise_xor, True)
    __lshift__, __rlshift__ = _binary(np.left_shift), _binary(np.left_shift, True)
    __rshift__, __rrshift__ = _binary(np.right_shift), _binary(np.right_shift, True)
    __lt__, __le__ = _binary(np.less), _binary(np.less_equal)
    __gt__, __ge__ = _binary(np.greater), _binary(np.greater_equal)
    __neg__, __pos__ = _unary(np.negative), _unary(np.positive)
    __abs__, __invert__ = _unary(np.absolute), _unary(np.invert)

    def __eq__(self, other: object) -> Any:
        return self._operate(np.equal, other, False)

    def __ne__(self, other: object) -> Any:
        return self._operate(np.not_equal, other, False)

    __hash__ = object.__hash__

    def __getitem__(self, index: Any) -> Any:
        items, is_basic = items_of(index)
        if is_basic:
            return self._pick(items)
        part, indices, axis = select(self, items)
        return evaluator_of([part, *indices])._apply("ArrayGather", part, indices, axis=axis)

    @property
    def ndim(self) -> int:
        if self.shape is None:
            raise FailedPreconditionError(f"The rank of {self!r} is not known. It depends on what is fed.")
        return len(self.shape)

    @property
    def T(self) -> Any:
        return self._permute(None)

    @property
    def mT(self) -> Any:
        self._require_matrices()
        return self._permute((*range(self.ndim - 2), -1, -2))

    def transpose(self, *axes: Any) -> Any:
        return self._permute(None if not axes or axes[0] is None else shapes.integers("axes", axes))

    def reshape(self, *shape: Any, order: str = "C", copy: bool | None = None) -> Any:
        if order == "F":
            return self.T.reshape(shapes.integers("shape", shape)[::-1], copy=copy).T
        if order != "C":
            raise InvalidArgumentError(f"Tensors reshape in order 'C' or 'F', not {order!r}.")
        if len(shape) == 1 and isinstance(shape[0], Operand) and shape[0]._evaluator._defers:
            return shape[0]._evaluator._apply("Reshape", self, shape[0])
        return (self.copy() if copy else self)._reshape(shapes.integers("shape", shape), copy is None or bool(copy))

    def astype(self, dtype: Any, copy: bool = True) -> Any:
        if (dtype := dtypes.as_dtype(dtype)) == self.dtype:
            return self.copy() if copy else self
        return _cast(self, dtype, self._evaluator)

    def copy(self) -> Any:
        return self._evaluator._apply("Identity", self)

    # From here on, what is an op for a variable or in a graph, and a view for a tensor.
    def _pick(self, index: BasicIndex) -> Any:
        return self._slice(index)

    def _slice(self, index: BasicIndex) -> Any:
        bounds, masks = strided_slice(index, self._known_shape)
        return self._evaluator._apply("StridedSlice", self, *bounds, **masks)

    def _permute(self, axes: Shape | None) -> Any:
        return self._evaluator._apply("Transpose", self, self._axes(None)[::-1] if axes is None else self._axes(axes))

    def _reshape(self, shape: Shape, may_copy: bool = True) -> Any:
        return self._evaluator._apply("Reshape", self, np.array(shape, np.int64))

    def _broadcast(self, shape: Shape) -> Any:
        return self._evaluator._apply("BroadcastTo", self, np.array(shape, np.int64))

    def _diagonal(self, offset: int) -> Any:
        """Of the last two axes."""
        self._require_matrices()
        shape, strides, start = row_major(self.shape).diagonal(offset)
        return self._evaluator._apply("ArrayView", self, np.int64(start), shape=shape, strides=strides)

    def _require_matrices(self) -> None:
        if self.ndim < 2:
            raise InvalidArgumentError(f"That takes two or more axes, but the shape is {self.shape}.")

    def _axes(self, axis: Any) -> Any:
        if axis is None and self._known_shape is None:  # Left to the worker, which will know the rank.
            return self._evaluator._apply("Range", 0, self._evaluator._apply("Rank", self), 1)
        return np.arange(self.ndim) if axis is None else np.array(shapes.integers("axis", (axis,)), np.int64)


def evaluator_of(items: Iterable[Any]) -> Any:
    """None if there is no operand among them."""
    evaluator = None
    for item in items:
        if isinstance(item, Operand) and (evaluator is None or item._evaluator._defers):
            evaluator = item._evaluator
    return evaluator


def apply_ufunc(ufunc: np.ufunc, given: Sequence[Any]) -> Any:
    """At least one is an operand, which may know a shortcut."""
    if len(given) == 1:
        return given[0]._transform(ufunc)
    first, second = given
    result = first._operate(ufunc, second, False) if isinstance(first, Operand) else second._operate(ufunc, first, True)
    return _lower_and_apply(ufunc, given) if result is NotImplemented else result


def _lower_and_apply(ufunc: np.ufunc, given: Sequence[Any]) -> Any:
    evaluator = evaluator_of(given)
    operands = [_operand(item, evaluator) for item in given]
    if ufunc in COMPARISONS:
        operands = [_comparable(item, other) for item, other in zip(operands, reversed(operands), strict=True)]
    lowering = lower(ufunc, list(map(kind_of, operands)), list(map(rank_of, operands)))
    inputs = cast_all(lowering.op_type, operands, lowering.input_dtypes, evaluator)
    return evaluator._apply(lowering.op_type, *inputs, **lowering.attrs)


def cast_all(op_type: str, given: Sequence[Any], wanted: Sequence[DType], evaluator: Evaluator) -> list[Any]:
    """The inputs of one op, in the dtypes that it takes. NumPy and Python values stay on the host, as arrays."""
    operands = [_operand(item, evaluator) for item in given]
    if any(isinstance(item, Operand) and item.dtype != dtype for item, dtype in zip(operands, wanted, strict=True)):
        operands = evaluator._colocate(op_type, operands)
    return [_cast(item, dtype, evaluator) for item, dtype in zip(operands, wanted, strict=True)]


def kind_of(item: Any) -> Any:
    return type(item) if type(item) in WEAK_TYPES else item.dtype


def rank_of(item: Any) -> int | None:
    shape = item._known_shape if isinstance(item, Operand) else np.shape(item)
    return None if shape is None else len(shape)


def _operand(item: Any, evaluator: Evaluator) -> Any:
    if isinstance(item, Operand):
        return item._as_input(evaluator, False)
    return item if type(item) in WEAK_TYPES else host_array(item)


def _comparable(item: Any, other: Any) -> Any:
    """NumPy compares integers with any Python integer, even one that their dtype cannot hold."""
    if type(item) is int and type(other) not in WEAK_TYPES and other.dtype.kind in "iu":
        limits = np.iinfo(other.dtype)
        if not limits.min <= item <= limits.max:
            return np.array(np.inf if item > 0 else -np.inf)
    return item


def _cast(item: Any, dtype: DType, evaluator: Evaluator) -> Any:
    if isinstance(item, Operand):
        if item.dtype.kind == "c" and dtype == dtypes.BOOL:  # Cast looks only at the real part.
            return evaluator._apply("NotEqual", item, np.zeros((), item.dtype))
        return item if item.dtype == dtype else evaluator._apply("Cast", item, DstT=dtype)
    try:
        return np.asarray(item, dtype)
    except (OverflowError, TypeError):
        raise InvalidArgumentError(f"The Python integer {item} does not fit {dtype}. Widen with astype().") from None
