"""The rules for ops that wait, which a worker's scheduler and the client's scheduler for TensorFlow servers share.

- A parked task holds its batch's `finished` frontier until it ends.
- A task is *stalled* once it waits on a staging area, directly or through an input or strand, on any worker. It then
  stops holding the `settled` frontier, or the op that would free it might never be sent, and counts against
  `MAX_STALLED` instead. It stays stalled until it ends.
- A *strand* keeps the ops on one resource in the order of their issue. Each task in it waits for the *turn* of the
  task before it. A cancelled task passes its turn on once the turns before it have passed, and no sooner.
"""

import abc
from collections.abc import Collection, Hashable
from typing import Generic, Protocol, TypeVar

from teletensor.common.errors import CancelledError, Error, ResourceExhaustedError

MAX_STALLED = 100_000
CANCELLED = CancelledError("its wait on a staging area was cancelled")
_TOO_MANY_STALLED = ResourceExhaustedError(
    f"too many of this session's ops are waiting: the limit is {MAX_STALLED:,} on staging areas. Let some finish first"
)


class Parked(Protocol):
    op_id: int
    batch: int
    is_stalled: bool
    is_stopped: bool  # The client wants it cancelled, not stalled.


Task = TypeVar("Task", bound=Parked)
Turn = TypeVar("Turn")


class Frontier(dict[int, int]):
    """Counts the outstanding tasks of each batch. Batches are counted in order, so the first key is the oldest."""

    def release(self, batch: int) -> None:
        self[batch] -= 1
        if not self[batch]:
            del self[batch]

    def position(self, last_batch: int) -> int:
        """The highest batch number up to which nothing is outstanding."""
        return min(next(iter(self)) - 1, last_batch) if self else last_batch


class Backlog(abc.ABC, Generic[Task, Turn]):
    """One stream's tasks that have not ended. A subclass decides when they are ready, and runs them."""

    def __init__(self) -> None:
        self.parked: dict[int, Task] = {}
        self.strands: dict[Hashable, Turn] = {}  # The turn of the last parked task in each.
        self.settled = Frontier()
        self.finished = Frontier()
        self.stalled_count = 0

    def progress(self, last_batch: int) -> tuple[int, int]:
        """The last settled batch and the last finished one, of those up to `last_batch`."""
        return self.settled.position(last_batch), self.finished.position(last_batch)

    def stop_waiting(self, op_id: int) -> None:
        """Cancels an op if it is stalled, now or later."""
        if task := self.parked.get(op_id):
            task.is_stopped = True
            if task.is_stalled:
                self._abort(task, CANCELLED)

    def cancel(self, op_id: int) -> None:
        """Cancels an op, whatever it waits for."""
        if task := self.parked.get(op_id):
            task.is_stopped = True
            self._abort(task, CANCELLED)

    def mark_stalled(self, task: Task, may_abort: bool = True) -> None:
        """Counts a parked task as stalled, or aborts it if it was stopped or there is no room."""
        if may_abort and task.is_stopped:
            self._abort(task, CANCELLED)
        elif may_abort and self.stalled_count >= MAX_STALLED:
            self._abort(task, _TOO_MANY_STALLED)
        else:
            task.is_stalled = True
            self.stalled_count += 1
            self.settled.release(task.batch)

    @abc.abstractmethod
    def _abort(self, task: Task, error: Error) -> None:
        """Ends a task early with this error, unless it is too far along."""

    def _admit(self, task: Task) -> None:
        batch, settled, finished = task.batch, self.settled, self.finished
        self.parked[task.op_id] = task
        settled[batch] = settled.get(batch, 0) + 1
        finished[batch] = finished.get(batch, 0) + 1

    def _retire(self, task: Task) -> None:
        del self.parked[task.op_id]
        self.finished.release(task.batch)
        if task.is_stalled:
            self.stalled_count -= 1
        else:
            self.settled.release(task.batch)

    def _join_strands(self, strands: Collection[Hashable], turn: Turn) -> list[Turn]:
        """Puts a turn at the end of each strand, and returns the turns that were there."""
        earlier = [self.strands[strand] for strand in strands if strand in self.strands]
        self.strands |= dict.fromkeys(strands, turn)
        return earlier

    def _leave_strands(self, strands: Collection[Hashable], turn: Turn) -> None:
        for strand in strands:
            if self.strands.get(strand) is turn:
                del self.strands[strand]
