"""What a session has to tell its client and its peers, noted by any thread and encoded by the one that sends.

A reply holds whatever has been noted by the time the stream can send, so load batches itself and an idle stream adds
no delay.
"""

import threading
from collections import deque
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from teletensor.common import codec, dtypes
from teletensor.common.errors import Error, InvalidArgumentError
from teletensor.common.failure import Failure
from teletensor.common.transport import INLINE_BYTES
from teletensor.protos.worker_pb2 import ExchangeReply, SessionReply
from teletensor.server.execution.entries import Entry

T = TypeVar("T")

NOT_DATA = "a resource handle has no value to read or copy. Use it as an op's input"
# With the longest messages of failures, these keep a reply well under the size limit.
_REPLY_BYTES = 4 << 20
_REPLY_PARTS = 1024
# More than a client with a full window and all the stalled ops that it may have can fall behind by.
_MAX_UNSEEN_NOTICES = 1 << 18


class _Notice(NamedTuple):
    number: int
    failures: list[Failure]
    warnings: list[str]
    copied: list[int]

    def to_reply(self) -> SessionReply:
        failures = map(Failure.to_proto, self.failures)
        return SessionReply(notice=self.number, failures=failures, warnings=self.warnings, copied=self.copied)


class _Replies:
    def __init__(self, wake: Callable[[], None]) -> None:
        """`wake` is called whenever there is something new to take."""
        self._answers: deque[tuple[int, Entry]] = deque()
        self._wake = wake

    def answer(self, read: int, entry: Entry) -> None:
        self._answers.append((read, entry))
        self._wake()

    def backlog(self) -> int:
        """How much is noted and not sent, which only grows if the other end does not read."""
        return len(self._answers)

    def _write_answers(self, reply: SessionReply | ExchangeReply) -> int:
        """Gives the bytes of content written."""
        size = 0
        for _ in range(min(len(self._answers), _REPLY_PARTS)):
            read, (value, spec) = self._answers.popleft()
            if spec is None:
                reply.answers.add(read=read, failure=value.to_proto())
            elif read > 0 and spec.dtype is dtypes.RESOURCE:
                reply.answers.add(read=read, failure=Failure.of(InvalidArgumentError(NOT_DATA)).to_proto())
            else:
                try:
                    content = value.tobytes() if read > 0 and spec.nbytes <= INLINE_BYTES else b""
                except Error as error:  # It is a download from a GPU.
                    reply.answers.add(read=read, failure=Failure.of(error).to_proto())
                    continue
                reply.answers.add(read=read, dtype=codec.encode_dtype(spec.dtype), shape=spec.shape, content=content)
                size += len(content)
                if size > _REPLY_BYTES:
                    break
        return size


class ClientReplies(_Replies):
    """The executor's `Outbox`, and the `Reader` for the client's reads.

    What a dropped connection loses is made good: the client asks again for answers, progress is told anew, and notices
    are kept until it has seen them.
    """

    def __init__(self, keeps_notices: bool = False) -> None:
        super().__init__(wake=lambda: None)
        self._progress = self._told = (0, 0)
        self._failures: deque[Failure] = deque()
        self._warnings: deque[str] = deque()
        self._copied: deque[int] = deque()
        self._notice_count = 0
        self._unseen: deque[_Notice] = deque(maxlen=_MAX_UNSEEN_NOTICES if keeps_notices else 0)
        self._diversions = 0
        self._taking = threading.Lock()  # So that a stream which has been replaced takes nothing more.

    def divert(
        self, first: SessionReply, notices_seen: int, wake: Callable[[], None]
    ) -> Callable[[], SessionReply | None]:
        """From now on the replies go to a new stream. Returns the function that takes its next one, if there is any."""
        with self._taking:
            self._diversions = diversion = self._diversions + 1
            self._wake, self._told = wake, (0, 0)
            missed = (notice.to_reply() for notice in self._unseen if notice.number > notices_seen)
            opening = deque([first, *missed])
        return lambda: opening.popleft() if opening else self._next_reply(diversion)

    def backlog(self) -> int:
        return super().backlog() + len(self._failures) + len(self._warnings) + len(self._copied)

    def acknowledge(self, notices_seen: int) -> None:
        with self._taking:
            while self._unseen and self._unseen[0].number <= notices_seen:
                self._unseen.popleft()

    def clear(self) -> None:
        """Lets go of the tensors that answers hold, once no stream will come for them."""
        if self._unseen.maxlen:
            with self._taking:
                self._answers.clear()

    def _next_reply(self, diversion: int) -> SessionReply | None:
        if not (self._answers or self._progress != self._told or self._failures or self._warnings or self._copied):
            return None
        with self._taking:
            if diversion != self._diversions:
                return None
            # Taken before the rest, and held back if any of it is, so that it never runs ahead of a failure.
            progress = self._progress
            progress = self._told if len(self._failures) > _REPLY_PARTS else progress
            reply = self._next_notice() if self._failures or self._warnings or self._copied else SessionReply()
            reply.settled, reply.finished = self._told = progress
            self._write_answers(reply)
        return reply

    def stalled(self, key: int) -> None:
        """The client learns all it needs of stalls from `settled`."""

    def failed(self, failure: Failure) -> None:
        self._failures.append(failure)
        self._wake()

    def warn(self, warning: str) -> None:
        self._warnings.append(warning)
        self._wake()

    def copied(self, op_id: int, urgent: bool) -> None:
        self._copied.append(op_id)
        if urgent:
            self._wake()

    def progress(self, settled: int, finished: int) -> None:
        self._progress = (settled, finished)
        self._wake()

    def _next_notice(self) -> SessionReply:
        self._notice_count += 1
        failures, warnings = _take(self._failures, _REPLY_PARTS), _take(self._warnings, _REPLY_PARTS)
        notice = _Notice(self._notice_count, failures, warnings, _take(self._copied, len(self._copied)))
        self._unseen.append(notice)
        return notice.to_reply()


class PeerReplies(_Replies):
    """The `Reader` for one peer's reads."""

    def __init__(self, count_sent: Callable[[int], None], wake: Callable[[], None]) -> None:
        super().__init__(wake)
        self._count_sent = count_sent
        self._stalled: deque[int] = deque()

    def take(self) -> ExchangeReply | None:
        if not (self._answers or self._stalled):
            return None
        reply = ExchangeReply(stalled=_take(self._stalled, len(self._stalled)))
        self._count_sent(self._write_answers(reply))
        return reply

    def stalled(self, key: int) -> None:
        self._stalled.append(key)
        self._wake()


def _take(source: deque[T], limit: int) -> list[T]:
    return [source.popleft() for _ in range(min(len(source), limit))]
