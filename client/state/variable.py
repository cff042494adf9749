"""`Variable`: a mutable tensor that stays on its worker."""

import math
from collections.abc import Iterator
from typing import Any, NoReturn, Self, cast

from teletensor.client.dispatch.handles import Device
from teletensor.client.dispatch.placer import DeviceLike
from teletensor.client.dispatch.plans import call_of
from teletensor.client.ndarray.protocols import NumpyProtocols
from teletensor.client.ndarray.tensor import Tensor
from teletensor.client.tensor import tape
from teletensor.client.tensor.eager import Eager
from teletensor.client.tensor.interpreter import RECORDERS, is_tracing, refuse_in_trace
from teletensor.client.tensor.open_sessions import evaluator_for
from teletensor.client.tensor.operand import Evaluator, Operand, run_op
from teletensor.client.tensor.printing import html_of
from teletensor.client.tensor.rearrangements import Broadcast, Rearrangement
from teletensor.client.tensor.values import fitted, host_array, is_python_value
from teletensor.common.dtypes import DType, HostArray, as_dtype
from teletensor.common.errors import InvalidArgumentError, InvalidTypeError
from teletensor.common.ops import OPS
from teletensor.common.ops.state import ANONYMOUS
from teletensor.common.specs import Shape
from teletensor.protos.tensor_pb2 import RemoteTensorHandle


