"""Ops that cannot run at once wait here, and hold no thread.

A parked op waits for its inputs and for its turn in each of its strands, then runs, and may then wait for a staging
area. `common/scheduling.py` has the rules for stalls, strands and progress.
"""

import heapq
from collections import deque
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Protocol

from teletensor.common.errors import CancelledError, Error, ResourceExhaustedError
from teletensor.common.failure import Failure
from teletensor.common.packed import MAX_OP_ID, OUTPUT_BITS
from teletensor.common.scheduling import CANCELLED, Backlog
from teletensor.server.execution.cancelling import Cancellation
from teletensor.server.execution.entries import Entry, Pending, Table
from teletensor.server.execution.plans import Deferred
from teletensor.server.execution.watches import Watches
from teletensor.server.memory.budget import Memory

MAX_PARKED = 1_000_000
# What a parked op takes of the worker's memory, and what it may take besides for a wait on a staging area.
_TASK_BYTES, _STALL_BYTES = 1024, 3584

_TURN_PASSED: Entry = (None, None)
_TOO_MANY_PARKED = ResourceExhaustedError(
    f"too many of this session's ops are waiting: the limit is {MAX_PARKED:,}. Let some finish first"
)


class Runnable(Protocol):
    """What the scheduler needs of an op. `Prepared` documents each member."""

    op_type: str
    device_name: str
    output_count: int
    failure: Failure | None
    is_ordered: bool
    reads_peers: bool
    lends: bool

    def run(self, inputs: Sequence[Entry], /) -> list[Entry] | Deferred | None: ...

    def failed(self, failure: Failure, inputs: Sequence[Entry], op_id: int) -> list[Entry]: ...

    def strands(self, inputs: Sequence[Entry]) -> set[Hashable]: ...

    def expected_bytes(self, inputs: Sequence[Entry]) -> int: ...


class Reporter(Protocol):
    def failed(self, failure: Failure) -> None:
        """An op failed for a cause of its own."""

    def copied(self, op_id: int, urgent: bool) -> None:
        """An op is done with its peers' tensors. Unless urgent, this can wait for the next message."""


@dataclass(slots=True, eq=False)
class Task:
    op: Runnable
    op_id: int
    source: int
    batch: int
    inputs: list[Entry]
    outputs: list[Pending]
    missing: int = 0
    strands: Collection[Hashable] = ()
    turn: Pending | None = None
    deferred: Deferred | None = None
    is_stalled: bool = False
    is_stopped: bool = False


