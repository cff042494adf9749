"""Pulls one session's tensors from other workers.

There is one long-lived `Exchange` stream per peer, on which a tensor is asked for as soon as an op names it. Small ones
come back on that stream, and large ones are downloaded beside it. Every pull ends: with a value, its producer's
failure, or the loss of the peer. After a dropped connection, what is still awaited is asked for again.

Once the direct connection is open, new reads go there. Those that were asked on gRPC are still answered on gRPC.
"""

import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import grpc

from teletensor.common import codec, transfers
from teletensor.common.addresses import Address
from teletensor.common.dialing import Channel, Dialer, RetryingCall
from teletensor.common.direct.frames import FramedSocket
from teletensor.common.direct.poller import Poller
from teletensor.common.direct.sockets import Socket, SocketGroup
from teletensor.common.dtypes import HostArray
from teletensor.common.errors import FailedPreconditionError, PermissionDeniedError, UnavailableError
from teletensor.common.failure import Failure
from teletensor.common.outages import CallFailed
from teletensor.common.specs import TensorSpec, spec_of
from teletensor.common.transport import INLINE_BYTES
from teletensor.protos.worker_pb2 import Answer, DownloadRequest, ExchangeReply, ExchangeRequest
from teletensor.protos.worker_pb2_grpc import WorkerStub
from teletensor.server.execution.entries import Entry, Pending
from teletensor.server.execution.prepared import PeerInput
from teletensor.server.sessions.allowed_peers import AllowedPeers

_KEYS_PER_REQUEST = 65536
_NEW_OFFER = -1  # Among the keys to ask for, a request for another direct connection.

Arrivals: TypeAlias = deque[tuple[Pending, Entry]]


@dataclass(frozen=True, slots=True)
class Consumer:
    """The session that pulls. Its functions may be called from any thread."""

    session_id: bytes
    task: str
    dialer: Dialer
    allowed: AllowedPeers
    fail: Callable[[Pending, Failure], None]
    hand_over: Callable[[Arrivals], None]  # The executor empties the queue as it takes them.
    stall: Callable[[Pending], None]
    allocate: Callable[[TensorSpec], HostArray]
    note_arrival: Callable[[int, int], None]  # Called with a key and the tensor's size in bytes.
    poller: Poller


class _Pull(NamedTuple):
    pending: Pending
    device: str


class Peers:
    """Used by the executor's thread only."""

    def __init__(self, consumer: Consumer) -> None:
        self._consumer = consumer
        self._addresses: dict[str, Address] = {}
        self._links: dict[str, _PeerLink] = {}
        self._given_up: dict[str, Failure] = {}

    def learn(self, addresses: Mapping[str, Address]) -> None:
        self._addresses |= addresses
        for task in addresses:
            self._given_up.pop(task, None)

    def pull(self, origin: PeerInput, key: int, pending: Pending) -> None:
        task = origin.task
        if task in self._given_up:
            self._consumer.fail(pending, self._given_up[task])
        elif task not in self._addresses:
            error = FailedPreconditionError(f"an input is on {task}, but the session gave no address for that task")
            self._consumer.fail(pending, Failure.of(error))
        elif self._addresses[task] not in self._consumer.allowed:
            refusal = PermissionDeniedError(
                f"an input is on {task} at {self._addresses[task]}, which this worker's --allow-peer does not list"
            )
            self._consumer.fail(pending, Failure.of(refusal))
        elif task not in self._links or not self._links[task].ask(key, _Pull(pending, origin.device)):
            try:
                self._links[task] = _PeerLink(
                    self._consumer, task, self._addresses[task], key, _Pull(pending, origin.device)
                )
            except RuntimeError as shortage:  # Out of threads.
                self._consumer.fail(pending, Failure.of(shortage))

    def give_up(self, task: str) -> None:
        error = UnavailableError(f"an input is on {task} at {self._addresses.get(task)}, which the client has lost")
        self._given_up[task] = Failure.of(error, lost_task=task)
        if link := self._links.pop(task, None):
            link.close(self._given_up[task])

    def close(self) -> None:
        for task in list(self._links):
            self.give_up(task)


