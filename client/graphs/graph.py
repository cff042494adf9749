"""`Graph`: ops that are built now and run later, any number of times, in any session.

A graph only grows, and a node's inputs come before it, so the order of building is an order of running. Nodes refer to
each other by position and never to their graph: with no cycles, a dropped graph frees what workers keep for it at once.
"""

import contextlib
import itertools
import re
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np

from teletensor.client.dispatch.dispatcher import naming
from teletensor.client.dispatch.handles import ResourceSpec, resource_made_by
from teletensor.client.dispatch.op_builder import ExecutionEnvironment, Operation, OpRequest
from teletensor.client.dispatch.placer import GRAPH_SCOPE, DeviceLike, device_name
from teletensor.client.support import callsite
from teletensor.client.tensor.inputs import constant_value, flatten_inputs
from teletensor.client.tensor.operand import Evaluator, Operand
from teletensor.client.tensor.tensor import Tensor
from teletensor.common import dtypes
from teletensor.common.device_names import DeviceName
from teletensor.common.dtypes import DType, HostArray
from teletensor.common.errors import FailedPreconditionError, InvalidArgumentError
from teletensor.common.ops import OPS
from teletensor.common.ops.attrs import Attrs
from teletensor.common.ops.binding import BoundOp, bind_flat, convert_attrs
from teletensor.common.ops.registry import Op
from teletensor.common.specs import PartialShape, Shape, TensorSpec, spec_of

_NAME = re.compile(r"[A-Za-z0-9.][A-Za-z0-9._/>-]*")
_PLACEHOLDERS = ("Placeholder", "PlaceholderWithDefault")


class Ref(NamedTuple):
    node: int
    output: int


@dataclass(frozen=True, slots=True)
class Node:
    """`attrs` are those that were set; `bound` has them all. An input is an output, an array, or an eager tensor."""

    name: str
    bound: BoundOp
    attrs: Attrs
    inputs: tuple[Ref | HostArray | Tensor, ...]
    controls: tuple[int, ...]
    device: DeviceName
    source: int
    outputs: tuple[TensorSpec, ...]
    resource: ResourceSpec | None

    @property
    def type(self) -> str:
        return self.bound.op.name

    def declared_shape(self, output: int) -> PartialShape:
        shape: PartialShape = self.attrs.get("shape") if self.type in _PLACEHOLDERS else self.outputs[output].shape
        return shape


class Output(Operand):
    """One output of one op in a graph. It has the operators of a tensor, but no value until a session runs it."""

    __slots__ = ("_ref", "graph")

    def __init__(self, graph: "Graph", ref: Ref) -> None:
        self.graph = graph
        self._ref = ref

    @property
    def name(self) -> str:
        return f"{self._node.name}:{self._ref.output}"

    @property
    def operation(self) -> Operation:
        return self.graph._operation(self._ref.node)

    @property
    def dtype(self) -> DType:
        return self._node.outputs[self._ref.output].dtype

    @property
    def shape(self) -> PartialShape:
        """None if it depends on data, or on a placeholder whose shape is not fully given."""
        return self._node.declared_shape(self._ref.output)

    def __repr__(self) -> str:
        return f"<Output {self.name!r}, {self._node.outputs[self._ref.output]}>"

    def _has_no_value(self, *_: Any, **__: Any) -> NoReturn:
        raise FailedPreconditionError(f"{self!r} is part of a graph and has no value. Fetch it with session.run().")

    numpy = __array__ = __bool__ = __int__ = __float__ = __iter__ = _has_no_value

    @property
    def _node(self) -> Node:
        return self.graph._nodes[self._ref.node]

    @property
    def _known_shape(self) -> Shape | None:
        return self._node.outputs[self._ref.output].shape

    @property
    def _resource(self) -> ResourceSpec | None:
        return self._node.resource

    @property
    def _evaluator(self) -> Evaluator:
        return self.graph


class _Done(NamedTuple):
    graph: "Graph"
    node: int


