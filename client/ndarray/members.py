"""The members of NumPy's arrays that concern memory or write in place, and so belong to tensors alone."""

import inspect
import weakref
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from teletensor.client.arrays.arguments import integer, integers
from teletensor.client.arrays.calls import call
from teletensor.client.arrays.data_types import finfo
from teletensor.client.ndarray import orders
from teletensor.client.ndarray.flags import Flags
from teletensor.client.ndarray.flat import FlatIterator, element
from teletensor.client.ndarray.functions.conversion import native
from teletensor.client.ndarray.functions.selecting import choose, compress
from teletensor.client.ndarray.functions.sorting import argpartition, partition
from teletensor.client.ndarray.functions.writing import put, write_flat
from teletensor.client.tensor.projections import Conversion, Projection
from teletensor.client.tensor.storage import Region, Storage, View
from teletensor.client.tensor.tensor import TensorBase
from teletensor.common import dtypes
from teletensor.common.dtypes import DType
from teletensor.common.errors import InvalidArgumentError, InvalidTypeError, UnimplementedError
from teletensor.common.specs import Shape, check_shape

_DTYPES = frozenset(dtypes.ALL)
# For each view that `setflags` has made read-only, the writable region that it replaced.
_LOCKED: weakref.WeakKeyDictionary[View, Region] = weakref.WeakKeyDictionary()


class ArrayMembers(TensorBase):
    __slots__ = ()

    @property
    def strides(self) -> Shape:
        """In bytes."""
        return tuple(stride * self.dtype.itemsize for stride in orders.layout_of(self).strides)

    @property
    def flags(self) -> Flags:
        return Flags(self)

    @property
    def base(self) -> Any:
        """The tensor that this one is a view of, or None."""
        if type(projection := self.region) is Projection:
            return projection.source if (base := projection.source.base) is None else base
        region = self._unlocked()
        if not isinstance(region, View):
            return None
        storage = region.storage
        if (owner := storage.owner and storage.owner()) is None or owner is self:
            owner = type(self)(storage, self.evaluator)
            storage.owner = weakref.ref(owner)
        return owner

    @property
    def flat(self) -> FlatIterator:
        return FlatIterator(self)

    @flat.setter
    def flat(self, value: Any) -> None:
        write_flat(self, slice(None), value)

    @property
    def real(self) -> Any:
        return _part(self, "Real") if self.dtype.kind == "c" else self

    @real.setter
    def real(self, value: Any) -> None:
        self.real[...] = value

    @property
    def imag(self) -> Any:
        if self.dtype.kind == "c":
            return _part(self, "Imag")
        return Conversion(self.dtype, lambda x: call("ZerosLike", x, device=x.device)).of(self)

    @imag.setter
    def imag(self, value: Any) -> None:
        if self.dtype.kind != "c":
            raise InvalidTypeError(f"A {self.dtype} tensor has no imaginary part to set.")
        self.imag[...] = value

    def _set_shape(self, shape: Any) -> None:
        try:
            self.region = self.reshape(shape, copy=False).region
        except InvalidArgumentError:
            self.reshape(shape)  # It raises if the size is wrong.
            raise AttributeError(f"This view cannot take shape {shape} in place. Use reshape().") from None

    if not TYPE_CHECKING:  # The getter stays as it is, since every op reads it.
        shape = TensorBase.shape.setter(_set_shape)

    def setflags(self, write: bool | None = None, align: bool | None = None, uic: bool | None = None) -> None:
        if uic or (align is not None and not align):
            raise InvalidArgumentError("Of a tensor's flags, only `write` can change.")
        if type(projection := self.region) is Projection:
            source = type(self)(projection.source.region, self.evaluator)  # The source itself keeps its flag.
            source.setflags(write)
            self.region = Projection(source, projection.conversion)
            return
        region = self.resolved(settle=True)
        if write and not (region := self._unlocked()).is_writable:
            raise InvalidArgumentError(
                "This view was read-only from the start, and cannot become writable. Use copy()."
            )
        if write is not None and not write and region.is_writable:
            locked = View(region.storage, *region.layout, False)
            _LOCKED[locked], region = region, locked
        self.region = region

    def item(self, *index: Any) -> Any:
        """One element as a Python number: the only one, or that at a flat position or at coordinates."""
        if not index:
            return super().item()
        at = integers(index[0] if len(index) == 1 else index, "index")
        if len(at) not in (1, self.ndim):
            raise InvalidArgumentError(f"Shape {self.shape} takes one position or {self.ndim} coordinates, not {at}.")
        return (element(self, at[0]) if len(at) == 1 else self[at]).item()

    def copy(self, order: Any = "C") -> Self:
        """A tensor of its own. A copy of a whole tensor shares its memory until either is written to."""
        copy: Self = orders.rebuilt(self, orders.order_letter(order), TensorBase.copy)
        return copy

    def __copy__(self) -> Self:
        return self.copy("K")

    def __deepcopy__(self, memo: object) -> Self:
        return self.copy("K")

    def astype(  # type: ignore[override]
        self, dtype: Any, order: Any = "K", casting: Any = "unsafe", subok: bool = True, copy: bool = True
    ) -> Any:
        """A dtype that tensors lack gives a NumPy array, by a download."""
        if type(order) is bool:  # The first release took `copy` in this place.
            order, copy = "K", order
        if (wanted := np.dtype(dtype)) not in _DTYPES:  # Such as strings, dates and the other byte order.
            return np.asarray(self).astype(dtype, order, casting)
        dtype, order = dtypes.as_dtype(wanted), orders.order_letter(order, "K")
        if casting != "unsafe" and not dtypes.can_cast(self.dtype, dtype, casting):
            raise InvalidTypeError(f"{self.dtype} does not become {dtype} with {casting!r} casting.")
        if dtype is self.dtype and not copy and orders.is_in_order(self, order):
            return self
        return orders.rebuilt(self, order, lambda stored: TensorBase.astype(stored, dtype))

    def reshape(self, *shape: Any, order: Any = "C", copy: bool | None = None) -> Any:
        return super().reshape(*shape, order=order if order == "C" else orders.index_order(self, order), copy=copy)

    def resize(self, *new_shape: Any, refcheck: bool = True) -> None:
        """Changes the shape in place, and fills with zeros. If the size changes, views keep the old elements."""
        shape = integers(new_shape[0] if len(new_shape) == 1 else new_shape or self.shape, "new_shape")
        size, order = check_shape(shape), orders.index_order(self, "A")
        if not orders.is_contiguous(self, order) or (size != self.size and not self.flags.owndata):
            raise InvalidArgumentError("This view cannot be resized in place. Use np.resize(), or copy() it first.")
        elements = orders.raveled(self, order)
        if size != self.size:
            widths = np.array([[0, max(size - self.size, 0)]])
            elements = call("PadV2", elements[:size], widths, self.dtype.type(0), device=self.device)
        resized = elements.reshape(shape, order=order)
        self.region = (resized if size == self.size else resized.copy(order)).region

    def view(self, dtype: Any = None, type: Any = None) -> Any:
        """With a dtype of another size it is read-only."""
        if type is None and inspect.isclass(dtype) and issubclass(dtype, np.ndarray | TensorBase):
            dtype, type = None, dtype
        if type not in (None, np.ndarray, self.__class__):
            raise UnimplementedError(f"A tensor cannot be viewed as a {type.__name__}. Call numpy() first.")
        if dtype is None or (dtype := native(dtype)) is self.dtype:
            return self[...]
        if dtype.itemsize == self.dtype.itemsize:
            return Conversion(
                dtype, lambda x: _reinterpreted(x, dtype), lambda x, new: _reinterpreted(new, x.dtype)
            ).of(self)
        _shape_as(self, dtype)
        return Conversion(dtype, lambda x: _reinterpreted(x, dtype), is_elementwise=False).of(self)

    def byteswap(self, inplace: bool = False) -> Any:
        width = self.dtype.itemsize // (2 if self.dtype.kind == "c" else 1)
        octets = _reinterpreted(self.reshape(-1).copy(), dtypes.UINT8).reshape(-1, width)
        swapped = _reinterpreted(octets[:, ::-1].reshape(-1).copy(), self.dtype).reshape(self.shape)
        if inplace:
            self[...] = swapped
        return self if inplace else swapped

    def tobytes(self, order: Any = "C") -> bytes:
        is_fortran = orders.order_letter(order) != "K" and orders.index_order(self, order) == "F"
        return self.numpy().tobytes("F" if is_fortran else "C")

    def __bytes__(self) -> bytes:
        return self.tobytes()

    def is_integer(self) -> bool:
        return bool(self._number() % 1 == 0)

    def tofile(self, fid: Any, /, sep: str = "", format: str = "%s") -> None:
        """Writes to a file on the client."""
        self.numpy().tofile(fid, sep, format)

    def put(self, indices: Any, values: Any, mode: str = "raise") -> None:
        put(self, indices, values, mode)

    def choose(self, *choices: Any, out: Any = None, mode: str = "raise") -> Any:
        return choose(self, choices[0] if len(choices) == 1 else choices, out, mode)

    def compress(self, condition: Any, axis: int | None = None, out: Any = None) -> Any:
        return compress(condition, self, axis, out)

    def partition(self, kth: Any, axis: int = -1, kind: str = "introselect", order: None = None) -> None:
        self[...] = partition(self, kth, integer(axis, "axis"), kind, order)

    def argpartition(self, kth: Any, axis: int | None = -1, kind: str = "introselect", order: None = None) -> Any:
        return argpartition(self, kth, axis, kind, order)

    def _unlocked(self) -> Region:
        region = self.resolved(settle=not isinstance(self.region, Storage))
        return _LOCKED.get(region, region) if isinstance(region, View) else region