class _PeerLink:
    """The stream to one peer. Once it has ended, it takes no more pulls, and the next one dials again."""

    def __init__(self, consumer: Consumer, task: str, address: Address, key: int, pull: _Pull) -> None:
        self._consumer = consumer
        self._task = task
        self._address = address
        self._lock = threading.Lock()
        self._waiting: dict[int, list[_Pull]] = {key: [pull]}
        self._failure: Failure | None = None
        self._asks: queue.SimpleQueue[int | None] = queue.SimpleQueue()  # The current call's keys. None ends it.
        self._direct: FramedSocket | None = None
        self._direct_asks: deque[int] = deque()
        self._channel, self._bulk_channel = Channel.pair(consumer.dialer, address)
        self._call = RetryingCall(self._channel)
        self._downloads = ThreadPoolExecutor(2, thread_name_prefix="teletensor-pull")
        threading.Thread(target=self._run, name="teletensor-peer", daemon=True).start()

    def ask(self, key: int, pull: _Pull) -> bool:
        with self._lock:
            if self._failure is None:
                self._waiting.setdefault(key, []).append(pull)
                if self._direct is None:
                    self._asks.put(key)
                else:
                    self._direct_asks.append(key)
                    self._direct.wake()
            return self._failure is None

    def close(self, failure: Failure) -> None:
        with self._lock:
            self._failure = failure = self._failure or failure
            waiting, self._waiting = self._waiting, {}
        self._call.cancel()
        for pulls in waiting.values():
            self._fail(pulls, failure)

    def _run(self) -> None:
        reason = "its session has ended"
        try:
            self._call.run(self._connect, self._receive)
        except CallFailed as failed:
            reason = str(failed)
        except Exception as error:  # Such as gRPC's, if it cannot start a thread.
            self.close(Failure.of(error))
        finally:
            self.close(self._lost(reason))
            self._channel.close()
            self._bulk_channel.close()
            self._downloads.shutdown()

    def _connect(self, channel: grpc.Channel) -> Any:
        with self._lock:
            self._asks = queue.SimpleQueue()
            self._ask_again()
        return WorkerStub(channel).Exchange(self._requests(self._asks), metadata=self._call.metadata)

    def _ask_again(self) -> None:
        """Goes back to gRPC. Hold the lock."""
        self._direct = None
        self._direct_asks.clear()
        for key in self._waiting:
            self._asks.put(key)

    def _requests(self, asks: "queue.SimpleQueue[int | None]") -> Iterator[ExchangeRequest]:
        consumer = self._consumer
        yield ExchangeRequest(
            session_id=consumer.session_id,
            task=self._task,
            wants_direct=consumer.dialer.asks_for_direct,
            wants_heartbeats=True,
        )
        while None not in (keys := [asks.get() for _ in range(min(asks.qsize(), _KEYS_PER_REQUEST) or 1)]):
            reads = [key for key in keys if key is not None and key != _NEW_OFFER]
            yield ExchangeRequest(reads=reads, wants_direct=len(reads) < len(keys))

    def _receive(self, replies: Iterator[ExchangeReply]) -> None:
        sockets, monitor = SocketGroup(), self._call.monitor(lambda: self._waiting or self._bulk_channel.tries)
        try:
            for index, reply in enumerate(replies):
                if index:  # An answer, or a heartbeat, which shows that no answer is stuck.
                    self._call.note_progress()
                else:
                    self._call.note_contact()
                    self._call.bear_witness()
                if reply.HasField("heartbeat"):
                    monitor.note(reply.heartbeat)
                if reply.HasField("direct") and self._consumer.dialer.asks_for_direct:
                    sockets.cut()
                    sockets = SocketGroup()
                    move_over = partial(self._move_over, sockets)
                    self._bulk_channel.route.accept(reply.direct, self._address, sockets, move_over)
                self._take_all(reply)
        finally:
            sockets.cut()
            self._asks.put(None)

    def _move_over(self, sockets: SocketGroup, sock: Socket) -> None:
        def fall_back(_: Exception | None) -> None:
            with self._lock:
                if self._direct is direct:
                    self._ask_again()
                    if not sockets.is_cut.is_set():
                        self._asks.put(_NEW_OFFER)

        def next_request() -> ExchangeRequest | None:
            with self._lock:
                count = min(len(self._direct_asks), _KEYS_PER_REQUEST) if self._direct is direct else 0
                return ExchangeRequest(reads=[self._direct_asks.popleft() for _ in range(count)]) if count else None

        def on_frame(payload: bytes) -> None:
            self._take_all(ExchangeReply.FromString(payload))

        direct = FramedSocket(sock, on_frame, fall_back, is_caller=True)
        direct.source = next_request
        with self._lock:
            if not sockets.is_cut.is_set():
                self._direct = direct
        self._consumer.poller.add(direct)

    def _take_all(self, reply: ExchangeReply) -> None:
        for key in reply.stalled:
            with self._lock:
                pulls = list(self._waiting.get(key, ()))
            for pull in pulls:
                self._consumer.stall(pull.pending)
        for answer in reply.answers:
            self._take(answer)

    def _take(self, answer: Answer) -> None:
        key = answer.read
        with self._lock:
            pulls = self._waiting.pop(key, None)
        if pulls is None:
            return
        try:
            if answer.HasField("failure"):
                self._fail(pulls, Failure.from_proto(answer.failure))
            elif (spec := codec.spec_in(answer)).nbytes <= INLINE_BYTES:
                self._consumer.hand_over(self._arrivals(key, pulls, codec.array_from(answer.content, spec)))
            else:
                self._downloads.submit(self._download, key, spec, pulls)
        except Exception as error:
            self._fail(pulls, Failure.of(error))

    def _download(self, key: int, spec: TensorSpec, pulls: list[_Pull]) -> None:
        try:
            arrivals = self._arrivals(key, pulls, self._fetch(key, spec))
        except CallFailed as failed:
            self._fail(pulls, self._failure or self._lost(str(failed)))
        except Exception as error:
            self._fail(pulls, Failure.of(error))
        else:
            # This thread may not run again until later ops need the tensor's room, so it must keep no way to it.
            pulls.clear()
            self._consumer.hand_over(arrivals)

    def _fetch(self, key: int, spec: TensorSpec) -> HostArray:
        request = DownloadRequest(session_id=self._consumer.session_id, key=key, for_peer=True)
        array = self._consumer.allocate(spec)
        transfers.download(RetryingCall(self._bulk_channel), request, array)
        return array

    def _arrivals(self, key: int, pulls: list[_Pull], array: HostArray) -> Arrivals:
        self._consumer.note_arrival(key, array.nbytes)
        return deque((pending, (array, spec_of(array.dtype, array.shape, device))) for pending, device in pulls)

    def _fail(self, pulls: list[_Pull], failure: Failure) -> None:
        for pull in pulls:
            self._consumer.fail(pull.pending, failure)

    def _lost(self, reason: str) -> Failure:
        hint = "Workers cannot use a forwarded port of the client's machine. " if self._address.is_loopback else ""
        error = UnavailableError(
            f"{self._consumer.task} cannot get an input from {self._task} at {self._address} ({reason}). {hint}"
            "If that worker is running, check that the workers agree on the token and TLS, and start it with "
            "--advertise and an address that its peers can reach"
        )
        return Failure.of(error, lost_task=self._task)
