"""One client's session on this worker: the threads and queues around its executor.

One thread runs the executor, and others receive requests and send replies. So a long kernel does not block reads of
finished tensors, transfers, or other sessions. On the direct connection, the executor's thread does that I/O itself
while it has nothing to run.

A resumable session outlives its streams. For a moment it may have two. Sequence numbers ensure that each batch runs
once.
"""

import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from teletensor.common.dialing import Dialer
from teletensor.common.direct.poller import Poller
from teletensor.common.errors import (
    Error,
    InvalidArgumentError,
    ResourceExhaustedError,
    UnavailableError,
    error_class,
)
from teletensor.common.failure import Failure, is_shortage
from teletensor.protos.worker_pb2 import Open, SessionRequest, Usage
from teletensor.server.execution.context import SessionContext
from teletensor.server.execution.entries import Pending
from teletensor.server.execution.executor import Executor
from teletensor.server.execution.watches import Reader
from teletensor.server.memory.process import give_back_free_memory
from teletensor.server.memory.quotas import ASSURED_BACKLOG_BYTES, MAX_BACKLOG_BYTES
from teletensor.server.sessions.calls import Calls
from teletensor.server.sessions.decoder import Decoder, Step
from teletensor.server.sessions.launches import Launches
from teletensor.server.sessions.lease import Lease
from teletensor.server.sessions.peers import Arrivals, Consumer, Peers
from teletensor.server.sessions.replies import ClientReplies, PeerReplies
from teletensor.server.sessions.settings import Settings
from teletensor.server.sessions.uploads import Uploads
from teletensor.server.sessions.usage import usage_of

