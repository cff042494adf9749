"""Turns a stream's batches into tasks, and keeps the table of the session's handles on one server."""

import dataclasses
import struct
from collections.abc import Callable, Hashable, Sequence

from teletensor.client.tensorflow import staging
from teletensor.client.tensorflow.items import Remote, constant
from teletensor.client.tensorflow.schedule import Action, Entry, Schedule, Stage, Task
from teletensor.common import codec, dtypes
from teletensor.common.device_names import parse_device_name
from teletensor.common.errors import FailedPreconditionError, UnavailableError
from teletensor.common.failure import Failure
from teletensor.common.ops import OPS
from teletensor.common.ops.binding import convert_attrs, count_outputs, flat_args
from teletensor.common.ops.state import ANONYMOUS
from teletensor.common.packed import ALL_OPS, RELEASE_RECORD, RELEASE_SLOT, key_of, record_layout, split_key
from teletensor.common.specs import TensorSpec
from teletensor.protos import worker_pb2 as pb
from teletensor.protos.operation_pb2 import Graph, Operation, RunGraph

READ = Action("read", "")
_SLOT = struct.Struct("<H")
_RELEASED = Failure.of(FailedPreconditionError("the tensor was released"))


@dataclasses.dataclass(frozen=True, slots=True)
class _Pattern:
    """A prepared op, without its operands. Only a copy has a `peer`: the server that holds its one input."""

    action: Action
    inline: list[TensorSpec | None]
    controls: int
    layout: struct.Struct
    resources: list[int]
    peer: str
    outputs: int
    consumes: bool


@dataclasses.dataclass(frozen=True, slots=True)
class _Graph:
    steps: list[tuple[_Pattern, int, int, list[int | bytes]]]
    kept: list[int]


class Intake:
    """Callers hold the lock of `Executors`.

    Attributes:
        table: By key. It also has the entries that other servers wait for, before their ops have arrived.
    """

    def __init__(self, schedule: Schedule, opening: pb.Open, peer: Callable[[str], "Intake"]) -> None:
        self.table: dict[int, Entry] = {}
        self._uploads: dict[int, Remote | None] = {}  # Large values skip the stream, which would copy them.
        self.loss: Failure | None = None
        self.schedule = schedule
        self._peer = peer
        self._last_id = self._last_lost_id = opening.last_lost_op_id
        self._earlier_loss = Failure.of(UnavailableError(f"this tensor is from before a loss. {opening.loss}"))
        self._has_released = False
        self._patterns: dict[int, _Pattern] = {}
        self._graphs: dict[int, _Graph] = {}
        self._receipts: dict[int, Action] = {}  # By key, the StageTake that made each receipt.

    def accept(self, batch: pb.SessionRequest) -> None:
        self.schedule.sequence = batch.sequence
        for item in batch.items:
            self._accept(item)
        self._unpack(batch.packed)
        if self._has_released:  # The executor may be asleep, and must send the releases even if no op follows.
            self._has_released = False
            self.schedule.ready.put(None)
        for read in batch.reads:
            self.schedule.add(Task(self.schedule, READ, [self.lookup(abs(read))], [Entry()], read=read))

    def meet_upload(self, upload_id: int, value: Remote | None) -> None:
        """Sets a large value aside for its Put, or with None discards it, in either order. It needs no lock."""
        if self._uploads.setdefault(upload_id, value) is not value:
            del self._uploads[upload_id]

    def lookup(self, key: int) -> Entry:
        entry = self.table.get(key)
        if entry is not None:
            return entry
        op_id, _ = split_key(key)
        if self.loss is None and op_id > self._last_id:
            return self.table.setdefault(key, Entry())
        failure = self._earlier_loss if op_id <= self._last_lost_id else self.loss or _RELEASED
        return Entry(failure=failure, stage=Stage.DONE)

    def _accept(self, item: pb.Item) -> None:
        match item.WhichOneof("kind"):
            case "packed":
                self._unpack(item.packed)
            case "prepare":
                self._patterns[item.prepare.slot] = _pattern(item.prepare.operation)
            case "put":
                self._put(item.put)
            case "register_graph":
                self._graphs[item.register_graph.graph_id] = _graph(item.register_graph)
            case "run_graph":
                self._run(item.run_graph)
            case "drop_graph":
                self._graphs.pop(item.drop_graph, None)
            case "stop_waiting" if item.stop_waiting == ALL_OPS:
                self.schedule.stop_all_waiting()
            case "stop_waiting":
                self.schedule.stop_waiting(item.stop_waiting)
            case "cancel":
                self.schedule.cancel(item.cancel)
            case "discard_upload":
                self.meet_upload(item.discard_upload, None)

    def _unpack(self, records: bytes) -> None:
        position = 0
        while position < len(records):
            (slot,) = _SLOT.unpack_from(records, position)
            if slot == RELEASE_SLOT:
                self._release(RELEASE_RECORD.unpack_from(records, position)[1])
                position += RELEASE_RECORD.size
                continue
            pattern = self._patterns[slot]
            _, op_id, source, *operands = pattern.layout.unpack_from(records, position)
            position += pattern.layout.size
            first = key_of(op_id)
            outputs = [self.table.setdefault(first + number, Entry()) for number in range(pattern.outputs)]
            self._add(pattern, op_id, source, operands, self.lookup, outputs)
            if pattern.consumes:
                self._release(operands[0])

    def _put(self, put: pb.Put) -> None:
        given = self._uploads.pop(put.upload_id) if put.upload_id else constant(codec.decode_tensor(put.tensor))
        value = Entry(given, stage=Stage.DONE)
        output = self.table.setdefault(key_of(put.op_id), Entry())
        self._last_id, action = put.op_id, Action("put", put.device)
        self.schedule.add(Task(self.schedule, action, [value], [output], put.op_id, put.source, self.schedule.sequence))

    def _run(self, run: RunGraph) -> None:
        graph, base = self._graphs[run.graph_id], key_of(run.base_op_id)
        values = dict(enumerate(map(self.lookup, run.feeds)))
        values |= {key: self.table.setdefault(base + key, Entry()) for key in graph.kept}
        for pattern, number, source, operands in graph.steps:
            outputs = [values.setdefault(key_of(number, output), Entry()) for output in range(pattern.outputs)]
            given = [base + int(operands[0])] if pattern.peer else operands
            self._add(pattern, run.base_op_id + number, source, given, values.__getitem__, outputs)
        for key in run.consumed:
            self._release(key)

    def _add(
        self,
        pattern: _Pattern,
        op_id: int,
        source: int,
        operands: Sequence[int | bytes],
        lookup: Callable[[int], Entry],
        outputs: list[Entry],
    ) -> None:
        action, schedule = pattern.action, self.schedule
        if pattern.peer:
            lookup = self._peer(pattern.peer).lookup
            schedule.reply.copied.append(op_id)  # From here on, the task keeps the value alive.
        inputs = [
            lookup(int(operand))
            if spec is None
            else Entry(constant(codec.array_from(bytes(operand), spec)), stage=Stage.DONE)
            for operand, spec in zip(operands, pattern.inline, strict=True)
        ]
        self._last_id = op_id
        task = Task(schedule, action, inputs, outputs, op_id, source, schedule.sequence, pattern.controls)
        if action.op_type in staging.OPERATIONS:
            if action.op_type == "StageTake":
                outputs[0].strand, self._receipts[key_of(op_id)] = object(), action
            task.strands, task.loose_strands = staging.strands(action)
        else:
            task.strands = {inputs[position].strand for position in pattern.resources}
        if action.op_type == "VarHandleOp":
            outputs[0].strand = _variable_strand(action)
        elif action.op_type == "Identity":
            outputs[0].strand = inputs[0].strand
        schedule.add(task)

    def _release(self, key: int) -> None:
        entry = self.table.pop(key, None)
        self._has_released = True
        if entry is not None and (take := self._receipts.pop(key, None)):
            action = dataclasses.replace(take, op_type=staging.SETTLE)
            task = Task(self.schedule, action, [entry], [], op_id=-key, batch=self.schedule.sequence)
            task.strands, task.loose_strands = [entry.strand], staging.strands(action)[1]
            self.schedule.add(task)


