"""The worker's end of the two streaming calls, each with the direct connection that may open beside it."""

import contextlib
import itertools
import queue
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Generic, TypeVar

import grpc

from teletensor.common import heartbeats
from teletensor.common.direct.frames import FramedSocket
from teletensor.common.direct.sockets import Socket
from teletensor.common.errors import Error
from teletensor.common.queues import get_within
from teletensor.protos import worker_pb2 as pb
from teletensor.server.services.inflow import Connection, Inflow
from teletensor.server.services.listener import Invitation, Listener
from teletensor.server.services.rpc import parsed
from teletensor.server.sessions.replies import PeerReplies
from teletensor.server.sessions.session import Session

Reply = TypeVar("Reply", pb.SessionReply, pb.ExchangeReply)


class _StreamingCall(Generic[Reply]):
    """It has at most one offer or direct socket at a time. Without a listener it has none."""

    def __init__(self, session: Session, listener: Listener | None, connection: Connection) -> None:
        self._session = session
        self._listener = listener
        self._inflow = Inflow(connection)
        self._lock = threading.Lock()
        self._invitation: Invitation | None = None
        self._has_ended = False
        self._wakes: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._wake: Callable[[], None] = partial(self._wakes.put, True)

    def end(self) -> None:
        """Cuts the direct connection, and ends the call after the replies that have been noted. Safe to repeat."""
        with self._lock:
            self._has_ended = True
            self._withdraw()
        self._wakes.put(False)

    def _replies(self, take: Callable[[], Reply | None], kind: type[Reply], wants_heartbeats: bool) -> Iterator[Reply]:
        is_open, beat_at = True, time.monotonic() + heartbeats.SECONDS
        while is_open:
            if (seconds := beat_at - time.monotonic()) <= 0 and wants_heartbeats:
                yield kind(heartbeat=self._inflow.heartbeat())
                beat_at = time.monotonic() + heartbeats.SECONDS
                continue
            try:
                is_open = get_within(self._wakes, seconds if wants_heartbeats else None)
            except queue.Empty:
                continue
            yield from iter(take, None)

    def _offer(self, admit: Callable[[Socket], None]) -> pb.DirectOffer | None:
        """Hold the lock."""
        self._withdraw()
        if self._listener is None or self._has_ended:
            return None
        self._invitation = self._listener.invite(admit)
        return self._invitation.offer

    def _withdraw(self) -> None:
        if self._invitation is not None:
            self._invitation.withdraw()
            self._invitation = None


