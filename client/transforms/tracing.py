"""Takes down the ops of one call of a function as a graph, in place of issuing them.

The function sees ordinary tensors, whose handles are `Traced`. So views, writes and tapes work as they always do, and
ops are placed as they would be eagerly. A real storage never changes meanwhile: once the function touches it, a proxy
stands for it, and the proxy's first value is a placeholder that each run feeds anew.
"""

import sys
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn, TypeVar

from teletensor.client.dispatch.dispatcher import naming
from teletensor.client.dispatch.handles import Device, Handle
from teletensor.client.dispatch.op_builder import Operation
from teletensor.client.graphs.graph import Builder, Graph, Output
from teletensor.client.ndarray.tensor import Tensor
from teletensor.client.support.interrupts import intercepting
from teletensor.client.tensor.eager import Eager
from teletensor.client.tensor.interpreter import RECORDERS, Tracer, with_trace
from teletensor.client.tensor.open_sessions import evaluator_for
from teletensor.client.tensor.storage import Input, Region, Storage, View
from teletensor.common import dtypes
from teletensor.common.dtypes import DType
from teletensor.common.errors import FailedPreconditionError, InvalidArgumentError
from teletensor.common.ops.attrs import Attrs
from teletensor.common.ops.binding import BoundOp
from teletensor.common.ops.registry import Op
from teletensor.common.specs import Shape

T = TypeVar("T")

_THREADING_MODULES = ("threading", "queue", "concurrent.futures", "multiprocessing")


class Traced(Handle):
    """A value that exists only while the graph runs. For an op without outputs, `origin` is the op."""

    __slots__ = ("graph", "is_placed", "origin")

    def __init__(self, graph: Graph, origin: Output | Operation, dtype: DType, shape: Shape | None, on: Device) -> None:
        self.__del__ = bool  # type: ignore[assignment]
        self.graph, self.origin = graph, origin
        self.type, self.shape = on.types(dtype).of(shape), shape
        self.constant = self.resource = self.copies = None
        self.is_placed = True  # False for a NumPy argument, which goes to wherever it is used.

    @property
    def key(self) -> NoReturn:  # type: ignore[override]
        raise FailedPreconditionError(
            f"This {self.spec} tensor comes from tracing a tt.function, so it has no value to read or use here, and no "
            "shape if that depends on data. Return it from the function, alone or in a list, tuple or dict. Choose by "
            "value with `where`. Make any lasting state outside, and update it in place: `self.m += g`."
        )


class Proxy(NamedTuple):
    """`storage` has been written to if its value is no longer `placeholder`."""

    storage: Storage
    placeholder: Traced


