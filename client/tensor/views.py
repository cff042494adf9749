"""Views of a tensor whose shape depends on data, which have no layout yet and must not wait for one."""

import weakref
from collections.abc import Callable

from teletensor.client.tensor.rearrangements import READ_ONLY, Index, Rearrangement
from teletensor.client.tensor.storage import Region, Storage, View
from teletensor.common.errors import Error
from teletensor.common.layout import Layout

# Each pending view in a chain keeps a value on the worker. Past this depth, one wait for the shape is cheaper.
MAX_PENDING_DEPTH = 16


def view_after(step: Rearrangement, region: Region, layout: Layout | None) -> View | None:
    """The view that `step` makes, given `layout = step.applied_to(...)`. None if NumPy would give a copy."""
    if layout is None or (type(step) is Index and step.copies_element and not layout.shape and ... not in step.items):
        return None
    return View(region.storage, *layout, region.is_writable and type(step) not in READ_ONLY)


class PendingView:
    """An op computes its value at once, and that serves until the view is *settled*: given its layout.

    It has to be settled before it is written to, or used after a write to its root. Whether it is a view or a copy
    depends only on layouts, so that can be decided late. A copy then keeps the value from when it was made.

    Attributes:
        origin: Its parent and the step that made it, or once it is settled, the region that it has become.
    """

    __slots__ = ("_root_value", "depth", "origin", "root", "type", "value")
    shape = None
    is_writable = False  # Not before it is settled.

    def __init__(self, parent: "Region | PendingView", step: Rearrangement, value: Storage) -> None:
        self.value = value
        self.type = value.type.wholes[None]
        self.root: Storage = parent.root if isinstance(parent, PendingView) else parent.storage
        self.depth: int = parent.depth + 1 if isinstance(parent, PendingView) else 1
        self._root_value = weakref.ref(self.root.handle)
        self.origin: tuple[Region | PendingView, Rearrangement] | Region = parent, step

    @property
    def is_due(self) -> bool:
        """Whether to settle it now: either that takes no wait, or `value` is out of date."""
        return self.root.refresh() is not None or self._root_value() is not self.root.handle

    def settled(self, learn_shape: Callable[[Storage], object]) -> Region:
        """Issues nothing, and can be repeated, so it is safe from threads and interrupts."""
        chain: list[tuple[PendingView, Rearrangement]] = []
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
                view = view_after(step, region, step.applied_to(region.layout))
            except Error:
                view = None  # The op that computed the value has failed for the same reason.
            region = pending.origin = view or pending.value
        return region
