"""One client's session on this worker: the threads and queues around its executor.

Three threads serve it. One reads and decodes requests, one runs the executor, and gRPC's own sends replies. So a long
kernel does not block reads of finished tensors, transfers, or other sessions.

A resumable session outlives its streams. For a moment it may have two. Sequence numbers ensure that each batch runs
once.
"""

import logging
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TypeAlias

import grpc
import numpy as np

from teletensor.common.dialing import Dialer
from teletensor.common.errors import (
    Error,
    InternalError,
    InvalidArgumentError,
    ResourceExhaustedError,
    UnavailableError,
)
from teletensor.common.failure import Failure
from teletensor.protos.worker_pb2 import ExchangeReply, Open, SessionReply, SessionRequest, Usage
from teletensor.server.execution.context import SessionContext
from teletensor.server.execution.executor import Executor
from teletensor.server.execution.watches import Reader
from teletensor.server.memory.process import give_back_free_memory
from teletensor.server.sessions.calls import Calls
from teletensor.server.sessions.decoder import Decoder, Step
from teletensor.server.sessions.launches import Launches
from teletensor.server.sessions.lease import Lease
from teletensor.server.sessions.peers import Consumer, Peers
from teletensor.server.sessions.replies import ClientReplies, PeerReplies
from teletensor.server.sessions.settings import Settings
from teletensor.server.sessions.uploads import Uploads
from teletensor.server.sessions.usage import usage_of

# Past this much undone work the worker stops reading, and gRPC's flow control holds the client back.
MAX_BACKLOG_BYTES = 128 << 20
_ITEM_BYTES = 1024
_READ_BYTES = 40
# The limit on waiting reads plus replies not yet taken. It is twice what the most parked ops can ask for.
MAX_OWED = 2_000_000

log = logging.getLogger(__name__)


# A sequence number, steps, packed records, reads, whether those are watched already, and a weight in the backlog.
_Batch: TypeAlias = tuple[int, list[Step], bytes, list[int], bool, int]


class _Ended(BaseException):
    """Unwinds the executor's thread from wherever it is between two ops."""