def _part(z: Any, op_type: str) -> Any:
    dtype = finfo(z).dtype

    def read(whole: Any) -> Any:
        return call(op_type, whole, Tout=dtype, device=whole.device)

    def write(old: Any, new: Any) -> Any:
        parts = (new, old.imag) if op_type == "Real" else (old.real, new)
        return call("Complex", *parts, Tout=old.dtype, device=old.device)

    return Conversion(dtype, read, write).of(z)


def _shape_as(x: Any, dtype: DType) -> Shape:
    """The shape of the bytes of `x` as a dtype of another size."""
    if not x.ndim or not (x.size == 0 or x.shape[-1] == 1 or x.strides[-1] == x.itemsize):
        raise InvalidArgumentError(f"To be viewed as {dtype}, a tensor needs a last axis that is contiguous.")
    count, left_over = divmod(x.shape[-1] * x.itemsize, dtype.itemsize)
    if left_over:
        raise InvalidArgumentError(f"The last axis of {x!r} does not divide into elements of {dtype}.")
    return (*x.shape[:-1], count)


def _reinterpreted(x: Any, dtype: DType) -> Any:
    numbers = x.astype(dtypes.UINT8) if x.dtype == dtypes.BOOL else x
    if dtype.itemsize > x.itemsize:
        numbers = numbers.reshape(*_shape_as(x, dtype), dtype.itemsize // x.itemsize)
    bits = call("Bitcast", numbers, type=dtypes.UINT8 if dtype == dtypes.BOOL else dtype, device=x.device)
    return (bits.reshape(_shape_as(x, dtype)) if dtype.itemsize < x.itemsize else bits).astype(dtype, copy=False)
