"""A tensor is a `Storage`, or a `View`: a layout of a storage.

Values on workers never change. A storage holds the handle of one, and a write binds it to the handle of another. If
nothing else refers to the old handle, the write's op consumes it, and the worker then writes in place.

Invariants:

- A storage's handle changes in one step with the queuing of the op, under the issuer's lock. So a thread or a signal
  handler sees the tensor either before a write or after it.
- Whoever keeps a handle gets it from `read`, whose reference stops writes from consuming it.
- A storage keeps its dtype, shape and device for life.
"""

import math
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from teletensor.client.dispatch.handles import Device, Handle, TensorType
from teletensor.client.dispatch.plans import Plan
from teletensor.client.support import callsite
from teletensor.common.dtypes import DType, HostArray
from teletensor.common.layout import Layout, row_major
from teletensor.common.ops.registry import Kernel
from teletensor.common.packed import OUTPUT_BITS
from teletensor.common.references import count_references
from teletensor.common.specs import Shape, TensorSpec, spec_of


@dataclass(slots=True, eq=False)
class Tracked:
    """One value, as gradient tapes know it. A shape that is not known yet is given by the storage that will know it."""

    tapes: tuple[object, ...]
    dtype: DType
    shape: "Shape | Storage"
    device: Device


class _Described:
    """What shape rules and placement ask of an input."""

    __slots__ = ()
    type: TensorType
    shape: Shape | None

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def device(self) -> Device:
        return self.type.device

    @property
    def ndim(self) -> int:
        return len(self.shape or ())

    @property
    def size(self) -> int:
        return math.prod(self.shape or ())

    @property
    def spec(self) -> TensorSpec:
        return spec_of(self.type.dtype, self.shape, self.type.device.name)


class Storage(_Described):
    """The mutable part of a tensor, which its views share.

    Attributes:
        shape: None until it is known. Then `refresh` picks it up.
        strides: Those of the row-major layout, once `layout` has been asked for.
        tracked: What gradient tapes know of the current value.
        is_scalar: Whether a shape of `()` means NumPy's scalar and not an array. Ask through `scalars.py`.
        has_known_order: Whether NumPy's array would be row-major too. What NumPy computes takes after the inputs.
        is_written: Whether a write has replaced the first value.
        owner: The tensor that is this storage, once a view has been made of it.
        sealed_key: Writes up to the op of this key went into making the tensor, so `recover` does not undo them.
    """

    __slots__ = (
        "__weakref__",
        "_lock",
        "_readers",
        "handle",
        "has_known_order",
        "is_scalar",
        "is_written",
        "owner",
        "sealed_key",
        "shape",
        "strides",
        "tracked",
        "type",
    )
    is_writable = True
    offset = 0

    def __init__(self, type: TensorType, shape: Shape | None, is_scalar: bool | None = False) -> None:
        """The storage has no value until its first `write`."""
        self.type = type
        self.shape = shape
        self.is_scalar = is_scalar
        self.handle: Handle = _NO_VALUE
        self.strides: Shape | None = None
        self.tracked: Tracked | None = None
        self.has_known_order = self.is_written = False
        self.sealed_key = 0
        self.owner: weakref.ref[Any] | None = None
        self._lock: threading.RLock | None = None
        self._readers: dict[weakref.ref[View], None] | None = None

    @classmethod
    def of(cls, handle: Handle, tracked: Tracked | None = None) -> "Storage":
        storage = cls(handle.type.wholes.of(handle.shape), handle.shape)
        storage.handle, storage.tracked = handle, tracked
        if type(handle) is Handle:  # `seal`, unrolled.
            storage.sealed_key = handle.key
        return storage

    @property
    def storage(self) -> "Storage":
        return self

    @property
    def number(self) -> np.generic | None:
        """The value, if it is a scalar that the client has computed itself."""
        constant = self.handle.constant
        return constant if isinstance(constant, np.generic) and self.handle.is_trusted else None

    @property
    def is_real(self) -> bool:
        """False for one that exists only in a trace."""
        return type(self.handle) is Handle

    @property
    def lock(self) -> threading.RLock:
        """Writers take turns by this lock, from before they read the value that they update.

        It comes before the issuer's lock. A signal handler may hold that one already, and so gets a lock of its own
        instead of a deadlock. A writer with several steps must therefore check that the handle has not changed.
        """
        issuer_lock = self.type.device.link.issuer.lock
        if issuer_lock._is_owned():  # type: ignore[attr-defined]  # noqa: SLF001 - As `threading.Condition` asks.
            return threading.RLock()
        if self._lock is None:
            lock = threading.RLock()
            with issuer_lock:
                self._lock = self._lock or lock
        return self._lock

    def refresh(self) -> Shape | None:
        """The shape, if a read or a wait has learned it by now."""
        if self.shape is None and (shape := self.handle.shape) is not None:
            known = self.type.wholes[len(shape)]
            self.shape, self.type = shape, known
        return self.shape

    @property
    def layout(self) -> Layout:
        assert self.shape is not None
        layout = row_major(self.shape)
        self.strides = layout.strides
        return layout

    def read(self) -> "Storage":
        """A storage with the current value, which later writes do not reach."""
        issuer = self.type.device.link.issuer
        with issuer.lock:
            # If this is a signal handler, the write that it interrupted must count references again.
            issuer.last_id += 1
            handle, tracked = self.handle, self.tracked
        snapshot = Storage.of(handle, tracked)
        snapshot.is_scalar = self.is_scalar
        return snapshot

    def write(self, plan: Plan, inputs: Sequence[Any], others: "Sequence[Storage]" = ()) -> None:
        """Issues an op, and binds this storage to its first output and `others` to the rest.

        This is the one place where a user's op becomes a record. It waits while the link's window is full.
        """
        link = plan.device.link
        issuer, source = link.issuer, callsite.caller(4)
        while True:
            with issuer.lock:
                issuer.last_id = op_id = issuer.last_id + 1
                if plan.takes_two_handles:  # `_fields_of`, unrolled.
                    fields: Sequence[int | bytes] = (op_id, source, inputs[0].handle.key, inputs[1].handle.key)
                else:
                    fields = _fields_of(op_id, source, inputs)
                key = op_id << OUTPUT_BITS
                handle = Handle(key, self.type, self.shape)
                if plan.fold:
                    handle.constant = _folded(plan.fold, inputs)
                for other in others:
                    key += 1
                    other.handle = Handle(key, other.type, other.shape)
                template = plan.consuming if plan.consuming and self._is_unshared() else plan.template
                if link.try_issue(template, fields, self, handle):
                    return
            link.make_room()

    def rebind(self, value: "Storage") -> None:
        """Binds this storage to the value of a snapshot with the same dtype, shape and device."""
        handle, issuer = value.handle, self.type.device.link.issuer
        if handle.shape is None:
            handle.shape = self.shape
        self.note_write()
        with self.lock, issuer.lock:
            self.drop_readers()
            issuer.last_id += 1  # If this is a signal handler, the op that it interrupted must look up its keys again.
            self.handle, self.tracked = handle, value.tracked

    def note_write(self) -> None:
        if not self.is_written:
            self.is_written = True
            if _FIRST_WRITE_HOOKS and (hook := _FIRST_WRITE_HOOKS.pop(weakref.ref(self), None)):
                hook()

    def before_first_write(self, hook: Callable[[], None]) -> None:
        _FIRST_WRITE_HOOKS[weakref.ref(self, _FIRST_WRITE_HOOKS.pop)] = hook

    def seal(self) -> None:
        """Makes the current value the first that the user's tensor has had."""
        if self.is_real:
            self.sealed_key = self.handle.key

    def add_reader(self, view: "View", source: Handle, value: "Storage") -> None:
        """Lets a view keep the value that it took from `source`, until the next write."""
        with self.type.device.link.issuer.lock:
            self._readers = readers = self._readers or {}
            readers[weakref.ref(view, readers.pop)] = None
            view.taken = weakref.ref(source), value

    def drop_readers(self) -> None:
        """On the worker their values may share this storage's memory, which would make a write copy it."""
        if readers := self._readers:
            for reference in list(readers):
                if view := reference():
                    view.taken = None
            self._readers = None

    def _is_unshared(self) -> bool:
        if self._readers:
            self.drop_readers()
        return self.handle is not _NO_VALUE and count_references(getattr, self, "handle") == 1


