"""`Graph`: ops that are built now and run later, any number of times, in any session.

A graph only grows, and a node's inputs come before it, so the order of building is an order of running. Nodes refer to
each other by position and never to their graph: with no cycles, a dropped graph frees what workers keep for it at once.
"""

import itertools
import re
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import numpy as np

from teletensor.client.dispatch.dispatcher import naming
from teletensor.client.dispatch.handles import Device, ResourceSpec, resource_made_by
from teletensor.client.dispatch.op_builder import ExecutionEnvironment, Operation, OpRequest
from teletensor.client.dispatch.placer import SCOPES, DeviceLike, Scope, device_name
from teletensor.client.dispatch.plans import Call
from teletensor.client.ndarray.protocols import NumpyProtocols
from teletensor.client.ndarray.tensor import Tensor
from teletensor.client.support import callsite
from teletensor.client.support.interrupts import uninterrupted
from teletensor.client.tensor.inputs import constant_value, flatten_inputs
from teletensor.client.tensor.operand import Operand, lower_and_run, suits_operators
from teletensor.common import dtypes
from teletensor.common.device_names import DeviceName
from teletensor.common.dtypes import DType, HostArray
from teletensor.common.errors import FailedPreconditionError, InvalidArgumentError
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


@dataclass(slots=True)
class Definition:
    """A graph's nodes, and their positions by name."""

    nodes: list[Node] = field(default_factory=list)
    positions: dict[str, int] = field(default_factory=dict)
    suffixes: dict[str, Iterator[int]] = field(default_factory=lambda: defaultdict(itertools.count))
    lock: threading.RLock = field(default_factory=threading.RLock)


class Output(Operand, NumpyProtocols):
    """One output of one op in a graph. It has the operators of a tensor, but no value until a session runs it."""

    __slots__ = ("evaluator", "graph", "node", "ref")
    evaluator: "Builder"

    def __init__(self, builder: "Builder", ref: Ref) -> None:
        self.graph = builder.graph
        self.evaluator = builder
        self.node = builder.nodes[ref.node]
        self.ref = ref

    @property
    def name(self) -> str:
        return f"{self.node.name}:{self.ref.output}"

    @property
    def operation(self) -> Operation:
        return self.evaluator.operation(self.ref.node)

    @property
    def dtype(self) -> DType:
        return self.node.outputs[self.ref.output].dtype

    @property
    def shape(self) -> PartialShape:
        """None if it depends on data, or on a placeholder whose shape is not fully given."""
        return self.node.attrs.get("shape") if self.node.type in _PLACEHOLDERS else self.known_shape

    @property
    def known_shape(self) -> Shape | None:
        return self.node.outputs[self.ref.output].shape

    @property
    def resource(self) -> ResourceSpec | None:
        return self.node.resource

    def __repr__(self) -> str:
        return f"<Output {self.name!r}, {self.node.outputs[self.ref.output]}>"

    def _has_no_value(self, *_: Any, **__: Any) -> NoReturn:
        raise FailedPreconditionError(f"{self!r} is part of a graph and has no value. Fetch it with session.run().")

    numpy = __array__ = __bool__ = __int__ = __float__ = __iter__ = _has_no_value


class Graph(ExecutionEnvironment):
    """Tensors and variables that its ops use are read anew on each run. NumPy values are taken as they are now."""

    def __init__(self) -> None:
        self.definition = Definition()

    @property
    def operations(self) -> list[Operation]:
        return list(map(Builder(self).operation, range(len(self.definition.nodes))))

    def operation(self, name: str) -> Operation:
        builder = Builder(self)
        return builder.operation(builder.position_of(name))

    def device(self, device: DeviceLike | None) -> AbstractContextManager[Any]:
        """A scope in which the ops that this thread or task builds go to `device`, which a run resolves."""
        return Scope(None, device)

    def __repr__(self) -> str:
        return f"<Graph of {len(self.definition.nodes)} ops>"

    def _build(self, request: OpRequest) -> Operation:
        return Builder(self).build(request)


class _Control(NamedTuple):
    graph: Graph
    node: int


