"""Turns a client's items into calls on its executor. Messages travel no further than this."""

import struct
from collections.abc import Callable
from functools import partial
from typing import TypeAlias, cast

from teletensor.common import codec
from teletensor.common.addresses import Address, parse_address
from teletensor.common.device_names import parse_device_name
from teletensor.common.dtypes import HostArray
from teletensor.common.errors import Error, FailedPreconditionError, InvalidArgumentError, ResourceExhaustedError
from teletensor.common.failure import Failure
from teletensor.common.packed import ALL_OPS, MAX_SLOT, pytorch_record_layout, record_layout
from teletensor.common.specs import TensorSpec, spec_of
from teletensor.common.transport import MAX_MESSAGE_BYTES
from teletensor.protos.operation_pb2 import Operation, PreparedOperation
from teletensor.protos.worker_pb2 import Item, Put
from teletensor.server.devices.device import Device
from teletensor.server.execution.context import SessionContext
from teletensor.server.execution.entries import Entry
from teletensor.server.execution.executor import Executor
from teletensor.server.execution.prepared import Prepared, checked_key, operands_of
from teletensor.server.execution.program import Program
from teletensor.server.execution.views import layouts_of, prepare, ranks_of_views
from teletensor.server.memory.quotas import decoded_size
from teletensor.server.sessions.peers import Peers
from teletensor.server.sessions.uploads import Uploads

Step: TypeAlias = Callable[[], None]

MAX_TASKS = 4096


class Decoder:
    """Raises for an item that breaks the protocol. An op that is merely wrong decodes, and fails alone."""

    def __init__(self, executor: Executor, peers: Peers, context: SessionContext, uploads: Uploads) -> None:
        self._executor = executor
        self._peers = peers
        self._context = context
        self._uploads = uploads
        self._programs: dict[int, Program] = {}
        self._tasks: set[str] = set()
        self._losses_ahead: list[str] = []  # The tasks of the `lost_task` items that have yet to have their turn.

    def step(self, item: Item) -> Step:
        executor = self._executor
        match item.WhichOneof("kind"):
            case "packed":
                return partial(executor.run_packed, item.packed)
            case "operation":
                return self._operation(item.operation)
            case "prepare":
                return self._prepare(item.prepare)
            case "put":
                return self._put(item.put)
            case "run_graph":
                run = item.run_graph
                if run.graph_id not in self._programs:
                    raise InvalidArgumentError(f"graph {run.graph_id} is not registered")
                program = self._programs[run.graph_id]
                return partial(executor.run_program, program, run.base_op_id, run.feeds[:], run.consumed[:])
            case "register_graph":
                self._programs[item.register_graph.graph_id] = Program(item.register_graph, self._context)
                return _done
            case "drop_graph":
                self._programs.pop(item.drop_graph, None)
                return _done
            case "release":
                key = checked_key(item.release.op_id, item.release.output_num)
                executor.post(partial(executor.lookahead.take_back, key))  # The queued ops may be waiting for it.
                return partial(executor.release, key)
            case "peers":
                addresses = {self._task(task): parse_address(text) for task, text in item.peers.addresses.items()}
                return partial(self._learn, addresses)
            case "lost_task":
                self._losses_ahead.append(task := self._task(item.lost_task))
                executor.post(self._give_up)  # The queued ops may be waiting for room behind a pull from it.
                return partial(self._pass_loss, task)
            case "discard_upload":
                self._uploads.discard(item.discard_upload)
                return _done
            case "stop_waiting" if item.stop_waiting == ALL_OPS:
                return executor.scheduler.stop_all_waiting
            case "stop_waiting":
                return partial(executor.scheduler.stop_waiting, item.stop_waiting)
            case "cancel":
                return partial(executor.scheduler.cancel, item.cancel)
            case "cancel_before":
                executor.post(partial(executor.scheduler.cancel_before, item.cancel_before))  # Ahead of the queued ops.
                return _done
            case _:
                raise InvalidArgumentError("an item is empty, or of a kind that this worker does not know")

    def clear(self) -> None:
        self._programs.clear()

    def _task(self, name: str) -> str:
        self._tasks.add(task := parse_device_name(name).task_name)
        if len(self._tasks) > MAX_TASKS:
            raise ResourceExhaustedError(f"the limit is {MAX_TASKS:,} workers in a session")
        return task

    def _learn(self, addresses: dict[str, Address]) -> None:
        self._peers.learn(addresses)
        self._give_up()

    def _give_up(self) -> None:
        for task in self._losses_ahead.copy():
            self._peers.give_up(task)

    def _pass_loss(self, task: str) -> None:
        self._peers.give_up(task)
        self._losses_ahead.remove(task)

    def _operation(self, message: Operation) -> Step:
        op = prepare(message, self._context)
        return partial(self._executor.start, op, message.id, message.source, operands_of(message) + layouts_of(message))

    def _prepare(self, message: PreparedOperation) -> Step:
        if not 1 <= message.slot <= MAX_SLOT:
            raise InvalidArgumentError(f"slot {message.slot} is not between 1 and {MAX_SLOT}")
        operation = message.operation
        if operation.HasField("pytorch"):
            op, layout = self._prepare_operator(operation), pytorch_record_layout(operation)
        else:
            op, layout = prepare(operation, self._context), _layout(operation)
        self._context.definitions.add(op, decoded_size(operation))
        return partial(self._executor.define, message.slot, op, layout)

    def _prepare_operator(self, message: Operation) -> Prepared:
        if not self._context.runs_pytorch:
            raise FailedPreconditionError("this worker does not run PyTorch's operators. Start it with --pytorch")
        from teletensor.server.execution.pytorch.operator import PreparedOperator  # Other workers may have no torch.

        return cast(Prepared, PreparedOperator(message, self._context, self._executor.scheduler.strands))

    def _put(self, message: Put) -> Step:
        executor, context, op_id = self._executor, self._context, message.op_id
        blame = (op_id, "put", message.device[:200], message.source)

        def failed(error: Error) -> Entry:
            return Failure.of(error).blaming(*blame), None

        def store(array: HostArray, spec: TensorSpec, device: Device) -> None:
            executor.make_room_for_put(op_id, spec.nbytes)
            try:
                entry: Entry = context.place(array, device), spec  # Only now, when earlier releases have made room.
            except Error as error:
                entry = failed(error)
            executor.put(op_id, entry)

        try:
            if message.HasField("upload_id"):
                array = self._uploads.claim(message.upload_id)
            else:
                array = codec.decode_tensor(message.tensor)
            device = context.device(message.device)
            return partial(store, array, spec_of(array.dtype, array.shape, str(device.name)), device)
        except Error as error:
            return partial(executor.put, op_id, failed(error))


def _done() -> None:
    """The step of an item that decoding has dealt with."""


def _layout(message: Operation) -> struct.Struct:
    sizes = [
        codec.decode_header(given.tensor).nbytes if given.HasField("tensor") else None for given in message.op_inputs
    ]
    if sum(filter(None, sizes)) > MAX_MESSAGE_BYTES:
        raise InvalidArgumentError("the inline tensors of a prepared op are larger than a message can be")
    return record_layout(sizes + [None] * len(message.control_op_ids), ranks_of_views(message))
