"""Takes one session's tensors from other workers.

There is one long-lived `Exchange` stream per peer, on which a tensor is asked for as soon as an op names it. Small ones
come back on that stream, and large ones are downloaded beside it. Every pull ends: with a value, its producer's
failure, or the loss of the peer.
"""

import queue
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import grpc

from teletensor.common import chunks, codec
from teletensor.common.addresses import Address
from teletensor.common.dtypes import HostArray
from teletensor.common.errors import FailedPreconditionError, UnavailableError
from teletensor.common.failure import Failure
from teletensor.common.specs import TensorSpec, spec_of
from teletensor.common.transport import INLINE_BYTES, BulkStub, Metadata, open_channel
from teletensor.protos.worker_pb2 import Answer, DownloadRequest, ExchangeRequest
from teletensor.protos.worker_pb2_grpc import WorkerStub
from teletensor.server.entries import Entry, Pending
from teletensor.server.prepared import PeerInput

_KEYS_PER_REQUEST = 65536


@dataclass(frozen=True, slots=True)
class Consumer:
    """The session that pulls. Its functions may be called from any thread."""

    session_id: bytes
    task: str
    metadata: Metadata
    resolve: Callable[[Pending, Entry], None]
    stall: Callable[[Pending], None]
    check_room: Callable[[TensorSpec], None]
    count_received: Callable[[int], None]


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

    def pull(self, origin: PeerInput, key: int, pending: Pending) -> None:
        task = origin.task
        if task in self._given_up:
            self._consumer.resolve(pending, (self._given_up[task], None))
        elif task not in self._addresses:
            error = FailedPreconditionError(f"an input is on {task}, but the session gave no address for that task")
            self._consumer.resolve(pending, (Failure.of(error), None))
        elif task not in self._links or not self._links[task].ask(key, _Pull(pending, origin.device)):
            self._links[task] = _PeerLink(
                self._consumer, task, self._addresses[task], key, _Pull(pending, origin.device)
            )

    def give_up(self, task: str) -> None:
        error = UnavailableError(f"an input is on {task} at {self._addresses.get(task)}, which the client has lost")
        self._given_up[task] = Failure.of(error, lost_task=task)
        if link := self._links.pop(task, None):
            link.close(self._given_up[task])

    def close(self) -> None:
        for task in list(self._links):
            self.give_up(task)


class _PeerLink:
    """One stream to one peer. Once it has ended, it takes no more pulls, and the next one dials again."""

    def __init__(self, consumer: Consumer, task: str, address: Address, key: int, pull: _Pull) -> None:
        self._consumer = consumer
        self._task = task
        self._address = address
        self._lock = threading.Lock()
        self._waiting: dict[int, list[_Pull]] | None = {key: [pull]}
        self._asks: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._asks.put(key)
        self._channel = open_channel(address)
        self._bulk = BulkStub(address)
        self._downloads = ThreadPoolExecutor(2, thread_name_prefix="teletensor-pull")
        self._call = WorkerStub(self._channel).Exchange(self._requests(), metadata=consumer.metadata)
        threading.Thread(target=self._receive, name="teletensor-peer", daemon=True).start()

    def ask(self, key: int, pull: _Pull) -> bool:
        with self._lock:
            if self._waiting is None:
                return False
            self._waiting.setdefault(key, []).append(pull)
        self._asks.put(key)
        return True

    def close(self, failure: Failure) -> None:
        with self._lock:
            waiting, self._waiting = self._waiting, None
        if waiting is None:
            return
        self._asks.put(0)  # Wakes the sender, which sees that the link has ended.
        self._call.cancel()
        for pulls in waiting.values():
            self._fail(pulls, failure)

    def _requests(self) -> Iterator[ExchangeRequest]:
        yield ExchangeRequest(session_id=self._consumer.session_id, task=self._task)
        while True:
            keys = [self._asks.get() for _ in range(min(self._asks.qsize(), _KEYS_PER_REQUEST) or 1)]
            if self._waiting is None:
                return
            yield ExchangeRequest(reads=keys)

    def _receive(self) -> None:
        failure = self._lost("its session has ended")
        try:
            for reply in self._call:
                for key in reply.stalled:
                    with self._lock:
                        pulls = list((self._waiting or {}).get(key, ()))
                    for pull in pulls:
                        self._consumer.stall(pull.pending)
                for answer in reply.answers:
                    self._take(answer)
        except grpc.RpcError as error:
            failure = self._lost(error.details())
        finally:
            self.close(failure)
            self._channel.close()
            self._bulk.channel.close()
            self._downloads.shutdown()

    def _take(self, answer: Answer) -> None:
        key = answer.read
        with self._lock:
            pulls = (self._waiting or {}).pop(key, None)
        if pulls is None:
            return
        try:
            if answer.HasField("failure"):
                self._fail(pulls, Failure.from_proto(answer.failure))
            elif (spec := codec.spec_in(answer)).nbytes <= INLINE_BYTES:
                self._deliver(pulls, codec.array_from(answer.content, spec))
            else:
                self._downloads.submit(self._download, key, spec, pulls)
        except Exception as error:
            self._fail(pulls, Failure.of(error))

    def _download(self, key: int, spec: TensorSpec, pulls: list[_Pull]) -> None:
        request = DownloadRequest(session_id=self._consumer.session_id, key=key, for_peer=True)
        try:
            self._consumer.check_room(spec)
            call = self._bulk.download(request, metadata=self._consumer.metadata)
            self._deliver(pulls, chunks.assemble(spec, call))
        except grpc.RpcError as error:
            self._fail(pulls, self._lost(error.details()))
        except Exception as error:
            self._fail(pulls, self._lost("the link closed") if self._waiting is None else Failure.of(error))

    def _deliver(self, pulls: list[_Pull], array: HostArray) -> None:
        self._consumer.count_received(array.nbytes)
        for pending, device in pulls:
            self._consumer.resolve(pending, (array, spec_of(array.dtype, array.shape, device)))

    def _fail(self, pulls: list[_Pull], failure: Failure) -> None:
        for pull in pulls:
            self._consumer.resolve(pull.pending, (failure, None))

    def _lost(self, reason: str | None) -> Failure:
        error = UnavailableError(
            f"{self._consumer.task} cannot get an input from {self._task} at {self._address} ({reason}). "
            "If that worker is running, check that the workers share one token, and start it with --advertise and an "
            "address that its peers can reach"
        )
        return Failure.of(error, lost_task=self._task)
