"""Views and writes, over values that never change.

A tensor is a *base*, which holds a value, or a *view*, which is a layout of a base. A write binds the base to a new
value. Making a view issues nothing: it takes its value from the base when it is first used, and keeps it until the base
is written to. Dropping those values first is also what lets the worker reuse the base's memory.

A view of a tensor whose shape depends on data has no layout yet, and must not wait for one. It gets its value from an
op at once, and is *unsettled* until a write, or a view of it, needs the layout.

A base has no value only in the middle of a write, which holds the issuer's lock.
"""

import sys
import threading
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from teletensor.client.dispatch.handles import Device, Handle
from teletensor.client.tensor import shapes
from teletensor.client.tensor.interpreter import TRACE
from teletensor.client.tensor.operand import Operand
from teletensor.client.tensor.tape import Tracked
from teletensor.common.dtypes import DType
from teletensor.common.errors import InvalidArgumentError
from teletensor.common.layout import BasicIndex, Layout, joins_axes, row_major
from teletensor.common.ops.attrs import Attrs
from teletensor.common.specs import Shape

# A small part of a base is copied when it is used. Then whatever holds on to it (a tape, a transfer, a variable) does
# not make the next write copy the whole base.
_SMALL_PART_BYTES = 256 << 10
_SMALL_PART_SHARE = 8


class View(NamedTuple):
    base: Any
    layout: Layout
    is_writable: bool


class Unsettled(NamedTuple):
    """The call that made the view, to repeat once the shape of `parent` is known."""

    parent: Any
    method: str
    argument: Any


