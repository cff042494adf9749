"""What a tensor does by itself: views, writes, reads and moves. `ndarray.Tensor` adds NumPy's methods."""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Self, cast

import numpy as np

from teletensor.client.dispatch.handles import Device
from teletensor.client.dispatch.notebooks import tensor_html
from teletensor.client.dispatch.placer import DeviceLike
from teletensor.client.dispatch.plans import COPY
from teletensor.client.support.deadline import NEVER, Deadline
from teletensor.client.tensor.assignment import assign, update_in_steps
from teletensor.client.tensor.eager import Remote
from teletensor.client.tensor.escapes import is_formatting
from teletensor.client.tensor.implicit import download_implicitly
from teletensor.client.tensor.interpreter import RECORDERS, TRACE, adopted, is_tracing, refuse_in_trace
from teletensor.client.tensor.rearrangements import Diagonal, Rearrangement, Reshape
from teletensor.client.tensor.storage import View
from teletensor.client.tensor.tape import note_escape
from teletensor.client.tensor.ufuncs import UPDATES
from teletensor.client.tensor.views import MAX_PENDING_DEPTH, PendingView, view_after
from teletensor.common.dtypes import HostArray
from teletensor.common.errors import InvalidArgumentError, InvalidTypeError
from teletensor.common.layout import indexed, joins_axes
from teletensor.common.specs import spec_of
from teletensor.protos.tensor_pb2 import RemoteTensorHandle


def _in_place(ufunc: np.ufunc) -> Callable[["TensorBase", Any], Any]:
    call = UPDATES[ufunc]

    def update(self: "TensorBase", other: Any) -> Any:
        region = self.region
        if region.is_writable and self.evaluator.apply(call, (self, other), region.type.device) is self:
            return self
        return update_in_steps(self, ufunc, other)

    return update


