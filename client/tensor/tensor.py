"""What a tensor does by itself: views, writes, reads and moves. `ndarray.Tensor` adds NumPy's methods."""

import math
import operator
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Self, cast

import numpy as np
from numpy.lib.stride_tricks import as_strided

from teletensor.client.dispatch.handles import Device
from teletensor.client.dispatch.placer import DeviceLike
from teletensor.client.dispatch.plans import COPY
from teletensor.client.support.deadline import NEVER, Deadline
from teletensor.client.tensor.assignment import assign, update_in_steps
from teletensor.client.tensor.eager import Remote
from teletensor.client.tensor.elements import elements_of, prefetched
from teletensor.client.tensor.escapes import is_formatting
from teletensor.client.tensor.implicit import watched
from teletensor.client.tensor.indexing import items_of
from teletensor.client.tensor.interpreter import RECORDERS, TRACE, adopted, is_tracing, refuse_in_trace
from teletensor.client.tensor.printing import html_of, text_if_ready, text_of
from teletensor.client.tensor.projections import Projection
from teletensor.client.tensor.rearrangements import Diagonal, Index, Permute, Rearrangement, Reshape
from teletensor.client.tensor.scalars import is_scalar, scalar_if
from teletensor.client.tensor.storage import Region, Storage, View
from teletensor.client.tensor.tape import note_escape
from teletensor.client.tensor.ufuncs import CALLS, UPDATES
from teletensor.client.tensor.views import MAX_PENDING_DEPTH, PendingView, Pick, view_after
from teletensor.common.dtypes import RESOURCE, HostArray
from teletensor.common.errors import InvalidArgumentError, InvalidTypeError
from teletensor.common.layout import BASIC_TYPES, indexed, joins_axes
from teletensor.common.specs import spec_of
from teletensor.protos.tensor_pb2 import RemoteTensorHandle


def _in_place(ufunc: np.ufunc) -> Callable[["TensorBase", Any], Any]:
    call = UPDATES[ufunc]

    def update(self: "TensorBase", other: Any) -> Any:
        region = self.region
        if not region.shape and self.settled_as_scalar():
            return self.evaluator.apply(CALLS[ufunc], (self, other))
        if region.is_writable and self.evaluator.apply(call, (self, other), region.type.device) is self:
            return self
        return update_in_steps(self, ufunc, other)

    return update


def _may_be_scalar(item: Any) -> bool:
    return isinstance(item, Remote) and item.dtype.kind in "iu" and is_scalar(item.resolved()) is not False


def _may_give_element(step: Rearrangement) -> bool:
    return type(step) is Index and step.copies_element and all(type(item) is int for item in step.items)


