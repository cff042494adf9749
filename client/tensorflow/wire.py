"""What stands in for a session's streams and bulk transfers."""

import contextlib
import dataclasses
import re
import threading
import time
from collections import deque
from collections.abc import Mapping
from typing import Any

import grpc

from teletensor.client.support.deadline import Deadline
from teletensor.client.tensorflow import server
from teletensor.client.tensorflow.executor import Executor, Executors
from teletensor.client.tensorflow.items import constant, content_of, item_of
from teletensor.client.tensorflow.server import CHANNEL_OPTIONS, Server, stub
from teletensor.client.transport.bulk import Bulk
from teletensor.client.transport.stream import Stream
from teletensor.common import codec
from teletensor.common.addresses import Address
from teletensor.common.device_names import parse_device_name
from teletensor.common.dialing import Broken, Dialer, Errand, Line
from teletensor.common.dtypes import HostArray
from teletensor.common.errors import InvalidArgumentError, ResourceExhaustedError, UnavailableError, UnimplementedError
from teletensor.common.failure import Failure
from teletensor.common.specs import TensorSpec
from teletensor.common.tensorflow import CLOSE_CONTEXT, ENQUEUE, INLINE_OP_ID, KEEP_ALIVE, PROBE_PATH
from teletensor.common.transport import SILENCE_SECONDS
from teletensor.protos import tensorflow_pb2 as tf
from teletensor.protos import worker_pb2 as pb

DIALER = Dialer(options=CHANNEL_OPTIONS)
_PING_SECONDS = 1.0
_MAX_TENSOR_BYTES = 2**31 - 2**26  # Protobuf's limit for a message, less room for the other ops in it.
_DEVICE = re.compile(r".*/device:[CG]PU:\d+")


@dataclasses.dataclass(frozen=True, slots=True)
class StockCluster:
    tasks: Mapping[str, Address]
    executors: Executors = dataclasses.field(default_factory=Executors)

    def __post_init__(self) -> None:
        for job in {parse_device_name(task).job or "" for task in self.tasks}:
            if not job.isidentifier():
                raise InvalidArgumentError(f"TensorFlow takes no job named {job!r}. Use letters, digits and '_'.")

    def stream(self, *arguments: Any) -> Stream:
        return StockStream(self, *arguments)


