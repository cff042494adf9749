"""Reads that wait for their tensors, from the client and from peers. A read is a key, negated to omit the content."""

import heapq
from typing import Protocol

from teletensor.common.packed import key_of
from teletensor.server.execution.entries import Entry, Pending, Table


class Reader(Protocol):
    def answer(self, read: int, entry: Entry) -> None: ...

    def stalled(self, key: int) -> None: ...


class Watches:
    """A read may come before its op has been issued, since a peer asks on another stream than the client."""

    def __init__(self, table: Table) -> None:
        self.by_key: dict[int, set[tuple[Reader, int]]] = {}
        self.unissued: list[int] = []  # A heap of the watched keys whose ops have not arrived.
        self._table = table

    def add(self, reader: Reader, read: int, last_op_id: int) -> None:
        key = abs(read)
        is_new = key not in self.by_key
        self.by_key.setdefault(key, set()).add((reader, read))
        if key < key_of(last_op_id + 1):
            self.review(key)
        elif is_new:
            heapq.heappush(self.unissued, key)

    def review(self, key: int) -> None:
        """Answers the reads of a handle whose op has been issued or never will be, unless its value is pending."""
        if key in self.by_key:
            self.publish(key, self._table[key])

    def review_issued(self, last_op_id: int) -> None:
        while self.unissued and self.unissued[0] < key_of(last_op_id + 1):
            self.review(heapq.heappop(self.unissued))

    def publish(self, key: int, entry: Entry) -> None:
        if not isinstance(entry[0], Pending):
            for reader, read in self.by_key.pop(key, ()):
                reader.answer(read, entry)
        elif entry[0].stalled:
            self.stall(key)

    def stall(self, key: int) -> None:
        for reader, _ in self.by_key.get(key, ()):
            reader.stalled(key)
