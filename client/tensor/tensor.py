"""`Tensor`: what the user holds. Its handle names an immutable value; writing to a tensor rebinds it to another."""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from teletensor.client.dispatch.dispatcher import Dispatcher, Input
from teletensor.client.dispatch.handles import Device, Handle, ResourceSpec
from teletensor.client.dispatch.notebooks import tensor_html
from teletensor.client.dispatch.placer import DeviceLike
from teletensor.client.support import callsite
from teletensor.client.support.deadline import NEVER, Deadline
from teletensor.client.tensor import tape
from teletensor.client.tensor.assignment import assign, update
from teletensor.client.tensor.elements import read_element, write_element
from teletensor.client.tensor.implicit import noting_download
from teletensor.client.tensor.interpreter import TRACE, refuse_in_trace
from teletensor.client.tensor.operand import WEAK_TYPES, kind_of, rank_of
from teletensor.client.tensor.tape import OPEN_TAPES
from teletensor.client.tensor.ufuncs import lower
from teletensor.client.tensor.views import Viewable
from teletensor.common import dtypes
from teletensor.common.dtypes import HostArray
from teletensor.common.errors import InvalidArgumentError, InvalidTypeError
from teletensor.common.ops import OPS
from teletensor.common.packed import OUTPUT_BITS
from teletensor.common.specs import spec_of
from teletensor.protos.tensor_pb2 import RemoteTensorHandle

_SCALAR_TYPES = WEAK_TYPES | {dtype.type for dtype in dtypes.ALL}


def _in_place(ufunc: np.ufunc) -> Callable[["Tensor", Any], Any]:
    return lambda self, other: self if update(self, ufunc, other) else NotImplemented


