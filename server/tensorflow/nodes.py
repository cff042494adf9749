"""TensorFlow's ops as nodes: those of the registry, and those that give a program its structure."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from teletensor.common import dtypes
from teletensor.common.device_arrays import to_host
from teletensor.common.errors import InvalidArgumentError, UnimplementedError
from teletensor.common.ops import OPS
from teletensor.common.ops.binding import MAX_TENSORS_PER_OP, count_outputs
from teletensor.common.specs import spec_of
from teletensor.common.tensorflow import rendezvous_key
from teletensor.protos import tensorflow_pb2 as tf
from teletensor.protos.operation_pb2 import Operation
from teletensor.server.execution.context import SessionContext
from teletensor.server.execution.entries import Entry
from teletensor.server.execution.plans import Deferred
from teletensor.server.execution.prepared import Prepared
from teletensor.server.tensorflow import tensors
from teletensor.server.tensorflow.cluster import DEAD, Cluster
from teletensor.server.tensorflow.frames import Body, Frame, Node, enter, is_true, lowered_loop, while_loop
from teletensor.server.tensorflow.rendezvous import Rendezvous
from teletensor.server.tensorflow.runner import DONE, Action, deferred, error_of

_Kernel: TypeAlias = Callable[[Frame, list[Entry]], list[Entry] | Deferred]

IDENTITIES = frozenset({"Identity", "IdentityN", "_EagerConst", "StopGradient", "Snapshot", "PreventGradient"})
SENDS, RECEIVES = ("_Send", "_HostSend"), ("_Recv", "_HostRecv")
_REMEDIES = (
    (
        ("Dataset", "Iterator"),
        "tf.data does not run on them. Build the model inside the worker's tf.device scope, and iterate or "
        "call Model.fit outside it",
    ),
    (("_Mkl",), "It is oneDNN's. Start the client with TF_ENABLE_ONEDNN_OPTS=0"),
    (("Collective", "Nccl"), "They have no collectives. Copy the tensors to one worker, and reduce them there"),
    (
        ("TensorList", "Optional"),
        "It comes of a TensorArray, or of a gradient through control flow in a tf.function. Use Python's control flow",
    ),
)


class Scope(Protocol):
    """What a context's nodes can reach."""

    session: SessionContext
    cluster: Cluster
    rendezvous: Rendezvous

    def body(self, name: str, device: str) -> Body: ...


class Definition(NamedTuple):
    """An eager op, or a node of a function."""

    op_type: str
    attrs: Mapping[str, tf.AttrValue]
    device: str  # The full name of a device of this worker.
    input_count: int
    is_eager: bool
    pinned_to: str = ""  # A device of another task.

    def attr(self, name: str, field: str) -> Any:
        if name not in self.attrs or self.attrs[name].WhichOneof("value") != field:
            raise InvalidArgumentError(f"attr {name!r} must be set, in the field {field!r}")
        return getattr(self.attrs[name], field)

    def text(self, name: str) -> str:
        return str(self.attr(name, "s").decode(errors="replace"))

    def require_inputs(self, least: int, most: int = MAX_TENSORS_PER_OP) -> None:
        if not least <= self.input_count <= most:
            raise InvalidArgumentError(f"{self.input_count} inputs do not fit its signature")


def node_for(definition: Definition, scope: Scope) -> Node:
    name = definition.op_type
    if name in _STRUCTURAL:
        return _STRUCTURAL[name](definition, scope)
    if name in OPS:
        return Registered(definition, scope)
    remedies = (remedy for words, remedy in _REMEDIES if any(word in name for word in words))
    raise UnimplementedError(
        f"teletensor's workers lack this op. {next(remedies, 'Run it outside the tf.device scope of the worker')}"
    )