class TensorBase(Remote):
    __slots__ = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def device(self) -> Device:
        return self.region.type.device

    @property
    def handle(self) -> RemoteTensorHandle:
        return self.snapshot().handle.to_proto()

    def numpy(self, timeout: float | None = None) -> HostArray:
        """Waits for the value and downloads it, as a private, writable array."""
        note_escape(self.root, "reads")
        return self._download(timeout)

    def _download(self, timeout: float | None = None) -> HostArray:
        """Like `_number`, this is for uses that lose no gradient: text, truth values and integers."""
        refuse_in_trace("read a tensor's value", "Return the tensor, or choose by value with `where`")
        deadline = NEVER if timeout is None else Deadline(timeout)
        return self.evaluator.dispatcher.fetch(self.snapshot().handle, deadline)

    def to_device(self, device: DeviceLike, *, stream: None = None) -> Self:
        """This value on `device`, taken there straight from its worker. No placement policy refuses it."""
        if stream is not None:
            raise InvalidArgumentError("Workers order their own work, so `stream` must be None.")
        self.evaluator.dispatcher.connection.check()
        moved: Self = self.evaluator.move(self, self.evaluator.placer.requested(device))
        return moved

    def item(self) -> Any:
        """The one element as a Python number. It waits for the worker, unless the client knows the value."""
        note_escape(self.root, "reads")
        return self._number()

    def _number(self) -> Any:
        if (known := self.evaluator.known_number(self.region)) is not None:
            return known
        array = self._download() if self.known_shape is None else None  # One round trip gives value and shape.
        if self.size != 1:
            raise InvalidTypeError(f"Only a tensor with one element is a number, but the shape is {self.shape}.")
        return (self._download() if array is None else array).item()

    def copy(self) -> Self:
        """A tensor of its own. A copy of a whole tensor shares its memory until either is written to."""
        if isinstance(self.resolved(), View):
            copy: Self = self.evaluator.apply(COPY, (self,), self.device)
            return copy
        return self.evaluator.tensor(self.snapshot())

    def rearranged(self, step: Rearrangement, device: Device | None = None) -> Any:
        needs_layout = type(step) is Diagonal or (type(step) is Reshape and not step.may_copy and not is_tracing())
        evaluator, region = self.evaluator, self.resolved(settle=needs_layout)
        parent = self.region  # If it is pending, `region` is only its value, and a view of that would be cut off.
        if isinstance(parent, PendingView) or (region.shape is None and (region := adopted(region)).shape is None):
            if not (isinstance(parent, PendingView) and parent.depth >= MAX_PENDING_DEPTH and not is_tracing()):
                value = super().rearranged(step, self.device).region
                return type(self)(PendingView(parent, step, value), evaluator)
            region = self.resolved(settle=True)
        old = region.layout
        layout = step.applied_to(old)
        if view := view_after(step, region, layout):
            result = type(self)(view, evaluator)
        elif layout is None:
            result = super().rearranged(step, self.device)
        else:
            result = type(self)(View(region.storage, *layout), evaluator).copy()
        if type(step) is Reshape and (trace := TRACE.get()) and joins_axes(old.shape, result.shape):
            trace.note_reshape(region.storage, result.root)
        return result

    def __getitem__(self, index: Any) -> Any:
        """`rearranged`, cut down for the indexes that loops use."""
        region = self.region
        if region.shape is None or not (
            layout := indexed(region.shape, region.strides or region.layout.strides, region.offset, index)
        ):
            return super().__getitem__(index)
        shape, strides, offset = layout
        part = type(self)(View(region.storage, shape, strides, offset, region.is_writable), self.evaluator)
        if shape or index is ... or (type(index) is tuple and ... in index):
            return part
        return self.evaluator.apply(COPY, (part,), region.type.device)

    def __setitem__(self, index: Any, value: Any) -> None:
        assign(self, index, value)

    __iadd__, __isub__, __imul__ = _in_place(np.add), _in_place(np.subtract), _in_place(np.multiply)
    __itruediv__, __ifloordiv__ = _in_place(np.divide), _in_place(np.floor_divide)
    __imod__, __ipow__, __imatmul__ = _in_place(np.remainder), _in_place(np.power), _in_place(np.matmul)
    __iand__, __ior__, __ixor__ = _in_place(np.bitwise_and), _in_place(np.bitwise_or), _in_place(np.bitwise_xor)
    __ilshift__, __irshift__ = _in_place(np.left_shift), _in_place(np.right_shift)

    def __repr__(self) -> str:
        return f"<Tensor {spec_of(self.dtype, self.known_shape, '')} on {self.device}>"

    def _repr_html_(self) -> str | None:
        is_closed = self.evaluator.dispatcher.connection.ended is not None
        return tensor_html("Tensor", self.dtype, self.known_shape, self.root.handle, is_closed)

    def __format__(self, spec: str) -> str:
        return format(self._number(), spec) if spec else repr(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        if copy is False:
            raise InvalidArgumentError("A remote tensor cannot become an array without a copy.")
        return np.asarray(download_implicitly(self.resolved().storage, self.numpy), dtype)

    def __bool__(self) -> bool:
        return bool(self._number())

    def __int__(self) -> int:
        return int(self._number())

    def __floor__(self) -> int:
        return math.floor(cast(float, self._number()))

    def __ceil__(self) -> int:
        return math.ceil(cast(float, self._number()))

    def __float__(self) -> float:
        return float(self._number() if RECORDERS and is_formatting() else self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __index__(self) -> int:
        if self.dtype.kind not in "iu" or self.shape:
            raise InvalidTypeError(f"Only an integer scalar is an index, not {self!r}.")
        return operator.index(self.item())

    def __len__(self) -> int:
        if not self.shape:
            raise InvalidTypeError("A scalar tensor has no length.")
        return self.shape[0]

    def __iter__(self) -> Iterator[Self]:
        return map(self.__getitem__, range(len(self)))

    def __copy__(self) -> Self:
        return self.copy()

    def __deepcopy__(self, memo: object) -> Self:
        return self.copy()

    def __reduce__(self) -> NoReturn:
        raise InvalidTypeError("A tensor lives in its session and cannot be pickled. Pickle tensor.numpy().")
