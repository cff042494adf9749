"""Bounds on what a session keeps on a worker besides tensors."""

import threading
import weakref
from collections import deque
from collections.abc import Callable

from teletensor.common.errors import ResourceExhaustedError
from teletensor.common.sizes import show_size
from teletensor.protos.operation_pb2 import Operation
from teletensor.server.memory.budget import Memory

MIN_DEFINITION_BYTES = 128 << 20
MAX_PLAN_BYTES = 64 << 20
_ASSURED_DEFINITION_BYTES = 1 << 20
_DEFINITION_OVERDRAFT = 128 << 20
MAX_BACKLOG_BYTES = 128 << 20
ASSURED_BACKLOG_BYTES = 2 << 20


class Definitions:
    """A session's prepared ops and graphs, as decoded. They count against the worker's memory, but a full worker still
    takes them, or nobody could tell it to make room. Their own limit is half of its memory, and all sessions
    together may overdraw it by only so much."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._limit = max(memory.limit // 2, MIN_DEFINITION_BYTES)
        self._size = 0
        self._dropped: deque[int] = deque()  # Appended to by the thread that drops one.

    def check_room(self, size: int) -> None:
        while self._dropped:
            self._size -= self._dropped.popleft()
        if self._size + size > self._limit:
            raise ResourceExhaustedError(
                f"this session's graphs and prepared ops would take more than {show_size(self._limit)} of the worker's "
                "memory, which is their limit. Drop graphs and traced functions, or raise the worker's --memory-limit"
            )
        is_assured = self._size + size <= _ASSURED_DEFINITION_BYTES
        if not is_assured and self._memory.exceeds(self._memory.limit + _DEFINITION_OVERDRAFT - size):
            raise self._memory.refusal(size)

    def add(self, definition: object, size: int) -> None:
        """Counts it for as long as it lives."""
        self.check_room(size)
        self._size += size
        weakref.finalize(definition, self._dropped.append, size).atexit = False
        self._memory.claim(size, may_refuse=False)
        self._memory.follow(definition, size)


def decoded_size(operation: Operation) -> int:
    """An estimate. Each input, and each item of a list, becomes a Python object or two."""
    items = sum(len(items) for value in operation.attrs.values() for _, items in value.list.ListFields())
    items += operation.pytorch.ByteSize() // 2
    return 2048 + operation.ByteSize() + 64 * (items + len(operation.op_inputs) + len(operation.control_op_ids))


class PlanCache:
    """Bounds the plans of all sessions' ops together. The oldest go first, and are made again on demand."""

    def __init__(self, memory_limit: int = 0) -> None:
        self._limit = max(MAX_PLAN_BYTES, memory_limit // 64)
        self._lock = threading.Lock()
        self._plans: deque[tuple[weakref.WeakMethod[Callable[[], None]], int]] = deque()
        self._size = 0

    def add(self, forget: Callable[[], None], size: int) -> None:
        """`forget` is the method that drops the plan. Any thread may call it."""
        with self._lock:
            self._plans.append((weakref.WeakMethod(forget), size))
            self._size += size
            while self._size > self._limit:
                reference, size = self._plans.popleft()
                self._size -= size
                if method := reference():
                    method()


class Backlogs:
    """Bounds the requests that all sessions have received and not yet run. Past that, the worker stops reading."""

    def __init__(self) -> None:
        self._sizes: dict[object, Callable[[], int]] = {}

    def add(self, session: object, size: Callable[[], int]) -> None:
        self._sizes[session] = size

    def remove(self, session: object) -> None:
        del self._sizes[session]

    def is_too_large(self, own: int) -> bool:
        """A small backlog never is, so that no session stops another."""
        return own > ASSURED_BACKLOG_BYTES and sum(size() for size in self._sizes.copy().values()) > MAX_BACKLOG_BYTES
