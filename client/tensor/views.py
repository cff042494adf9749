"""Views whose layout depends on data, through a shape or an index, and which must not wait for it."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from teletensor.client.tensor.interpreter import Untraceable, with_trace
from teletensor.client.tensor.rearrangements import READ_ONLY, Index, Rearrangement
from teletensor.client.tensor.storage import Region, Storage, View
from teletensor.common.errors import Error
from teletensor.common.layout import BASIC_TYPES, Layout

# Each pending view in a chain keeps a value on the worker. Past this depth, one wait for the shape is cheaper.
MAX_PENDING_DEPTH = 16


def view_after(step: Rearrangement, region: Region, layout: Layout | None) -> View | None:
    """The view that `step` makes, given `layout = step.applied_to(...)`. None if NumPy would give a copy."""
    if layout is None or (type(step) is Index and step.copies_element and not layout.shape and ... not in step.items):
        return None
    return View(region.storage, *layout, region.is_writable and type(step) not in READ_ONLY)


class Pick(NamedTuple):
    """A basic index, but with tensors that may be scalars in place of some integers. Nothing else refers to those."""

    items: tuple[Any, ...]

    def as_index(self) -> Index | None:
        """Waits for the integers. None if one of them is an array after all."""
        tensors = [item for item in self.items if type(item) not in BASIC_TYPES]
        if not all(tensor.root.is_real for tensor in tensors):
            raise Untraceable("it writes to a view whose position is a tensor, or to the base of such a view")
        if any(tensor.shape for tensor in tensors):
            return None
        items = with_trace(None, lambda: [it if type(it) in BASIC_TYPES else int(it) for it in self.items])
        return Index(items, copies_element=True)


class PendingView:
    """An op computes its value at once, and that serves until the view is *settled*: given its layout.

    It has to be settled before it is written to, or used after a write to its root. Whether it is a view or a copy
    depends only on layouts, so that can be decided late. A copy then keeps the value from when it was made.

    Attributes:
        origin: Its parent and the step that made it, or once it is settled, the region that it has become.
        is_picked: Its layout needs the value of an index, and not only a shape.
    """

    __slots__ = ("_root_value", "depth", "is_picked", "origin", "root", "type", "value")
    shape = None
    is_writable = False  # Not before it is settled.

    def __init__(self, parent: "Region | PendingView", step: Rearrangement | Pick, value: Storage) -> None:
        self.value = value
        self.type = value.type.wholes[None]
        self.root: Storage = parent.root if isinstance(parent, PendingView) else parent.storage
        self.depth: int = parent.depth + 1 if isinstance(parent, PendingView) else 1
        self.is_picked: bool = type(step) is Pick or (isinstance(parent, PendingView) and parent.is_picked)
        self._root_value = weakref.ref(self.root.handle)
        self.origin: tuple[Region | PendingView, Rearrangement | Pick] | Region = parent, step

    @property
    def is_due(self) -> bool:
        """Whether to settle it now: either that takes no wait, or `value` is out of date."""
        return (not self.is_picked and self.root.refresh() is not None) or self._root_value() is not self.root.handle

    def settled(self, learn_shape: Callable[[Storage], object]) -> Region:
        """Issues nothing, and can be repeated, so it is safe from threads and interrupts."""
        chain: list[tuple[PendingView, Rearrangement | Pick]] = []
        region: Region | PendingView = self
        while isinstance(region, PendingView):
            if isinstance(origin := region.origin, tuple):
                chain.append((region, origin[1]))
                region = origin[0]
            else:
                region = origin
        for pending, step in reversed(chain):
            learn_shape(region.storage)
            try:
                known = step.as_index() if isinstance(step, Pick) else step
                view = None if known is None else view_after(known, region, known.applied_to(region.layout))
            except Error:
                view = None  # The op that computed the value has failed for the same reason.
            region = pending.origin = view or pending.value
        return region