class Tensor(Viewable):
    """A value on a worker's device. Dropping the last reference frees it there. Sessions make these; users do not."""

    __slots__ = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def device(self) -> Device:
        return self._device

    @property
    def handle(self) -> RemoteTensorHandle:
        return self._handle.to_proto()

    def numpy(self, timeout: float | None = None) -> HostArray:
        """Waits for the value and downloads it, as a private, writable array."""
        refuse_in_trace("read a tensor's value", "Return the tensor, or choose by value with `where`")
        return self._dispatcher.fetch(self._handle, NEVER if timeout is None else Deadline(timeout))

    def to_device(self, device: DeviceLike, *, stream: None = None) -> "Tensor":
        """This value on `device`, taken there straight from its worker. No placement policy refuses it."""
        if stream is not None:
            raise InvalidArgumentError("Workers order their own work, so `stream` must be None.")
        dispatcher = self._dispatcher
        dispatcher.connection.check()
        target = dispatcher.placer.requested(device) or self.device
        if target is self.device:
            return self
        if TRACE.get() is not None:
            traced: Tensor = self._evaluator._apply_all("Identity", [self], {}, target)[0]
            return traced
        copy = dispatcher.copy(self._handle, target, explicit=True)
        if not dispatcher.asynchronous:
            dispatcher.wait(copy)
        return self._as_copy(copy)

    def item(self) -> Any:
        """Waits for a tensor of one element, and gives it as a Python number."""
        array = self.numpy() if self._known_shape is None else None  # One round trip gives value and shape.
        if self.size != 1:
            raise InvalidTypeError(f"Only a tensor with one element is a number, but the shape is {self.shape}.")
        return (self.numpy() if array is None else array).item()

    def __repr__(self) -> str:
        return f"<Tensor {spec_of(self.dtype, self._known_shape, '')} on {self.device}>"

    def _repr_html_(self) -> str | None:
        return tensor_html("Tensor", self.dtype, self._known_shape, self._root._handle)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        if copy is False:
            raise InvalidArgumentError("A remote tensor cannot become an array without a copy.")
        if OPEN_TAPES and tape.is_tracked(self._snapshot()):
            raise InvalidTypeError(
                "NumPy is about to download a tensor that is being differentiated, which would lose its gradient. "
                "Use a function of teletensor.array_api, or call numpy() if the value is meant as a constant."
            )
        return np.asarray(noting_download(self.numpy(), self.device.session), dtype)

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __index__(self) -> int:
        if self.dtype not in dtypes.INTEGERS or self.shape:
            raise InvalidTypeError(f"Only an integer scalar is an index, not {self!r}.")
        return operator.index(self.item())

    def __len__(self) -> int:
        if not self.shape:
            raise InvalidTypeError("A scalar tensor has no length.")
        return self.shape[0]

    def __iter__(self) -> Iterator["Tensor"]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        element = read_element(self, index)
        return super().__getitem__(index) if element is None else Tensor(element)

    def __setitem__(self, index: Any, value: Any) -> None:
        if not (type(value) is Tensor and write_element(self, index, value)):
            assign(self, index, value)

    def __copy__(self) -> "Tensor":
        return self.copy()

    def __deepcopy__(self, memo: object) -> "Tensor":
        return self.copy()

    def __reduce__(self) -> NoReturn:
        raise InvalidTypeError("A tensor lives in its session and cannot be pickled. Pickle tensor.numpy().")

    __iadd__, __isub__, __imul__ = _in_place(np.add), _in_place(np.subtract), _in_place(np.multiply)
    __itruediv__, __ifloordiv__ = _in_place(np.divide), _in_place(np.floor_divide)
    __imod__, __ipow__, __imatmul__ = _in_place(np.remainder), _in_place(np.power), _in_place(np.matmul)
    __iand__, __ior__, __ixor__ = _in_place(np.bitwise_and), _in_place(np.bitwise_or), _in_place(np.bitwise_xor)
    __ilshift__, __irshift__ = _in_place(np.left_shift), _in_place(np.right_shift)

    @property
    def _resource(self) -> ResourceSpec | None:
        return self._value.resource if self._value else None

    @property
    def _dispatcher(self) -> Dispatcher:
        dispatcher: Dispatcher = self._device.session._dispatcher
        return dispatcher

    def _as_copy(self, handle: Handle) -> "Tensor":
        """The tensor for a copy of this one's value."""
        copy = Tensor(handle)
        if OPEN_TAPES:
            tape.record_copy(self, copy)
        return copy

    def _operate(self, ufunc: np.ufunc, other: Any, reflected: bool) -> Any:
        """The hot path: a repeat of an operator that needed no cast is one lookup and one record."""
        if TRACE.get() is not None:
            return super()._operate(ufunc, other, reflected)
        handle = self._value or self._handle
        dispatcher = handle.device.session._dispatcher
        scope = dispatcher.placer.scope.get()
        if type(other) is Tensor:
            peer = other._value or other._handle
            key: tuple[Any, ...] = (ufunc, handle.spec, peer.spec, peer.device, scope, reflected)
        elif type(other) in _SCALAR_TYPES:
            peer = None
            key = (ufunc, handle.spec, type(other), scope, reflected)
        else:
            return super()._operate(ufunc, other, reflected)
        shortcut = dispatcher.shortcuts.get(key)
        if shortcut is None:
            result = super()._operate(ufunc, other, reflected)
            if key not in dispatcher.shortcuts:
                self._learn_shortcut(key, ufunc, [other, self] if reflected else [self, other])
            return result
        device, template, spec, scalar_type, needs_copies, bound = shortcut
        if needs_copies:
            handle, peer = dispatcher.copy(handle, device), peer and dispatcher.copy(peer, device)
        try:
            operand = (other := scalar_type(other)).tobytes() if peer is None else peer.key
        except (OverflowError, TypeError):
            return super()._operate(ufunc, other, reflected)
        operands = (operand, handle.key) if reflected else (handle.key, operand)
        result = Tensor(Handle(device, device._link.issue(template, callsite.caller(3), operands) << OUTPUT_BITS, spec))
        if OPEN_TAPES:
            tape.record(bound, device, [other, self] if reflected else [self, other], [result])
        return result

    def _transform(self, ufunc: np.ufunc) -> Any:
        """`_operate` for a ufunc of one argument."""
        if TRACE.get() is not None:
            return super()._transform(ufunc)
        handle = self._value or self._handle
        dispatcher = handle.device.session._dispatcher
        key = (ufunc, handle.spec, dispatcher.placer.scope.get())
        shortcut = dispatcher.shortcuts.get(key)
        if shortcut is None:
            result = super()._transform(ufunc)
            if key not in dispatcher.shortcuts:
                self._learn_shortcut(key, ufunc, [self])
            return result
        device, template, spec, _, needs_copies, bound = shortcut
        if needs_copies:
            handle = dispatcher.copy(handle, device)
        op_id = device._link.issue(template, callsite.caller(3), (handle.key,))
        result = Tensor(Handle(device, op_id << OUTPUT_BITS, spec))
        if OPEN_TAPES:
            tape.record(bound, device, [self], [result])
        return result

    def _learn_shortcut(self, key: tuple[Any, ...], ufunc: np.ufunc, operands: list[Any]) -> None:
        dispatcher = self._dispatcher
        dispatcher.remember(key, None)
        lowering = lower(ufunc, list(map(kind_of, operands)), list(map(rank_of, operands)))
        pairs = list(zip(operands, lowering.input_dtypes, strict=True))
        tensors = [(item, dtype) for item, dtype in pairs if isinstance(item, Tensor)]
        if not dispatcher.asynchronous or any(tensor.dtype != dtype for tensor, dtype in tensors):
            return
        inputs: list[Input] = [
            item._handle if isinstance(item, Tensor) else np.zeros((), dtype) for item, dtype in pairs
        ]
        plan = dispatcher.plan(OPS[lowering.op_type], inputs, lowering.attrs, dispatcher.placer.requested(None))
        if not plan.warnings:
            scalar_type = next((dtype.type for item, dtype in pairs if not isinstance(item, Tensor)), None)
            needs_copies = any(tensor.device is not plan.device for tensor, _ in tensors)
            dispatcher.remember(
                key, (plan.device, plan.template, plan.outputs[0], scalar_type, needs_copies, plan.bound)
            )
