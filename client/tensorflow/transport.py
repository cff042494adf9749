"""The transport to a stock TensorFlow server."""

import contextlib
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NoReturn

import grpc

from teletensor.client.support.deadline import Deadline
from teletensor.client.tensorflow import server
from teletensor.client.tensorflow.executor import Executor, Executors
from teletensor.client.tensorflow.items import constant, content_of, item_of
from teletensor.client.tensorflow.server import CHANNEL_OPTIONS, Server, stub
from teletensor.client.transport.stream import Stream
from teletensor.common import codec
from teletensor.common.addresses import Address
from teletensor.common.chunks import Meter
from teletensor.common.device_names import parse_device_name
from teletensor.common.dialing import Channel, Dialer, RetryingCall
from teletensor.common.dtypes import DType, HostArray
from teletensor.common.errors import InvalidArgumentError, ResourceExhaustedError, UnimplementedError
from teletensor.common.outages import CallFailed
from teletensor.common.specs import spec_of
from teletensor.common.tensorflow import CLOSE_CONTEXT, ENQUEUE, INLINE_OP_ID, KEEP_ALIVE, PROBE_PATH
from teletensor.common.transport import SILENCE_SECONDS
from teletensor.protos import tensorflow_pb2 as tf
from teletensor.protos import worker_pb2 as pb

DIALER = Dialer(options=CHANNEL_OPTIONS)  # It has no token, which such a server should not see.
_PING_SECONDS = 1.0
_MAX_TENSOR_BYTES = 2**31 - 2**26  # Protobuf's limit for a message, less room for the other ops in it.
_DEVICE = re.compile(r".*/device:[CG]PU:\d+")


def transports_for(tasks: Mapping[str, Address]) -> Callable[[Address], "StockTransport"]:
    """Returns what makes the transports of one session."""
    for job in {parse_device_name(task).job or "" for task in tasks}:
        if not job.isidentifier():
            raise InvalidArgumentError(f"TensorFlow takes no job named {job!r}. Use letters, digits and '_'.")
    return partial(StockTransport, tasks, Executors())


