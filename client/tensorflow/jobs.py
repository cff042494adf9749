"""Tasks that run in calls of their own. Each is a generator that yields the most seconds until it is resumed."""

import time
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from teletensor.client.tensorflow.items import Remote
from teletensor.client.tensorflow.requests import Request
from teletensor.client.tensorflow.schedule import Task

T = TypeVar("T")
Waiting: TypeAlias = Generator[float, None, T]

# An idle executor wakes this often, since another server's executor may have dropped one of its tensors.
IDLE_SECONDS = 0.5


@dataclass(frozen=True, slots=True)
class Job:
    """`request` is the executor's shared one, for the ops that cannot block."""

    task: Task
    request: Request
    stall: Callable[[], None]

    @property
    def inputs(self) -> Sequence[Any]:
        return self.task.operands

    def awaiting(self, future: Any, seconds: float, unless: Callable[[], object] = lambda: False) -> Waiting[bool]:
        """Waits for a call, and returns whether it has ended."""
        ready, end = self.task.schedule.ready, time.monotonic() + seconds
        future.add_done_callback(lambda _: ready.put(None))
        while not future.done() and not unless() and (left := end - time.monotonic()) > 0:
            yield min(left, IDLE_SECONDS)
        return bool(future.done())

    def adopted(self, op_id: int, specs: Sequence[Any]) -> list[Remote]:
        """The outputs of an op that has run in a call of its own."""
        return [self.request.adopt(Remote(spec, (op_id, number))) for number, spec in enumerate(specs)]