class Builder:
    """The evaluator of a graph, which adds nodes to it and finds them. The graph does not refer to its builders."""

    defers = True

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes = graph.definition.nodes
        self._positions = graph.definition.positions

    def apply(self, call: Call, operands: Sequence[Any], device: Device | None = None) -> Any:
        if isinstance(call.function, Op):
            return self.run(call.function, operands, call.attrs, device)[0]
        if not all(map(suits_operators, operands)):
            return NotImplemented
        return lower_and_run(call.function, operands, self, device)

    def run(self, op: Op, inputs: Sequence[Any], attrs: Attrs, device: DeviceLike | None = None) -> list[Any]:
        return self.build(OpRequest(op, None, inputs, attrs, device)).outputs

    def colocate(self, op_type: str, operands: list[Any], device: Device | None) -> list[Any]:
        return operands

    def build(self, request: OpRequest) -> Operation:
        op, attrs = request.op, request.attrs
        with naming(op.name):
            if op.name == "Const":
                value = constant_value(op, attrs)
                attrs = {"value": value, "dtype": value.dtype}
            attrs = convert_attrs(op, attrs)
            given = flatten_inputs(self, op, request.inputs, attrs)
            return self.add(op, request.name, given, attrs, request.device, request.controls)

    def add(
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
        controls = tuple(map(self.node_of, awaited))
        device = device_name(device).inside(SCOPES.get().graph_name)
        resource = resource_made_by(op, attrs, given[0].resource if given and isinstance(given[0], Operand) else None)
        with self.graph.definition.lock, uninterrupted():
            name, position = self._new_name(name, op.name), len(self.nodes)
            self.nodes.append(
                Node(name, bound, attrs, inputs, controls, device, callsite.caller(), tuple(outputs), resource)
            )
            self._positions[name] = position
        return self.operation(position)

    def operation(self, position: int) -> Operation:
        node = self.nodes[position]
        outputs = [Output(self, Ref(position, number)) for number in range(len(node.outputs))]
        return Operation(node.name, node.type, outputs, _Control(self.graph, position))

    def position_of(self, name: str) -> int:
        if name not in self._positions:
            some = ", ".join(map(repr, itertools.islice(self._positions, 10)))
            raise InvalidArgumentError(f"The graph has no op named {name!r:.80}. Its first ones are: {some}.")
        return self._positions[name]

    def ref_of(self, output: Any) -> Ref:
        """Finds an output by itself or by name."""
        if isinstance(output, Output) and output.graph is self.graph:
            return output.ref
        if not isinstance(output, str):
            hint = "Operations go in `targets`" if isinstance(output, Operation) else "Give one, or a name like 'sum:0'"
            raise InvalidArgumentError(f"{output!r:.80} is not an output of this graph. {hint}.")
        name, _, number = output.strip().partition(":")
        position = self.position_of(name)
        count = len(self.nodes[position].outputs)
        if not re.fullmatch("[0-9]{0,9}", number) or int(number or 0) >= count:
            raise InvalidArgumentError(f"The graph has no output {output!r:.80}: {name!r} has {count} outputs.")
        return Ref(position, int(number or 0))

    def node_of(self, operation: Any) -> int:
        """Finds an op by itself, by an output, or by the name of either."""
        if isinstance(operation, str) and ":" not in operation:
            return self.position_of(operation.strip())
        if isinstance(operation, str | Output):
            return self.ref_of(operation).node
        control = operation.control if isinstance(operation, Operation) else None
        if not isinstance(control, _Control) or control.graph is not self.graph:
            raise InvalidArgumentError(f"{operation!r:.80} is not an operation of this graph.")
        return control.node

    def _input(self, given: Operand | HostArray) -> Ref | HostArray | Tensor:
        if isinstance(given, Tensor):
            return given
        if isinstance(given, np.ndarray | np.generic):
            return np.array(given, dtypes.as_dtype(given.dtype), order="C")
        return self.ref_of(given)

    def _spec(self, given: Ref | HostArray | Tensor) -> TensorSpec:
        if isinstance(given, Ref):
            return self.nodes[given.node].outputs[given.output]
        return given.resolved().spec if isinstance(given, Tensor) else spec_of(given.dtype, given.shape, "")

    def _constant(self, given: Ref | HostArray | Tensor) -> HostArray | None:
        if isinstance(given, Ref):
            node = self.nodes[given.node]
            return node.attrs["value"] if node.type == "Const" else None
        return None if isinstance(given, Tensor) else given

    def _new_name(self, wanted: str | None, op_type: str) -> str:
        if wanted is None:
            numbers = self.graph.definition.suffixes[op_type]
            names = (f"{op_type}_{number}" if number else op_type for number in numbers)
            return next(name for name in names if name not in self._positions)
        if not isinstance(wanted, str) or not _NAME.fullmatch(wanted):
            raise InvalidArgumentError(f"{wanted!r:.80} is not a name: a letter, digit or '.', then those or '_-/>'")
        if wanted in self._positions:
            raise InvalidArgumentError(f"the graph already has an op named {wanted!r}. Choose another name, or none")
        return wanted