_ITEM_BYTES = 1024
_READ_BYTES = 40
# The limit on waiting reads plus replies not yet taken. It is twice what the most parked ops can ask for.
MAX_OWED = 2_000_000
# How long an idle executor keeps the direct sockets, and how long they go unread once it is busy.
_OWN_IO_SECONDS, _NAP_SECONDS = 0.02, 0.001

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
        self.uploads = Uploads(context.allocate, context.memory.is_tight)
        self.streams, self.transfers = Calls(), Calls()  # Streams end by themselves, with the session's error.
        self.freed = threading.Event()
        self.poller = Poller(_NAP_SECONDS)
        self.carrier = "grpc"  # Or the kind of the direct socket on which the client has resumed.
        self._on_end = on_end
        self.lease = Lease(settings.lease, context.presence.set, self.end)
        self._attachment = threading.Lock()
        self._end_attached: Callable[[], None] = lambda: None
        self._admission = threading.Lock()
        self._throttle = threading.Lock()
        self._events: queue.SimpleQueue[_Batch | None] = queue.SimpleQueue()  # None means the executor has mail.
        self._set_aside: deque[_Batch] = deque()  # Those that came while the executor waited for room.
        # The backlog is the difference of two totals, each written by one thread.
        self._weight_received = 0
        self._weight_done = 0
        self._backlog_shrank = threading.Event()
        self._state = threading.Lock()  # Guards the three fields below, and the counts of peers' bytes.
        self._reads_in_mail = 0
        self._on_ending: set[Callable[[], None]] = set()
        self._ended = False
        self._closing = self._awaits_mail = False
        self._waited_nanoseconds = 0
        self._peers = Peers(
            Consumer(
                self.id,
                context.task.task_name,
                dialer,
                settings.allowed_peers,
                fail=self._fail_pull,
                hand_over=lambda arrivals: self.executor.post(partial(self._take_over, arrivals)),
                stall=lambda pending: self.executor.post(partial(self.executor.scheduler.stall, pending)),
                allocate=context.allocate,
                note_arrival=self._note_arrival,
                poller=self.poller,
            )
        )
        self.executor: Executor = Executor(
            replies, context.memory, self._peers.pull, partial(self._post, None), self._await_mail
        )
        self._launches = Launches(context.launched_on, replies.progress, self.crash)
        if any(device.accelerator for device in context.devices.values()):
            self.executor.report_progress = self._launches.progress
        self.table = self.executor.table
        context.memory.add_holder(self.executor)
        context.held = self.executor.held
        if opening.last_lost_op_id:
            loss = UnavailableError(f"this tensor is from before a loss. {opening.loss:.2000}")
            self.executor.begin_after(opening.last_lost_op_id, Failure.of(loss))
        self._decoder = Decoder(self.executor, self._peers, context, self.uploads)
        self._thread = threading.Thread(target=self._execute, name="teletensor-execute", daemon=True)
        self._thread.start()

    def attach(self, end_stream: Callable[[], None]) -> Callable[[], None]:
        """Makes a stream the client's, and ends the earlier one. Returns the function to call when it has ended."""
        with self._attachment:
            let_go = self.lease.take() if self.is_resumable else self.end
            end_earlier, self._end_attached = self._end_attached, end_stream
            end_earlier()
        forget = self.on_ending(end_stream)

        def detach() -> None:
            let_go()
            forget()
            end_stream()

        return detach

    def on_ending(self, end_stream: Callable[[], None]) -> Callable[[], None]:
        """Has the function called when the session ends, or now if it has. Returns a function that undoes this."""
        self._on_ending.add(end_stream)
        if self._ended:
            end_stream()
        return partial(self._on_ending.discard, end_stream)

    def receive(self, request: SessionRequest) -> None:
        """Queues a batch unless it is a repeat, and then waits while the backlog is too large."""
        with self._admission:
            if request.sequence == self.received + 1 and not self._ended:
                self._admit(request)
            elif request.sequence > self.received + 1 or (
                not request.sequence and (request.items or request.packed or request.reads)
            ):
                raise InvalidArgumentError(f"batch {request.sequence} came where {self.received + 1} was due")
        if self._is_backed_up() and threading.current_thread() is not self._thread:
            with self._throttle:
                while self._is_backed_up():
                    self._backlog_shrank.wait()
                    self._backlog_shrank.clear()

    def finish(self) -> None:
        """Ends the session once what can run has run."""
        self.executor.post(self.executor.lookahead.suspend)  # No loan will come back.
        self._post((self.received + 1, [self._begin_closing], b"", [], False, 0))

    def read_for_peer(self, replies: PeerReplies, reads: Sequence[int]) -> None:
        try:
            self._check_owed(replies, reads)
        except ResourceExhaustedError as error:
            self.end(error.with_traceback(None))
        else:
            self._read_ahead(replies, reads)

    def crash(self, error: Exception) -> None:
        if not isinstance(error, Error):
            log.error("A session ended by %s", "a shortage" if is_shortage(error) else "a bug", exc_info=error)
            failure = Failure.of(error)
            error = error_class(failure.code)(failure.message)
        self.end(error.with_traceback(None))

    def end(self, error: Error | None = None) -> None:
        """Ends the streams now, and frees everything once the running kernel has returned. Safe to repeat."""
        with self._state:
            if self._ended:
                return
            self._ended, self.error = True, error
        self._on_end(self)
        self.lease.stop()
        self._backlog_shrank.set()
        for end_stream in self._on_ending.copy():
            end_stream()
        self.transfers.end()
        self.executor.post(_raise_ended)

    def count_sent(self, size: int) -> None:
        with self._state:
            self.context.counts["peer_bytes_sent"] += size

    def usage(self) -> Usage:
        return usage_of(self.context, self.table, self.uploads.arrays())

    def _fail_pull(self, pending: Pending, failure: Failure) -> None:
        self.executor.post(partial(self.executor.scheduler.receive, pending, (failure, None)))

    def _take_over(self, arrivals: Arrivals) -> None:
        while arrivals:
            self.executor.scheduler.receive(*arrivals.popleft())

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
        self._post((request.sequence, steps, records, reads, is_busy, weight))

    def _post(self, event: _Batch | None) -> None:
        self._events.put(event)
        self.poller.interrupt()

    def _is_backed_up(self) -> bool:
        is_too_large = self.context.backlogs.is_too_large(self._weight_received - self._weight_done)
        return is_too_large and not (self._ended or self._awaits_mail)

    def _execute(self) -> None:
        np.seterr(all="ignore")  # Per thread. Infinities and NaNs are results, as in TensorFlow.
        self.context.backlogs.add(self, lambda: self._weight_received - self._weight_done)
        try:
            while not (self._closing and not self.executor.scheduler.parked):
                self._handle(self._set_aside.popleft() if self._set_aside else self._next_event())
            self.executor.clear()  # Before the client hears of the end, so that `close()` returns with memory freed.
            self._launches.close()
            self.end()
        except _Ended:
            pass
        except Exception as error:
            self.crash(error)
        finally:
            self.context.backlogs.remove(self)
            self._peers.close()
            self.poller.close()
            self.executor.clear()
            self.uploads.clear()
            while not self._events.empty():
                self._events.get()
            self._set_aside.clear()
            self._decoder.clear()
            self.replies.clear()
            self._launches.close()
            self.context.empty_caches()
            self.freed.set()
            give_back_free_memory()

    def _next_event(self) -> _Batch | None:
        if self._events.empty():
            self.poller.wait(self._events.qsize, _OWN_IO_SECONDS)
        return self._events.get()

    def _await_mail(self) -> bool:
        if self._weight_received - self._weight_done > MAX_BACKLOG_BYTES:
            return False  # No client that keeps to its window gets here.
        self._awaits_mail = True  # What it waits for may be in a request that has not been read.
        self._backlog_shrank.set()
        began = time.monotonic_ns()
        if batch := self._next_event():
            self._set_aside.append(batch)
        self._awaits_mail = False
        self._waited_nanoseconds += time.monotonic_ns() - began
        return True

    def _handle(self, batch: _Batch | None) -> None:
        began, self._waited_nanoseconds = time.monotonic_ns(), 0
        if batch is None:
            self.executor.catch_up()
        else:
            self._run(batch)
        self.context.counts["busy_nanoseconds"] += time.monotonic_ns() - began - self._waited_nanoseconds

    def _run(self, batch: _Batch) -> None:
        sequence, steps, records, reads, are_watched, weight = batch
        self.executor.run_batch(sequence, steps, records, reads, are_watched)
        self._weight_done += weight
        if self._weight_received - self._weight_done + weight > ASSURED_BACKLOG_BYTES:
            self._backlog_shrank.set()

    def _begin_closing(self) -> None:
        self._closing = True
        self.executor.scheduler.stop_all_waiting()


def _raise_ended() -> None:
    raise _Ended
