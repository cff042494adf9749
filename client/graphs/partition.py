"""Prunes a graph to what one kind of run needs, places its ops, and cuts it into one part per worker.

Shapes are inferred anew from what is fed, so a run's results have known shapes and its mistakes raise at the call.
An edge between devices becomes an `Identity`, which no placement policy refuses, and crosses once per destination.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from teletensor.client.dispatch.dispatcher import naming
from teletensor.client.dispatch.handles import Device, ResourceSpec
from teletensor.client.dispatch.loans import loan_bytes
from teletensor.client.dispatch.placer import ANYWHERE, Placer
from teletensor.client.dispatch.plans import LITERAL_BYTES
from teletensor.client.graphs.graph import Node, Ref
from teletensor.client.graphs.steps import StepPlan, Write
from teletensor.client.ndarray.tensor import Tensor
from teletensor.client.support import callsite
from teletensor.client.transport.link import Link
from teletensor.client.transport.templates import operation_of
from teletensor.common import codec, dtypes
from teletensor.common.dtypes import HostArray
from teletensor.common.errors import InvalidArgumentError
from teletensor.common.ops import OPS
from teletensor.common.packed import key_of, split_key
from teletensor.common.recovery import COMMIT, JOURNAL
from teletensor.common.specs import TensorSpec, spec_of
from teletensor.protos.operation_pb2 import Graph, Operation

# The source of a value that the graph does not compute: a fed output, a captured tensor, or a large constant.
Origin: TypeAlias = Ref | Tensor | HostArray


class Fed(NamedTuple):
    """A host value has no device."""

    spec: TensorSpec
    device: Device | None


@dataclass(slots=True, eq=False)
class Value:
    """A value during a run. One from outside has an `origin`, and one that is computed has a relative `key`.

    A host value that nothing pins has no device, and goes straight to wherever it is used.
    """

    spec: TensorSpec
    home: Device | None
    origin: Origin | None = None
    key: int = 0
    resource: ResourceSpec | None = None
    is_loan: bool = False
    copies: dict[Device, int] = field(default_factory=dict)

    @property
    def device(self) -> Device:
        assert self.home is not None
        return self.home


@dataclass(slots=True)
class Part:
    """`crossings` are the values that it takes from other workers, by the relative id of the op that takes each."""

    message: Graph = field(default_factory=Graph)
    feeds: list[tuple[Value, Device]] = field(default_factory=list)
    crossings: list[tuple[int, Value]] = field(default_factory=list)
    user_ops: int = 0


class Partition:
    """`fetches` and `completions` are the results; a completion succeeds or fails with a target.

    With `writes`, even if there are none, the graph is a traced step, as `steps.py` describes.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        placer: Placer,
        fed: Mapping[Ref, Fed],
        fetches: Sequence[Ref],
        targets: Collection[int],
        keep_completions: bool,
        writes: Sequence[Write] | None = None,
    ) -> None:
        self.parts: dict[Link, Part] = {}
        self.id_count = 0
        self.captures: list[Tensor] = []
        self._nodes = nodes
        self._placer = placer
        self._values: dict[Ref | int, Value] = {}  # By output, or by the id of an array or a captured tensor.
        self._done: dict[int, Value] = {}
        self._signals: dict[Value, Value] = {}
        self._journals: dict[Ref, Value] = {}
        self._gates: dict[Link, Value] = {}
        for ref, (spec, device) in fed.items():
            self._values[ref] = self._outside(ref, spec, self._requested(nodes[ref.node]) or device)
        needed = _needed(nodes, fed, fetches, targets)
        awaited = {control for position in needed for control in nodes[position].controls}
        homes = [(self._values[write.old].device.link, write) for write in writes or ()]
        self._step = StepPlan(nodes, fetches, homes, () if writes is None else targets)
        for position in needed:
            self._place(position, position in awaited or (keep_completions and position in targets))
        results = [self._values[ref] for ref in fetches]
        for commit in self._step.commits.values():
            self._commit(commit, results)
        self.fetches = list(map(self._keep, results))
        self.completions = [self._keep(self._done[at]) for at in targets if keep_completions and at in self._done]

    def _requested(self, node: Node) -> Device | None:
        name = node.device.inside(self._placer.scope or ANYWHERE)
        with naming(f"{node.type} {node.name!r}"):
            return None if name == ANYWHERE else self._placer.find(name)

    def _place(self, position: int, is_awaited: bool) -> None:
        node = self._nodes[position]
        controls = [self._done[control] for control in node.controls if control in self._done]
        if node.type == "Placeholder":
            where = callsite.describe(node.source)
            raise InvalidArgumentError(
                f"The placeholder {node.name!r} (built at {where}) is needed. Give it in `feeds`."
            )
        requested = self._requested(node)
        op, attrs, inputs = node.bound.op, node.attrs, list(map(self._value_of, node.inputs))
        if node.type == "Const":
            constant = self._outside(attrs["value"], node.outputs[0], requested)
            if not controls:
                self._values.setdefault(Ref(position, 0), constant)
                return
            op, attrs, inputs = OPS["Identity"], {}, [constant]
        with naming(f"{node.type} {node.name!r} (built at {callsite.describe(node.source)})"):
            device = self._placer.choose([value for value in inputs if value.home], requested)
            constants = {at: inputs[at].origin for at in node.bound.const_positions}
            known = {at: value for at, value in constants.items() if isinstance(value, np.ndarray)}
            specs = node.bound.infer([value.spec for value in inputs[: len(node.inputs)]], known, device.name)
        operation = operation_of(op, tuple(attrs.items()), device.name, is_awaited and not specs)
        for value in inputs:
            self._connect(operation.op_inputs.add(), value, device, node.source)
        if position in self._step.gated:
            controls.append(self._gate_on(device, node.source))
        controls += self._computed(self._step.last_writes.get(position, ()), node.source)
        operation.control_op_ids.extend(self._signal(done, device, node.source) for done in controls)
        if position in self._step.journaled:
            self._add_to_journal(operation, self._step.journaled[position], device, node.source)
        key = self._emit(operation, device, node.source)
        self.parts[device.link].user_ops += 1
        outputs = [Value(spec, device, key=key + number, resource=node.resource) for number, spec in enumerate(specs)]
        for number, value in enumerate(outputs):
            self._values.setdefault(Ref(position, number), value)  # A feed overrides the computed value.
        if is_awaited:
            self._done[position] = outputs[0] if outputs else _completion(device, key)

    def _computed(self, refs: Iterable[Ref], source: int) -> list[Value]:
        """Values that can be control inputs, and fail if any of these does. Feeds need an op for that."""
        values = [self._values[ref] for ref in refs if ref in self._values]
        computed = [value for value in values if value.origin is None]
        feeds = [value for value in values if isinstance(value.origin, Ref) and value.home]
        for device in dict.fromkeys(value.device for value in feeds):
            operation = Operation(name="IdentityN", device=device.name)
            for value in (value for value in feeds if value.home is device):
                self._connect(operation.op_inputs.add(), value, device, source)
            computed.append(_completion(device, self._emit(operation, device, source)))
        return computed

    def _gate_on(self, device: Device, source: int) -> Value:
        """Each other worker sends one signal for all its values."""
        if device.link not in self._gates:
            awaited = self._computed(self._step.gates[device.link], source)
            for other in {it.device.link: it.device for it in awaited if it.device.link is not device.link}.values():
                there = [value for value in awaited if value.device.link is other.link]
                awaited = [value for value in awaited if value.device.link is not other.link]
                awaited.append(self._after(there, other, source))
            self._gates[device.link] = self._after(awaited, device, source)
        return self._gates[device.link]

    def _after(self, values: Iterable[Value], device: Device, source: int) -> Value:
        """A completion on `device` that fails if any of the values does."""
        operation = Operation(name="NoOp", device=device.name, keep_completion=True)
        operation.control_op_ids.extend(self._signal(value, device, source) for value in values)
        done = _completion(device, self._emit(operation, device, source))
        self._signals[done] = done
        return done

    def _add_to_journal(self, write: Operation, tensor: Ref, device: Device, source: int) -> None:
        operation = Operation(name=JOURNAL, device=device.name, attrs=write.attrs, op_inputs=write.op_inputs)
        operation.op_inputs[2].CopyFrom(write.op_inputs[1])  # Any tensor begins a journal.
        if journal := self._journals.get(tensor):
            self._connect(operation.op_inputs[2], journal, device, source)
        spec = spec_of(dtypes.RESOURCE, (), device.name)
        self._journals[tensor] = Value(spec, device, key=self._emit(operation, device, source))

    def _commit(self, writes: Sequence[Write], results: list[Value]) -> None:
        """Replaces these results by the outputs of one op. With no journal, a write in place keeps its own target."""
        writes = [it for it in writes if _can_replace(results[it.fetch], self._values[it.old])]
        if not writes:
            return
        news = [results[fetch] for _, fetch in writes]
        olds = [
            self._journals.get(old, results[fetch]) if old in self._step.in_place else self._values[old]
            for old, fetch in writes
        ]
        device, source = news[0].device, callsite.caller()
        gate = [self._gates[device.link]] if device.link in self._gates else []
        operation = Operation(name=COMMIT, device=device.name)
        for value in olds + gate + news + gate:
            self._connect(operation.op_inputs.add(), value, value.device, source)
        key = self._emit(operation, device, source)
        for number, ((_, fetch), new) in enumerate(zip(writes, news, strict=True)):
            results[fetch] = Value(new.spec, new.home, key=key + number)

    def _value_of(self, given: Ref | HostArray | Tensor) -> Value:
        if isinstance(given, Ref):
            return self._values[given]
        if id(given) not in self._values:
            if isinstance(given, Tensor):
                self.captures.append(given)
                self._values[id(given)] = self._outside(given, given.resolved().spec, given.device)
            else:
                self._values[id(given)] = self._outside(given, spec_of(given.dtype, given.shape, ""), None)
        return self._values[id(given)]

    def _outside(self, origin: Origin, spec: TensorSpec, home: Device | None) -> Value:
        return Value(spec_of(spec.dtype, spec.shape, home.name if home else ""), home, origin)

    def _connect(self, given: Operation.Input, value: Value, device: Device, source: int) -> None:
        if isinstance(value.origin, np.ndarray) and value.origin.nbytes <= LITERAL_BYTES:
            codec.write_tensor(given.tensor, value.origin)
        else:
            given.remote_handle.op_id, given.remote_handle.output_num = split_key(self._key_on(value, device, source))

    def _key_on(self, value: Value, device: Device, source: int) -> int:
        if value.origin is None and value.home is device:
            return value.key
        if device not in value.copies:
            part = self._part(device)
            if value.origin is not None:
                value.copies[device] = part.message.feed_count
                part.feeds.append((value, device))
                part.message.feed_count += 1
                if part.message.feed_count >= key_of(1):
                    raise InvalidArgumentError(f"A run feeds at most {key_of(1) - 1:,} tensors to one worker.")
            else:
                value.copies[device] = self._copy(value, device, source)
        return value.copies[device]

    def _copy(self, value: Value, device: Device, source: int) -> int:
        nearby = next((key for other, key in value.copies.items() if other.link is device.link), None)
        operation = Operation(name="Identity", device=device.name)
        handle = operation.op_inputs.add().remote_handle
        if nearby is None and value.device.link is not device.link:
            if size := loan_bytes(value.spec, value.device, device):
                operation.loan_bytes, value = size, self._lend(value, size, source)
            handle.device = value.device.name
            self._part(device).crossings.append((self.id_count + 1, self._keep(value)))
        handle.op_id, handle.output_num = split_key(nearby or value.key)
        return self._emit(operation, device, source)

    def _lend(self, value: Value, size: int, source: int) -> Value:
        operation = Operation(name="Identity", device=value.device.name, loan_bytes=size)
        self._connect(operation.op_inputs.add(), value, value.device, source)
        return Value(value.spec, value.home, key=self._emit(operation, value.device, source), is_loan=True)

    def _signal(self, done: Value, device: Device, source: int) -> int:
        """The id of an op on `device`'s worker that ends as `done` does, without moving its value."""
        if done.device.link is device.link:
            return split_key(done.key)[0]
        if done not in self._signals:
            self._signals[done] = self._after([done], done.device, source)
        return split_key(self._key_on(self._signals[done], device, source))[0]

    def _emit(self, operation: Operation, device: Device, source: int) -> int:
        self.id_count += 1
        operation.id, operation.source = self.id_count, source
        self._part(device).message.operations.append(operation)
        return key_of(self.id_count)

    def _keep(self, value: Value) -> Value:
        if value.origin is None:
            self._part(value.device).message.kept.append(value.key)
        return value

    def _part(self, device: Device) -> Part:
        if device.link not in self.parts:
            self.parts[device.link] = Part()
        return self.parts[device.link]


def _can_replace(new: Value, old: Value) -> bool:
    """Always for a write, but a function may also bind a name to a scalar of another kind."""
    return new.home is old.home and new.spec.dtype == old.spec.dtype and new.spec.shape in (None, old.spec.shape)


def _completion(device: Device, key: int) -> Value:
    return Value(spec_of(dtypes.BOOL, (), device.name), device, key=key)


def _needed(nodes: Sequence[Node], fed: Collection[Ref], fetches: Sequence[Ref], targets: Collection[int]) -> list[int]:
    """The positions of the nodes that must run, in order. Feeding all outputs of a node stands in for running it."""

    def is_replaced(position: int) -> bool:
        count = len(nodes[position].outputs)
        return count > 0 and all(Ref(position, number) in fed for number in range(count))

    needed: set[int] = set()
    open_nodes = [ref.node for ref in fetches if ref not in fed] + list(targets)
    while open_nodes:
        position = open_nodes.pop()
        if position not in needed and not is_replaced(position):
            needed.add(position)
            open_nodes += [
                given.node for given in nodes[position].inputs if isinstance(given, Ref) and given not in fed
            ]
            open_nodes += nodes[position].controls
    return sorted(needed)