class Viewable(Operand):
    """`_node` is what tapes know of `_value`. `_readers` are the views that hold a value taken from this base."""

    __slots__ = ("__weakref__", "_device", "_node", "_readers", "_turn", "_value", "_view")

    def __init__(self, handle: Handle) -> None:
        self._value: Handle | None = handle
        self._device: Device = handle.device
        self._node: Tracked | None = None
        self._view: View | Unsettled | None = None
        self._readers: dict[weakref.ref[Viewable], None] | None = None

    @property
    def dtype(self) -> DType:
        return (self._value or self._root._handle).spec.dtype

    @property
    def shape(self) -> Shape:
        """Known at once, unless it depends on data. Then the first use waits for the op."""
        if (shape := self._known_shape) is None:
            handle = self._handle
            self._device.session._dispatcher.wait(handle)
            shape = handle.spec.shape
        assert shape is not None
        return shape

    def copy(self) -> Self:
        """A tensor of its own. It shares memory with a whole tensor until either is written to."""
        if type(self._view) is View:
            return self._read(self._view, copy=True)
        return self._snapshot()

    @property
    def _handle(self) -> Handle:
        return self._value or self._take_value()

    @property
    def _known_shape(self) -> Shape | None:
        return self._view.layout.shape if type(self._view) is View else (self._value or self._handle).spec.shape

    @property
    def _evaluator(self) -> Any:
        return self._device.session

    @property
    def _root(self) -> Any:
        root = self
        while root._view is not None:
            root = root._view[0]
        return root

    def _snapshot(self) -> Self:
        """A base with the value that this tensor has now."""
        source = self._traced()
        snapshot = type(self)(source._handle)
        snapshot._node = source._node
        return snapshot

    def _traced(self) -> Self:
        """While a function is being traced, what stands for this tensor there."""
        trace = TRACE.get()
        return self if trace is None else trace.adopt(self)

    def _pick(self, index: BasicIndex) -> Any:
        if (layout := self._layout()) is None:
            return self._unsettled("_pick", index)
        view = self._view_at(layout.indexed(index))
        # NumPy gives a single element as a scalar, which later writes do not reach.
        return self._viewing(view) if view.layout.shape or ... in index else self._read(view, copy=True)

    def _slice(self, index: BasicIndex) -> Any:
        layout = self._layout()
        return (
            self._unsettled("_slice", index) if layout is None else self._viewing(self._view_at(layout.indexed(index)))
        )

    def _permute(self, axes: Shape | None) -> Any:
        if (layout := self._layout()) is None:
            return self._unsettled("_permute", axes)
        return self._viewing(self._view_at(layout.permuted(shapes.permutation(axes, layout.shape))))

    def _reshape(self, shape: Shape, may_copy: bool = True) -> Any:
        if (layout := self._layout()) is None:
            return self._unsettled("_reshape", shape)
        shape = shapes.reshaped(layout.shape, shape)
        if reshaped := layout.reshaped(shape):
            result = self._viewing(self._view_at(reshaped))
        elif may_copy:
            result = self._evaluator._apply_all("Reshape", [self, np.array(shape, np.int64)], {}, self._device)[0]
        else:
            raise InvalidArgumentError(f"This view of shape {layout.shape} cannot become {shape} without a copy.")
        if (trace := TRACE.get()) is not None and joins_axes(layout.shape, shape):
            trace.reshapes.append((self._root, result._root, result._root._handle))
        return result

    def _broadcast(self, shape: Shape) -> Any:
        if (layout := self._layout()) is None:
            return self._unsettled("_broadcast", shape)
        return self._viewing(
            self._view_at(layout.broadcast(shapes.stretched(layout.shape, tuple(shape))), is_writable=False)
        )

    def _diagonal(self, offset: int) -> Any:
        self._require_matrices()
        return self._viewing(self._view_at(self._settled_layout().diagonal(offset), is_writable=False))

    def _overwrite(self, op_type: str, inputs: Sequence[Any], attrs: Attrs) -> None:
        """Binds this base to the output of an op that overwrites it."""
        self._settle_readers()
        self._device.session._overwrite(op_type, self, inputs, attrs)

    def _rebind(self, result: "Viewable") -> None:
        """Binds this base to the value of another tensor, of the same dtype and shape and on the same device."""
        base, handle = self._traced(), result._traced()._handle
        base._settle_readers()
        with self._lock:
            if handle.spec.shape is None:  # Views rely on it, if the base knows it.
                handle.spec = base._handle.spec
            base._drop_readers()
            base._value, base._node = handle, result._node

    def _surrender(self, box: list[Handle]) -> bool:
        """Leaves the value to `box`, which holds it already, and tells whether nothing else does. Hold the lock."""
        if self._readers:
            self._drop_readers()
        self._value = None
        return sys.getrefcount(box[0]) == 2  # The box, and the argument.

    @property
    def _lock(self) -> Any:
        return self._device._link.issuer.lock

    def _turns(self) -> threading.RLock:
        """For traced functions that write to this base, and may wait meanwhile. Made on demand, since few need it."""
        with self._lock:
            if not hasattr(self, "_turn"):
                self._turn = threading.RLock()
            return self._turn

    def _layout(self) -> Layout | None:
        """None if it would take waiting."""
        view = self._view
        if type(view) is View:
            return view.layout
        shape = (self._value or self._handle).spec.shape
        return None if shape is None else row_major(shape) if view is None else self._settled_layout()

    def _settled_layout(self) -> Layout:
        if type(self._view) is not View:
            self._root._settle_readers()
        return self._view.layout if type(self._view) is View else row_major(self.shape)

    def _view_at(self, layout: Layout, is_writable: bool = True) -> View:
        view = self._view
        if type(view) is View:
            return View(view.base, layout, view.is_writable and is_writable)
        return View(self, layout, is_writable)

    def _viewing(self, view: View) -> Self:
        tensor = object.__new__(type(self))
        tensor._value = tensor._node = tensor._readers = None
        tensor._device, tensor._view = self._device, view
        return tensor

    def _read(self, view: View, copy: bool) -> Self:
        shape, strides, offset = view.layout
        attrs = {"shape": shape, "strides": strides, "copy": copy}
        device = self._device
        result: Self = device.session._apply_all("ArrayView", (view.base, np.int64(offset)), attrs, device)[0]
        return result

    def _take_value(self) -> Handle:
        view = self._view
        if type(view) is not View:
            with self._lock:
                assert self._value is not None
                return self._value
        base, layout = view.base, view.layout
        whole = base._handle
        if layout == row_major(whole.spec.shape):
            source = base
        else:
            size = layout.size * whole.spec.dtype.itemsize
            source = self._read(view, copy=size <= min(_SMALL_PART_BYTES, whole.spec.nbytes // _SMALL_PART_SHARE))
        handle: Handle = source._handle
        with self._lock:
            self._node = source._node
            if base._value is whole and self._value is None:  # Or another thread has come between.
                base._add_reader(self)
                self._value = handle
        return handle

    def _add_reader(self, view: "Viewable") -> None:
        self._readers = readers = self._readers or {}
        readers[weakref.ref(view, readers.pop)] = None

    def _live_readers(self) -> list["Viewable"]:
        return [view for reference in list(self._readers or ()) if (view := reference()) is not None]

    def _drop_readers(self) -> None:
        if self._readers:
            views = self._live_readers()
            for view in views:
                view._value = view._node = None
            self._readers.clear()

    def _unsettled(self, method: str, argument: Any) -> Any:
        if (traced := self._traced()) is not self:
            return getattr(traced, method)(argument)
        with self._device.session.device(self._device):
            view = getattr(Operand, "_slice" if method == "_pick" else method)(self, argument)
        view._view = Unsettled(self, method, argument)
        with self._lock:
            self._root._add_reader(view)
        return view

    def _settle_readers(self) -> None:
        """Gives each unsettled view of this base its layout. One that turns out to be a copy becomes a base."""
        if not self._readers or not any(type(view._view) is Unsettled for view in self._live_readers()):
            return
        self.shape  # noqa: B018 - Waits, which must not happen under the lock.
        with self._lock:
            views = self._live_readers()
            self._readers.clear()
        for view in views:  # Parents come first.
            if type(view._view) is Unsettled:
                parent, method, argument = view._view
                view._view = getattr(parent, method)(argument)._view
            if view._view is not None:
                view._value = view._node = None
            else:
                view.shape  # noqa: B018 - So that the views of it get layouts too.