class StockStream(Stream):
    """Its errand opens a context, and from then on pings the server. Two more threads take in batches and run them."""

    def __init__(self, cluster: StockCluster, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._cluster = cluster
        self._server = Server(self.line, self.opening.task)
        self.executor: Executor | None = None
        self._threads: list[threading.Thread] = []
        self._renewed_at = time.monotonic()
        self._has_decoy = False
        self._unawaited: deque[Any] = deque(maxlen=2)  # A call that nothing refers to is cancelled.

    def close(self, farewell_seconds: float) -> None:
        super().close(farewell_seconds)
        self._server.lose("the session was closed")

    def describe(self, errand: Errand, request: pb.DescribeRequest) -> pb.Description:
        if request.list_resources:
            raise UnimplementedError("A TensorFlow server does not list its resources. Attach to them by name.")
        assert self.executor is not None
        errand.run(_ping, _await_pong)
        return pb.Description(session=self.executor.usage())

    def _keep_up(self) -> None:
        try:
            super()._keep_up()
        finally:
            failure = self.failure or Failure.of(UnavailableError("the server was lost"))
            self._server.lose(failure.message)
            if self.executor is not None:
                self.executor.abandon(failure)
            self.line.close()  # Nothing else ends a request in progress.
            for thread in self._threads:
                thread.join()

    def _connect(self, channel: grpc.Channel) -> Any:
        if not self._has_decoy:
            return self._server.create_decoy(channel, self._cluster.tasks)
        if self.opened is None:
            return self._server.create_context(channel, self._cluster.tasks)
        if time.monotonic() - self._renewed_at > server.LEASE_SECONDS / 4:
            self._renewed_at = time.monotonic()
            request = tf.KeepAliveRequest(context_id=self._server.context_id)
            self._unawaited.append(stub(channel, KEEP_ALIVE).future(request))
        return _ping(channel)

    def _receive(self, call: Any) -> None:
        if not self._has_decoy:
            self._await_devices(call)
            self._has_decoy = True
        elif self.opened is None:
            self._open(self._await_devices(call))
        else:
            _await_pong(call)
        self.errand.progressed()
        if self.opened is not None and self._server.attention.wait(_PING_SECONDS):
            raise self._server.lose("")

    def _await_devices(self, call: Any) -> dict[str, int]:
        """Gives their incarnations, once a context has been created."""
        try:
            failure = call.exception(SILENCE_SECONDS if self.opening.epoch else None)
        except grpc.FutureTimeoutError:
            raise Broken(grpc.StatusCode.UNAVAILABLE, "it does not answer") from None
        if failure and failure.code() in (grpc.StatusCode.UNIMPLEMENTED, grpc.StatusCode.UNAUTHENTICATED):
            raise Broken(failure.code(), "it is no TensorFlow server. For a teletensor worker, leave out tensorflow://")
        devices = {it.name: it.incarnation for it in call.result().device_attributes if _DEVICE.fullmatch(it.name)}
        if not devices:
            raise Broken(grpc.StatusCode.FAILED_PRECONDITION, "it has no CPU or GPU")
        return devices

    def _open(self, devices: dict[str, int]) -> None:
        self._server.incarnations = devices
        self._discard_context(self._server.decoy_id)
        if earlier := self._cluster.executors.by_task.get(self.opening.task):
            # A server that was only out of reach still has the tensors that the session gave up.
            self._discard_context(earlier.server.context_id)
        self.executor = executor = Executor(self._server, self.opening, self._cluster.executors, self._take)
        self._threads = [
            threading.Thread(target=executor.accept, args=[self.outgoing.batches(after=0)]),
            threading.Thread(target=executor.run),
        ]
        for thread in self._threads:
            thread.name, thread.daemon = "teletensor-tensorflow", True
            thread.start()
        self._announce(pb.Opened(devices=list(devices)))

    def _discard_context(self, context_id: int) -> None:
        request = tf.CloseContextRequest(context_id=context_id)
        self._unawaited.append(self.line.start(lambda channel: stub(channel, CLOSE_CONTEXT).future(request), 1.0)[0])

    def _say_farewell(self, deadline: Deadline) -> None:
        request = tf.CloseContextRequest(context_id=self._server.context_id)
        line = Line(DIALER, self._cluster.tasks[self.opening.task])
        with contextlib.closing(line), contextlib.suppress(Broken):
            Errand(line, is_hasty=True).run(
                lambda channel: stub(channel, CLOSE_CONTEXT).future(request, deadline.remaining()),
                lambda call: call.result(),
            )


class StockBulk(Bulk):
    """A stock server takes and gives every tensor in one piece."""

    def _upload(self, stream: Stream, array: HostArray, spec: TensorSpec) -> int:
        """It only sets the value aside, to go with its Put."""
        _require_movable(spec)
        value, upload_id = constant(array, spec.dtype), next(self._upload_ids)
        value.constant = None  # The caller may write to its array.
        _executor_of(stream).intake.uploads[upload_id] = value
        return upload_id

    def _download(self, stream: Stream, key: int, spec: TensorSpec, deadline: Deadline) -> HostArray:
        _require_movable(spec)
        executor = _executor_of(stream)

        def download(errand: Errand, meter: object) -> HostArray:
            x = executor.intake.table[key].value
            item = item_of("Identity", x.spec.device, INLINE_OP_ID, [x], T=x.dtype)
            request = tf.EnqueueRequest(context_id=executor.server.context_id, queue=[item])
            response = errand.run(lambda channel: stub(channel, ENQUEUE).future(request), lambda call: call.result())
            return codec.array_from(content_of(response.queue_response[0].tensor[0], spec), spec).copy()

        return self._transfer(stream, "Downloading", spec, download, deadline)


def _executor_of(stream: Stream) -> Executor:
    assert isinstance(stream, StockStream)
    assert stream.executor is not None
    return stream.executor


def _require_movable(spec: TensorSpec) -> None:
    if spec.nbytes > _MAX_TENSOR_BYTES:
        raise ResourceExhaustedError(f"A TensorFlow server moves less than 2 GiB at once. Move this {spec} in parts.")


def _ping(channel: grpc.Channel) -> Any:
    return channel.unary_unary(PROBE_PATH, bytes, bytes).future(b"", SILENCE_SECONDS)


def _await_pong(call: Any) -> None:
    code = call.code()
    if code is grpc.StatusCode.DEADLINE_EXCEEDED:
        raise Broken(grpc.StatusCode.UNAVAILABLE, f"it is frozen or unreachable: no answer in {SILENCE_SECONDS} s")
    if code is not grpc.StatusCode.UNIMPLEMENTED:
        call.result()
