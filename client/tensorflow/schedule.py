"""Holds each op back until a server can run it without blocking, and says how far a stream's batches have got.

`common/scheduling.py` has the rules for stalls, strands and progress. Two things differ from a worker:

- An ordinary task is ready once what it needs is `QUEUED`, because its server runs ops in order, in one request or
  several. A task that runs *aside*, in calls of its own, needs its inputs and turns `DONE`.
- A task may also be in a *loose* strand, where it gives up its turn as soon as it stalls.

Tasks wait for those of other servers, so one lock guards all the schedules of a session.
"""

import enum
import queue
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from teletensor.common.errors import CancelledError, Error
from teletensor.common.failure import Failure
from teletensor.common.ops.attrs import Attrs
from teletensor.common.scheduling import Backlog
from teletensor.protos import worker_pb2 as pb


class Stage(enum.IntEnum):
    PENDING = 0
    QUEUED = 1
    DONE = 2


@dataclass(slots=True, eq=False)
class Entry:
    """An op's output, or a turn. A resource has the `strand` of the ops that use it."""

    value: Any = None
    failure: Failure | None = None
    stage: Stage = Stage.PENDING
    is_stalled: bool = False
    is_turn: bool = False
    strand: Hashable = None
    waiters: list["Task"] = field(default_factory=list)


@dataclass(frozen=True, slots=True, eq=False)
class Action:
    """What a task does. `waits` marks the ops on staging areas, which all run aside."""

    op_type: str
    device: str
    attrs: Attrs = field(default_factory=dict)
    is_aside: bool = False
    waits: bool = False


@dataclass(slots=True, eq=False)
class Task:
    """An op, or a read, which belongs to no batch and is not parked.

    Attributes:
        op_id: Negative for a task that the client did not issue, which is never aborted or reported.
        controls: How many of `inputs`, at the end, only order the op.
        read: For a read, its signed key.
        blockers: How many inputs and earlier turns it still waits for.
        is_cause: Whether `failure` is the op's own and must be reported.
    """

    schedule: "Schedule"
    action: Action
    inputs: list[Entry]
    outputs: list[Entry]
    op_id: int = 0
    source: int = 0
    batch: int = 0
    controls: int = 0
    read: int = 0
    strands: Collection[Hashable] = ()
    loose_strands: Collection[Hashable] = ()
    turn: Entry | None = None
    loose_turn: Entry | None = None
    earlier_turns: Sequence[Entry] = ()
    blockers: int = 0
    failure: Failure | None = None
    is_cause: bool = False
    is_stalled: bool = False
    is_stopped: bool = False
    has_ended: bool = False

    @property
    def operands(self) -> list[Any]:
        return [entry.value for entry in self.inputs[: len(self.inputs) - self.controls]]

    def fail(self, error: Exception, lost_task: str = "") -> None:
        if self.failure is None:
            failure = Failure.of(error, lost_task)
            self.is_cause = self.op_id > 0 and not isinstance(error, CancelledError)
            self.inherit(failure.blaming(self.op_id, self.action.op_type, self.action.device, self.source))

    def inherit(self, failure: Failure) -> None:
        self.failure = failure
        for entry in self.outputs:
            entry.failure, entry.value = failure, None

    def has_failed(self) -> bool:
        """Inherits the earliest failure among the inputs, if there is one, and returns whether the task has failed."""
        if not self.is_cause and (failures := [entry.failure for entry in self.inputs if entry.failure is not None]):
            self.inherit(min(failures, key=lambda failure: failure.op_id))
        return self.failure is not None


