"""One client's context: a session whose requests are TensorFlow's.

TensorFlow's op ids come in no order, and all workers of a function share one. So those ids only key the table of
handles, and the runner assigns each op a number of its own.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from teletensor.common.errors import AbortedError, Error, InvalidArgumentError, UnimplementedError
from teletensor.common.packed import OUTPUT_BITS
from teletensor.common.tensorflow import INLINE_OP_ID, signed
from teletensor.protos import tensorflow_pb2 as tf
from teletensor.protos.worker_pb2 import Usage
from teletensor.server.execution.context import SessionContext
from teletensor.server.execution.entries import Entry, Pending
from teletensor.server.execution.prepared import checked_key
from teletensor.server.sessions.allowed_peers import AllowedPeers
from teletensor.server.sessions.usage import usage_of
from teletensor.server.tensorflow import tensors
from teletensor.server.tensorflow.callback_server import Call
from teletensor.server.tensorflow.cluster import Cluster
from teletensor.server.tensorflow.frames import Frame, Node
from teletensor.server.tensorflow.functions import Library
from teletensor.server.tensorflow.nodes import Definition, Registered, Structural
from teletensor.server.tensorflow.rendezvous import Rendezvous
from teletensor.server.tensorflow.runner import Action, Runner, as_error, deferred, settle

_ORPHAN_SECONDS = 2
_CACHED_NODES = 4096
_LONGEST_CACHED_BYTES = 2048


@dataclass(slots=True)
class Started:
    """A queue item that has been started. Its reply describes the first `result_count` of its outputs."""

    outputs: list[Entry]
    result_count: int = 0
    is_inline: bool = False
    function_device: str = ""
    is_parked: bool = False


_NOTHING = Started([])


class Context:
    """Methods that take a frame may be called only with the runner's executor lock held."""

    def __init__(
        self,
        context_id: int,
        session: SessionContext,
        rendezvous: Rendezvous,
        allowed_peers: AllowedPeers,
        on_end: Callable[["Context"], None],
    ) -> None:
        self.id = context_id
        self.context = session
        self.view_id = 0
        self.lease_seconds = self.idle_seconds = 0.0
        self.cluster = Cluster(context_id, session, allowed_peers)
        self._rendezvous = rendezvous
        self._on_end = on_end
        self._calls: set[Call] = set()
        self._last_failure: Error | None = None  # The last call's, if no call has been opened since.
        self._orphaned_seconds = 0.0
        self._library = Library(session, self.cluster, rendezvous)
        self._nodes: dict[tuple[bytes, int], tuple[Node, str]] = {}
        self._devices = {str(name): str(name) for name in session.devices}
        self._devices[""] = next(iter(self._devices))
        self.runner = Runner(session, self.end, self._clean_up)
        self.executor = self.runner.executor
        self._table = self.executor.table

    def open(self, call: Call, step_id: int | None = None, on_end: Callable[[], None] = lambda: None) -> Frame:
        """Registers a call. The call fails when the context ends, and its parked ops are cancelled when it fails."""
        frame = Frame(self.runner, call, signed(self.id) if step_id is None else step_id, self.runner.new_number())

        def close() -> None:
            self._calls.discard(call)
            if call.has_failed:
                self._last_failure = call.error
                self.runner.post(partial(self.runner.cancel, frame.source))
            on_end()

        self._calls.add(call)
        self._last_failure = None
        call.watch(close)
        if error := self.runner.ending.error:
            call.fail(error)
        return frame

    def submit(self, call: Call, action: Callable[..., object], *arguments: Any) -> None:
        self.runner.submit(call.attempt, action, *arguments)

    def end(self, error: Error) -> None:
        """Ends all calls now, and frees everything once the running kernel has returned. Safe to repeat."""
        if self.runner.ending.error is None:
            self.runner.stop(error)
            self._rendezvous.fail(signed(self.id), error)
            self._on_end(self)
            for call in self._calls.copy():
                call.fail(error)

    def tick(self, seconds: float) -> None:
        self.cluster.check()
        self.idle_seconds += seconds
        if self.idle_seconds > self.lease_seconds:
            self.end(AbortedError(f"the context has expired, {self.lease_seconds} s after its last use"))
        # An asynchronous client can fail to cancel a read whose `_Send` was lost with a stream, and so wait for ever.
        # A `_Send` that is still to come would have opened a new stream.
        failure = None if self._calls else self._last_failure
        orphans = self._rendezvous.waiters(signed(self.id)) if failure else []
        self._orphaned_seconds = self._orphaned_seconds + seconds if orphans else 0
        if failure and self._orphaned_seconds > _ORPHAN_SECONDS:
            for orphan in orphans:
                settle(orphan, as_error(failure))

    def usage(self) -> Usage:
        return usage_of(self.context, self._table)

    def release(self, handle: tf.RemoteTensorHandle) -> None:
        """Any thread may call it. The client also releases the outputs of ops that failed or were never sent."""
        key = handle.op_id << OUTPUT_BITS | handle.output_num
        entry = self._table.pop(key, None)
        if entry and type(entry[0]) is Pending:  # The executor may be storing its value just now.
            self.runner.post(partial(self.executor.release, key))

    def start(self, frame: Frame, item: tf.QueueItem) -> Started:
        match item.WhichOneof("item"):
            case "operation":
                return self.operate(frame, item.operation)
            case "handle_to_decref":
                self.release(item.handle_to_decref)
            case "send_tensor":
                sent = item.send_tensor
                device = self._device(sent.device_name)
                for number, tensor in enumerate(sent.tensors):
                    key = checked_key(sent.op_id, number)
                    self.executor.store(key, tensors.decode(tensor, device, self.context))
            case "register_function":
                self._library.register(item.register_function)
            case "remove_function":
                self._library.remove(item.remove_function.function_name)
            case "cleanup_function":
                self._rendezvous.clean_up(item.cleanup_function.step_id)
            case "sync_remote_executor_for_stream":
                pass  # Replies are in order, and none comes before its op has ended.
            case "send_packed_handle":
                raise UnimplementedError(
                    "teletensor's workers take no packed handles. Use one variable for each worker"
                )
            case _:
                raise InvalidArgumentError("an item is empty, or of a kind that this worker does not know")
        return _NOTHING

    def operate(self, frame: Frame, op: tf.Operation, output_numbers: Sequence[int] = ()) -> Started:
        op_id, given = op.id, op.op_inputs[:]
        node, device = self._node(op, len(given))
        count = node.result_count
        if output_numbers and len(output_numbers) != count:
            raise InvalidArgumentError(f"{op.name:.200} has {count} outputs, not {len(output_numbers)}")
        keys = [] if op_id == INLINE_OP_ID else [checked_key(op_id, it) for it in output_numbers or range(count)]
        inputs = [self._input(frame, it, device) for it in given]
        outputs = self.runner.dispatch(node.bind(frame), frame.source, inputs)
        for key, entry in zip(keys, outputs, strict=False):
            self.executor.store(key, entry)
            if type(entry[0]) is Pending:
                entry[0].key = key
        is_call = type(node) is Structural and node.is_call
        return Started(outputs, count, op_id == INLINE_OP_ID, device if is_call else "")

    def _node(self, op: tf.Operation, input_count: int) -> tuple[Node, str]:
        """Clears the fields of `op` that differ between repeats, so that the rest can be a cache key."""
        op.id = 0
        op.ClearField("op_inputs")
        key = (op.SerializeToString(deterministic=True), input_count)
        if found := self._nodes.get(key):
            return found
        device = self._device(op.device)
        node = self._library.node(Definition(op.name, op.attrs, device, input_count, True), op.is_function)
        if (isinstance(node, Registered) or op.name == "Identity") and len(key[0]) <= _LONGEST_CACHED_BYTES:
            if len(self._nodes) >= _CACHED_NODES:
                del self._nodes[next(iter(self._nodes))]
            self.context.definitions.add(node, 2048 + 4 * len(key[0]) + 64 * input_count)
            self._nodes[key] = node, device
        return node, device

    def _device(self, name: str) -> str:
        return self._devices.get(name) or str(self.context.device(name).name)

    def _input(self, frame: Frame, given: tf.Operation.Input, device: str) -> Entry:
        if given.HasField("tensor"):
            return tensors.decode(given.tensor, device, self.context)
        handle = given.remote_handle
        if handle.device in self._devices or not self.cluster.is_elsewhere(handle.device):
            return self._table[checked_key(handle.op_id, handle.output_num)]
        if handle.dtype == tensors.DT_RESOURCE:
            return tensors.Foreign.entry(handle.device, given)
        copy = tf.Operation(name="Identity", device=handle.device, op_inputs=[given])
        copy.attrs["T"].type = handle.dtype
        fetch = Action("_Recv", 1, lambda _: deferred(self.cluster.run(copy, [], 1, device)))
        return self.runner.dispatch(fetch, frame.source, [])[0]

    def _clean_up(self) -> None:
        self._nodes.clear()
        self._library.clear()
        self._rendezvous.forget(self._library)
        self.cluster.close()
