"""Runs one session's ops on one worker, in the order of issue unless they have to wait.

The executor has no threads, locks, clock or gRPC. One thread calls its methods; others add functions to `mail`, which
is looked at between any two ops, so that a long batch delays neither peers nor reads. It speaks through an `Outbox`.
"""

import struct
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from teletensor.common import codec
from teletensor.common.errors import Error, InvalidArgumentError, ResourceExhaustedError
from teletensor.common.failure import Failure
from teletensor.common.ops.state import VariableCell
from teletensor.common.packed import FIRST_OPERAND, MAX_OP_ID, OUTPUT_BITS, RELEASE_RECORD, RELEASE_SLOT, key_of
from teletensor.server.execution.backups import backed_up
from teletensor.server.execution.chain import Call, Chain, may_be_large
from teletensor.server.execution.entries import Entry, Pending, Table
from teletensor.server.execution.lookahead import Lookahead
from teletensor.server.execution.prepared import PeerInput, Prepared
from teletensor.server.execution.profiling import Recorder
from teletensor.server.execution.program import Program, Step
from teletensor.server.execution.scheduler import Reporter, Runnable, Scheduler, refresh
from teletensor.server.execution.shortcuts import ABSENT
from teletensor.server.execution.views import LAYOUTS
from teletensor.server.execution.watches import Reader, Watches
from teletensor.server.memory.budget import Memory

MAX_HANDLES = 1 << 24
_RELEASE_BYTES = RELEASE_RECORD.size


class Outbox(Reporter, Reader, Protocol):
    def progress(self, settled: int, finished: int) -> None: ...