class Schedule(Backlog[Task, Entry]):
    """One server's tasks. Those that can run go to `ready`, where None only wakes the executor."""

    def __init__(self, deliver: Callable[[pb.SessionReply], None]) -> None:
        super().__init__()
        self.ready: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
        self.reply = pb.SessionReply()
        self.sequence = 0
        self._deliver = deliver
        self._reads: set[int] = set()
        self._reported = (0, 0)
        self._notices = 0
        self._cancels_waits = False

    def add(self, task: Task) -> None:
        if task.read in self._reads:  # One answer serves every caller, including those who have given up.
            return
        if task.read:
            self._reads.add(task.read)
        else:
            self._admit(task)
        if task.strands or task.loose_strands:
            task.turn, task.loose_turn = Entry(is_turn=True), Entry(is_turn=True)
            earlier = self._join_strands(task.strands, task.turn)
            task.earlier_turns = earlier + self._join_strands(task.loose_strands, task.loose_turn)
        task.is_stopped = self._cancels_waits and task.action.waits
        is_stalled = False
        for entry in (*task.inputs, *task.earlier_turns):
            if entry.stage < _need(task):
                entry.waiters.append(task)
                task.blockers += 1
                is_stalled |= entry.is_stalled
        if not task.blockers:
            _start([task])
        elif is_stalled:
            stall(task)

    def stop_all_waiting(self) -> None:
        """Each wait still gets its turn, since those ahead of it may be about to succeed."""
        self._cancels_waits = True
        for task in self.parked.values():
            task.is_stopped |= task.action.waits
        self.ready.put(None)

    def end(self, task: Task) -> None:
        """A task that ends early keeps its turns until those before them have passed, and is then ended again."""
        if not task.has_ended:
            task.has_ended = True
            if task.read:
                self._reads.remove(task.read)
            else:
                self._retire(task)
            if task.failure is not None and task.is_cause:
                self.reply.failures.append(task.failure.to_proto())
            _start(_advance(task.outputs, Stage.DONE))
            task.inputs, task.outputs = [], []
        if not task.blockers:
            self.pass_turn(task.strands, task.turn)
            self.pass_turn(task.loose_strands, task.loose_turn)

    def pass_turn(self, strands: Collection[Hashable], turn: Entry | None) -> None:
        if turn is not None:
            self._leave_strands(strands, turn)
            _start(_advance([turn], Stage.DONE))

    def abandon(self, failure: Failure, expected: Iterable[Entry]) -> None:
        """The server is lost: fails every value that the tasks of other servers may wait for."""
        for entry in [*expected, *(entry for task in self.parked.values() for entry in task.outputs)]:
            if entry.stage is not Stage.DONE:
                entry.failure = failure
                _start(_advance([entry], Stage.DONE))
        self._deliver = lambda reply: None

    def report(self) -> None:
        """Tells the stream what has changed."""
        reply = self.reply
        progress = self.progress(self.sequence)
        if reply.failures or reply.copied:
            reply.notice = self._notices = self._notices + 1
        if reply.notice or reply.answers or progress != self._reported:
            reply.settled, reply.finished = self._reported = progress
            self.reply = pb.SessionReply()
            self._deliver(reply)

    def _abort(self, task: Task, error: Error) -> None:
        if task.blockers:
            task.fail(error)
            task.blockers = sum(turn.stage < _need(task) for turn in task.earlier_turns)
            self.end(task)
        self.ready.put(None)  # A task that runs aside must wake to see that it is stopped.


def stall(first: Task) -> None:
    """Marks a task as waiting on a staging area, and likewise everything that depends on the task, on any server."""
    tasks = [first]
    while tasks:
        task = tasks.pop()
        if not (task.is_stalled or task.has_ended or task.read):
            task.schedule.mark_stalled(task, may_abort=task.blockers > 0 and task.op_id > 0)
            task.schedule.pass_turn(task.loose_strands, task.loose_turn)
            for entry in filter(None, (*task.outputs, task.turn)):
                entry.is_stalled = entry.stage is Stage.PENDING
                tasks += entry.waiters


def _need(task: Task) -> Stage:
    return Stage.DONE if task.action.is_aside else Stage.QUEUED


def _advance(entries: Sequence[Entry], stage: Stage) -> list[Task]:
    """Moves entries to a later stage, and returns the tasks that this makes ready."""
    ready = []
    for entry in entries:
        if entry.stage < stage:
            entry.stage, entry.is_stalled = stage, False
            waiters, entry.waiters = entry.waiters, []
            for task in waiters:
                if task.has_ended and not entry.is_turn:
                    continue
                if stage < _need(task):
                    entry.waiters.append(task)
                else:
                    task.blockers -= 1
                    if not task.blockers:
                        ready.append(task)
    return ready


def _start(ready: list[Task]) -> None:
    tasks = deque(ready)
    while tasks:
        task = tasks.popleft()
        task.schedule.ready.put(task)
        if not task.action.is_aside:
            tasks += _advance(task.outputs, Stage.QUEUED)
            if task.turn:
                tasks += _advance([task.turn], Stage.QUEUED)
