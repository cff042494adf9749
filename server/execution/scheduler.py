"""Ops that cannot run at once wait here, and hold no thread.

A parked op waits for its inputs and for its turn in each of its lanes, then runs, and may then wait for a staging
area. Invariants:

- Every parked op is in `parked` until its outputs are resolved, and holds its batch's `finished` frontier as long.
- An op is *stalled* once it waits on a staging area, directly or through an input or lane, on any worker. It then
  stops holding the `settled` frontier, or the op that would free it might never be sent, and counts against
  `MAX_STALLED` instead. It stays stalled until it ends.
- A cancelled op passes its turn on as soon as the turns before it have passed, and no sooner.
"""

from collections import deque
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Protocol

from teletensor.common.errors import CancelledError, ResourceExhaustedError
from teletensor.common.failure import Failure
from teletensor.common.packed import OUTPUT_BITS
from teletensor.server.execution.entries import Entry, Pending, Table
from teletensor.server.execution.plans import Deferred
from teletensor.server.execution.progress import Frontier
from teletensor.server.execution.watches import Watches

MAX_STALLED = 100_000
MAX_PARKED = 1_000_000

_TURN_PASSED: Entry = (None, None)
_CANCELLED = Failure.of(CancelledError("its wait on a staging area was cancelled"))
_TOO_MANY = Failure.of(
    ResourceExhaustedError(
        f"too many of this session's ops are waiting (the limits are {MAX_STALLED:,} on staging areas and "
        f"{MAX_PARKED:,} in all). Let some finish before issuing more"
    )
)


class Runnable(Protocol):
    """What is needed of an op. `Prepared` says what each part means."""

    op_type: str
    device_name: str
    output_count: int
    failure: Failure | None
    is_ordered: bool
    reads_peers: bool

    def run(self, inputs: Sequence[Entry], /) -> list[Entry] | Deferred | None: ...

    def lanes(self, inputs: Sequence[Entry]) -> set[Hashable]: ...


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
    lanes: Collection[Hashable] = ()
    turn: Pending | None = None
    deferred: Deferred | None = None
    stalled: bool = False
    impatient: bool = False