class Session:
    def __init__(
        self,
        opening: Open,
        context: SessionContext,
        replies: ClientReplies,
        dialer: Dialer,
        settings: Settings,
        on_end: Callable[["Session"], None],
    ) -> None:
        self.id = opening.session_id
        self.epoch = opening.epoch
        self.is_resumable = opening.resumable
        self.context = context
        self.replies = replies
        self.error: Error | None = None
        self.received = 0
        self.uploads = Uploads(context.allocate)
        self.streams, self.transfers = Calls(), Calls()  # Streams end by themselves, with the session's error.
        self.freed = threading.Event()
        self._on_end = on_end
        self._lease = Lease(settings.lease, context.presence.set, self.end)
        self._attachment = threading.Lock()
        self._admission = threading.Lock()
        self._events: queue.SimpleQueue[_Batch | None] = queue.SimpleQueue()  # None means the executor has mail.
        # The backlog is the difference of two totals, each written by one thread.
        self._weight_received = 0
        self._weight_done = 0
        self._backlog_shrank = threading.Event()
        self._state = threading.Lock()  # Guards the three fields below, and the counts of peers' bytes.
        self._reads_in_mail = 0
        self._exchanges: set[PeerReplies] = set()
        self._ended = False
        self._closing = False
        self._peers = Peers(
            Consumer(
                self.id,
                context.task.task_name,
                dialer,
                settings.allowed_peers,
                resolve=lambda *news: self.executor.post(partial(self.executor.scheduler.resolve, *news)),
                stall=lambda pending: self.executor.post(partial(self.executor.scheduler.stall, pending)),
                allocate=context.allocate,
                note_arrival=self._note_arrival,
            )
        )
        self.executor: Executor = Executor(replies, self._peers.pull, wake=partial(self._events.put, None))
        self._launches = Launches(context.launched_on, replies.progress, self._crash)
        if any(device.accelerator for device in context.devices.values()):
            self.executor.report_progress = self._launches.progress
        self.table = self.executor.table
        context.memory.add_holder(self.executor)
        context.held = self.executor.held
        if opening.last_lost_op_id:
            loss = UnavailableError(f"this tensor is from before a loss. {opening.loss:.2000}")
            self.executor.begin_after(opening.last_lost_op_id, Failure.of(loss))
        self._decoder = Decoder(self.executor, self._peers, context, self.uploads)
        threading.Thread(target=self._execute, name="teletensor-execute", daemon=True).start()

    def attach(
        self, requests: Iterable[SessionRequest], notices_seen: int
    ) -> tuple[Iterator[SessionReply], Callable[[], None]]:
        """Serves a stream, replacing any earlier one. Returns its replies, and a function to call when it has ended."""
        with self._attachment:
            let_go = self._lease.take() if self.is_resumable else self.end
            replies, stop_replying = self.replies.stream(notices_seen)
        threading.Thread(
            target=self._receive, args=(requests, stop_replying), name="teletensor-receive", daemon=True
        ).start()

        def detach() -> None:
            let_go()
            stop_replying()

        return replies, detach

    def end(self, error: Error | None = None) -> None:
        """Ends the streams now, and frees everything once the running kernel has returned. Safe to repeat."""
        with self._state:
            if self._ended:
                return
            self._ended, self.error = True, error
        self._on_end(self)
        self._lease.stop()
        self._backlog_shrank.set()
        self.replies.end()
        self.transfers.end()
        for exchange in self._exchanges.copy():
            exchange.end()
        self.executor.post(_raise_ended)

    def serve_peer(self, reads: Iterable[Sequence[int]]) -> Iterator[ExchangeReply]:
        replies = PeerReplies(self.count_sent)

        def receive() -> None:
            try:
                for group in reads:
                    self._check_owed(replies, group)
                    self._read_ahead(replies, group)
            except ResourceExhaustedError as error:
                self._crash(error)
            except (grpc.RpcError, Error):
                pass  # The peer learns of it by the end of the stream.
            finally:
                replies.end()

        with self._state:
            if self._ended:
                return
            self._exchanges.add(replies)
        threading.Thread(target=receive, name="teletensor-exchange", daemon=True).start()
        try:
            yield ExchangeReply()
            yield from replies
        finally:
            with self._state:
                self._exchanges.discard(replies)

    def count_sent(self, size: int) -> None:
        with self._state:
            self.context.counts["peer_bytes_sent"] += size

    def usage(self) -> Usage:
        return usage_of(self.context, self.table, self.uploads.arrays())

    def _note_arrival(self, key: int, size: int) -> None:
        if recorder := self.executor.recorder:
            recorder.note_arrival(key)
        with self._state:
            self.context.counts["peer_bytes_received"] += size

    def _check_owed(self, replies: ClientReplies | PeerReplies, reads: Sequence[int]) -> None:
        if len(reads) + replies.backlog() + self._reads_in_mail + self.executor.watched_count() > MAX_OWED:
            raise ResourceExhaustedError(f"the limit is {MAX_OWED:,} reads that wait and replies that are not taken")

    def _read_ahead(self, reader: Reader, reads: Iterable[int]) -> list[int]:
        """Answers the reads of tensors that exist already. Has the executor watch for the others, and returns those."""
        waiting = []
        for read in reads:
            entry = self.table.get(abs(read))
            if entry is None or entry[1] is None:
                waiting.append(read)
            else:
                reader.answer(read, entry)
        if waiting:
            with self._state:
                self._reads_in_mail += len(waiting)
            self.executor.post(partial(self._watch, reader, waiting))
        return waiting

    def _watch(self, reader: Reader, reads: list[int]) -> None:
        self.executor.watch(reader, reads)
        with self._state:
            self._reads_in_mail -= len(reads)

    def _receive(self, requests: Iterable[SessionRequest], stop_replying: Callable[[], None]) -> None:
        try:
            for request in requests:
                with self._admission:
                    if request.sequence == self.received + 1 and not self._ended:
                        self._admit(request)
                    elif request.sequence > self.received + 1 or (
                        not request.sequence and (request.items or request.packed or request.reads)
                    ):
                        raise InvalidArgumentError(f"batch {request.sequence} came where {self.received + 1} was due")
            # gRPC can show a dropped connection as the end of the requests, so that must not end a resumable session.
            if not self.is_resumable:
                self._events.put((self.received + 1, [self._begin_closing], b"", [], False, 0))
                return
        except grpc.RpcError:
            pass
        except Exception as error:
            self._crash(error)
        stop_replying()

    def _admit(self, request: SessionRequest) -> None:
        self.received += 1
        if request.notices_seen:
            self.replies.acknowledge(request.notices_seen)
        self._check_owed(self.replies, request.reads)
        items, records, reads = request.items, request.packed, request.reads[:]
        steps = list(map(self._decoder.step, items)) if items else []
        weight = (
            _ITEM_BYTES * (len(steps) + 1) + (request.ByteSize() if steps else len(records)) + _READ_BYTES * len(reads)
        )
        is_busy = self._weight_received > self._weight_done
        if reads and is_busy:
            reads = self._read_ahead(self.replies, reads)  # They need not queue behind unrelated work.
        self._weight_received += weight
        self._events.put((request.sequence, steps, records, reads, is_busy, weight))
        while self._weight_received - self._weight_done > MAX_BACKLOG_BYTES and not self._ended:
            self._backlog_shrank.wait()
            self._backlog_shrank.clear()

    def _execute(self) -> None:
        np.seterr(all="ignore")  # Per thread. Infinities and NaNs are results, as in TensorFlow.
        try:
            while not (self._closing and not self.executor.scheduler.parked):
                self._handle(self._events.get())
            self.executor.clear()  # Before the client hears of the end, so that `close()` returns with memory freed.
            self._launches.close()
            self.end()
        except _Ended:
            pass
        except Exception as error:
            self._crash(error)
        finally:
            self._peers.close()
            self.executor.clear()
            self.uploads.clear()
            while not self._events.empty():
                self._events.get()
            self._decoder.clear()
            self.replies.clear()
            self._launches.close()
            self.freed.set()
            give_back_free_memory()

    def _handle(self, batch: _Batch | None) -> None:
        began = time.monotonic_ns()
        if batch is None:
            self.executor.catch_up()
        else:
            self._run(batch)
        self.context.counts["busy_nanoseconds"] += time.monotonic_ns() - began

    def _run(self, batch: _Batch) -> None:
        sequence, steps, records, reads, are_watched, weight = batch
        self.executor.run_batch(sequence, steps, records, reads, are_watched)
        self._weight_done += weight
        if self._weight_received - self._weight_done + weight > MAX_BACKLOG_BYTES:
            self._backlog_shrank.set()

    def _begin_closing(self) -> None:
        self._closing = True
        self.executor.scheduler.stop_all_waiting()

    def _crash(self, error: Exception) -> None:
        if not isinstance(error, Error):
            log.error("A session ended by a bug", exc_info=error)
            error = InternalError(f"unexpected {type(error).__name__}: {error}")
        self.end(error.with_traceback(None))


def _raise_ended() -> None:
    raise _Ended
