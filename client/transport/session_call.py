"""One `Session` call, whose stream moves to the direct connection when that opens, and back when it breaks.

Either move is a resumption: the client sends `open`, and after `opened` the batches that the worker lacks. Replies from
the connection that it has left are ignored. The call stays open all along, so the session's lease never begins to run.
"""

import queue
import threading
from collections.abc import Callable, Iterable, Iterator

from teletensor.client.transport.batching import STANDBY_SECONDS
from teletensor.client.transport.stream import Stream
from teletensor.common.dialing import Channel
from teletensor.common.direct.frames import FramedSocket
from teletensor.common.direct.poller import Poller
from teletensor.common.direct.route import Route
from teletensor.common.direct.sockets import Socket, SocketGroup
from teletensor.protos import worker_pb2 as pb


class SessionCall:
    def __init__(self, stream: Stream, channel: Channel, route: Route) -> None:
        self._stream = stream
        self._channel = channel
        self._route = route
        self._sockets = SocketGroup()
        self._poller = Poller(STANDBY_SECONDS)
        self._requests: queue.SimpleQueue[Iterable[pb.SessionRequest] | None] = queue.SimpleQueue()
        self._moving = threading.Lock()
        self._is_on_grpc = self._has_opened = False
        self._requests.put([self._opening()])

    def requests(self) -> Iterator[pb.SessionRequest]:
        for requests in iter(self._requests.get, None):
            yield from requests or ()

    def receive(self, replies: Iterator[pb.SessionReply]) -> None:
        for reply in replies:
            with self._moving:
                if self._is_on_grpc:
                    self._stream.on_reply(reply)
                elif reply.HasField("opened"):
                    self._resume_on_grpc(reply.opened)

    def close(self) -> None:
        """No reply is passed on once this has returned."""
        self._requests.put(None)
        with self._moving:
            self._sockets.cut()
        self._poller.close()

    def _opening(self) -> pb.SessionRequest:
        request = pb.SessionRequest(open=self._stream.opening, notices_seen=self._stream.outgoing.notices_seen)
        request.open.wants_direct = self._channel.dialer.asks_for_direct
        return request

    def _resume_on_grpc(self, opened: pb.Opened) -> None:
        self._is_on_grpc = True
        self._requests.put(self._stream.outgoing.batches(after=opened.received))
        if self._channel.dialer.asks_for_direct:
            self._route.accept(opened.direct, self._channel.address, self._sockets, self._move_over)
        if self._has_opened:
            self._stream.ask_again()
        else:
            self._has_opened = True
            self._stream.on_opened(opened)

    def _move_over(self, sock: Socket) -> None:
        """Resumes on the socket, and then serves as its sending thread."""
        stream = self._stream
        senders: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

        def on_frame(payload: bytes) -> None:
            reply = pb.SessionReply.FromString(payload)
            if stream.poller is self._poller:
                stream.on_reply(reply)
            else:
                senders.put(stream.outgoing.direct_sender(reply.opened.received, direct.send))
                stream.poller, stream.carrier = self._poller, direct.socket.kind
                stream.ask_again()

        def fall_back(_: Exception | None) -> None:
            senders.put(lambda: None)
            if stream.poller is self._poller:
                stream.poller, stream.carrier = None, "grpc"
            with self._moving:
                if not self._sockets.is_cut.is_set():
                    stream.outgoing.stop_sending()
                    self._requests.put([self._opening()])

        direct = FramedSocket(sock, on_frame, fall_back, is_caller=True)
        with self._moving:
            self._is_on_grpc = False
            direct.send(self._opening())
        self._poller.add(direct)
        senders.get()()