class Scheduler:
    def __init__(
        self, table: Table, watches: Watches, reporter: Reporter, post: Callable[[Callable[[], None]], None]
    ) -> None:
        """`post` has a function called on the executor's thread, from any thread."""
        self.parked: dict[int, Task] = {}
        self.ready: deque[Task] = deque()
        self.lanes: dict[Hashable, Pending] = {}  # The turn of the last parked op in each.
        self.settled = Frontier()
        self.finished = Frontier()
        self.batch = 0
        self.failure_count = 0
        self._table = table
        self._watches = watches
        self._reporter = reporter
        self._post = post
        self._stalled_count = 0
        self._impatient = False

    def park(
        self, op: Runnable, op_id: int, source: int, inputs: Sequence[Entry], deferred: Deferred | None
    ) -> list[Entry]:
        """Takes on an op that has not run, or whose kernel gave `deferred`, and gives its outputs-to-be."""
        key, batch = op_id << OUTPUT_BITS, self.batch
        outputs = [Pending(key)] if op.output_count == 1 else list(map(Pending, range(key, key + op.output_count)))
        task = self.parked[op_id] = Task(op, op_id, source, batch, list(inputs), outputs)
        awaited = _refresh(task.inputs)
        self.settled.hold(batch)
        self.finished.hold(batch)
        if deferred is not None:
            self._await(task, deferred)
        elif len(self.parked) > MAX_PARKED:
            self._abort(task, _TOO_MANY)
        else:
            self._enqueue(task, awaited)
        return [pending.result or (pending, None) for pending in outputs]

    def resume(self, task: Task) -> None:
        """Runs a task from `ready`."""
        outcome: list[Entry] | Deferred | None = None
        if task.op_id in self.parked:
            op, inputs = task.op, task.inputs
            _refresh(inputs)
            try:
                outcome = op.run(inputs) or self._inherited(task)
            except Exception as error:
                outcome = self.fail(op, task.op_id, task.source, Failure.of(error))
        if task.turn is not None:
            self._pass_turn(task, task.turn)
        if isinstance(outcome, list):
            self._finish(task, outcome)
        elif outcome is not None:
            self._await(task, outcome)

    def fail(self, op: Runnable, op_id: int, source: int, failure: Failure) -> list[Entry]:
        """Gives the outputs of a failed op. A failure that blames no op yet becomes this one's, and is reported."""
        if not failure.op_id:
            failure = failure.blaming(op_id, op.op_type, op.device_name, source)
            self.failure_count += 1
            self._reporter.failed(failure)
        return [(failure, None)] * op.output_count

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
        """Marks a value as waiting on a staging area, and with it all that waits for it."""
        spreading = [pending]
        while spreading:
            pending = spreading.pop()
            if not pending.stalled and pending.result is None:
                pending.stalled = True
                self._watches.stall(pending.key)
                for task in list(pending.dependents):
                    spreading += self._stall_task(task)

    def stop_waiting(self, op_id: int) -> None:
        if task := self.parked.get(op_id):
            task.impatient = True
            if task.stalled:
                self._cancel(task)

    def cancel(self, op_id: int) -> None:
        if task := self.parked.get(op_id):
            self._cancel(task)

    def stop_all_waiting(self) -> None:
        """Cancels the waits themselves, now and later. What depends on them fails in turn, and the rest still runs."""
        self._impatient = True
        for task in list(self.parked.values()):
            if task.deferred is not None:
                self._cancel(task)

    def clear(self) -> None:
        """Breaks the cycles between tasks and values, so that memory goes now and not at some later collection."""
        self.stop_all_waiting()
        for task in self.parked.values():
            task.inputs, task.outputs, task.deferred = [], [], None
        self.parked.clear()
        self.ready.clear()
        self.lanes.clear()

    def _enqueue(self, task: Task, awaited: list[Pending]) -> None:
        if task.op.is_ordered and (lanes := task.op.lanes(task.inputs)):
            task.lanes, task.turn = lanes, Pending()
            awaited += [self.lanes[lane] for lane in lanes if lane in self.lanes]
            self.lanes |= dict.fromkeys(lanes, task.turn)
        task.missing = len(awaited)
        is_stalled = False
        for pending in awaited:
            pending.dependents.append(task)
            is_stalled |= pending.stalled
        if is_stalled:
            self._spread_stall(task)
        elif not awaited:
            self.ready.append(task)

    def _count_arrival(self, task: Task) -> None:
        task.missing -= 1
        if not task.missing:
            self.ready.append(task)

    def _inherited(self, task: Task) -> list[Entry]:
        """The outputs of an op that gave none: it has none, or it or an input has failed. The earliest cause wins."""
        causes = [value for value, spec in task.inputs if spec is None]
        cause = task.op.failure or min(causes, key=lambda failure: failure.op_id, default=None)
        return [] if cause is None else self.fail(task.op, task.op_id, task.source, cause)

    def _await(self, task: Task, deferred: Deferred) -> None:
        task.deferred = deferred
        deferred.future.add_done_callback(lambda _: self._post(lambda: self._wake(task)))
        if self._impatient:
            self._cancel(task)
        else:
            self._spread_stall(task)

    def _wake(self, task: Task) -> None:
        if task.deferred is None:
            return
        error = task.deferred.future.exception()
        if isinstance(error, Exception):
            self._finish(task, self.fail(task.op, task.op_id, task.source, Failure.of(error)))
        else:
            self._finish(task, task.deferred.to_entries(task.deferred.future.result()))

    def _spread_stall(self, task: Task) -> None:
        for pending in self._stall_task(task):
            self.stall(pending)

    def _stall_task(self, task: Task) -> list[Pending]:
        """Gives what is stalled in turn."""
        if task.op_id in self.parked:
            if task.impatient:
                self._cancel(task)
            elif task.stalled:
                return []
            elif self._stalled_count >= MAX_STALLED:
                self._abort(task, _TOO_MANY)
            else:
                task.stalled = True
                self._stalled_count += 1
                self.settled.release(task.batch)
        return task.outputs + ([task.turn] if task.turn else [])

    def _cancel(self, task: Task) -> None:
        # Blamed here, so that it is not reported: the client asked for it.
        self._abort(task, _CANCELLED.blaming(task.op_id, task.op.op_type, task.op.device_name, task.source))

    def _abort(self, task: Task, failure: Failure) -> None:
        if task.deferred is None or task.deferred.future.cancel():
            # Its turn must not go on waiting for inputs that it no longer needs.
            for value, _ in task.inputs if task.missing else ():
                if isinstance(value, Pending) and value.result is None:
                    value.dependents.remove(task)
                    self._count_arrival(task)
            self._finish(task, self.fail(task.op, task.op_id, task.source, failure))

    def _pass_turn(self, task: Task, turn: Pending) -> None:
        for lane in task.lanes:
            if self.lanes.get(lane) is turn:
                del self.lanes[lane]
        self.resolve(turn, _TURN_PASSED)
        task.turn = None

    def _finish(self, task: Task, results: list[Entry]) -> None:
        del self.parked[task.op_id]
        if task.op.reads_peers:
            is_large = any(getattr(value, "nbytes", 0) > 4096 for value, _ in task.inputs)
            self._reporter.copied(task.op_id, urgent=is_large or task.stalled)
        for number, pending in enumerate(task.outputs):
            self.resolve(pending, results[number])
        task.inputs, task.outputs, task.deferred = [], [], None
        self.finished.release(task.batch)
        if task.stalled:
            self._stalled_count -= 1
        else:
            self.settled.release(task.batch)


def _refresh(inputs: list[Entry]) -> list[Pending]:
    """Puts the values that have come in place of their promises, and gives those that are still to come."""
    awaited = []
    for position, (value, _) in enumerate(inputs):
        if type(value) is Pending:
            if value.result is None:
                awaited.append(value)
            else:
                inputs[position] = value.result
    return awaited
