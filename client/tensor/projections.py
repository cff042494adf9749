"""Views in another dtype, such as `z.real`. A storage has one dtype, so their values are computed from their source."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from teletensor.client.tensor.interpreter import adopted
from teletensor.client.tensor.scalars import is_scalar, scalar_if
from teletensor.client.tensor.storage import Region, View
from teletensor.client.tensor.views import PendingView
from teletensor.common.dtypes import DType


class Conversion(NamedTuple):
    """How a view's values follow from those of its source.

    Attributes:
        write: From old elements of the source and new ones of the view, makes the source's. None if it is read-only.
        is_elementwise: Then a view of the result is the conversion of the same view of the source.
    """

    dtype: DType
    read: Callable[[Any], Any]
    write: Callable[[Any, Any], Any] | None = None
    is_elementwise: bool = True

    def of(self, source: Any) -> Any:
        """The view, as a tensor. A scalar has no views, so it gives another scalar."""
        if not isinstance(source.region, Projection) and is_scalar(source.resolved()):
            return scalar_if(True, self.read(source).copy())
        return type(source)(Projection(source, self), source.evaluator)


class Projection(PendingView):
    """A view that is never settled. Its value is computed when it is used, and kept until the source is written to."""

    __slots__ = ("_computed", "conversion", "source")

    def __init__(self, source: Any, conversion: Conversion) -> None:
        self.source, self.conversion = source, conversion
        self.origin = self.root = source.root
        self.type = source.device.types(conversion.dtype)[None]
        self._computed: tuple[weakref.ref[Any], object, Any] | None = None

    @property
    def has_gaps(self) -> bool:
        """Whether each element is only a part of one of the source's."""
        return self.conversion.is_elementwise and self.type.dtype.itemsize < self.source.dtype.itemsize

    def current(self, settle: bool) -> Region:
        """The value now. It is read-only, since a write to it would not reach the source."""
        root, computed = adopted(self.root).storage, self._computed
        is_current = computed and computed[0]() is root.handle and computed[1] is root.tracked
        if not (computed and is_current and (not root.is_real or computed[2].root.handle.is_trusted)):
            computed = self._computed = weakref.ref(root.handle), root.tracked, self.conversion.read(self.source)
        region: Region = computed[2].resolved(settle)
        return region if region.shape is None else View(region.storage, *region.layout, False)

    def viewed(self, tensor: Any, view: Callable[[Any], Any], commutes: bool = True) -> Any:
        """`view(tensor)` for the tensor that has this region, such that it too follows the source."""
        if commutes and self.conversion.is_elementwise:
            return self.conversion.of(view(self.source))

        def view_now(whole: Any) -> Any:
            return view(type(whole)(whole.resolved(settle=True), whole.evaluator))

        result = view_now(tensor)
        is_view = result.root is tensor.resolved().storage
        return Conversion(tensor.dtype, view_now, is_elementwise=False).of(tensor) if is_view else result

    def forget(self) -> None:
        """On the worker the value may share the source's memory, which would make a write copy all of that."""
        self._computed = None