class Variable(Operand, NumpyProtocols):
    """Updates are atomic, whichever sessions make them, and never change a value that was read earlier.

    As an operand a variable is its value at that moment, and as an op's resource input it is itself.

    Args:
        value: The first value, which fixes the dtype and shape.
        device: By default the scope's, else the value's, else the first of the newest open session.
        container: A namespace for `shared_name`.
        shared_name: None makes a variable that goes with its last reference. A named one stays on its device until it
            is deleted; if it exists already, it keeps its value, which must have the dtype and shape of `value`.
            `attach` finds it without a value.
    """

    __slots__ = ("_dtype", "_shape", "evaluator", "resource_tensor")
    evaluator: Eager[Tensor]

    def __init__(
        self, value: Any, *, device: DeviceLike | None = None, container: str = "", shared_name: str | None = None
    ) -> None:
        refuse_in_trace("make a variable", "Make it outside, and use it inside")
        is_remote = isinstance(value, Tensor | Variable) and not isinstance(device, Device)
        self.evaluator = evaluator = evaluator_for(value.device if is_remote else device)
        first: Tensor = evaluator.put(value, device)
        self._dtype, self._shape = first.dtype, first.shape
        names = {"container": container, "shared_name": ANONYMOUS if shared_name is None else shared_name}
        self.resource_tensor: Tensor = run_op(
            evaluator, "VarHandleOp", device=first.device, dtype=first.dtype, shape=first.shape, **names
        )
        initialized = evaluator.start(OPS["InitializeVariable"], [self.resource_tensor, first], {}).done
        if initialized and (shared_name is not None or not evaluator.dispatcher.asynchronous):
            # So that other sessions find it from now on, and a mismatch raises here.
            evaluator.dispatcher.wait(initialized.handle)

    @classmethod
    def of_handle(cls, resource: Tensor) -> Self:
        """The variable that an output of `VarHandleOp` names, with the dtype and the full shape that it declares."""
        variable, declared = cls.__new__(cls), resource.resource
        assert declared is not None
        variable.evaluator, variable.resource_tensor = resource.evaluator, resource
        variable._dtype, variable._shape = declared.dtype, cast(Shape, declared.shape)  # noqa: SLF001
        return variable

    @property
    def dtype(self) -> DType:
        return self._dtype

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def size(self) -> int:
        return math.prod(self._shape)

    @property
    def device(self) -> Device:
        return self.resource_tensor.device

    @property
    def handle(self) -> RemoteTensorHandle:
        return self.resource_tensor.handle

    def read_value(self) -> Tensor:
        """The value now, on the variable's device. It copies nothing."""
        value: Tensor = self.as_input(self.evaluator, False)
        return value

    def numpy(self, timeout: float | None = None) -> HostArray:
        return self.read_value().numpy(timeout)

    def item(self) -> Any:
        return self.read_value().item()

    def assign(self, value: Any) -> Self:
        """Replaces the value with one of the same dtype and shape. Like the updates below, it does not wait."""
        return self._update("AssignVariableOp", value, validate_shape=True)

    def assign_add(self, delta: Any) -> Self:
        return self._update("AssignAddVariableOp", delta)

    def assign_sub(self, delta: Any) -> Self:
        return self._update("AssignSubVariableOp", delta)

    def __iadd__(self, delta: Any) -> Self:
        return self.assign_add(delta)

    def __isub__(self, delta: Any) -> Self:
        return self.assign_sub(delta)

    def _refuse_in_place(self, _: Any) -> NoReturn:
        # Python would otherwise rebind the name to a tensor, and leave the variable as it was.
        raise InvalidTypeError("Only += and -= update a variable atomically. Write v.assign(v * x) and the like.")

    __imul__ = __itruediv__ = __ifloordiv__ = __imod__ = __ipow__ = __imatmul__ = _refuse_in_place
    __iand__ = __ior__ = __ixor__ = __ilshift__ = __irshift__ = _refuse_in_place

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise InvalidTypeError("A variable changes only by assign(), += and -=, or by ops like ResourceScatterUpdate.")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        return self.read_value().__array__(dtype, copy)

    def __bool__(self) -> bool:
        return bool(self.read_value())

    def __int__(self) -> int:
        return int(self.read_value())

    def __float__(self) -> float:
        return float(self.read_value())

    def __len__(self) -> int:
        return len(self.read_value())

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.read_value())

    def __format__(self, spec: str) -> str:
        return format(self.read_value(), spec) if spec or self._has_value() else repr(self)

    def __str__(self) -> str:
        return str(self.read_value()) if self._has_value() else repr(self)

    def _has_value(self) -> bool:
        return not is_tracing() and self.evaluator.dispatcher.connection.ended is None

    def __reduce__(self) -> NoReturn:
        raise InvalidTypeError("A variable lives on its worker and cannot be pickled or copied. Give it a shared_name.")

    def __repr__(self) -> str:
        return f"<Variable {self._dtype}{list(self._shape)} on {self.device}>"

    def _repr_html_(self) -> str | None:
        return html_of("Variable", self.read_value()) if self._has_value() else None

    @property
    def known_shape(self) -> Shape:
        return self._shape

    def as_input(self, evaluator: Evaluator, is_resource: bool) -> Any:
        resource = (
            Tensor(tape.stand_in(self.resource_tensor.root), self.evaluator) if RECORDERS else self.resource_tensor
        )
        if is_resource:
            return resource
        return run_op(evaluator, "ReadVariable", resource, dtype=self._dtype, shape=self._shape)

    def rearranged(self, step: Rearrangement, device: Device | None = None) -> Any:
        """A write to a view could not reach the variable, so views are of a read-only broadcast of its value."""
        return self.read_value().rearranged(Broadcast(self._shape)).rearranged(step)

    def _update(self, op_type: str, value: Any, **attrs: Any) -> Self:
        if not isinstance(value, Operand):
            array = fitted(value, self._dtype) if is_python_value(value) else None
            value = host_array(value) if array is None else array
        if value.dtype != self._dtype and as_dtype(value.dtype) != self._dtype:
            raise InvalidTypeError(f"{op_type}: the variable is {self._dtype}, but the value is {value.dtype}.")
        shape = value.known_shape if isinstance(value, Operand) else value.shape
        if shape not in (None, self._shape):
            raise InvalidArgumentError(f"{op_type}: the variable has shape {self._shape}, but the value has {shape}.")
        evaluator, op = self.evaluator, OPS[op_type]
        if type(value) is Tensor:  # All that `run` would check is known.
            inputs = [self.as_input(evaluator, True).region, value.resolved()]
            evaluator.interpret(call_of(op, 0, False, dtype=self._dtype, **attrs), inputs)
        else:
            evaluator.run(op, (self, value), attrs)
        return self