def _is_too_deep(region: object) -> bool:
    """Whether a pending view must be settled before another is made of it."""
    return isinstance(region, PendingView) and region.depth >= MAX_PENDING_DEPTH and not is_tracing()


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
        return self._of_same_kind(moved)

    def item(self) -> Any:
        """The one element as a Python number. It waits for the worker, unless the client knows the value."""
        note_escape(self.root, "reads")
        return self._number()

    def _number(self) -> Any:
        if (known := self.evaluator.known_number(self.region)) is not None:
            return known
        if (value := prefetched(self)) is not None:
            return value.item()
        array = self._download() if self.known_shape is None else None  # One round trip gives value and shape.
        if self.size != 1:
            raise InvalidTypeError(f"Only a tensor with one element is a number, but the shape is {self.shape}.")
        return (self._download() if array is None else array).item()

    def copy(self) -> Self:
        """A tensor of its own. A copy of a whole tensor shares its memory until either is written to."""
        if isinstance(self.resolved(), View):
            copy: Self = self.evaluator.apply(COPY, (self,), self.device)
            return scalar_if(False, copy)
        return self.evaluator.tensor(self.snapshot())

    def astype(self, dtype: Any, copy: bool = True) -> Any:
        return self._of_same_kind(super().astype(dtype, copy))

    def _of_same_kind(self, result: Self) -> Self:
        """A scalar's copy is a scalar, and an array's is an array."""
        if result is not self and type(result.region) is Storage:
            result.region.is_scalar = self.resolved().is_scalar
        return result

    def rearranged(self, step: Rearrangement, device: Device | None = None) -> Any:
        if type(projection := self.region) is Projection:
            part = projection.viewed(self, lambda whole: whole.rearranged(step))
            return part.copy() if type(step) is Reshape and step.ravels and projection.has_gaps else part
        needs_layout = type(step) is Diagonal or (type(step) is Reshape and not step.may_copy and not is_tracing())
        region = self.resolved(settle=needs_layout)
        if is_scalar(region):
            return self._rearranged_scalar(step)
        if region is self.region and region.owner is None:
            region.owner = weakref.ref(self)
        parent = self.region  # If it is pending, `region` is only its value, and a view of that would be cut off.
        if isinstance(parent, PendingView) or (region.shape is None and (region := adopted(region)).shape is None):
            if not _is_too_deep(parent):
                value = scalar_if(_may_give_element(step), super().rearranged(step, self.device)).region
                return type(self)(PendingView(parent, step, value), self.evaluator)
            region = self.resolved(settle=True)
        return self._view_or_copy(region, step)

    def _rearranged_scalar(self, step: Rearrangement) -> Any:
        """A scalar has no views: NumPy makes an array of it first."""
        result = scalar_if(False, self.evaluator.tensor(self.snapshot())).rearranged(step)
        return self.copy() if result.known_shape == () and type(step) in (Permute, Reshape) else result

    def _view_or_copy(self, region: Region, step: Rearrangement) -> Any:
        """Applies `step` to a region whose layout is known, and copies only where NumPy would."""
        old = region.layout
        layout = step.applied_to(old)
        if view := view_after(step, region, layout):
            result = type(self)(view, self.evaluator)
        elif layout is None:
            result = super().rearranged(step, self.device)
        else:
            result = scalar_if(True, type(self)(View(region.storage, *layout), self.evaluator).copy())
        if type(step) is Reshape and (trace := TRACE.get()) and (step.ravels or joins_axes(old.shape, result.shape)):
            trace.note_reshape(region.storage, result.root)
        return result

    def __getitem__(self, index: Any) -> Any:
        """`rearranged`, cut down for the indexes that loops use."""
        region = self.region
        if not region.shape or not (
            layout := indexed(region.shape, region.strides or region.layout.strides, region.offset, index)
        ):
            return self._select(index)
        shape, strides, offset = layout
        if region.owner is None:
            region.owner = weakref.ref(self)
        part = type(self)(View(region.storage, shape, strides, offset, region.is_writable), self.evaluator)
        if shape or index is ... or (type(index) is tuple and ... in index):
            return part
        element = self.evaluator.apply(COPY, (part,), region.type.device)
        element.region.is_scalar = True
        return element

    def _select(self, index: Any) -> Any:
        """Any index that `__getitem__` has no shortcut for. A scalar counts as an integer, and so gives a view."""
        if type(projection := self.region) is Projection:
            return projection.viewed(self, lambda whole: whole[index])
        items, is_basic = items_of(index)
        if is_basic or not all(type(item) in BASIC_TYPES or _may_be_scalar(item) for item in items):
            return super().__getitem__(items)
        known = tuple(it if type(it) in BASIC_TYPES else self.evaluator.known_number(it.region) for it in items)
        if all(number is not None or item is None for number, item in zip(known, items, strict=True)):
            return self[known]
        return self._pick(items)

    def _pick(self, items: tuple[Any, ...]) -> Any:
        """Indexes by scalars whose values only the worker knows. Unless that gives one element, the view is pending."""
        result = super().__getitem__(items)
        if not isinstance(value := getattr(result, "region", None), Storage):
            return result  # The index belongs to a graph.
        if result.known_shape == ():
            return scalar_if(not any(item is ... for item in items), result)
        if _is_too_deep(self.region):
            self.resolved(settle=True)
        parent = self.region if not (is_tracing() and self.root.is_real) else adopted(self.resolved())
        pick = Pick(tuple(item if type(item) in BASIC_TYPES else item.copy() for item in items))
        return type(self)(PendingView(parent, pick, value), self.evaluator)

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
        return html_of("Tensor", self)

    def _repr_pretty_(self, printer: Any, _: bool) -> None:
        text = text_if_ready(self)
        printer.text(repr(self) if text is None or text.startswith("<") else f"{self!r}\n{text}")

    def __str__(self) -> str:
        return text_of(self)

    def __format__(self, spec: str) -> str:
        return format(self._number(), spec) if spec else text_of(self, as_field=True)

    def __hash__(self) -> int:
        if self.dtype is RESOURCE or not self.settled_as_scalar():
            return object.__hash__(self)
        value = self._number()
        if type(region := self.region) is Storage:  # Hashing comes with `==`, and often more than once.
            region.handle.constant = self.dtype.type(value)
        return hash(value) if value == value else object.__hash__(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        if copy is False:
            raise InvalidArgumentError("A remote tensor cannot become an array without a copy.")
        if (value := prefetched(self)) is not None:
            return np.asarray(value, dtype)
        # NumPy's `as_strided` has no dispatch, and its strides refer to the memory that a view is a part of.
        if sys._getframe(1).f_code is as_strided.__code__ and type(view := self.resolved(settle=True)) is View:
            memory = np.asarray(type(self)(view.storage, self.evaluator)).reshape(-1)
            shape, strides, offset = view.layout
            return as_strided(memory[offset:], shape, [stride * memory.itemsize for stride in strides])
        downloads, region = self.evaluator.implicit_downloads, self.resolved()
        array = downloads.run(region, lambda: self.shape, self.numpy)
        is_meant_as_view = not copy and array.ndim and dtype in (None, array.dtype)
        return watched(array, self.root) if is_meant_as_view else np.asarray(array, dtype)

    def __bool__(self) -> bool:
        return bool(self._number())

    def __int__(self) -> int:
        return int(self._number())

    __trunc__ = __int__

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
        length = len(self)
        return elements_of(self) if self.ndim == 1 and not RECORDERS else map(self.__getitem__, range(length))

    def __reduce__(self) -> NoReturn:
        raise InvalidTypeError("A tensor lives in its session and cannot be pickled. Pickle tensor.numpy().")