class View(_Described):
    """Making one issues nothing. An op gets its layout as part of the op's own record.

    Attributes:
        taken: For uses that need a handle of the view's own: the storage's value at the time, and the view's.
    """

    __slots__ = ("__weakref__", "is_writable", "offset", "shape", "storage", "strides", "taken", "type")
    shape: Shape
    is_scalar = False
    owner: Any = False  # Only a storage has one.

    def __init__(self, storage: Storage, shape: Shape, strides: Shape, offset: int, is_writable: bool = True) -> None:
        self.storage = storage
        self.shape, self.strides, self.offset = shape, strides, offset
        self.type = storage.type.views[len(shape)]
        self.is_writable = is_writable
        self.taken: tuple[weakref.ref[Handle], Storage] | None = None

    @property
    def layout(self) -> Layout:
        return Layout(self.shape, self.strides, self.offset)

    @property
    def number(self) -> np.generic | None:
        """For a view of one element: that element, if the client knows the storage's value."""
        whole = self.storage.handle.known_value
        return None if whole is None else whole.ravel()[self.offset]

    def current_value(self) -> Storage | None:
        """The value that was taken, unless the storage has been written to since, or the taking may be cancelled."""
        taken = self.taken
        if taken and taken[0]() is self.storage.handle and (not taken[1].is_real or taken[1].handle.is_trusted):
            return taken[1]
        return None


def _fields_of(op_id: int, source: int, inputs: "Sequence[Input]") -> list[int | bytes]:
    """In the order of a packed record, which has the layouts of all views last."""
    fields: list[int | bytes] = [op_id, source]
    layouts: list[int] = []
    for given in inputs:
        if type(given) is View:
            fields.append(given.storage.handle.key)
            layouts.append(given.offset)
            layouts += given.shape + given.strides
        elif type(given) is Storage:
            fields.append(given.handle.key)
        else:
            fields.append(given.tobytes())  # type: ignore[union-attr]
    fields += layouts
    return fields


def _folded(fold: Kernel, inputs: "Sequence[Input]") -> np.generic | None:
    """The result of an op on scalars, if the client knows them all."""
    values = [given.number if isinstance(given, Region) else given for given in inputs]
    for value in values:
        if value is None:
            return None
    result: np.generic = fold(*values)
    return result


Region: TypeAlias = Storage | View
Input: TypeAlias = Storage | View | HostArray | np.generic

_NO_VALUE: Handle = None  # type: ignore[assignment]
_FIRST_WRITE_HOOKS: dict[weakref.ref[Storage], Callable[[], None]] = {}  # Not a slot, which every op would have to set.