class SessionCall(_StreamingCall[pb.SessionReply]):
    """Batches count on either connection. Replies go to the one on which the client last sent `open`."""

    def __init__(self, session: Session, opened: pb.Opened, listener: Listener | None, connection: Connection) -> None:
        super().__init__(session, listener, connection)
        self._opened = opened
        self._take: Callable[[], pb.SessionReply | None] = lambda: None
        self._move: tuple[pb.SessionRequest, FramedSocket] | None = None  # It awaits batches that are on gRPC.

    def serve(self, first: pb.SessionRequest, requests: Iterator[pb.SessionRequest]) -> Iterator[pb.SessionReply]:
        self._resume_on_grpc(first)
        threading.Thread(target=self._receive, args=(first, requests), name="teletensor-receive", daemon=True).start()
        return self._replies(lambda: self._take(), pb.SessionReply, first.open.wants_heartbeats)

    def _receive(self, first: pb.SessionRequest, requests: Iterator[pb.SessionRequest]) -> None:
        session = self._session
        try:
            session.receive(first)
            for request in requests:
                if self._listener and request.HasField("open"):
                    self._resume_on_grpc(request)
                session.receive(request)
                if self._move is not None:
                    self._move_when_due()
            # gRPC can show a dropped connection as the end of the requests, so that must not end a resumable session.
            if not session.is_resumable:
                session.finish()
                return
        except grpc.RpcError:
            pass
        except Exception as error:
            session.crash(error)
        self.end()

    def _resume_on_grpc(self, request: pb.SessionRequest) -> None:
        with self._lock:
            if not self._has_ended:
                self._take = self._divert(request, "grpc", self._wake, self._offer(self._admit))
        self._wake()

    def _divert(
        self, request: pb.SessionRequest, carrier: str, wake: Callable[[], None], offer: pb.DirectOffer | None = None
    ) -> Callable[[], pb.SessionReply | None]:
        first = pb.SessionReply(opened=self._opened)
        first.opened.MergeFrom(pb.Opened(received=self._session.received, direct=offer))
        self._session.carrier = carrier
        return self._session.replies.divert(first, request.notices_seen, wake)

    def _move_when_due(self) -> None:
        with self._lock:
            if self._move is None or self._move[0].open.last_on_grpc > self._session.received:
                return
            (request, direct), self._move = self._move, None
            if self._is_invited(direct):
                direct.source = self._divert(request, direct.socket.kind, direct.wake)
        direct.wake()

    def _is_invited(self, direct: FramedSocket) -> bool:
        """The client may have gone back to gRPC since it sent `open` on this socket. Hold the lock."""
        return self._invitation is not None and direct.socket in self._invitation

    def _admit(self, sock: Socket) -> None:
        def on_frame(payload: bytes) -> None:
            request = parsed(pb.SessionRequest, payload)
            if request.HasField("open"):
                with self._lock:
                    if self._is_invited(direct):
                        self._move = request, direct
                self._move_when_due()
            self._session.receive(request)

        def on_end(error: Exception | None) -> None:
            if error is not None:
                self._session.crash(error)

        self._inflow.beside = {Connection.of_socket(sock)}
        direct = FramedSocket(sock, on_frame, on_end, is_caller=False)
        self._session.poller.add(direct)


class ExchangeCall(_StreamingCall[pb.ExchangeReply]):
    """A peer's reads are answered on the connection that they came by. A bad message ends only that connection."""

    def __init__(self, session: Session, listener: Listener | None, connection: Connection) -> None:
        super().__init__(session, listener, connection)
        self._answers = PeerReplies(session.count_sent, self._wake)
        self._offered: pb.ExchangeReply | None = None

    def serve(self, first: pb.ExchangeRequest, requests: Iterator[pb.ExchangeRequest]) -> Iterator[pb.ExchangeReply]:
        with self._lock:
            accepted = pb.ExchangeReply(direct=self._offer(self._admit) if first.wants_direct else None)
        threading.Thread(target=self._receive, args=(first, requests), name="teletensor-exchange", daemon=True).start()
        return itertools.chain([accepted], self._replies(self._take, pb.ExchangeReply, first.wants_heartbeats))

    def _receive(self, first: pb.ExchangeRequest, requests: Iterator[pb.ExchangeRequest]) -> None:
        try:
            with contextlib.suppress(grpc.RpcError, Error, MemoryError):  # The peer sees the end of the stream.
                self._session.read_for_peer(self._answers, first.reads)
                for request in requests:
                    if request.wants_direct:
                        with self._lock:
                            self._offered = pb.ExchangeReply(direct=self._offer(self._admit))
                        self._wake()
                    self._session.read_for_peer(self._answers, request.reads)
        finally:
            self.end()

    def _take(self) -> pb.ExchangeReply | None:
        with self._lock:
            offered, self._offered = self._offered, None
        return offered or self._answers.take()

    def _admit(self, sock: Socket) -> None:
        def on_frame(payload: bytes) -> None:
            self._session.read_for_peer(answers, parsed(pb.ExchangeRequest, payload).reads)

        direct = FramedSocket(sock, on_frame, lambda _: None, is_caller=False)
        answers = PeerReplies(self._session.count_sent, lambda: direct.wake())
        direct.source = answers.take
        self._session.poller.add(direct)
