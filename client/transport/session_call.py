"""One `Session` call, whose stream moves to the direct connection when that opens, and back when it breaks.

Either move is a resumption: the client sends `open`, and after `opened` the batches that the worker lacks. The call
stays open all along, so the session's lease never begins to run. And what is on its way on gRPC arrives, so the move to
the direct connection repeats no batch and no read. Of later replies on gRPC only the answers count.
"""

import queue
import threading
from collections.abc import Callable, Iterable, Iterator

from teletensor.client.transport.batching import STANDBY_SECONDS
from teletensor.client.transport.stream import Stream
from teletensor.client.transport.watchdog import Watchdog
from teletensor.common.dialing import RetryingCall
from teletensor.common.direct.frames import FramedSocket
from teletensor.common.direct.poller import Poller
from teletensor.common.direct.route import Route
from teletensor.common.direct.sockets import Socket, SocketGroup
from teletensor.protos import worker_pb2 as pb

# After this many, the worker has had the repeated reads for a while, and no answer is stuck.
_HEARTBEATS_OF_A_WORKING_CALL = 3


class SessionCall:
    def __init__(self, stream: Stream, call: RetryingCall, route: Route) -> None:
        self._stream = stream
        self._call = call
        self._channel = call.channel
        self._watchdog = Watchdog(call.channel, give_up=call.cancel)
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
        heartbeats, monitor = 0, self._call.monitor(self._stream.is_waiting)
        for reply in replies:
            self._watchdog.has_heard = True
            if not reply.settled and reply.HasField("heartbeat"):
                monitor.note(reply.heartbeat)
                heartbeats += 1
                if heartbeats == _HEARTBEATS_OF_A_WORKING_CALL:
                    self._stream.note_progress()
                continue
            with self._moving:
                if self._is_on_grpc:
                    self._stream.on_reply(reply)
                elif reply.HasField("opened"):
                    self._resume_on_grpc(reply.opened)
                else:
                    self._stream.on_reply(pb.SessionReply(answers=reply.answers))

    def close(self) -> None:
        """No reply is passed on once this has returned."""
        self._requests.put(None)
        with self._moving:
            self._sockets.cut()
        self._poller.close()
        self._watchdog.stop()

    def _opening(self, last_on_grpc: int = 0) -> pb.SessionRequest:
        request = pb.SessionRequest(open=self._stream.opening, notices_seen=self._stream.outgoing.notices_seen)
        request.open.wants_direct = self._channel.dialer.asks_for_direct
        request.open.wants_heartbeats, request.open.last_on_grpc = True, last_on_grpc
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
            self._call.bear_witness()
            if not opened.sends_heartbeats:
                self._watchdog.stop()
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
                with self._moving:
                    self._is_on_grpc = False
                senders.put(stream.outgoing.direct_sender(reply.opened.received, direct.send))
                stream.poller, stream.carrier = self._poller, direct.socket.kind

        def fall_back(_: Exception | None) -> None:
            senders.put(lambda: None)
            if stream.poller is self._poller:
                stream.poller, stream.carrier = None, "grpc"
            with self._moving:
                self._is_on_grpc = False
                if not self._sockets.is_cut.is_set():
                    stream.outgoing.stop_sending()
                    self._requests.put([self._opening()])

        direct = FramedSocket(sock, on_frame, fall_back, is_caller=True)
        with self._moving:
            if not self._sockets.is_cut.is_set():  # Otherwise the sender may be a later call's.
                direct.send(self._opening(last_on_grpc=stream.outgoing.pause()))
        self._poller.add(direct)
        senders.get()()
