"""Records when one session's ops run. The executor wraps ops only while recording, so it is free otherwise."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

from teletensor.common.errors import ResourceExhaustedError
from teletensor.common.packed import FIRST_OPERAND, key_of, split_key
from teletensor.common.specs import TensorSpec
from teletensor.protos.inspection_pb2 import RecordingPart
from teletensor.server.devices.numpy.formulas import Stage
from teletensor.server.devices.numpy.totals import Reduction
from teletensor.server.execution.entries import Entry, Table
from teletensor.server.execution.plans import Deferred
from teletensor.server.execution.prepared import Prepared
from teletensor.server.execution.program import Program, Step
from teletensor.server.execution.shortcuts import ABSENT
from teletensor.server.execution.views import LAYOUTS
from teletensor.server.memory.budget import Memory

MAX_SPANS = 250_000  # A copy counts as one too.
_SPANS_PER_PART = 2048
_SPAN_BYTES = 512
_INPUTS_SHOWN = 4

P = TypeVar("P", Stage, Reduction)

now = time.monotonic_ns


class _Copy(NamedTuple):
    key: int
    spec: TensorSpec
    arrived: int


class _Span(NamedTuple):
    op_id: int
    op_type: str
    device: str
    source: int
    reached: int
    start: int
    end: int
    inputs: Sequence[TensorSpec | None]
    failed: bool = False
    copies: Sequence[_Copy] = ()


class _Part(list[_Span]):
    """A list that supports weak references."""


class Recorder:
    """The executor's thread writes, and any thread may read. Spans count against the worker's memory."""

    def __init__(self, memory: Memory) -> None:
        self.arrivals: dict[int, int] = {}  # When peers' tensors came, by key, until an op has used them.
        self._memory = memory
        self._lenders: dict[int, int] = {}
        self._parts: list[_Part] = []
        self._totals: dict[tuple[str, str], tuple[int, int]] = {}
        self._room = 0
        self._size = 0
        self._dropped = 0

    def timed(self, op: Prepared, op_id: int, source: int, operands: Sequence[Any]) -> Prepared:
        return cast(Prepared, _Timed(self, op, op_id, source, operands))

    def timed_steps(self, program: Program, base: int, feeds: Sequence[int]) -> Iterator[Step]:
        keys = dict(enumerate(feeds))  # For each slot, the key that its value would have as a handle.
        for step in program.steps:
            op_id = base + step.number
            keys |= {slot: key_of(base) + key for slot, _, key in step.pulls}
            keys |= {step.output + number: key_of(op_id, number) for number in range(step.op.output_count)}
            yield replace(step, op=self.timed(step.op, op_id, step.source, list(map(keys.get, step.inputs))))

    def note_put(self, op_id: int, spec: TensorSpec) -> None:
        moment = now()
        self._keep(_Span(op_id, "put", spec.device, 0, moment, moment, moment, [spec]))

    def note_arrival(self, key: int) -> None:
        """Any thread may call it."""
        if not self._dropped and len(self.arrivals) < MAX_SPANS:
            self.arrivals[key] = now()

    def note_loan(self, op_id: int, lent: object) -> None:
        if isinstance(lent, int) and not self._dropped and len(self._lenders) < MAX_SPANS:
            self._lenders[op_id] = split_key(lent)[0]

    def add(self, span: _Span) -> None:
        calls, nanoseconds = self._totals.get((span.op_type, span.device), (0, 0))
        self._totals[span.op_type, span.device] = calls + 1, nanoseconds + span.end - span.start
        self._keep(span)

    def parts(self) -> Iterator[RecordingPart]:
        last = RecordingPart(dropped=self._dropped, lenders=self._lenders.copy())
        for (op_type, device), (calls, nanoseconds) in self._totals.copy().items():
            last.totals.add(op_type=op_type, device=device, calls=calls, nanoseconds=nanoseconds)
        for spans in [part.copy() for part in self._parts.copy()]:
            yield RecordingPart(spans=map(_encoded, spans))
        yield last

    def _keep(self, span: _Span) -> None:
        """After one span is dropped, all later ones are too, so a trace may be cut short but has no gaps."""
        size = 1 + len(span.copies)
        self._size += size
        if self._dropped or self._size > MAX_SPANS or (size > self._room and not self._make_room(size)):
            self._dropped += 1
        else:
            self._room -= size
            self._parts[-1].append(span)

    def _make_room(self, size: int) -> bool:
        room = max(size, _SPANS_PER_PART)
        try:
            self._memory.claim(room * _SPAN_BYTES)
        except ResourceExhaustedError:
            return False
        self._memory.follow(part := _Part(), room * _SPAN_BYTES)
        self._parts.append(part)
        self._room = room
        return True


class _Timed:
    """Stands in for one run of an op. It keeps specs and never values, or ops would stop reusing their inputs."""

    def __init__(self, recorder: Recorder, op: Prepared, op_id: int, source: int, operands: Sequence[Any]) -> None:
        self._recorder = recorder
        self._op = op
        self._op_id = op_id
        self._source = source
        self._operands = operands
        self._reached = now()

    @property
    def shortcuts(self) -> "_TimedShortcuts":
        return _TimedShortcuts(self._op, self.record)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._op, name)

    def run(self, inputs: Sequence[Entry]) -> list[Entry] | Deferred | None:
        specs, start = self._op.input_specs(inputs), now()
        try:
            outcome = self._op.run(inputs)
        except Exception:
            self.record(start, specs, failed=True)
            raise
        if isinstance(outcome, Deferred):
            return Deferred(outcome.future, partial(self._conclude, outcome.to_entries, specs))
        if outcome is not None:
            self.record(start, specs)
        return outcome

    def _conclude(
        self, to_entries: Callable[[Any], list[Entry]], specs: list[TensorSpec | None], result: Any
    ) -> list[Entry]:
        start, entries = now(), to_entries(result)
        self.record(start, specs)
        return entries

    def record(self, start: int, specs: Sequence[TensorSpec | None], failed: bool = False, end: int = 0) -> None:
        if self._op.lends:
            self._recorder.note_loan(self._op_id, next(iter(self._operands), None))
            return
        self._op.synchronize()
        end, op, arrivals = end or now(), self._op, self._recorder.arrivals
        copies = [
            _Copy(key, spec, min(arrivals.pop(key, start), start))
            for key, spec in zip(self._operands, specs, strict=False)
            if spec and spec.device != op.device_name and isinstance(key, int)
        ]
        times, inputs = (self._reached, start, end), specs[:_INPUTS_SHOWN]
        self._recorder.add(_Span(self._op_id, op.op_type, op.device_name, self._source, *times, inputs, failed, copies))


class SharedTime:
    """Divides the time of a chain among its ops, as their kernels divide it. Their spans lie end to end."""

    def __init__(self, ops: Sequence[tuple[Any, Sequence[TensorSpec]]]) -> None:
        self._ops = ops
        self._spent = [0] * len(ops)
        self._lock = threading.Lock()
        self._start = now()

    def timed(self, number: int, part: P) -> P:
        def kernel(*inputs: Any, **options: Any) -> Any:
            start, result = now(), part.kernel(*inputs, **options)
            with self._lock:
                self._spent[number] += now() - start
            return result

        return part._replace(kernel=kernel)

    def record(self) -> None:
        start, scale = self._start, (now() - self._start) / max(sum(self._spent), 1)
        for (op, specs), spent in zip(self._ops, self._spent, strict=True):
            end = start + int(spent * scale)
            if is_timed(op):
                op.record(start, specs, end=end)
            start = end


class _TimedShortcuts:
    def __init__(self, op: Prepared, record: Callable[[int, list[TensorSpec | None]], None]) -> None:
        self.repeats, self.by_kinds = op.shortcuts.repeats, op.shortcuts.by_kinds
        self._op = op
        self._record = record

    def keep_unchained(self, source: int) -> None:
        self._op.shortcuts.keep_unchained(source)

    def repeat(self, first: Entry, second: Entry = ABSENT) -> Entry | None:
        start = now()
        if entry := self._op.shortcuts.repeat(first, second):
            self._record(start, [first[1], second[1]])
        return entry

    def run(self, table: Table, record: Sequence[Any]) -> Entry | None:
        op, start = self._op, now()
        if entry := op.shortcuts.run(table, record):
            operands, literals = record[FIRST_OPERAND : op.layouts_start or None], dict(op.indirect)
            inputs: list[Any] = [(None, literals.get(at) or table[key][1]) for at, key in enumerate(operands)]
            self._record(start, op.input_specs(inputs + [(record, LAYOUTS)] * bool(op.layouts_start)))
        return entry


def is_timed(op: Prepared) -> bool:
    return isinstance(op, _Timed)


def _encoded(span: _Span) -> RecordingPart.Span:
    fields: dict[str, Any] = span._asdict() | {"inputs": map(str, filter(None, span.inputs)), "copies": ()}
    message = RecordingPart.Span(**fields)
    for key, spec, arrived in span.copies:
        op_id = split_key(key)[0]
        message.copies.add(op_id=op_id, device=spec.device, spec=str(spec), bytes=spec.nbytes, arrived=arrived)
    return message