class Scheduler(Backlog[Task, Pending]):
    def __init__(
        self,
        table: Table,
        watches: Watches,
        reporter: Reporter,
        memory: Memory,
        post: Callable[[Callable[[], None]], None],
    ) -> None:
        """Any thread may call `post`, to have a function called on the executor's thread."""
        super().__init__()
        self.ready: list[
            tuple[int, Task]
        ] = []  # A heap by op id: in that order, tensors go as soon as they would have.
        self.batch = 0
        self.failure_count = 0
        self.cancellation = Cancellation()
        self._table = table
        self._watches = watches
        self._reporter = reporter
        self._memory = memory
        self._post = post
        self._unsettled: deque[Task] = deque()  # In the order of issue. Those that have settled go when they are first.
        self._cancels_waits = False

    def park(
        self, op: Runnable, op_id: int, source: int, inputs: Sequence[Entry], deferred: Deferred | None
    ) -> list[Entry]:
        """Parks an op that has not run, or whose kernel returned `deferred`. Returns its outputs, mostly pending."""
        key = op_id << OUTPUT_BITS
        outputs = [Pending(key)] if op.output_count == 1 else list(map(Pending, range(key, key + op.output_count)))
        task = Task(op, op_id, source, self.batch, list(inputs), outputs)
        awaited = refresh(task.inputs)
        self._admit(task)
        self._unsettled.append(task)
        self._memory.overdraw(_TASK_BYTES)
        if deferred is not None:
            self._await(task, deferred)
        elif len(self.parked) > MAX_PARKED:
            self._abort(task, _TOO_MANY_PARKED)
        else:
            self._enqueue(task, awaited)
        return [pending.result or (pending, None) for pending in outputs]

    def oldest_unsettled(self) -> int:
        """The id of the first parked op that is not stalled, or a number above all ids."""
        tasks = self._unsettled
        while tasks and (tasks[0].is_stalled or tasks[0].op_id not in self.parked):
            tasks.popleft()
        return tasks[0].op_id if tasks else MAX_OP_ID + 1

    def resume_next(self) -> None:
        """Runs the first task of `ready`."""
        _, task = heapq.heappop(self.ready)
        outcome: list[Entry] | Deferred | None = None
        if task.op_id in self.parked:
            op, inputs = task.op, task.inputs
            refresh(inputs)
            try:
                outcome = op.run(inputs) or self._inherited(task)
            except Exception as error:
                outcome = self._fail_task(task, Failure.of(error))
        if task.turn is not None:
            self._pass_turn(task, task.turn)
        if isinstance(outcome, list):
            self._finish(task, outcome)
        elif outcome is not None:
            self._await(task, outcome)

    def fail(self, op: Runnable, op_id: int, source: int, failure: Failure, inputs: Sequence[Entry]) -> list[Entry]:
        """Returns the outputs of a failed op. A failure that blames no op yet is blamed on this one, and reported."""
        if not failure.op_id:
            failure = failure.blaming(op_id, op.op_type, op.device_name, source)
            self.failure_count += 1
            self._reporter.failed(failure)
        return op.failed(failure.cause, inputs, op_id)

    def resolve(self, pending: Pending, result: Entry) -> None:
        pending.result = result
        if pending.key:
            held = self._table.get(pending.key)
            if held is not None and held[0] is pending:
                self._table[pending.key] = result
            if pending.key in self._watches.by_key:
                self._watches.publish(pending.key, result)
        for task in pending.dependents:
            self._count_arrival(task)
        pending.dependents.clear()

    def stall(self, pending: Pending) -> None:
        """Marks a value as waiting on a staging area, and likewise everything that depends on the value."""
        spreading = [pending]
        while spreading:
            pending = spreading.pop()
            if not pending.stalled and pending.result is None:
                pending.stalled = True
                self._watches.stall(pending.key)
                for task in list(pending.dependents):
                    spreading += self._stall_task(task)

    def stop_all_waiting(self) -> None:
        """Cancels all direct waits on staging areas, now and later. Their dependents fail, and other ops still run."""
        self._cancels_waits = True
        for task in list(self.parked.values()):
            if task.deferred is not None:
                self._abort(task, CANCELLED)

    def cancel_before(self, op_id: int) -> None:
        """Ends the waits for peers and staging areas. That frees all other tasks, which are cancelled in their turn."""
        if op_id <= self.cancellation.before:
            return
        self.cancellation.before = op_id
        tasks = [task for task in self.parked.values() if task.op_id < op_id]
        for task in tasks:
            task.op = self.cancellation.applied_to(task.op, task.op_id, task.source)
        for task in tasks:
            if task.deferred is not None or task.op.reads_peers:
                self._end_early(task, self.cancellation.failure())

    def receive(self, pending: Pending, result: Entry) -> None:
        """Takes a peer's answer. One that was cancelled must not free ops that are about to be cancelled themselves."""
        if result[1] is None:
            self.cancel_before(result[0].cancelled_before)
        self.resolve(pending, result)

    def clear(self) -> None:
        """Breaks the cycles between tasks and values, so that memory goes now and not at some later collection."""
        self.stop_all_waiting()
        for task in self.parked.values():
            task.inputs, task.outputs, task.deferred = [], [], None
        self._memory.release(len(self.parked) * _TASK_BYTES + self.stalled_count * _STALL_BYTES)
        self.stalled_count = 0
        self.parked.clear()
        self._unsettled.clear()
        self.ready.clear()
        self.strands.clear()

    def _enqueue(self, task: Task, awaited: list[Pending]) -> None:
        if task.op.is_ordered and (strands := task.op.strands(task.inputs)):
            task.strands, task.turn = strands, Pending()
            awaited += self._join_strands(strands, task.turn)
        task.missing = len(awaited)
        is_stalled = False
        for pending in awaited:
            pending.dependents.append(task)
            is_stalled |= pending.stalled
        if is_stalled:
            self._spread_stall(task)
        elif not awaited:
            heapq.heappush(self.ready, (task.op_id, task))

    def _count_arrival(self, task: Task) -> None:
        task.missing -= 1
        if not task.missing:
            heapq.heappush(self.ready, (task.op_id, task))

    def _fail_task(self, task: Task, failure: Failure) -> list[Entry]:
        return self.fail(task.op, task.op_id, task.source, failure, task.inputs)

    def _inherited(self, task: Task) -> list[Entry]:
        """The outputs of an op whose `run` returned nothing: none at all, or the earliest failure that reached it."""
        causes = [value for value, spec in task.inputs if spec is None]
        cause = task.op.failure or min(causes, key=lambda failure: failure.op_id, default=None)
        return [] if cause is None else self._fail_task(task, cause)

    def _await(self, task: Task, deferred: Deferred) -> None:
        task.deferred = deferred
        deferred.future.add_done_callback(lambda _: self._post(lambda: self._wake(task)))
        if self._cancels_waits:
            self._abort(task, CANCELLED)
        else:
            self._spread_stall(task)

    def _wake(self, task: Task) -> None:
        if task.deferred is None:
            return
        error = task.deferred.future.exception()
        if isinstance(error, Exception):
            self._finish(task, self._fail_task(task, Failure.of(error)))
        else:
            self._finish(task, task.deferred.to_entries(task.deferred.future.result()))

    def _spread_stall(self, task: Task) -> None:
        for pending in self._stall_task(task):
            self.stall(pending)

    def _stall_task(self, task: Task) -> list[Pending]:
        """Returns the values that are now stalled because the task is."""
        if task.op_id in self.parked:
            if task.is_stalled:
                return []
            self._mark_stalled_if_room(task)
        return task.outputs + ([task.turn] if task.turn else [])

    def _mark_stalled_if_room(self, task: Task) -> None:
        """The client's window bounds the other parked ops, but not these."""
        try:
            self._memory.claim_small(_STALL_BYTES)
        except ResourceExhaustedError as error:
            self._abort(task, error)
            return
        self.mark_stalled(task)
        if not task.is_stalled:
            self._memory.release(_STALL_BYTES)

    def _abort(self, task: Task, error: Error) -> None:
        self._end_early(task, Failure.of(error))

    def _end_early(self, task: Task, failure: Failure) -> None:
        if task.deferred is None or task.deferred.future.cancel():
            # It must not hold up its strands for inputs that it no longer needs.
            for value, _ in task.inputs if task.missing else ():
                if isinstance(value, Pending) and value.result is None:
                    value.dependents.remove(task)
                    self._count_arrival(task)
            if failure.kind == CancelledError.__name__:  # The client asked for it. Naming the op keeps `fail` quiet.
                failure = failure.blaming(task.op_id, task.op.op_type, task.op.device_name, task.source)
            self._finish(task, self._fail_task(task, failure))

    def _pass_turn(self, task: Task, turn: Pending) -> None:
        self._leave_strands(task.strands, turn)
        self.resolve(turn, _TURN_PASSED)
        task.turn = None

    def _finish(self, task: Task, results: list[Entry]) -> None:
        self._retire(task)
        self._memory.release(_TASK_BYTES + task.is_stalled * _STALL_BYTES)
        self.oldest_unsettled()
        if task.op.reads_peers:
            is_small = all(spec is not None and spec.nbytes <= 4096 for _, spec in task.inputs)
            self._reporter.copied(task.op_id, urgent=task.is_stalled or not (task.inputs and is_small))
        for number, pending in enumerate(task.outputs):
            self.resolve(pending, results[number])
        task.inputs, task.outputs, task.deferred = [], [], None


def refresh(inputs: list[Entry]) -> list[Pending]:
    """Replaces the inputs that have been resolved by their values, and returns those that are still pending."""
    awaited = []
    for position, (value, _) in enumerate(inputs):
        if type(value) is Pending:
            if value.result is None:
                awaited.append(value)
            else:
                inputs[position] = value.result
    return awaited
