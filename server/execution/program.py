"""This worker's part of a graph, decoded once so that a run costs little more than its kernels.

A run keeps its values in a list of slots and clears each after its last use, so intermediates go as it proceeds and
never touch the session's table.
"""

from dataclasses import dataclass, field

from teletensor.common import codec
from teletensor.common.errors import InvalidArgumentError
from teletensor.common.packed import key_of, split_key
from teletensor.common.specs import TensorSpec
from teletensor.protos.operation_pb2 import Graph, Operation
from teletensor.server.execution.context import SessionContext
from teletensor.server.execution.entries import Entry
from teletensor.server.execution.prepared import PeerInput, Prepared, operands_of
from teletensor.server.execution.recovery import RECOVERY_OPS
from teletensor.server.execution.shortcuts import ABSENT
from teletensor.server.memory.quotas import decoded_size

_GRAPH_BYTES = 4096
_STEP_BYTES = 640
_SLOT_BYTES = 192


@dataclass(slots=True)
class Step:
    """Inputs and outputs are slots. A simple step may take `Shortcuts.repeat`, on `first` and `second`."""

    op: Prepared
    number: int  # The op's id, relative to the run.
    source: int
    inputs: list[int]
    output: int  # The others follow it.
    pulls: list[tuple[int, PeerInput, int]]  # A slot to fill from a peer, and the relative key there.
    kept: list[tuple[int, int]]  # A slot that becomes a handle, and its relative key.
    is_simple: bool
    first: int
    second: int
    spent: list[int] = field(default_factory=list)  # Slots that nothing later reads.


class Program:
    """`slots` is what a run starts with: room for the feeds first, then inline tensors among empty slots."""

    def __init__(self, message: Graph, context: SessionContext) -> None:
        if not 0 <= message.feed_count < key_of(1):
            raise InvalidArgumentError(f"a graph cannot have {message.feed_count} feeds")
        self.feed_count = message.feed_count
        self.steps: list[Step] = []
        self.slots: list[Entry | None] = [None] * self.feed_count
        self._absent = self._new_slot(ABSENT)
        self._slot_of = {key: key for key in range(self.feed_count)}
        self._last_use: dict[int, Step] = {}
        self._refused: set[int] = set()  # Such an op has only a first output, which holds its failure.
        self._kinds: dict[bytes, Prepared] = {}
        self._size = _GRAPH_BYTES + message.ByteSize()
        kept = set(message.kept)
        for operation in message.operations:
            if operation.id <= (self.steps[-1].number if self.steps else 0):
                raise InvalidArgumentError(f"the ids of a graph's ops must rise from 1, but {operation.id} does not")
            op = self._prepare(operation, context)
            self._size += _STEP_BYTES + _SLOT_BYTES * (len(operation.op_inputs) + op.output_count)
            context.definitions.check_room(self._size)
            self._add(operation, op, kept)
        for slot, step in self._last_use.items():
            step.spent.append(slot)
        context.definitions.add(self, self._size + _SLOT_BYTES * self.feed_count)

    def _add(self, operation: Operation, op: Prepared, kept: set[int]) -> None:
        pulls: list[tuple[int, PeerInput, int]] = []
        inputs = []
        origins = dict(op.indirect)
        for position, operand in enumerate(operands_of(operation) if op.failure is None else ()):
            origin = origins.get(position)
            if isinstance(operand, bytes):
                assert isinstance(origin, TensorSpec)
                inputs.append(self._new_slot((op.constant(codec.array_from(operand, origin)), origin)))
            elif isinstance(origin, PeerInput):
                inputs.append(self._new_slot(None))
                pulls.append((inputs[-1], origin, operand))
            elif operand in self._slot_of:
                inputs.append(self._slot_of[operand])
            elif split_key(operand)[0] in self._refused:
                inputs.append(self._slot_of[key_of(split_key(operand)[0])])
            else:
                raise InvalidArgumentError(
                    f"op {operation.id} of a graph uses {split_key(operand)}, which is no feed and no earlier output"
                )
        keys = range(key_of(operation.id), key_of(operation.id, op.output_count))
        outputs = {key: len(self.slots) + number for number, key in enumerate(keys)}
        results = [(slot, key) for key, slot in outputs.items() if key in kept]
        is_simple = len(inputs) in (1, 2) and not (pulls or results)
        first, second, *_ = *inputs, self._absent, self._absent
        step = Step(
            op, operation.id, operation.source, inputs, len(self.slots), pulls, results, is_simple, first, second
        )
        self.slots += [None] * len(outputs)
        self._slot_of |= outputs
        self._last_use |= dict.fromkeys([*inputs, *outputs.values()], step)
        self.steps.append(step)
        if op.failure is not None:
            self._refused.add(operation.id)

    def _new_slot(self, entry: Entry | None) -> int:
        self.slots.append(entry)
        return len(self.slots) - 1

    def _prepare(self, operation: Operation, context: SessionContext) -> Prepared:
        """Prepares each kind of op once, since a graph repeats a few kinds many times."""
        pattern = Operation()
        pattern.CopyFrom(operation)
        pattern.id = pattern.source = 0
        pattern.control_op_ids[:] = [0] * len(pattern.control_op_ids)
        for given in pattern.op_inputs:
            if given.HasField("tensor"):
                given.tensor.tensor_content = b""
            else:
                given.remote_handle.op_id = given.remote_handle.output_num = 0
        key = pattern.SerializeToString(deterministic=True)
        if key not in self._kinds:
            self._kinds[key] = RECOVERY_OPS.get(pattern.name, Prepared)(pattern, context)
            self._size += decoded_size(pattern) + len(key)
        return self._kinds[key]
