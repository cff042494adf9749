"""The calls that a session makes to one stock server.

All are unary. A server runs the streams of all its clients on one thread, so a slow op on any holds up the others.
"""

import secrets
import threading
from collections import Counter, deque
from collections.abc import Mapping
from typing import Any

import grpc

from teletensor.common.addresses import Address
from teletensor.common.device_names import parse_device_name
from teletensor.common.dialing import Channel
from teletensor.common.errors import Error, LinAlgError, UnimplementedError, error_class
from teletensor.common.outages import CallFailed
from teletensor.common.tensorflow import CREATE_CONTEXT, ENQUEUE, NO_PINGS, Method
from teletensor.protos import tensorflow_pb2 as tf

# A server frees a context that has been idle this long. TensorFlow's own client asks for the same.
LEASE_SECONDS = 600
CHANNEL_OPTIONS = (("grpc.max_receive_message_length", -1), *NO_PINGS)  # A tensor travels in one message.
_DECOY_LEASE_SECONDS = 30
_LONGEST_TURN_SECONDS = 2  # One session's dead connection must not keep the others out.
_TURNS: dict[Address, threading.Lock] = {}
_LAST_ID = 2**31 - 1  # A server truncates larger ids.
_NO_KERNEL = ("Could not find device for node", "No registered '", "is neither a type of a primitive operation")


def stub(channel: grpc.Channel, method: Method) -> Any:
    return channel.unary_unary(method.path, method.request.SerializeToString, method.response.FromString)


def error_of(failure: grpc.RpcError) -> Error:
    details = " ".join((failure.details() or "").split())
    if any(phrase in details for phrase in _NO_KERNEL):
        summary = details.partition(" All kernels registered")[0].partition(" Registered:")[0]
        return UnimplementedError(f"the server has no kernel for that ({summary}). Use another dtype, or a worker")
    return (LinAlgError if "not invertible" in details else error_class(failure.code().value[0]))(details)


class Server:
    """One context on one server.

    Attributes:
        garbage: The handles that nothing refers to any more. The next request frees them, and `finished_steps`.
        loss: Set for good once a request's outcome is unknown. `is_lost` is set with it.
    """

    def __init__(self, channel: Channel, task: str) -> None:
        self.channel = channel
        self.task = task
        self.context_id = _new_context_id()
        self.decoy_id = 0
        self.incarnations: dict[str, int] = {}  # By device.
        self.garbage: deque[tuple[int, int]] = deque()
        self.finished_steps: deque[int] = deque()
        self.functions: set[str] = set()
        self.loss: CallFailed | None = None
        self.is_lost = threading.Event()
        self._id = 0
        self._outputs: Counter[int] = Counter()

    def create_decoy(self, channel: grpc.Channel, cluster: Mapping[str, Address]) -> Any:
        """Starts a call for a context that runs nothing, and is only there while the real one is created.

        A server that has no context replaces its collective executor manager as it creates one. If it creates two at
        once, one of them points to a manager that has been freed, and its first op crashes the server. A very slow
        decoy could still do that to another session's real context, so those of one process take turns.
        """
        self.decoy_id = _new_context_id()
        turn = _TURNS.setdefault(cluster[self.task], threading.Lock())
        has_turn = turn.acquire(timeout=_LONGEST_TURN_SECONDS)
        call = self._create(channel, cluster, self.decoy_id, _DECOY_LEASE_SECONDS)
        if has_turn:
            call.add_done_callback(lambda _: turn.release())
        return call

    def create_context(self, channel: grpc.Channel, cluster: Mapping[str, Address]) -> Any:
        return self._create(channel, cluster, self.context_id, LEASE_SECONDS)

    def enqueue(self, request: tf.EnqueueRequest) -> tf.EnqueueResponse:
        """Raises `Error` for the item at which the server stopped, or `CallFailed`."""
        try:
            response: tf.EnqueueResponse = self._stub(ENQUEUE)(request)
        except grpc.RpcError as failure:
            raise self.verdict(failure) from None
        except ValueError:  # The channel has just been closed.
            raise self.lose("its connection broke") from None
        return response

    def start(self, method: Method, request: Any, timeout: float | None = None) -> Any:
        """Starts a call that may block, from any thread, and returns its future."""
        request.context_id = request.context_id or self.context_id
        try:
            return self._stub(method).future(request, timeout)
        except ValueError:
            raise self.lose("its connection broke") from None

    def verdict(self, failure: grpc.RpcError) -> Error | CallFailed:
        """A broken connection loses the server: a request cannot be repeated, since its ops might then run twice."""
        code, details = failure.code(), failure.details() or ""
        if code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
            return self.lose(f"its connection broke during a request: {details}")
        if code is grpc.StatusCode.ABORTED and "context_id" in details:
            return self.lose("it has restarted, or has dropped the session")
        return error_of(failure)

    def lose(self, reason: str) -> CallFailed:
        self.loss = self.loss or CallFailed(reason)
        self.is_lost.set()
        return CallFailed(str(self.loss))

    def new_id(self) -> int:
        """Ids wrap around, and skip those in use: under such an id the server would silently keep the old value."""
        self._id = self._id % _LAST_ID + 1
        while self._id in self._outputs:
            self._id = self._id % _LAST_ID + 1
        return self._id

    def note_output(self, op_id: int) -> None:
        self._outputs[op_id] += 1

    def add_releases(self, request: tf.EnqueueRequest) -> None:
        while self.finished_steps:
            request.queue.add().cleanup_function.step_id = self.finished_steps.popleft()
        while self.garbage:
            handle = request.queue.add().handle_to_decref
            handle.op_id, handle.output_num = op_id, _ = self.garbage.popleft()
            self._outputs[op_id] -= 1
            if not self._outputs[op_id]:
                del self._outputs[op_id]

    def _create(self, channel: grpc.Channel, cluster: Mapping[str, Address], context_id: int, lease: int) -> Any:
        """Within the context, the server goes by the session's name for the task, whatever its own is."""
        name = parse_device_name(self.task)
        jobs: dict[str, dict[int, str]] = {}
        for task, address in cluster.items():
            peer = parse_device_name(task)
            jobs.setdefault(peer.job or "", {})[peer.task or 0] = f"{address.host}:{address.port}"
        definition = tf.ServerDef(
            cluster=tf.ClusterDef(job=[tf.JobDef(name=job, tasks=tasks) for job, tasks in jobs.items()]),
            job_name=name.job or "",
            task_index=name.task or 0,
            protocol="grpc",
        )
        request = tf.CreateContextRequest(server_def=definition, context_id=context_id, keep_alive_secs=lease)
        return stub(channel, CREATE_CONTEXT).future(request)

    def _stub(self, method: Method) -> Any:
        if self.loss is not None:
            raise self.lose("")
        return self.channel.start(lambda channel: stub(channel, method), 1.0)[0]


def _new_context_id() -> int:
    return secrets.randbits(63) + 1