class Graph(ExecutionEnvironment):
    """Tensors and variables that its ops use are read anew on each run. NumPy values are taken as they are now."""

    _defers = True

    def __init__(self) -> None:
        self._nodes: list[Node] = []
        self._positions: dict[str, int] = {}
        self._suffixes: dict[str, Iterator[int]] = defaultdict(itertools.count)
        self._lock = threading.Lock()

    @property
    def operations(self) -> list[Operation]:
        return [self._operation(position) for position in range(len(self._nodes))]

    def operation(self, name: str) -> Operation:
        return self._operation(self._position(name))

    @contextlib.contextmanager
    def device(self, device: DeviceLike | None) -> Iterator[None]:
        """A scope in which the ops that this thread or task builds go to `device`, which a run resolves."""
        token = GRAPH_SCOPE.set(DeviceName() if device is None else device_name(device).inside(GRAPH_SCOPE.get()))
        try:
            yield
        finally:
            GRAPH_SCOPE.reset(token)

    def __repr__(self) -> str:
        return f"<Graph of {len(self._nodes)} ops>"

    def _build(self, request: OpRequest) -> Operation:
        op, attrs = request.op, request.attrs
        with naming(op.name):
            if op.name == "Const":
                value = constant_value(op, attrs)
                attrs = {"value": value, "dtype": value.dtype}
            attrs = convert_attrs(op, attrs)
            given = flatten_inputs(self, op, request.inputs, attrs)
            return self._add(op, request.name, given, attrs, request.device, request.controls)

    def _add(
        self, op: Op, name: str | None, given: Sequence[Any], attrs: Attrs, device: Any, awaited: Sequence[Any]
    ) -> Operation:
        """Takes flat inputs and canonical attrs."""
        inputs = tuple(map(self._input, given))
        specs = list(map(self._spec, inputs))
        bound = bind_flat(op, [spec.dtype for spec in specs], attrs)
        constants = {position: self._constant(inputs[position]) for position in bound.const_positions}
        outputs = bound.infer(specs, {at: value for at, value in constants.items() if value is not None}, "")
        if op.name in _PLACEHOLDERS:  # What is fed may have any shape that fits, whatever the default's is.
            shape = attrs.get("shape")
            outputs = [spec_of(outputs[0].dtype, None if shape is None or None in shape else shape, "")]
        controls = tuple(map(self._node_of, awaited))
        device = device_name(device).inside(GRAPH_SCOPE.get())
        resource = resource_made_by(op, attrs, given)
        with self._lock:
            name, position = self._new_name(name, op.name), len(self._nodes)
            node = Node(name, bound, attrs, inputs, controls, device, callsite.caller(), tuple(outputs), resource)
            self._nodes.append(node)
            self._positions[name] = position
        return self._operation(position)

    def _apply(self, op_type: str, *inputs: Any, **attrs: Any) -> Any:
        return self._build(OpRequest(OPS[op_type], None, inputs, attrs)).outputs[0]

    def _apply_all(self, op_type: str, inputs: Sequence[Any], attrs: Attrs, device: Any = None) -> list[Any]:
        return self._build(OpRequest(OPS[op_type], None, inputs, dict(attrs), device)).outputs

    def _colocate(self, op_type: str, operands: list[Any]) -> list[Any]:
        return operands

    def _operation(self, position: int) -> Operation:
        node = self._nodes[position]
        outputs = [Output(self, Ref(position, number)) for number in range(len(node.outputs))]
        return Operation(node.name, node.type, outputs, _Done(self, position))

    def _position(self, name: str) -> int:
        if name not in self._positions:
            some = ", ".join(map(repr, itertools.islice(self._positions, 10)))
            raise InvalidArgumentError(f"The graph has no op named {name!r:.80}. Its first ones are: {some}.")
        return self._positions[name]

    def _ref_of(self, output: Any) -> Ref:
        """Finds an output by itself or by name."""
        if isinstance(output, Output) and output.graph is self:
            return output._ref
        if not isinstance(output, str):
            hint = "Operations go in `targets`" if isinstance(output, Operation) else "Give one, or a name like 'sum:0'"
            raise InvalidArgumentError(f"{output!r:.80} is not an output of this graph. {hint}.")
        name, _, number = output.strip().partition(":")
        position = self._position(name)
        count = len(self._nodes[position].outputs)
        if not re.fullmatch("[0-9]{0,9}", number) or int(number or 0) >= count:
            raise InvalidArgumentError(f"The graph has no output {output!r:.80}: {name!r} has {count} outputs.")
        return Ref(position, int(number or 0))

    def _node_of(self, operation: Any) -> int:
        """Finds an op by itself, by an output, or by the name of either."""
        if isinstance(operation, str) and ":" not in operation:
            return self._position(operation.strip())
        if isinstance(operation, str | Output):
            return self._ref_of(operation).node
        done = getattr(operation, "_done", None)
        if not isinstance(done, _Done) or done.graph is not self:
            raise InvalidArgumentError(f"{operation!r:.80} is not an operation of this graph.")
        return done.node

    def _input(self, given: Operand | HostArray) -> Ref | HostArray | Tensor:
        if isinstance(given, Tensor):
            return given
        if isinstance(given, np.ndarray):
            return np.array(given, dtypes.as_dtype(given.dtype), order="C")
        return self._ref_of(given)

    def _spec(self, given: Ref | HostArray | Tensor) -> TensorSpec:
        if isinstance(given, Ref):
            return self._nodes[given.node].outputs[given.output]
        return given._handle.spec if isinstance(given, Tensor) else spec_of(given.dtype, given.shape, "")

    def _constant(self, given: Ref | HostArray | Tensor) -> HostArray | None:
        if isinstance(given, Ref):
            node = self._nodes[given.node]
            return node.attrs["value"] if node.type == "Const" else None
        return None if isinstance(given, Tensor) else given

    def _new_name(self, wanted: str | None, op_type: str) -> str:
        if wanted is None:
            names = (f"{op_type}_{number}" if number else op_type for number in self._suffixes[op_type])
            return next(name for name in names if name not in self._positions)
        if not isinstance(wanted, str) or not _NAME.fullmatch(wanted):
            raise InvalidArgumentError(f"{wanted!r:.80} is not a name: a letter, digit or '.', then those or '_-/>'")
        if wanted in self._positions:
            raise InvalidArgumentError(f"the graph already has an op named {wanted!r}. Choose another name, or none")
        return wanted
