"""The mutable values that handles stand for: buffers, autograd graphs and random generators."""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from teletensor.common import dtypes
from teletensor.common.device_arrays import Allocation, DeviceArray
from teletensor.common.dtypes import HostArray
from teletensor.common.pytorch.values import Layout
from teletensor.server.devices.pytorch.arrays import owner_of_storage
from teletensor.server.execution.backups import Mutable

T = TypeVar("T")

_DRAWING: defaultdict[torch.device, threading.Lock] = defaultdict(threading.Lock)
_AUTOGRAD_KEYS = (torch._C.DispatchKey.AutogradFunctionality, torch._C.DispatchKey.ADInplaceOrView)


def set_autograd(is_on: bool) -> None:
    """For this thread. Autograd is the client's work, and its bookkeeping here would double the cost of a view."""
    for key in _AUTOGRAD_KEYS:
        torch._C._dispatch_tls_set_dispatch_key_excluded(key, not is_on)


@contextlib.contextmanager
def with_autograd() -> Iterator[None]:
    set_autograd(True)
    try:
        yield
    finally:
        set_autograd(False)


class Buffer(DeviceArray, Mutable):
    """The memory of a tensor and all its views. It keeps the view that was last used, since that is used again."""

    dtype, shape = dtypes.RESOURCE, ()
    offset = 0

    def __init__(self, tensor: torch.Tensor, layout: Layout | None = None) -> None:
        """`layout` is the tensor's own, if it is known."""
        self.base = self.view = tensor
        self.layout = layout

    @property
    def owner(self) -> Allocation | HostArray:
        return owner_of_storage(self.base.untyped_storage())

    @property
    def nbytes(self) -> int:
        return int(self.base.untyped_storage().nbytes())

    def viewed(self, layout: Layout, offset: int) -> torch.Tensor:
        """Torch refuses a view that reaches past the memory."""
        base, (dtype, shape, strides, is_conjugated, is_negated) = self.base, layout
        if base.dtype is not dtype:
            base = base.new_empty(0, dtype=dtype).set_(base.untyped_storage())
        view = base.as_strided(shape, strides, offset)
        self.view, self.layout, self.offset = (
            layout.flagged(view) if is_conjugated or is_negated else view,
            layout,
            offset,
        )
        return self.view


class Graph(Buffer):
    """What one operator's backward pass needs. It is an empty buffer, so that a client can save it as a tensor."""

    def __init__(self, leaves: list[torch.Tensor], results: list[torch.Tensor]) -> None:
        super().__init__(results[0].detach().new_empty(0))
        self.leaves, self.results = leaves, results


class RandomState:
    """A session's random generator.

    Many operators draw only from the process's default generator. So that one takes this state for each draw.
    """

    def __init__(self, state: torch.Tensor) -> None:
        self.state = state

    def draw(self, device: torch.device, operator: Callable[[], T]) -> T:
        default: Any = torch.default_generator if device.type == "cpu" else torch.cuda.default_generators[device.index]
        with _DRAWING[device]:
            default.set_state(self.state)
            result = operator()
            self.state = default.get_state()
        return result
