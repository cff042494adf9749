"""Takes down the ops of one call of a function as a graph, in place of issuing them.

The function sees ordinary tensors, whose handles are `Traced`. So views, writes and tapes work as they always do, and
ops are placed as they would be eagerly. A real tensor never changes meanwhile: once the function touches it, a proxy
stands for it, and the proxy's first value is a placeholder that each run feeds anew.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

from teletensor.client.dispatch.dispatcher import naming
from teletensor.client.dispatch.handles import Device, Handle
from teletensor.client.dispatch.op_builder import Operation
from teletensor.client.dispatch.placer import DeviceLike
from teletensor.client.graphs.graph import Graph, Output
from teletensor.client.tensor import tape
from teletensor.client.tensor.interpreter import tracing
from teletensor.client.tensor.tensor import Tensor
from teletensor.client.tensor.views import View
from teletensor.common import dtypes
from teletensor.common.dtypes import DType, HostArray
from teletensor.common.errors import FailedPreconditionError, InvalidArgumentError
from teletensor.common.ops.attrs import Attrs
from teletensor.common.ops.registry import Op
from teletensor.common.specs import Shape, spec_of


class Traced(Handle):
    """A value that exists only while the graph runs. For an op without outputs, `origin` is the op."""

    __slots__ = ("is_placed", "origin")

    def __init__(self, origin: Output | Operation, dtype: DType, shape: Shape | None, device: Device) -> None:
        self.__del__ = bool  # type: ignore[assignment]
        self.origin = origin
        self.device = device
        self.spec = spec_of(dtype, shape, device.name)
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
    """`tensor` has been written to if its value is no longer `placeholder`."""

    tensor: Tensor
    placeholder: Traced


class Trace:
    """What has been taken down so far.

    Attributes:
        proxies: Those of the arguments, and then of the captured tensors.
        captures: The real bases that the function touched without being given them.
        resources: The ids of the handles of the variables and the like that it touched.
        arrays: The NumPy arrays that it took values from, by id.
        reshapes: For each reshape that joins axes, the bases before and after it, and the value of the latter.
        effects: The ops that have to run even if no result needs them.
        checks: Tensors that fail if a write would, and that a call waits for before it writes.
    """

    def __init__(self) -> None:
        self.graph = Graph()
        self.session: Any = None
        self.proxies: list[Proxy] = []
        self.captures: list[Tensor] = []
        self.resources: set[int] = set()
        self.arrays: dict[int, HostArray] = {}
        self.reshapes: list[tuple[Tensor, Tensor, Handle]] = []
        self.effects: list[Operation] = []
        self.checks: list[Tensor] = []
        self.overwrites = False
        self._captured: dict[int, Tensor] = {}

    def proxy(self, dtype: DType, shape: Shape, device: Device, is_placed: bool = True) -> Tensor:
        self._join(device.session)
        with self.graph.device(None):
            (output,) = self.graph.execute("Placeholder", dtype=dtype, shape=shape)
        placeholder = Traced(output, dtype, shape, device)
        placeholder.is_placed = is_placed
        self.proxies.append(Proxy(Tensor(placeholder), placeholder))
        return self.proxies[-1].tensor

    def owns(self, handle: Traced) -> bool:
        return getattr(handle.origin, "graph", None) is self.graph

    def adopt(self, tensor: Tensor) -> Tensor:
        """What stands for a tensor in this trace."""
        handle = tensor._root._handle
        if isinstance(handle, Traced):
            if not self.owns(handle):
                handle.key  # noqa: B018 - It has escaped from another trace, which this explains.
            return tensor
        if handle.spec.dtype is dtypes.RESOURCE:
            self.resources.add(id(handle))
            return tensor  # It never changes, so the graph captures it as it is.
        with tracing(None):
            tensor._settled_layout()
            base = tensor._root
            shape = base.shape
        if id(base) not in self._captured:
            self._captured[id(base)] = self.proxy(base.dtype, shape, base.device)
            self.captures.append(base)
        proxy = self._captured[id(base)]
        return proxy._viewing(tensor._view._replace(base=proxy)) if type(tensor._view) is View else proxy

    def record(
        self,
        session: Any,
        op: Op,
        given: list[Any],
        attrs: Attrs,
        device: DeviceLike | None,
        controls: Sequence[Handle],
    ) -> tuple[list[Tensor], Handle]:
        self._join(session)
        operands = [self.adopt(item) if isinstance(item, Tensor) else item for item in given]
        handles = [item._handle for item in operands if isinstance(item, Tensor)]
        placed = [handle for handle in handles if getattr(handle, "is_placed", True)]
        placer = session._dispatcher.placer
        if not all(isinstance(control, Traced) for control in controls):
            raise InvalidArgumentError("Inside a tt.function, a control input must come from inside it too.")
        with naming(op.name):
            chosen = placer.choose(placed or handles, placer.requested(device))
            inputs = [getattr(item._handle, "origin", item) if isinstance(item, Tensor) else item for item in operands]
            awaited = [control.origin for control in controls if isinstance(control, Traced)]
            operation = self.graph._add(op, None, inputs, attrs, chosen, awaited)
        node = self.graph._nodes[-1]
        results = [Traced(output, output.dtype, output._known_shape, chosen) for output in operation.outputs]
        done = results[0] if results else Traced(operation, dtypes.BOOL, (), chosen)
        done.resource = node.resource
        if op.stateful or not results:
            self.effects.append(operation)
        self.overwrites |= op.overwrites
        outputs = list(map(Tensor, results))
        if tape.OPEN_TAPES:
            tape.record(node.bound, chosen, operands, outputs)
        return outputs, done

    def _join(self, session: Any) -> None:
        self.session = self.session or session
        if session is not self.session:
            raise InvalidArgumentError("A tt.function works in one session, but this one uses tensors of two.")
