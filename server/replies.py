"""What a session has to tell its client and its peers, queued by any thread and encoded by the stream's own."""

import queue
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from teletensor.common.failure import Failure
from teletensor.common.packed import split_key
from teletensor.common.transport import bursts
from teletensor.protos.worker_pb2 import ExchangeReply, SessionReply
from teletensor.server.answers import PART_BYTES, REPLY_BYTES, write_answer
from teletensor.server.entries import Entry

Reply = TypeVar("Reply", SessionReply, ExchangeReply)


class Replies(Generic[Reply]):
    def __init__(self, new_reply: Callable[[], Reply], count_content: Callable[[int], None] = lambda _: None) -> None:
        self._new_reply: Callable[[], Reply] = new_reply
        self._count_content = count_content
        self._parts: queue.SimpleQueue[Callable[[Reply], object] | None] = queue.SimpleQueue()
        self._content = 0  # Bytes of tensors in the reply being encoded.

    def __iter__(self) -> Iterator[Reply]:
        for burst in bursts(self._parts):
            yield self._encode(burst)

    def answer(self, key: int, omit_content: bool, entry: Entry) -> None:
        def write(reply: Reply) -> None:
            self._content += write_answer(reply.answers.add(), key, omit_content, entry)

        self._parts.put(write)

    def end(self) -> None:
        self._parts.put(None)

    def _encode(self, burst: Iterator[Callable[[Reply], object]]) -> Reply:
        reply = self._new_reply()
        self._content = 0
        for count, write in enumerate(burst):
            write(reply)
            if self._content + count * PART_BYTES > REPLY_BYTES:
                break
        self._count_content(self._content)
        return reply


class ClientReplies(Replies[SessionReply]):
    """The executor's `Outbox`, and the `Reader` for the client's reads."""

    def __init__(self) -> None:
        super().__init__(SessionReply)
        self._copied: list[int] = []

    def stalled(self, key: int) -> None:
        """The client learns all it needs of stalls from `settled`."""

    def failed(self, failure: Failure) -> None:
        self._parts.put(lambda reply: reply.failures.append(failure.to_proto()))

    def warn(self, warning: str) -> None:
        self._parts.put(lambda reply: reply.warnings.append(warning))

    def copied(self, op_id: int, urgent: bool) -> None:
        self._copied.append(op_id)
        if urgent:
            self._flush_copied()

    def progress(self, settled: int, finished: int) -> None:
        def write(reply: SessionReply) -> None:
            reply.settled, reply.finished = settled, finished

        if self._copied:
            self._flush_copied()
        self._parts.put(write)

    def _flush_copied(self) -> None:
        copied, self._copied = self._copied, []
        self._parts.put(lambda reply: reply.copied.extend(copied))


class PeerReplies(Replies[ExchangeReply]):
    """The `Reader` for one peer's reads."""

    def stalled(self, key: int) -> None:
        def write(reply: ExchangeReply) -> None:
            read = reply.stalled.add()
            read.op_id, read.output_num = split_key(key)

        self._parts.put(write)
