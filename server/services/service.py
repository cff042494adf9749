"""The `Worker` gRPC service."""

import contextlib
import itertools
import queue
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from urllib.parse import unquote

import grpc

from teletensor.common import chunks, codec, dtypes, errors, heartbeats
from teletensor.common.device_names import parse_device_name
from teletensor.common.direct.bulk import BulkSockets
from teletensor.common.direct.sockets import Socket
from teletensor.common.dtypes import HostArray
from teletensor.common.specs import TensorSpec
from teletensor.common.transport import PROTOCOL_VERSIONS, SERVICE
from teletensor.protos import worker_pb2 as pb
from teletensor.server.execution.entries import Pending
from teletensor.server.services.inflow import Connection, Inflow, UploadConnections
from teletensor.server.services.listener import Listener
from teletensor.server.services.rpc import as_status, parsed
from teletensor.server.services.streams import ExchangeCall, SessionCall
from teletensor.server.sessions.registry import Sessions
from teletensor.server.sessions.replies import NOT_DATA
from teletensor.server.sessions.session import Session
from teletensor.server.sessions.settings import Settings
from teletensor.server.sessions.usage import total_of

_LONGEST_END_SECONDS = 60


class WorkerService:
    def __init__(self, settings: Settings, sessions: Sessions, listener: Listener | None) -> None:
        self._peer_address = str(settings.advertise or "")
        self._sessions = sessions
        self._listener = listener
        self._uploading = UploadConnections()

    def handler(self) -> grpc.GenericRpcHandler:
        """Unlike the generated handler, this leaves chunks serialized, and passes requests as bytes to `parsed`."""
        methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "Session": grpc.stream_stream_rpc_method_handler(self.Session, None, pb.SessionReply.SerializeToString),
            "End": grpc.unary_unary_rpc_method_handler(self.End, None, pb.EndReply.SerializeToString),
            "Upload": grpc.stream_unary_rpc_method_handler(self.Upload, None, pb.UploadReply.SerializeToString),
            "Download": grpc.unary_stream_rpc_method_handler(self.Download),
            "Transfer": grpc.unary_stream_rpc_method_handler(self.Transfer, None, pb.TransferOffer.SerializeToString),
            "Lane": grpc.unary_stream_rpc_method_handler(self.Lane, None, pb.LaneOffer.SerializeToString),
            "Exchange": grpc.stream_stream_rpc_method_handler(self.Exchange, None, pb.ExchangeReply.SerializeToString),
            "Heartbeat": grpc.unary_stream_rpc_method_handler(self.Heartbeat),
            "Describe": grpc.unary_unary_rpc_method_handler(self.Describe, None, pb.Description.SerializeToString),
        }
        return grpc.method_handlers_generic_handler(SERVICE, methods)

    def shut_down(self, cause: str) -> None:
        reason = "the worker is shutting down" + f", because {cause}" * bool(cause)
        for session in self._sessions.all():
            session.end(errors.UnavailableError(reason))

    def Session(self, messages: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[pb.SessionReply]:
        with as_status(context):
            requests = map(partial(parsed, pb.SessionRequest), messages)
            first = next(requests, pb.SessionRequest())
            version = _agree_on_version(first)
            session = self._sessions.open(first.open, _client_of(context))
            opened = pb.Opened(
                protocol_version=version,
                devices=map(str, session.context.devices),
                incarnation=self._sessions.incarnation,
                peer_address=self._peer_address,
                takes_views=True,
                recovers=True,
                sends_heartbeats=first.open.wants_heartbeats,
                pytorch_devices=session.context.pytorch_devices,
            )
            may_move = first.open.wants_direct and session.is_resumable
            call = SessionCall(session, opened, self._listener if may_move else None, _connection_of(context))
            detach = session.attach(call.end)
            session.streams.add(context)
            if not context.add_callback(detach):
                detach()
            yield from call.serve(first, requests)
            if session.error is not None:
                raise session.error
            if session.is_resumable:
                context.abort(grpc.StatusCode.UNAVAILABLE, "the stream has ended")

    def End(self, message: bytes, context: grpc.ServicerContext) -> pb.EndReply:
        with as_status(context):
            request = parsed(pb.EndRequest, message)
            session = self._sessions.get(request.session_id)
            if session is not None and _is_task_of(session, request.task):
                session.end(errors.CancelledError("the session was closed"))
                session.freed.wait(min(context.time_remaining(), _LONGEST_END_SECONDS))
        return pb.EndReply()

    def Upload(self, requests: Iterator[bytes], context: grpc.ServicerContext) -> pb.UploadReply:
        with as_status(context):
            first = next(requests, b"")
            header = parsed(pb.UploadRequest, first).header
            session = self._sessions.find_for_transfer(header.session_id, context)
            self._uploading.add(session, context, _connection_of(context))
            assembly = session.uploads.open(header.upload_id, codec.decode_header(header.tensor), header.overtakes)
            offset = header.offset
            try:
                for chunk in itertools.chain([first], requests):
                    offset = assembly.write(offset, chunk)
                if not header.resumable:
                    assembly.result()
            except BaseException:
                if not header.resumable:
                    session.uploads.discard(header.upload_id)
                raise
        return pb.UploadReply(received=assembly.filled)

    def Download(self, message: bytes, context: grpc.ServicerContext) -> Iterator[bytes]:
        with as_status(context):
            request = parsed(pb.DownloadRequest, message)
            session = self._sessions.find_for_transfer(request.session_id, context)
            value, spec = _downloaded(session, request)
            yield from chunks.split(value, spec.dtype, request.offset)

    def Transfer(self, message: bytes, context: grpc.ServicerContext) -> Iterator[pb.TransferOffer]:
        with as_status(context):
            request = parsed(pb.TransferRequest, message)
            if self._listener is None:
                return
            if request.HasField("upload"):
                header = request.upload
                session = self._sessions.find_for_transfer(header.session_id, context)
                assembly = session.uploads.open(header.upload_id, codec.decode_header(header.tensor), header.overtakes)
                assembly.check_resumable_at(header.offset)
                sockets = BulkSockets(header.offset, assembly.array.nbytes)
                move = partial(sockets.receive, assembly, reports=True)
                count = partial(self._uploading.add, session, context)
                yield from _transfer(self._listener, sockets, move, context, count)
            else:
                session = self._sessions.find_for_transfer(request.download.session_id, context)
                value, spec = _downloaded(session, request.download)
                sockets = BulkSockets(request.download.offset, spec.nbytes)
                move = partial(sockets.send, value, spec.dtype)
                yield from _transfer(self._listener, sockets, move, context)

    def Lane(self, message: bytes, context: grpc.ServicerContext) -> Iterator[pb.LaneOffer]:
        with as_status(context):
            parsed(pb.LaneRequest, message)
        return iter(())

    def Exchange(self, messages: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[pb.ExchangeReply]:
        with as_status(context):
            requests = map(partial(parsed, pb.ExchangeRequest), messages)
            first = next(requests, pb.ExchangeRequest())
            session = self._sessions.find(first.session_id)
            if not _is_task_of(session, first.task):
                raise errors.FailedPreconditionError(f"that address leads to {session.context.task.task_name}")
            session.streams.add(context)
            call = ExchangeCall(session, self._listener, _connection_of(context))
            forget = session.on_ending(call.end)
            try:
                if context.add_callback(call.end):
                    yield from call.serve(first, requests)
            finally:
                forget()
                call.end()

    def Heartbeat(self, message: bytes, context: grpc.ServicerContext) -> Iterator[bytes]:
        with as_status(context):
            request = parsed(pb.HeartbeatRequest, message)
            session = self._sessions.find_for_transfer(request.session_id, context)
        has_ended = threading.Event()
        inflow = Inflow(_connection_of(context), None if request.for_peer else self._uploading.of(session))
        with contextlib.nullcontext() if request.for_peer else session.lease.paused():
            if context.add_callback(has_ended.set):
                while not has_ended.is_set():
                    yield pb.HeartbeatReply(heartbeat=inflow.heartbeat()).SerializeToString()
                    has_ended.wait(heartbeats.SECONDS)

    def Describe(self, message: bytes, context: grpc.ServicerContext) -> pb.Description:
        with as_status(context):
            request = parsed(pb.DescribeRequest, message)
            asked = self._sessions.find(request.session_id) if request.session_id else None
        usages = {session: session.usage() for session in self._sessions.all()}
        return pb.Description(
            sessions=len(usages),
            sessions_away=sum(not session.context.presence.is_present for session in usages),
            total=total_of(usages.values()),
            session=usages.get(asked) if asked else None,
            resources=self._sessions.resources.describe() if request.list_resources else (),
        )


def _transfer(
    listener: Listener,
    sockets: BulkSockets,
    move: Callable[[], None],
    context: grpc.ServicerContext,
    on_connection: Callable[[Connection], None] = lambda _: None,
) -> Iterator[pb.TransferOffer]:
    arrivals: queue.SimpleQueue[bool] = queue.SimpleQueue()

    def admit(index: int, sock: Socket) -> None:
        sockets.adopt(index, sock)
        on_connection(Connection.of_socket(sock))
        arrivals.put(True)

    def end() -> None:
        for invitation in invitations:
            invitation.withdraw()
        arrivals.put(False)

    invitations = [listener.invite(partial(admit, index)) for index in range(len(sockets.spans))]
    try:
        with sockets:
            if context.add_callback(end):
                yield pb.TransferOffer(size=sockets.spans[-1][1], parts=[it.offer for it in invitations])
                if not all(arrivals.get() for _ in invitations):
                    raise ConnectionError("the call has ended")
                move()
    except errors.Error:  # Some of our errors are `OSError`s too.
        raise
    except OSError as error:
        raise errors.AbortedError(f"the transfer failed ({error}). Go on in chunks") from None
    finally:
        end()


def _downloaded(session: Session, request: pb.DownloadRequest) -> tuple[HostArray, TensorSpec]:
    value, spec = session.table[request.key]
    if isinstance(value, Pending):
        raise errors.FailedPreconditionError("the tensor is not ready. Read it first, and wait for the answer")
    if spec is None:
        raise errors.error_class(value.code)(value.message)
    if spec.dtype == dtypes.RESOURCE:
        raise errors.InvalidArgumentError(NOT_DATA)
    chunks.check_offset(request.offset, spec.dtype, spec.nbytes)
    if request.for_peer and not request.offset:
        session.count_sent(spec.nbytes)
    return value, spec


def _client_of(context: grpc.ServicerContext) -> str:
    """gRPC gives a URI, such as "ipv6:%5B::1%5D:51234"."""
    return unquote(context.peer().partition(":")[2])


def _connection_of(context: grpc.ServicerContext) -> Connection:
    return Connection.of_client(_client_of(context))


def _is_task_of(session: Session, task: str) -> bool:
    return parse_device_name(task).task_name == session.context.task.task_name


def _agree_on_version(first: pb.SessionRequest) -> int:
    if not first.HasField("open"):
        raise errors.InvalidArgumentError("the first request of a session must hold `open`")
    lowest, highest = first.open.min_protocol_version, first.open.max_protocol_version
    shared = [version for version in PROTOCOL_VERSIONS if lowest <= version <= highest]
    if not shared:
        raise errors.FailedPreconditionError(
            f"the client speaks protocol versions {lowest} to {highest}, and the worker {PROTOCOL_VERSIONS[0]} to "
            f"{PROTOCOL_VERSIONS[-1]}. Upgrade the older side"
        )
    return max(shared)
