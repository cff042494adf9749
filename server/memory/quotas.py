"""Bounds on what a session keeps on a worker besides tensors."""

import weakref
from collections import deque
from collections.abc import Callable

from teletensor.common.errors import ResourceExhaustedError
from teletensor.common.sizes import show_size
from teletensor.protos.operation_pb2 import Operation
from teletensor.server.memory.budget import Memory

MIN_DEFINITION_BYTES = 128 << 20
MAX_PLAN_BYTES = 64 << 20


class Definitions:
    """A session's prepared ops and graphs, as decoded. They count against the worker's memory, but a full worker still
    takes them, or nobody could tell it to make room. Their own limit is half of its memory."""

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
    """Bounds the plans of all of a session's ops together. The oldest go first, and are made again on demand."""

    def __init__(self) -> None:
        self._plans: deque[tuple[weakref.WeakMethod[Callable[[], None]], int]] = deque()
        self._size = 0

    def add(self, forget: Callable[[], None], size: int) -> None:
        """`forget` is the method that drops the plan."""
        self._plans.append((weakref.WeakMethod(forget), size))
        self._size += size
        while self._size > MAX_PLAN_BYTES:
            reference, size = self._plans.popleft()
            self._size -= size
            if method := reference():
                method()
