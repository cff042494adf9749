"""Lays a profile out as events of Chrome's trace format, which Perfetto reads too.

The client and each worker appear as one process each. A *track* is what the format calls a thread. Its slices must
nest.
"""

import itertools
import linecache
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from teletensor.client.monitoring.recordings import Recording
from teletensor.client.support import callsite
from teletensor.client.support.waits import Wait
from teletensor.common.device_names import parse_device_name
from teletensor.common.packed import split_key
from teletensor.protos.inspection_pb2 import RecordingPart

Event: TypeAlias = dict[str, Any]

CLIENT = "client"
_TRANSFER_TRACKS = 4


class _Slice(NamedTuple):
    process: str
    track: str
    start: int
    end: int


class _Transfer(NamedTuple):
    arrived: int
    start: int
    copy: RecordingPart.Copy
    consumer: _Slice


class Timeline:
    def __init__(self, origin: int, waits: Sequence[Wait], recordings: Sequence[Recording]) -> None:
        """`origin` is the client's time at which the trace begins."""
        self._origin = origin
        self._waits = waits
        self._recordings = recordings
        self._processes = {CLIENT: CLIENT} | {it.link.task: str(it.link) for it in recordings}
        self._process_ids: dict[str, int] = {}
        self._track_ids: dict[tuple[str, str], int] = {}
        self._ids = itertools.count(1)
        self._ops: dict[int, _Slice] = {}  # A session's op ids are unique across its workers.
        self._transfers: list[_Transfer] = []

    def events(self) -> Iterator[Event]:
        for process in self._processes:
            self._process_ids[process] = next(self._ids)
        for recording in self._recordings:
            yield from self._op_events(recording)
        yield from self._transfer_events()
        yield from self._wait_events()
        yield from self._names()

    def _op_events(self, recording: Recording) -> Iterator[Event]:
        for span in recording.record.spans:
            reached, start, end = map(recording.local, (span.reached, span.start, span.end))
            track = parse_device_name(span.device).local_name
            here = self._ops[span.op_id] = _Slice(recording.link.task, track, start, end)
            facts = {"op": span.op_id, "inputs": ", ".join(span.inputs), "parked_us": (start - reached) // 1000}
            name = f"{span.op_type} (failed)" if span.failed else span.op_type
            yield self._slice(here, "op", name, facts | _line(span.source))
            self._transfers += [_Transfer(recording.local(it.arrived), reached, it, here) for it in span.copies]
        lenders = recording.record.lenders.items()
        self._ops |= {loan: self._ops[lender] for loan, lender in lenders if lender in self._ops}

    def _transfer_events(self) -> Iterator[Event]:
        """A transfer is a slice on the sender, from when the tensor both exists and is wanted, with two arrows."""
        track_ends: dict[str, list[int]] = {}
        for arrived, start, copy, consumer in sorted(self._transfers, key=lambda transfer: transfer.arrived):
            producer, sender = self._ops.get(copy.op_id), parse_device_name(copy.device).task_name
            start = min(max(start, producer.end) if producer else start, arrived)
            facts = {"bytes": copy.bytes, "from": copy.device, "took_us": (arrived - start) / 1000}
            # With more transfers under way than there are tracks, a slice shows only the end of its transfer.
            ends = track_ends.setdefault(sender, [self._origin] * _TRANSFER_TRACKS)
            track = min(range(_TRANSFER_TRACKS), key=lambda number: max(ends[number], start))
            start = max(start, ends[track])
            ends[track] = max(arrived, start + 1)
            here = _Slice(sender, f"transfers #{track + 1}" if track else "transfers", start, ends[track])
            yield self._slice(here, "transfer", f"{copy.spec} to {consumer.process}", facts)
            yield from self._arrow(producer, here)
            yield from self._arrow(here, consumer)

    def _wait_events(self) -> Iterator[Event]:
        tracks: dict[object, str] = {}
        for kind, source, thread, start, end, key, spec in sorted(self._waits, key=lambda wait: wait.start):
            track = tracks.setdefault(thread, f"{thread.name} #{len(tracks) + 1}" if tracks else thread.name)
            here, op_id = _Slice(CLIENT, track, start, end), split_key(key)[0]
            facts = {"op": op_id, "tensor": str(spec), "device": spec.device} if spec else {}
            yield self._slice(
                here, "wait", f"{kind} at {os.path.basename(callsite.describe(source))}", facts | _line(source)
            )
            if kind == "put":
                yield from self._arrow(here, self._ops.get(op_id))
            elif kind == "read" and op_id in self._ops:
                # A viewer ends an arrow at the start of a slice, so the value's arrival needs one of its own.
                yield self._slice(arrival := here._replace(start=end - 1), "transfer", f"received {spec}", {})
                yield from self._arrow(self._ops[op_id], arrival)

    def _names(self) -> Iterator[Event]:
        for process, pid in self._process_ids.items():
            # Perfetto would cut a name at its last slash, and so lose the job.
            name = self._processes.get(process, process).removeprefix("/job:").replace("/", " ")
            yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}
            yield {"ph": "M", "name": "process_sort_index", "pid": pid, "args": {"sort_index": pid}}
        for (process, track), tid in self._track_ids.items():
            yield {
                "ph": "M",
                "name": "thread_name",
                "pid": self._process_ids[process],
                "tid": tid,
                "args": {"name": track},
            }

    def _slice(self, where: _Slice, category: str, name: str, facts: Event) -> Event:
        duration = max(where.end - where.start, 1) / 1000  # An arrow cannot attach to a slice of zero length.
        return {"ph": "X", "cat": category, "name": name, **self._start_of(where), "dur": duration, "args": facts}

    def _arrow(self, tail: _Slice | None, head: _Slice | None) -> Iterator[Event]:
        if tail and head:
            arrow = {"cat": "transfer", "name": "transfer", "id": next(self._ids)}
            yield {"ph": "s", **arrow, **self._start_of(tail)}
            yield {"ph": "f", "bp": "e", **arrow, **self._start_of(head)}

    def _start_of(self, where: _Slice) -> Event:
        if where.process not in self._process_ids:  # A worker that was lost.
            self._process_ids[where.process] = next(self._ids)
        if (track := where[:2]) not in self._track_ids:
            self._track_ids[track] = next(self._ids)
        ts = (where.start - self._origin) / 1000
        return {"pid": self._process_ids[where.process], "tid": self._track_ids[track], "ts": ts}


def _line(source: int) -> Event:
    if not source:
        return {}
    place = callsite.describe(source)
    file, _, number = place.rpartition(":")
    return {"source": place, "code": linecache.getline(file, int(number)).strip() if file else ""}