class StockTransport:
    """`serve` creates a context, and from then on pings the server. Two more threads take in batches and run them."""

    executor: Executor  # Once the context exists.

    def __init__(self, tasks: Mapping[str, Address], executors: Executors, address: Address) -> None:
        self.channel, self.bulk_channel = Channel(DIALER, address), Channel(DIALER, address)
        self.server = Server(self.channel, next(task for task in tasks if tasks[task] == address))
        self._tasks = tasks
        self._executors = executors
        self._call = RetryingCall(self.channel)
        self._threads: list[threading.Thread] = []
        self._renewed_at = time.monotonic()
        self._unawaited: deque[Any] = deque(maxlen=2)  # gRPC cancels a call that nothing refers to.

    def serve(self, stream: Stream, connect_seconds: float) -> NoReturn:
        if not self._threads:
            self._open(stream, connect_seconds)
        while True:
            self._call.try_once(_ping, _await_pong, connect_seconds)
            if time.monotonic() - self._renewed_at > server.LEASE_SECONDS / 4:
                self._renewed_at = time.monotonic()
                self._unawaited.append(self.server.start(KEEP_ALIVE, tf.KeepAliveRequest()))
            stream.on_opened(pb.Opened(devices=list(self.server.incarnations)))
            if self.server.is_lost.wait(_PING_SECONDS):
                raise self.server.lose("")

    def interrupt(self, reason: str) -> None:
        self._call.cancel()
        self.server.lose(reason)

    def close(self, stream: Stream, farewell_seconds: float) -> None:
        if self._threads:
            assert stream.failure is not None
            self.executor.abandon(stream.failure)
        self.channel.close()  # Nothing else ends a request in progress.
        for thread in self._threads:
            thread.join()
        if farewell_seconds:
            request, deadline = tf.CloseContextRequest(context_id=self.server.context_id), Deadline(farewell_seconds)
            with contextlib.suppress(CallFailed):
                RetryingCall(self.bulk_channel, tries_once=True).run(
                    lambda channel: stub(channel, CLOSE_CONTEXT).future(request, deadline.remaining())
                )

    def describe(self, call: RetryingCall, request: pb.DescribeRequest) -> pb.Description:
        if request.list_resources:
            raise UnimplementedError("A TensorFlow server does not list its resources. Attach to them by name.")
        call.run(_ping, _await_pong)
        return pb.Description(session=self.executor.usage())

    def upload(
        self, call: RetryingCall, header: pb.UploadRequest.Header, array: HostArray, dtype: DType, meter: Meter
    ) -> None:
        """A stock server takes every tensor in one piece, so this only sets the value aside for its Put."""
        _require_movable(array)
        value = constant(array, dtype)
        value.constant = None  # The caller may write to its array.
        self.executor.intake.meet_upload(header.upload_id, value)

    def download(self, call: RetryingCall, request: pb.DownloadRequest, array: HostArray, meter: Meter) -> None:
        _require_movable(array)
        x = self.executor.intake.table[request.key].value
        item = item_of("Identity", x.spec.device, INLINE_OP_ID, [x], T=x.dtype)
        fetch = tf.EnqueueRequest(context_id=self.server.context_id, queue=[item])
        response: tf.EnqueueResponse = call.run(lambda channel: stub(channel, ENQUEUE).future(fetch))
        array[...] = codec.array_from(content_of(response.queue_response[0].tensor[0], x.spec), x.spec)

    def _open(self, stream: Stream, connect_seconds: float) -> None:
        await_devices = partial(_await_devices, timeout=SILENCE_SECONDS if stream.opening.epoch else None)
        for create in (self.server.create_decoy, self.server.create_context):
            start = partial(create, cluster=self._tasks)
            self.server.incarnations = self._call.try_once(start, await_devices, connect_seconds)
        unwanted = [self.server.decoy_id]
        if earlier := self._executors.by_task.get(self.server.task):
            # A server that was only out of reach still has the tensors that the session gave up.
            unwanted.append(earlier.server.context_id)
        for context_id in unwanted:
            self._unawaited.append(self.server.start(CLOSE_CONTEXT, tf.CloseContextRequest(context_id=context_id)))
        self.executor = Executor(self.server, stream.opening, self._executors, stream.on_reply)
        for target in (partial(self.executor.accept, stream.outgoing.batches(after=0)), self.executor.run):
            self._threads.append(threading.Thread(target=target, name="teletensor-tensorflow", daemon=True))
            self._threads[-1].start()


def _await_devices(call: Any, timeout: float | None) -> dict[str, int]:
    """Waits until a context has been created, and returns the incarnation of each device."""
    try:
        failure = call.exception(timeout)
    except grpc.FutureTimeoutError:
        raise CallFailed("it does not answer") from None
    if failure and failure.code() in (grpc.StatusCode.UNIMPLEMENTED, grpc.StatusCode.UNAUTHENTICATED):
        raise CallFailed("it is no TensorFlow server. For a teletensor worker, leave out tensorflow://", failure.code())
    devices = {it.name: it.incarnation for it in call.result().device_attributes if _DEVICE.fullmatch(it.name)}
    if not devices:
        raise CallFailed("it has no CPU or GPU", grpc.StatusCode.FAILED_PRECONDITION)
    return devices


def _require_movable(array: HostArray) -> None:
    if array.nbytes > _MAX_TENSOR_BYTES:
        spec = spec_of(array.dtype, array.shape, "")
        raise ResourceExhaustedError(f"A TensorFlow server moves less than 2 GiB at once. Move this {spec} in parts.")


def _ping(channel: grpc.Channel) -> Any:
    """Calls a method that no server has. The refusal shows that the server is alive."""
    return channel.unary_unary(PROBE_PATH, bytes, bytes).future(b"", SILENCE_SECONDS)


def _await_pong(call: Any) -> None:
    code = call.code()
    if code is grpc.StatusCode.DEADLINE_EXCEEDED:
        raise CallFailed(f"it is frozen or unreachable: no answer in {SILENCE_SECONDS} s")
    if code is not grpc.StatusCode.UNIMPLEMENTED:
        call.result()