class Trace(Tracer):
    """What has been taken down so far.

    Attributes:
        proxies: Those of the arguments, and then of the captured storages.
        captures: The real storages that the function touched without being given them.
        resources: The handles of the variables and the like that it touched.
        reshapes: For each reshape that joins axes, the storages before and after it, and the value of the latter.
        effects: The ops that have to run even if no result needs them.
        used_elsewhere: The ids of the storages that other threads have used or made meanwhile.
        shared_work: Those of them that the function seems to have asked for: it was waiting for a thread at the time.
    """

    def __init__(self) -> None:
        super().__init__()
        self.graph = Graph()
        self.evaluator: Eager[Tensor] | None = None
        self.proxies: list[Proxy] = []
        self.captures: list[Storage] = []
        self.resources: set[Handle] = set()
        self.reshapes: list[tuple[Storage, Storage, Handle]] = []
        self.effects: list[Operation] = []
        self.overwrites = False
        self.used_elsewhere: set[int] = set()
        self.shared_work: set[int] = set()
        self._made_elsewhere: set[int] = set()
        self._builder = Builder(self.graph)
        self._captured: dict[Storage, Storage] = {}
        self._first_keys: dict[Storage, int] = {}

    def call(self, function: Callable[[], T]) -> T:
        """Traces the ops that `function` issues on this thread. A signal handler that interrupts it is not traced."""
        with intercepting(lambda _, handler: with_trace(None, handler)):
            try:
                RECORDERS.add(self)
                return with_trace(self, function)
            finally:
                RECORDERS.discard(self)

    def placeholder(self, dtype: DType, shape: Shape, device: Device, is_placed: bool) -> Storage:
        self._join(device)
        with self.graph.device(None):
            (output,) = self.graph.execute("Placeholder", dtype=dtype, shape=shape)
        placeholder = Traced(self.graph, output, dtype, shape, device)
        placeholder.is_placed = is_placed
        return Storage.of(placeholder)

    def proxy(self, dtype: DType, shape: Shape, device: Device, is_placed: bool = True) -> Storage:
        storage = self.placeholder(dtype, shape, device, is_placed)
        assert isinstance(storage.handle, Traced)
        self.proxies.append(Proxy(storage, storage.handle))
        return storage

    def owns(self, handle: Handle) -> bool:
        return isinstance(handle, Traced) and handle.graph is self.graph

    def adopt(self, region: Region) -> Region:
        storage = region.storage
        if not storage.is_real:
            if not self.owns(storage.handle):
                storage.handle.key  # noqa: B018 - It has escaped from another trace, which this explains.
            return region
        if storage.dtype is dtypes.RESOURCE:
            self.resources.add(storage.handle)
            return region  # It never changes, so the graph captures it as it is.
        if storage not in self._captured:
            shape = self._join(storage.device).learn_shape(storage)
            self._captured[storage] = self.proxy(storage.dtype, shape, storage.device)
            self._captured[storage].is_scalar = storage.is_scalar
            self.captures.append(storage)
            self._first_keys[storage] = storage.handle.key
            if id(storage) in self._made_elsewhere:
                self.shared_work |= self.used_elsewhere
        proxy = self._captured[storage]
        return View(proxy, *region.layout, region.is_writable) if isinstance(region, View) else proxy

    def record(
        self,
        op: Op,
        inputs: Sequence[Input],
        attrs: Attrs,
        device: Device | None,
        controls: Sequence[Storage],
        on: Device,
    ) -> tuple[BoundOp, Device, list[Storage]]:
        evaluator = self._join(on)
        handles = [given.handle for given in inputs if isinstance(given, Storage)]
        placed = [handle for handle in handles if not isinstance(handle, Traced) or handle.is_placed]
        if not all(self.owns(control.handle) for control in controls):
            raise InvalidArgumentError("Inside a tt.function, a control input must come from inside it too.")
        if op.name == "ArrayCheckWrite":  # In a chain, the last check stands for all, and only the first can fail.
            controls = [*controls, *self.checks[-1:]]
        with naming(op.name):
            chosen = evaluator.placer.choose(placed or handles, evaluator.placer.requested(device))
            given, awaited = ([_in_graph(item, evaluator) for item in items] for items in (inputs, controls))
            operation = self._builder.add(op, None, given, attrs, chosen, awaited)
        node = self._builder.nodes[-1]
        results = [Traced(self.graph, it, it.dtype, it.known_shape, chosen) for it in operation.outputs]
        results = results or [Traced(self.graph, operation, dtypes.BOOL, (), chosen)]
        results[0].resource = node.resource
        if op.stateful or not operation.outputs:
            self.effects.append(operation)
        self.overwrites |= op.overwrites
        return node.bound, chosen, list(map(Storage.of, results))

    def note_reshape(self, source: Storage, result: Storage) -> None:
        self.reshapes.append((source, result, result.handle))

    def note_outside_use(self, storage: Storage, is_new: bool) -> None:
        if threading.get_ident() == self.thread:
            return  # A signal handler, which the function cannot be relying on.
        identity = id(storage.handle if storage.dtype is dtypes.RESOURCE else storage)
        self.used_elsewhere.add(identity)
        if is_new:
            self._made_elsewhere.add(identity)
        frame = sys._current_frames().get(self.thread)
        if frame and str(frame.f_globals.get("__name__")).startswith(_THREADING_MODULES):
            self.shared_work.add(identity)

    def check_order(self, written: Sequence[Storage]) -> None:
        """Other threads' ops have run already, and the traced ones have not. That is wrong if they share state."""
        changed = [storage for storage, key in self._first_keys.items() if storage.handle.key != key]
        if not self.shared_work.isdisjoint(map(id, (*written, *changed, *self.resources))):
            raise FailedPreconditionError(
                "A tt.function traces only the thread that calls it, but this one shares a variable, or a tensor that "
                "is written to, with ops on another thread. Issue those ops on the calling thread."
            )

    def _join(self, device: Device) -> Eager[Tensor]:
        self.evaluator = self.evaluator or evaluator_for(device)
        if device.session is not self.evaluator.placer.first.session:
            raise InvalidArgumentError("A tt.function works in one session, but this one uses tensors of two.")
        return self.evaluator


def _in_graph(given: Input, evaluator: Eager[Tensor]) -> object:
    if not isinstance(given, Storage):
        return given
    return given.handle.origin if isinstance(given.handle, Traced) else Tensor(given, evaluator)