class Registered(Prepared):
    """An op of the registry. If it needs another task's variable or staging area, it is forwarded to that task."""

    def __init__(self, definition: Definition, scope: Scope) -> None:
        op = OPS[definition.op_type]
        message = Operation(name=op.name, device=definition.device, keep_completion=True)
        for _ in range(definition.input_count):
            message.op_inputs.add()
        self._forwarded = tf.Operation(name=op.name)
        for name, value in definition.attrs.items():
            if not name.startswith("_"):
                for number in (value.type,) if value.HasField("type") else value.list.type:
                    tensors.decode_dtype(number)
                message.attrs[name].MergeFromString(value.SerializeToString())
                self._forwarded.attrs[name].CopyFrom(value)
        super().__init__(message, scope.session)
        if self.failure is not None:
            raise error_of(self.failure)
        if definition.pinned_to and any(arg.dtype is dtypes.RESOURCE for arg in op.outputs):
            raise UnimplementedError(f"it is placed on {definition.pinned_to}. Make the resource outside the function")
        self.output_names = [arg.name for arg in op.outputs]
        self.result_count = count_outputs(op, definition.input_count, self._attrs)
        self._cluster = scope.cluster
        self._is_eager = definition.is_eager
        self._home = definition.pinned_to if op.strand else ""

    def bind(self, frame: Frame) -> "Registered":
        return self

    def strands(self, inputs: Sequence[Entry]) -> set[Hashable]:
        """Inside a function, only edges order ops. Any further order could close a cycle through another task."""
        return super().strands(inputs) if self._is_eager else set()

    def repeat(self, *inputs: Entry) -> Entry | None:
        """A node's control inputs follow the others only in those runs in which they have yet to end."""
        return self.shortcuts.repeat(*inputs) if len(inputs) == self._input_count else None

    def run(self, inputs: Sequence[Entry]) -> list[Entry] | Deferred | None:
        if self.is_ordered and (home := self._home or _foreign_home(inputs)):
            if not all(spec for _, spec in inputs):
                return None
            self._forwarded.device = home
            operands = list(inputs[: self._input_count])
            return deferred(self._cluster.run(self._forwarded, operands, self.result_count, self.device_name))
        return super().run(inputs)


def _foreign_home(inputs: Sequence[Entry]) -> str:
    for value, _ in inputs:
        if type(value) is tensors.Foreign:
            return value.device
    return ""


@dataclass(slots=True, weakref_slot=True)
class Structural:
    """An op whose kernel sees entries and its frame. Control inputs come last, and are dropped unless `sees_dead`."""

    definition: Definition
    kernel: _Kernel
    result_count: int
    output_names: Sequence[str] = ("output",)
    sees_dead: bool = False
    is_call: bool = False

    def __post_init__(self) -> None:
        self.definition = self.definition._replace(attrs={})  # They would keep their whole message alive.
        if self.result_count > MAX_TENSORS_PER_OP:
            raise InvalidArgumentError(f"an op has at most {MAX_TENSORS_PER_OP} outputs")

    def bind(self, frame: Frame) -> Action:
        action = Action(self.definition.op_type[:200], self.result_count or 1, partial(self._run, frame))
        action.is_ordered = self.is_call and self.definition.is_eager
        return action

    def _run(self, frame: Frame, inputs: Sequence[Entry]) -> list[Entry] | Deferred | None:
        for value, spec in inputs:
            if spec is None and not (self.sees_dead and value is DEAD[0]):
                return None
        return self.kernel(frame, list(inputs if self.sees_dead else inputs[: self.definition.input_count]))


def call_of(name: str, output_names: Sequence[str], count: int, definition: Definition, scope: Scope) -> Structural:
    device = definition.device

    def kernel(frame: Frame, inputs: list[Entry]) -> list[Entry] | Deferred:
        return enter(frame, partial(scope.body(name, device).run, arguments=inputs), count)

    return Structural(definition, kernel, count, output_names, is_call=True)


def _partitioned_call(definition: Definition, scope: Scope) -> Structural:
    count = len(definition.attr("Tout", "list").type)
    return call_of(definition.attr("f", "func").name, ["output"], count, definition, scope)


def _branch(definition: Definition, scope: Scope) -> Structural:
    definition.require_inputs(1)
    count, device = len(definition.attr("Tout", "list").type), definition.device
    is_if = definition.op_type.endswith("If")
    if is_if:
        names = [definition.attr(name, "func").name for name in ("then_branch", "else_branch")]
    elif not (names := [branch.name for branch in definition.attr("branches", "list").func]):
        raise InvalidArgumentError("it has no branches")

    def kernel(frame: Frame, inputs: list[Entry]) -> list[Entry] | Deferred:
        index = int(not is_true(inputs[:1])) if is_if else int(_scalar(inputs[0], dtypes.INT32))
        body = scope.body(names[index if 0 <= index < len(names) else -1], device)
        return enter(frame, partial(body.run, arguments=inputs[1:]), count)

    return Structural(definition, kernel, count, is_call=True)


def _while(definition: Definition, scope: Scope) -> Structural:
    condition, body = (definition.attr(name, "func").name for name in ("cond", "body"))
    device = definition.device

    def kernel(frame: Frame, inputs: list[Entry]) -> list[Entry] | Deferred:
        bodies = scope.body(condition, device), scope.body(body, device)
        return enter(frame, lambda inner: while_loop(inner, inputs, *bodies), len(inputs))

    return Structural(definition, kernel, definition.input_count, is_call=True)


def loop_of(iteration: Body, count: int, definition: Definition) -> Structural:
    def kernel(frame: Frame, inputs: list[Entry]) -> list[Entry] | Deferred:
        return enter(frame, partial(lowered_loop, values=inputs, iteration=iteration), count)

    return Structural(definition, kernel, count, is_call=True)


