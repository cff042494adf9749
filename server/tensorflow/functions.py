"""A context's functions.

The client registers every function that it defines with every worker, whether or not it will run there. So a function
is kept serialized, and is checked and compiled when it is first called.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from teletensor.common.device_names import DeviceName, parse_device_name
from teletensor.common.errors import Error, InvalidArgumentError, NotFoundError
from teletensor.protos import tensorflow_pb2 as tf
from teletensor.server.execution.context import SessionContext
from teletensor.server.execution.entries import Entry
from teletensor.server.memory.budget import LARGE_BYTES
from teletensor.server.tensorflow.cluster import Cluster
from teletensor.server.tensorflow.frames import Body, Node, Step
from teletensor.server.tensorflow.lowered import extract_loops, producer
from teletensor.server.tensorflow.nodes import (
    IDENTITIES,
    RECEIVES,
    SENDS,
    Definition,
    Registered,
    call_of,
    constant,
    loop_of,
    node_for,
)
from teletensor.server.tensorflow.onednn import restore_plain_ops
from teletensor.server.tensorflow.rendezvous import Rendezvous

_FUNCTION_BYTES = 1024
_STEP_BYTES = 3072
_SLOT_BYTES = 192
_REMOVED_BYTES = 4 << 20
_ALWAYS_RUN = SENDS + RECEIVES  # Another task needs them, even if no output does.
_ANY_CPU = DeviceName(replica=0, kind="CPU", number=0)


@dataclass(slots=True, weakref_slot=True)
class _Function:
    content: bytes
    output_names: list[str]
    size: int
    bodies: dict[str, Body] = field(default_factory=dict)  # By device.


class Library:
    """The `Scope` of a context's nodes."""

    def __init__(self, session: SessionContext, cluster: Cluster, rendezvous: Rendezvous) -> None:
        self.session = session
        self.cluster = cluster
        self.rendezvous = rendezvous
        self._functions: dict[str, _Function] = {}
        self._removed: dict[str, _Function] = {}  # The oldest first.
        self._removed_size = 0

    def register(self, message: tf.RegisterFunctionOp) -> None:
        message.DiscardUnknownFields()
        for function in message.library.function:
            if function.signature.name not in self._functions:
                self._add(function)
        self._add(message.function_def)

    def remove(self, name: str) -> None:
        """Recently removed functions stay callable, since an asynchronous client's removal can overtake its queued
        calls.

        The client also removes functions that it never registered.
        """
        function = self._functions.pop(name, None)
        if function is None or function.size > _REMOVED_BYTES:
            return
        function.bodies.clear()
        self._removed[name] = function
        self._removed_size += function.size
        while self._removed_size > _REMOVED_BYTES:
            self._forget(next(iter(self._removed)))

    def clear(self) -> None:
        self._functions.clear()
        self._removed.clear()

    def node(self, definition: Definition, is_function: bool = False) -> Node:
        try:
            if is_function or definition.op_type in self._functions or definition.op_type in self._removed:
                names = self._find(definition.op_type).output_names
                return call_of(definition.op_type, names, len(names), definition, self)
            return node_for(definition, self)
        except Error as error:
            raise type(error)(f"{definition.op_type:.200}: {error}") from None

    def body(self, name: str, device: str) -> Body:
        function = self._find(name)
        if device not in function.bodies:
            restore_plain_ops(message := tf.FunctionDef.FromString(function.content))
            function.bodies[device] = _Compiler(message, device, self).compile()
        return function.bodies[device]

    def _find(self, name: str) -> _Function:
        if function := self._functions.get(name) or self._removed.get(name):
            return function
        raise NotFoundError(f"function {name!r:.200} is not registered. Was it traced before connecting?")

    def _forget(self, name: str) -> None:
        if function := self._removed.pop(name, None):
            self._removed_size -= function.size

    def _add(self, message: tf.FunctionDef) -> None:
        name, content = message.signature.name, message.SerializeToString(deterministic=True)
        if name not in self._functions:
            self._forget(name)
            outputs = [arg.name for arg in message.signature.output_arg]
            size = _FUNCTION_BYTES + len(content) + len(name) + _SLOT_BYTES * len(outputs)
            function = _Function(content, outputs, size)
            self.session.definitions.add(function, size)
            self._functions[name] = function
        elif self._functions[name].content != content:
            raise InvalidArgumentError(f"another function is registered as {name!r:.200}")