def _variable_strand(action: Action) -> Hashable:
    name = action.attrs["shared_name"]
    return object() if name == ANONYMOUS else (action.device, action.attrs["container"], name)


def _pattern(message: Operation) -> _Pattern:
    op, count, controls = OPS[message.name], len(message.op_inputs), len(message.control_op_ids)
    given = {name: codec.decode_attr(name, op.attrs[name], value) for name, value in message.attrs.items()}
    attrs = convert_attrs(op, given)
    outputs = count_outputs(op, count, attrs) or int(message.keep_completion)
    is_staging = op.name in staging.OPERATIONS
    if is_staging or op.name == "VarHandleOp":
        attrs = {name: attr.default for name, attr in op.attrs.items()} | attrs
    inline = [codec.decode_header(it.tensor) if it.HasField("tensor") else None for it in message.op_inputs]
    inline += [None] * controls
    peer = next((parse_device_name(it.remote_handle.device).task_name for it in message.op_inputs), "")
    return _Pattern(
        Action(op.name, message.device, attrs, is_aside=is_staging or bool(peer), waits=is_staging),
        inline,
        controls,
        record_layout(None if spec is None else spec.nbytes for spec in inline),
        [position for position, arg in enumerate(flat_args(op, count)) if arg.dtype is dtypes.RESOURCE],
        peer,
        outputs,
        message.consumes_input,
    )


def _graph(message: Graph) -> _Graph:
    steps = []
    for operation in message.operations:
        operands: list[int | bytes] = [
            it.tensor.tensor_content
            if it.HasField("tensor")
            else key_of(it.remote_handle.op_id, it.remote_handle.output_num)
            for it in operation.op_inputs
        ]
        operands += map(key_of, operation.control_op_ids)
        steps.append((_pattern(operation), operation.id, operation.source, operands))
    return _Graph(steps, list(message.kept))
