"""A context's calls to the other tasks of its cluster, including the client. No call holds a thread while it waits."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from teletensor.common import tensorflow as protocol
from teletensor.common.addresses import Address, parse_address
from teletensor.common.device_names import DeviceName, parse_device_name
from teletensor.common.errors import (
    DataLossError,
    InvalidArgumentError,
    PermissionDeniedError,
    ResourceExhaustedError,
    UnavailableError,
    error_class,
)
from teletensor.common.failure import Failure
from teletensor.common.packed import MAX_OP_ID
from teletensor.common.transport import SILENCE_SECONDS, open_channel
from teletensor.protos import tensorflow_pb2 as tf
from teletensor.server.execution.context import SessionContext
from teletensor.server.execution.entries import Entry
from teletensor.server.sessions.allowed_peers import AllowedPeers
from teletensor.server.sessions.decoder import MAX_TASKS
from teletensor.server.tensorflow import tensors
from teletensor.server.tensorflow.runner import DONE, as_error, settle

# The value on the untaken branch of a `Switch`. It is a failure so that it propagates to dependents by itself, and its
# op id is the highest so that any real failure takes precedence.
DEAD: Entry = (
    Failure.of(InvalidArgumentError("its value is on a branch not taken")).blaming(MAX_OP_ID, "", "", 0),
    None,
)


class _Peer:
    """Another task. While calls to it are open, a probe checks that it still answers."""

    def __init__(self, address: Address) -> None:
        self.channel = open_channel(address, overrides=protocol.NO_PINGS)
        self.awaited: set[Future[list[Entry]]] = set()
        self._address = address
        self._probe: Any = None

    def call(self, path: str, message: bytes, timeout: float | None = None) -> Any:
        method: grpc.UnaryUnaryMultiCallable[bytes, bytes] = self.channel.unary_unary(path)
        return method.future(message, timeout)

    def check(self) -> None:
        if self._probe and self._probe.done():
            if self._probe.code() is grpc.StatusCode.DEADLINE_EXCEEDED:  # Any other status shows that it is alive.
                for future in self.awaited.copy():
                    settle(future, UnavailableError(f"the task at {self._address} is frozen or unreachable"))
            self._probe = None
        if self.awaited and not self._probe:
            self._probe = self.call(protocol.PROBE_PATH, b"", SILENCE_SECONDS)


class Cluster:
    def __init__(self, context_id: int, session: SessionContext, allowed: AllowedPeers) -> None:
        self._context_id = context_id
        self._session = session
        self._allowed = allowed
        self._addresses: dict[str, str] = {}
        self._lock = threading.Lock()
        self._peers: dict[Address, _Peer] = {}

    def learn(self, cluster: tf.ClusterDef) -> None:
        if sum(len(job.tasks) for job in cluster.job) > MAX_TASKS:
            raise ResourceExhaustedError(f"the limit is {MAX_TASKS:,} tasks in a cluster")
        self._addresses = {
            DeviceName(job=job.name[:256], task=index).task_name: address[:300]
            for job in cluster.job
            for index, address in job.tasks.items()
        }

    def is_elsewhere(self, device: str) -> bool:
        name, task = parse_device_name(device), self._session.task
        return name.job not in (None, task.job) or name.task not in (None, task.task)

    def receive(self, sender: str, step_id: int, key: str, device: str) -> Future[list[Entry]]:
        def read(reply: tf.RecvTensorResponse) -> list[Entry]:
            return [DEAD if reply.is_dead else tensors.decode(reply.tensor, device, self._session)]

        return self._call(sender, protocol.RECV_TENSOR, tf.RecvTensorRequest(step_id=step_id, rendezvous_key=key), read)

    def run(self, op: tf.Operation, inputs: list[Entry], output_count: int, device: str) -> Future[list[Entry]]:
        """Runs `op` on the task of `op.device`, with `inputs` appended to its own. The outputs are put on `device`."""
        request = tf.EnqueueRequest(context_id=self._context_id)
        sent = request.queue.add(operation=op).operation
        sent.id = protocol.INLINE_OP_ID
        for entry in inputs:
            if isinstance(entry[0], tensors.Foreign):
                sent.op_inputs.add().MergeFromString(entry[0].reference)
            else:
                tensors.write([sent.op_inputs.add().tensor], [entry])

        def read(reply: tf.EnqueueResponse) -> list[Entry]:
            outputs = [tensor for response in reply.queue_response for tensor in response.tensor]
            if len(outputs) != output_count:
                raise DataLossError(f"{op.device} gave {len(outputs)} outputs in place of {output_count}")
            return [tensors.decode(tensor, device, self._session) for tensor in outputs] or [DONE]

        return self._call(op.device, protocol.ENQUEUE, request, read)

    def check(self) -> None:
        """Fails the calls to tasks that have stopped answering. Call it periodically."""
        with self._lock:
            for peer in self._peers.values():
                peer.check()

    def close(self) -> None:
        with self._lock:
            peers, self._peers = self._peers, {}
        for peer in peers.values():
            peer.channel.close()

    def _call(
        self, device: str, method: protocol.Method, request: Any, read: Callable[[Any], list[Entry]]
    ) -> Future[list[Entry]]:
        task = parse_device_name(device).over(self._session.task).task_name
        address = self._address_of(task)
        with self._lock:
            if address not in self._peers:
                if len(self._peers) >= MAX_TASKS:
                    raise ResourceExhaustedError(f"the limit is {MAX_TASKS:,} addresses in the life of a context")
                self._peers[address] = _Peer(address)
            peer = self._peers[address]
        call = peer.call(method.path, request.SerializeToString())
        future: Future[list[Entry]] = Future()
        peer.awaited.add(future)
        future.add_done_callback(peer.awaited.discard)

        def finish(_: object) -> None:
            try:
                settle(future, read(method.response.FromString(call.result())))
            except grpc.FutureCancelledError:
                pass
            except grpc.RpcError as error:
                settle(future, error_class(error.code().value[0])(f"from {task} at {address}: {error.details()}"))
            except DecodeError:
                settle(future, DataLossError(f"the reply of {task} at {address} is not a valid message"))
            except Exception as error:
                settle(future, as_error(error))

        future.add_done_callback(lambda _: call.cancel())
        call.add_done_callback(finish)
        return future

    def _address_of(self, task: str) -> Address:
        if task not in self._addresses:
            raise InvalidArgumentError(f"it needs {task}, which is not in the context's cluster")
        address = parse_address(self._addresses[task])
        if address not in self._allowed:
            raise PermissionDeniedError(f"it needs {task} at {address}, which this worker's --allow-peer does not list")
        return address
