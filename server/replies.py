"""What a session has to tell its client and its peers, noted by any thread and encoded by the stream's own.

A reply holds whatever has been noted by the time the stream can send, so load batches itself and an idle stream adds
no delay.
"""

import queue
from collections import deque
from collections.abc import Callable, Iterator
from typing import TypeVar

from teletensor.common import codec, dtypes
from teletensor.common.errors import InvalidArgumentError
from teletensor.common.failure import Failure
from teletensor.common.transport import INLINE_BYTES
from teletensor.protos.worker_pb2 import ExchangeReply, SessionReply
from teletensor.server.entries import Entry

T = TypeVar("T")

NOT_DATA = "a resource handle has no value to read or copy. Use it as an op's input"
# With the longest messages of failures, these keep a reply well under the size limit.
_REPLY_BYTES = 4 << 20
_REPLY_PARTS = 1024


class _Replies:
    def __init__(self) -> None:
        self._answers: deque[tuple[int, Entry]] = deque()
        self._wakes: queue.SimpleQueue[bool] = queue.SimpleQueue()

    def answer(self, read: int, entry: Entry) -> None:
        self._answers.append((read, entry))
        self._wakes.put(True)

    def end(self) -> None:
        """Ends the stream after what has been noted."""
        self._wakes.put(False)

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
                content = value.tobytes() if read > 0 and spec.nbytes <= INLINE_BYTES else b""
                reply.answers.add(read=read, dtype=codec.encode_dtype(spec.dtype), shape=spec.shape, content=content)
                size += len(content)
                if size > _REPLY_BYTES:
                    break
        return size


class ClientReplies(_Replies):
    """The executor's `Outbox`, and the `Reader` for the client's reads."""

    def __init__(self) -> None:
        super().__init__()
        self._progress = (0, 0)
        self._failures: deque[Failure] = deque()
        self._warnings: deque[str] = deque()
        self._copied: deque[int] = deque()

    def __iter__(self) -> Iterator[SessionReply]:
        told = (0, 0)
        is_open = True
        while is_open:
            is_open = self._wakes.get()
            while self._answers or self._progress != told or self._failures or self._warnings or self._copied:
                # Taken before the rest, and held back if any of it is, so that it never runs ahead of a failure.
                progress = self._progress
                reply = SessionReply()
                if (self._failures or self._warnings or self._copied) and not self._write_notices(reply):
                    progress = told
                reply.settled, reply.finished = told = progress
                self._write_answers(reply)
                yield reply

    def stalled(self, key: int) -> None:
        """The client learns all it needs of stalls from `settled`."""

    def failed(self, failure: Failure) -> None:
        self._failures.append(failure)
        self._wakes.put(True)

    def warn(self, warning: str) -> None:
        self._warnings.append(warning)
        self._wakes.put(True)

    def copied(self, op_id: int, urgent: bool) -> None:
        self._copied.append(op_id)
        if urgent:
            self._wakes.put(True)

    def progress(self, settled: int, finished: int) -> None:
        self._progress = (settled, finished)
        self._wakes.put(True)

    def _write_notices(self, reply: SessionReply) -> bool:
        """Tells whether all of them fitted."""
        fitted = len(self._failures) <= _REPLY_PARTS
        reply.failures.extend(failure.to_proto() for failure in _take(self._failures, _REPLY_PARTS))
        reply.warnings.extend(_take(self._warnings, _REPLY_PARTS))
        reply.copied.extend(_take(self._copied, len(self._copied)))
        return fitted


class PeerReplies(_Replies):
    """The `Reader` for one peer's reads."""

    def __init__(self, count_sent: Callable[[int], None]) -> None:
        super().__init__()
        self._count_sent = count_sent
        self._stalled: deque[int] = deque()

    def __iter__(self) -> Iterator[ExchangeReply]:
        is_open = True
        while is_open:
            is_open = self._wakes.get()
            while self._answers or self._stalled:
                reply = ExchangeReply(stalled=_take(self._stalled, len(self._stalled)))
                self._count_sent(self._write_answers(reply))
                yield reply

    def stalled(self, key: int) -> None:
        self._stalled.append(key)
        self._wakes.put(True)


def _take(source: deque[T], limit: int) -> list[T]:
    return [source.popleft() for _ in range(min(len(source), limit))]