class _Compiler:
    def __init__(self, function: tf.FunctionDef, device: str, library: Library) -> None:
        self._function = function
        self._device = device
        self._library = library
        self._loops = extract_loops(function)
        self._definitions = {node.name: node for node in function.node_def}
        self._arguments = {arg.name: slot for slot, arg in enumerate(function.signature.input_arg)}
        self._slots: list[Entry | None] = [None] * len(function.signature.input_arg)
        self._steps: list[Step] = []
        self._outputs: dict[str, tuple[list[str], list[int]]] = {}  # A node's output names, and its slots.
        self._signals: dict[str, int] = {}
        self._size = function.ByteSize()

    def compile(self) -> Body:
        function = self._function
        returned = [function.ret.get(arg.name, "") for arg in function.signature.output_arg]
        effects = [*function.control_ret.values(), *(it.name for it in function.node_def if it.op in _ALWAYS_RUN)]
        order = list(self._in_order([*returned, *(f"^{name}" for name in effects)]))
        signalling = {*effects, *(given[1:] for node in order for given in node.input if given.startswith("^"))}
        for node in order:
            self._add(node, node.name in signalling)
        results, signals = list(map(self._slot_of, returned)), list(map(self._signal_of, effects))
        read_later = {*results, *signals}
        for step in reversed(self._steps):
            made = range(step.output, step.output + (step.node.result_count or 1))
            step.unused = [slot for slot in made if slot not in read_later]
            step.spent = list({*step.inputs, *step.awaited} - read_later)
            read_later.update(step.spent)
        body = Body(
            function.signature.name[:200], len(function.signature.input_arg), self._slots, self._steps, results, signals
        )
        self._library.session.definitions.add(body, self._size)
        return body

    def _in_order(self, references: list[str]) -> Iterator[tf.NodeDef]:
        """The nodes that `references` depend on, in topological order."""
        seen: set[str] = set()
        path: list[tuple[tf.NodeDef | None, Iterator[str]]] = [(None, iter(references))]
        while path:
            node, inputs = path[-1]
            if (reference := next(inputs, None)) is None:
                path.pop()
                yield from filter(None, [node])
            elif reference not in self._arguments and (name := producer(reference)) not in seen:
                seen.add(name)
                if name in self._definitions:
                    path.append((self._definitions[name], iter(self._definitions[name].input)))

    def _add(self, node: tf.NodeDef, signals: bool) -> None:
        data = [given for given in node.input if not given.startswith("^")]
        controls = [given[1:] for given in node.input if given.startswith("^") and given[1:] not in self._arguments]
        definition = Definition(node.op, node.attr, self._device, len(data), False)
        if node.device:
            definition = self._placed(definition, node.device)
        is_free = not (controls or signals)
        if is_free and node.op == "Const":
            self._outputs[node.name] = ["output"], [len(self._slots)]
            self._slots.append(value := constant(definition, self._library))
            self._size += _SLOT_BYTES + min(getattr(value[0], "nbytes", 0), LARGE_BYTES)  # Larger ones are tracked.
            return
        if loop := self._loops.get(node.name):
            op: Node = loop_of(
                _Compiler(loop.iteration, self._device, self._library).compile(), loop.output_count, definition
            )
        else:
            op = self._library.node(definition)
        inputs = list(map(self._slot_of, data))
        if is_free and node.op in IDENTITIES:
            self._outputs[node.name] = ["output"], inputs
            return
        self._size += _STEP_BYTES + _SLOT_BYTES * (len(node.input) + op.result_count)
        self._library.session.definitions.check_room(self._size)
        awaited = list(map(self._signal_of, controls))
        first = len(self._slots)
        self._slots += [None] * ((op.result_count or 1) + signals)
        self._outputs[node.name] = list(op.output_names), list(range(first, first + op.result_count))
        if signals:
            self._signals[node.name] = len(self._slots) - 1
        repeat = op.repeat if isinstance(op, Registered) and len(inputs) in (1, 2) else None
        self._steps.append(Step(op, inputs, awaited, first, self._signals.get(node.name), repeat))

    def _placed(self, definition: Definition, device: str) -> Definition:
        """As with soft placement, a device that this worker lacks is replaced by the function's device."""
        with contextlib.suppress(InvalidArgumentError):
            name = parse_device_name(device).inside(parse_device_name(self._device)._replace(kind=None, number=None))
            if self._library.cluster.is_elsewhere(device):
                return definition._replace(pinned_to=str(name.over(_ANY_CPU._replace(task=0))))
            if name.kind:
                return definition._replace(device=str(self._library.session.device(device).name))
        return definition

    def _slot_of(self, reference: str) -> int:
        if reference in self._arguments:
            return self._arguments[reference]
        with contextlib.suppress(LookupError, ValueError):
            node, output, index = reference.split(":")
            names, slots = self._outputs[node]
            return slots[(names.index(output) if len(names) > 1 else 0) + abs(int(index))]
        raise self._unknown(reference)

    def _signal_of(self, name: str) -> int:
        if name not in self._signals:
            raise self._unknown(name)
        return self._signals[name]

    def _unknown(self, reference: str) -> InvalidArgumentError:
        return InvalidArgumentError(f"the function uses {reference!r:.200}, which it lacks or which is in a cycle")