def _identity(definition: Definition, scope: Scope) -> Structural:
    """Ops take their inputs from any device of the worker, so there is nothing to copy."""
    definition.require_inputs(1, MAX_TENSORS_PER_OP if definition.op_type == "IdentityN" else 1)
    return Structural(definition, lambda _, inputs: inputs, definition.input_count)


def _const(definition: Definition, scope: Scope) -> Structural:
    definition.require_inputs(0, 0)
    entry = constant(definition, scope)
    return Structural(definition, lambda *_: [entry], 1)


def constant(definition: Definition, scope: Scope) -> Entry:
    return tensors.decode(definition.attr("value", "tensor"), definition.device, scope.session)


def _key(definition: Definition) -> str:
    sender, receiver, name = map(definition.text, ("send_device", "recv_device", "tensor_name"))
    return rendezvous_key(sender, definition.attr("send_device_incarnation", "i"), receiver, name)


def _send(definition: Definition, scope: Scope) -> Structural:
    definition.require_inputs(1, 1)
    key = _key(definition)

    def kernel(frame: Frame, inputs: list[Entry]) -> list[Entry]:
        scope.rendezvous.send(scope, frame.step_id, key, inputs[0] if all(spec for _, spec in inputs) else DEAD)
        return [DONE]

    return Structural(definition, kernel, 0, sees_dead=True)


def _recv(definition: Definition, scope: Scope) -> Structural:
    definition.require_inputs(0, 0)
    key, sender, device = _key(definition), definition.text("send_device"), definition.device
    if scope.cluster.is_elsewhere(sender):
        return Structural(definition, lambda at, _: deferred(scope.cluster.receive(sender, at.step_id, key, device)), 1)
    return Structural(definition, lambda at, _: deferred(scope.rendezvous.receive(at.step_id, key)), 1)


def _switch(definition: Definition, scope: Scope) -> Structural:
    definition.require_inputs(2, 2)

    def kernel(frame: Frame, inputs: list[Entry]) -> list[Entry]:
        # The last entry is the step's signal, which is alive whichever branch is taken.
        return [DEAD, inputs[0], DONE] if _scalar(inputs[1], dtypes.BOOL) else [inputs[0], DEAD, DONE]

    return Structural(definition, kernel, 3, ("output_false", "output_true"))


def _merge(definition: Definition, scope: Scope) -> Structural:
    count, spec = definition.input_count, spec_of(dtypes.INT32, (), definition.device)

    def kernel(frame: Frame, inputs: list[Entry]) -> list[Entry]:
        alive = ([entry, (np.array(index, spec.dtype), spec)] for index, entry in enumerate(inputs[:count]) if entry[1])
        return next(alive, [DEAD, DEAD])

    return Structural(definition, kernel, 2, ("output", "value_index"), sees_dead=True)


def _assert(definition: Definition, scope: Scope) -> Structural:
    """Unlike the registry's Assert, this accepts strings, which TensorFlow nearly always passes as data."""
    definition.require_inputs(1)
    summarize = definition.attr("summarize", "i") if "summarize" in definition.attrs else 3
    shown = 100 if summarize < 0 else min(summarize, 100)

    def show(value: Any, spec: Any) -> str:
        count = 0 if spec.dtype is dtypes.RESOURCE else math.prod(spec.shape)
        if spec.dtype is tensors.STRING:
            head = [text[:1000].decode(errors="replace") for text in tensors.strings_in(value.tobytes(), count, shown)]
        else:
            head = list(map(str, to_host(value).flat[:shown])) if count else []
        return f"[{' '.join(head)}{'...' if count > shown else ''}]"

    def kernel(frame: Frame, inputs: list[Entry]) -> list[Entry]:
        if not _scalar(inputs[0], dtypes.BOOL):
            raise InvalidArgumentError(f"assertion failed: {' '.join(show(*entry) for entry in inputs[1:100])}")
        return [DONE]

    return Structural(definition, kernel, 0)


def _scalar(entry: Entry, dtype: dtypes.DType) -> Any:
    value, spec = entry
    if spec is None or spec.dtype != dtype or spec.shape:
        raise InvalidArgumentError(f"it needs a scalar {dtype} to choose by")
    return value.item()


_STRUCTURAL: dict[str, Callable[[Definition, Scope], Structural]] = {
    **dict.fromkeys(IDENTITIES, _identity),
    **dict.fromkeys(("PartitionedCall", "StatefulPartitionedCall"), _partitioned_call),
    **dict.fromkeys(("If", "StatelessIf", "Case", "StatelessCase"), _branch),
    **dict.fromkeys(("While", "StatelessWhile"), _while),
    "Const": _const,
    **dict.fromkeys(SENDS, _send),
    **dict.fromkeys(RECEIVES, _recv),
    "Switch": _switch,
    "Merge": _merge,
    "Assert": _assert,
}