class Executor:
    """A method raises only if the client has broken the protocol. An op's own failure goes into its outputs."""

    def __init__(
        self,
        outbox: Outbox,
        memory: Memory,
        pull: Callable[[PeerInput, int, Pending], None],
        wake: Callable[[], None],
        wait: Callable[[], bool] = bool,
    ) -> None:
        """
        Args:
            pull: Asks a peer for a tensor, and later has `scheduler.receive` called.
            wake: Announces mail.
            wait: Returns True once there may be mail, or False if the executor must not wait for room.
        """
        self.table = Table()
        self.mail: deque[Callable[[], None]] = deque()
        self._watches = Watches(self.table)
        self.scheduler = Scheduler(self.table, self._watches, outbox, memory, self.post)
        self.lookahead = Lookahead(memory, self.table, self.scheduler, pull)
        self._chain = Chain(self.scheduler, self.dispatch, self._deliver)
        self.recorder: Recorder | None = None  # Any thread may set it.
        self.op_count = 0
        self._outbox = outbox
        self.report_progress: Callable[[int, int], None] = outbox.progress
        self._wake, self._wait = wake, wait
        self._slots: dict[int, tuple[Prepared, Callable[[bytes, int], tuple[Any, ...]], int]] = {}
        self._running: list[Any] = []  # The slots of the graph that is being run.
        self._cancellation = self.scheduler.cancellation
        self._last_op_id = 0
        self._last_batch = 0
        self._reported = (0, 0)

    def begin_after(self, op_id: int, loss: Failure) -> None:
        """Ops up to this one were issued to an earlier epoch of the session, and their tensors are lost."""
        self._last_op_id = op_id
        self.table.loss = op_id, loss

    def post(self, action: Callable[[], None]) -> None:
        """The one method that any thread may call."""
        self.mail.append(action)
        self._wake()

    def run_batch(
        self,
        sequence: int,
        steps: list[Callable[[], None]],
        records: bytes,
        reads: Sequence[int],
        are_watched: bool = False,
    ) -> None:
        """Empties `steps` as it goes, since a put's step holds its tensor."""
        self.scheduler.batch = sequence
        watches = self._watches
        for read in () if are_watched else reads:
            watches.by_key.setdefault(abs(read), set()).add((self._outbox, read))
            if abs(read) in self.table:
                watches.review(abs(read))
        steps.reverse()
        while steps:
            steps.pop()()
            self.catch_up()
        self.run_packed(records)
        self.run_chain()
        if watches.by_key or watches.unissued:
            for read in reads:
                watches.review(abs(read))
            watches.review_issued(self._last_op_id)
        self._last_batch = sequence
        self.catch_up()

    def catch_up(self) -> None:
        """Handles the mail, runs the parked ops that can run, and reports progress."""
        mail, scheduler, lookahead = self.mail, self.scheduler, self.lookahead
        while mail or scheduler.ready:
            if mail:
                mail.popleft()()
                continue
            lookahead.note_progress()
            if not (lookahead.holds_back_task(scheduler.ready[0][1]) and self._wait()):
                scheduler.resume_next()
        lookahead.note_progress()
        last = self._last_batch
        progress = scheduler.progress(last) if scheduler.parked else (last, last)
        if progress != self._reported:
            self._reported = progress
            self.report_progress(*progress)

    def run_chain(self) -> None:
        """Runs the ops that were held back to run together, which frees the inputs that only they still needed."""
        if self._chain.calls:
            self._chain.run()

    def watched_count(self) -> int:
        return len(self._watches.by_key)

    def watch(self, reader: Reader, reads: Iterable[int]) -> None:
        for read in reads:
            self._watches.add(reader, read, self._last_op_id)
        if self._is_chain_awaited():
            self._chain.run()

    def define(self, slot: int, op: Prepared, layout: struct.Struct) -> None:
        self._slots[slot] = op, layout.unpack_from, layout.size

    def release(self, key: int) -> None:
        self.table.pop(key, None)
        self.lookahead.forget(key)

    def make_room_for_put(self, op_id: int, size: int) -> None:
        self.run_chain()
        self._wait_while(partial(self.lookahead.holds_back_put, op_id, size), op_id)

    def put(self, op_id: int, entry: Entry) -> None:
        self._check_ids(op_id, op_id)
        self._last_op_id = op_id
        if isinstance(entry[0], Failure):
            self._outbox.failed(entry[0])
        if entry[1] and (recorder := self.recorder):
            recorder.note_put(op_id, entry[1])
        self.store(key_of(op_id), entry)

    def run_packed(self, records: bytes) -> None:
        slots, table, start, cancellation = self._slots, self.table, self._starter(), self._cancellation
        mail, ready, unpack_release = self.mail, self.scheduler.ready, RELEASE_RECORD.unpack_from
        offset, end = 0, len(records)
        while offset < end:
            try:
                slot = records[offset] | records[offset + 1] << 8
                if slot == RELEASE_SLOT:
                    table.pop(unpack_release(records, offset)[1], None)
                    offset += _RELEASE_BYTES
                    continue
                op, unpack, size = slots[slot]
                record = unpack(records, offset)
            except (LookupError, struct.error):
                raise InvalidArgumentError(f"the record at byte {offset} is cut short or its slot unknown") from None
            offset += size
            start(op, record, records, offset)
            if mail or ready or record[1] < cancellation.before:  # An op that waited for room has handled the mail.
                self.catch_up()
                start = self._starter()

    def start(self, op: Prepared, op_id: int, source: int, operands: Sequence[Any]) -> None:
        """An operand is a handle's key, or the bytes of an inline tensor. The layouts of views follow the operands."""
        self._start_stand_in(op, (0, op_id, source, *operands), b"", 0)

    def _starter(self) -> Callable[[Prepared, Sequence[Any], bytes, int], None]:
        return self._start_stand_in if self.recorder or self._last_op_id < self._cancellation.before else self._start

    def _start_stand_in(self, op: Prepared, record: Sequence[Any], records: bytes, offset: int) -> None:
        if record[1] < self._cancellation.before:
            op = self._cancellation.applied_to(op, record[1], record[2])
        elif recorder := self.recorder:
            op = recorder.timed(op, record[1], record[2], record[FIRST_OPERAND:])
        self._start(op, record, records, offset)

    def _start(self, op: Prepared, record: Sequence[Any], records: bytes, offset: int) -> None:
        """The records that follow this one begin at `offset`."""
        op_id = record[1]
        if not self._last_op_id < op_id <= MAX_OP_ID:
            self._check_ids(op_id, op_id)
        self._last_op_id = op_id
        self.op_count += 1
        table, key, shortcuts, entry = self.table, op_id << OUTPUT_BITS, op.shortcuts, None
        if shortcuts.repeats and op.is_direct:
            entry = shortcuts.repeat(table[record[3]], table[record[4]] if len(record) > 4 else ABSENT)
        if entry or (shortcuts.by_kinds and (entry := shortcuts.run(table, record))):
            if op.consumes_input:
                table.pop(record[FIRST_OPERAND], None)
            table[key] = entry
            if key in self._watches.by_key:
                self._watches.publish(key, entry)
            return
        operands = record[FIRST_OPERAND : op.layouts_start or None]
        inputs = list(map(table.__getitem__, operands)) if op.is_direct else self._gather(op, op_id, operands)
        if self.scheduler.settled or self.lookahead.loans or op.lends:
            op = self._with_room(op, op_id, record[2], inputs)
        if self._chain.calls or (op.may_chain and may_be_large(inputs)):
            entry = self._chain.offer(Call(op, op_id, record[2], record if op.layouts_start else None), inputs)
        if op.consumes_input:
            table.pop(operands[0], None)
        if entry:
            self.store(key, entry)
            if key not in self._watches.by_key:
                return
        if op.is_elementwise or entry:  # A temporary is released right after its one use, and can be written over.
            for released in _leading_releases(records, offset):
                if released in operands:
                    table.pop(released, None)
        if entry:  # A reader is waiting.
            inputs.clear()
            self._chain.run()
            return
        if op.layouts_start:
            inputs.append((record, LAYOUTS))
        elif shortcuts.repeats and not op.is_direct and (entry := shortcuts.repeat(*inputs)):
            self.store(key, entry)
            return
        for entry in self.dispatch(op, op_id, record[2], inputs):
            self.store(key, entry)
            key += 1

    def run_program(self, program: Program, base: int, feeds: Sequence[int], consumed: Sequence[int] = ()) -> None:
        if len(feeds) != program.feed_count:
            raise InvalidArgumentError(f"the graph has {program.feed_count} feeds, but the run has {len(feeds)}")
        if program.steps:
            self._check_ids(base + program.steps[0].number, base + program.steps[-1].number)
        self.run_chain()
        slots: list[Any] = program.slots.copy()
        self._running = slots
        slots[: len(feeds)] = map(self.table.__getitem__, feeds)
        for key in consumed:
            self.release(key)
        mail, ready, recorder, cancellation = self.mail, self.scheduler.ready, self.recorder, self._cancellation
        self.op_count += len(program.steps)
        for step in recorder.timed_steps(program, base, feeds) if recorder else program.steps:
            if base < cancellation.before:
                stand_in = cancellation.applied_to(step.op, base + step.number, step.source)
                step = replace(step, op=stand_in, is_simple=False)
            if step.is_simple and (entry := step.op.shortcuts.repeat(slots[step.first], slots[step.second])):
                slots[step.output] = entry
            else:
                entry = None  # One reference too many would make an op that could reuse it take new memory.
                self._run_step(step, slots, base)
            for slot in step.spent:
                slots[slot] = None
            if step.kept and self._is_chain_awaited():
                self._chain.run()
            if mail or ready:
                self._last_op_id = base + step.number
                self.catch_up()
        self.run_chain()
        self._running = []
        if program.steps:
            self._last_op_id = base + program.steps[-1].number

    def dispatch(self, op: Runnable, op_id: int, source: int, inputs: Sequence[Entry]) -> list[Entry]:
        """Runs an op or parks it. Its outputs get no handles."""
        outcome = None
        if not (op.is_ordered and self.scheduler.strands):
            try:
                outcome = op.run(inputs)
            except Exception as error:
                return self.scheduler.fail(op, op_id, source, Failure.of(error), inputs)
        return outcome if isinstance(outcome, list) else self.scheduler.park(op, op_id, source, inputs, outcome)

    def store(self, key: int, entry: Entry) -> None:
        # Tensors hit the memory limit first. This bounds failures and pending values, which cannot be refused.
        if len(self.table) >= MAX_HANDLES:
            raise ResourceExhaustedError(f"this session has {MAX_HANDLES:,} handles on the worker, which is the limit")
        self.table[key] = entry
        if key in self._watches.by_key:
            self._watches.publish(key, entry)

    def held(self) -> Iterator[Any]:
        entries = [*self.table.copy().values(), *filter(None, self._running.copy()), *self._chain.held()]
        for task in self.scheduler.parked.copy().values():
            entries += task.inputs
        entries += list(backed_up(value for value, _ in entries))
        for value, _ in entries:
            if isinstance(value, Pending) and value.result:
                value = value.result[0]
            yield value.value if isinstance(value, VariableCell) else value

    def held_count(self) -> int:
        return len(self.table) + len(self.scheduler.parked)

    def clear(self) -> None:
        self._chain.clear()
        self.scheduler.clear()
        self.lookahead.clear()
        self.table.clear()
        self.mail.clear()
        self._slots.clear()
        self._running = []
        self.recorder = None

    def _run_step(self, step: Step, slots: list[Any], base: int) -> None:
        for slot, origin, key in step.pulls:
            slots[slot] = self._from_peer(base + step.number, origin, key_of(base) + key)
        inputs = [slots[slot] for slot in step.inputs]
        op, op_id, entry = step.op, base + step.number, None
        if self.scheduler.settled or self.lookahead.loans or op.lends:
            op = self._with_room(op, op_id, step.source, inputs)
        if self._chain.calls or (op.may_chain and may_be_large(inputs)):
            entry = self._chain.offer(Call(op, op_id, step.source, slot=step.output), inputs)
        if step.first in step.spent:
            slots[step.first] = None  # So that the op can be the sole owner, and write in place.
        outputs = [entry] if entry else self.dispatch(op, op_id, step.source, inputs)
        slots[step.output : step.output + len(outputs)] = outputs
        for slot, key in step.kept:
            self.store(key_of(base) + key, slots[slot])

    def _with_room(self, op: Prepared, op_id: int, source: int, inputs: list[Entry]) -> Prepared:
        """Waits for earlier ops and loans, if running ahead would take too much memory. Returns the op to run."""
        if not op.reads_peers and self._is_held_back(op, op_id, inputs):  # For the others, their pulls wait.
            self._wait_while(partial(self._is_held_back, op, op_id, inputs), op_id)
        if op.lends:
            self.lookahead.lend(key_of(op_id))
            self.op_count -= 1  # It is the first half of a copy, which the consumer counts.
        return self._cancellation.applied_to(op, op_id, source)

    def _is_held_back(self, op: Prepared, op_id: int, inputs: list[Entry]) -> bool:
        awaited, chain = len(refresh(inputs)), self._chain
        if (op.is_ordered and self.scheduler.strands) or (awaited and awaited > chain.count_owed(inputs)):
            return self.lookahead.holds_back_parking(op_id)
        return self.lookahead.holds_back(op, op_id, inputs, chain.unmade_bytes())

    def _wait_while(self, is_held_back: Callable[[], bool], op_id: int) -> None:
        if is_held_back():
            last, self._last_op_id = self._last_op_id, op_id - 1  # A read of this op's outputs has to wait too.
            self.run_chain()
            self.catch_up()
            while is_held_back() and self._wait():
                self.catch_up()
            self._last_op_id = last

    def _is_chain_awaited(self) -> bool:
        return bool(self._chain.calls) and any(key in self._watches.by_key for key in self._chain.output_keys())

    def _deliver(self, pending: Pending, result: Entry, slot: int | None) -> None:
        if slot is not None and self._running[slot] is not None:
            self._running[slot] = result
        self.scheduler.resolve(pending, result)

    def _gather(self, op: Prepared, op_id: int, operands: Sequence[Any]) -> list[Entry]:
        if op.failure is not None:  # A write that is refused must still keep its target.
            return list(filter(None, map(self.table.get, operands[: op.updates])))
        inputs: list[Any] = list(map(self.table.get, operands))
        for position, origin in op.indirect:
            if isinstance(origin, PeerInput):
                inputs[position] = self._from_peer(op_id, origin, operands[position])
                continue
            try:
                inputs[position] = (codec.array_from(operands[position], origin), origin)
            except Error as error:
                inputs[position] = (Failure.of(error), None)
        if None in inputs:
            return [entry or self.table[key] for entry, key in zip(inputs, operands, strict=True)]
        return inputs

    def _from_peer(self, op_id: int, origin: PeerInput, key: int) -> Entry:
        pending = Pending(origin=(origin.device, key))
        if op_id < self._cancellation.before:
            pending.result = self._cancellation.failure(), None
        else:
            self.lookahead.pull(op_id, origin, key, pending)
        return pending, None

    def _check_ids(self, first: int, last: int) -> None:
        if not self._last_op_id < first <= last <= MAX_OP_ID:
            raise InvalidArgumentError(
                f"op id {first} is taken or out of range: ids must rise, and the last one was {self._last_op_id}"
            )


def _leading_releases(records: bytes, offset: int) -> Iterator[int]:
    """The keys of the first few records from `offset` on, for as long as those are releases."""
    for start in range(offset, min(offset + 2 * _RELEASE_BYTES, len(records) - _RELEASE_BYTES + 1), _RELEASE_BYTES):
        slot, key = RELEASE_RECORD.unpack_from(records, start)
        if slot != RELEASE_SLOT:
            return
        yield key
