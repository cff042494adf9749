"""Gathers consecutive large elementwise ops of one shape, and runs them as one formula, without their temporaries.

An op that joins the chain gets a pending output, like one that is parked. The chain runs when an op comes that cannot
join or pass it, and at the latest when its batch or graph ends. By then the releases have shown which results anyone
else can see: only those are stored, over an input that nothing else refers to where there is one. A write to a view or
a reduction may end a chain.

Invariants:

- Each entry that the chain uses is in `_entries` once, and nowhere else in the chain. So its reference count tells
  whether anything else holds it.
- Nothing is overwritten until all memory has been granted, nor by a chain with a kernel that some values make fail. So
  after a failure the ops can run one by one, and each error is the one that its own op gives.
"""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from operator import getitem
from typing import Any, NamedTuple

import numpy as np

from teletensor.common.failure import Failure
from teletensor.common.packed import key_of
from teletensor.common.references import count_references
from teletensor.common.specs import TensorSpec
from teletensor.server.devices.numpy.cutters import collide
from teletensor.server.devices.numpy.grids import ROW_MAJOR
from teletensor.server.devices.numpy.strides import strided
from teletensor.server.execution.backups import HALF_WRITTEN
from teletensor.server.execution.entries import Entry, Pending
from teletensor.server.execution.links import Fusion, Joint, Link, fuse, link_for
from teletensor.server.execution.prepared import Prepared
from teletensor.server.execution.profiling import SharedTime, is_timed
from teletensor.server.execution.scheduler import Scheduler, refresh
from teletensor.server.execution.shortcuts import STENCIL_BYTES, is_sole_owner
from teletensor.server.execution.views import LAYOUTS
from teletensor.server.memory.budget import LARGE_BYTES
from teletensor.server.memory.meter import Demand

MAX_LINKS = 48  # Reads and peers wait while a chain runs.
_PAYING_LINKS = 3
_CACHED_LINKS, _CACHED_FUSIONS = 512, 64


class Call(NamedTuple):
    """One run of an op. `record` is there if it has layouts, and `slot` is where a graph keeps its output."""

    op: Prepared
    op_id: int
    source: int
    record: Sequence[Any] | None = None
    slot: int | None = None


class Chain:
    """Its values, inputs and outputs alike, have places that rise in the order of their first use."""

    def __init__(
        self,
        scheduler: Scheduler,
        dispatch: Callable[[Prepared, int, int, Sequence[Entry]], list[Entry]],
        deliver: Callable[[Pending, Entry, int | None], None],
    ) -> None:
        """`dispatch` runs an op alone. `deliver` replaces a pending output, which may also be in a graph's slot."""
        self.calls: deque[Call] = deque()
        self._scheduler, self._dispatch, self._deliver = scheduler, dispatch, deliver
        self._joints: list[Joint] = []
        self._entries: list[Any] = []
        self._specs: list[TensorSpec] = []
        self._places: dict[int, int] = {}  # By the `id` of an entry.
        self._last_readers: dict[int, int] = {}  # For each place, the output of the last link that reads it.
        self._is_closed = False
        self._links: dict[Hashable, Link | None] = {}
        self._fusions: dict[Hashable, Fusion | None] = {}

    def offer(self, call: Call, inputs: list[Entry]) -> Entry | None:
        """The op's pending output if it joins. If not, it may run at once, and `inputs` has what the chain owed it."""
        link = None if self._is_closed else self._link_for(call, inputs)
        if self.calls and not (self._fits(link) if link else self._lets_pass(call.op, inputs)):
            if len(self.calls) < _PAYING_LINKS:
                self.calls[0].op.shortcuts.keep_unchained(self.calls[0].source)
            self.run()
            refresh(inputs)
            link = self._link_for(call, inputs)
        return self._append(call, link, inputs) if link and (self.calls or link.is_worth_a_chain) else None

    def run(self) -> None:
        joints = self._joints
        if not self._run_fused(joints) and joints[-1].link.writes and len(joints) > 1:
            self._run_fused(joints[:-1])
        for joint in joints[len(joints) - len(self.calls) :]:
            self._run_alone(joint)
        self._reset()

    def output_keys(self) -> Iterator[int]:
        return (key_of(call.op_id) for call in self.calls)

    def count_owed(self, inputs: Sequence[Entry]) -> int:
        return sum(entry[1] is None and id(entry) in self._places for entry in inputs) if self.calls else 0

    def unmade_bytes(self) -> int:
        """The most that a run may allocate."""
        return sum(joint.link.output.nbytes for joint in self._joints)

    def held(self) -> Iterator[Entry]:
        return filter(None, self._entries.copy())

    def clear(self) -> None:
        self._reset()
        self._links.clear()
        self._fusions.clear()

    def _reset(self) -> None:
        for collection in (self.calls, self._joints, self._entries, self._specs, self._places, self._last_readers):
            collection.clear()
        self._is_closed = False

    def _link_for(self, call: Call, inputs: list[Entry]) -> Link | None:
        """None unless the op is valid, and could run in blocks on inputs that exist or are the chain's."""
        op, record = call.op, call.record
        if not op.may_chain:
            return None
        order = self._joints[0].link.order if self._joints else ROW_MAJOR
        described = inputs.copy()
        key: list[Hashable] = [op.identity, order, record and record[op.layouts_start :]]
        is_usual = op.is_elementwise  # The others' links depend on the values of their inputs.
        for position, (value, spec) in enumerate(inputs):
            if spec is None:
                if (place := self._places.get(id(inputs[position]))) is None:
                    return None
                described[position] = None, self._specs[place]
                key.append(described[position])
            else:
                is_usual = is_usual and type(value) is np.ndarray and value.flags.c_contiguous
                key.append(spec)
        if is_usual and (signature := tuple(key)) in self._links:
            return self._links[signature]
        try:
            link = link_for(op, record, described, order)
        except Exception:
            return None  # The op runs alone, which explains the error.
        if is_usual:
            _remember(self._links, signature, link, _CACHED_LINKS)
        return link

    def _fits(self, link: Link) -> bool:
        first = self._joints[0].link
        return link.shape == first.shape and link.order == first.order

    def _lets_pass(self, op: Prepared, inputs: list[Entry]) -> bool:
        """Whether the op may run before the chain: it needs nothing of it, writes nothing and takes little memory."""
        specs = [spec for _, spec in inputs if spec is not None]
        if self._is_closed or len(specs) < len(inputs) or op.updates:
            return False
        return op.is_view or (op.is_elementwise and all(spec.nbytes < LARGE_BYTES for spec in specs))

    def _append(self, call: Call, link: Link, inputs: list[Entry]) -> Entry:
        entries, output, places = self._entries, (Pending(key_of(call.op_id)), None), []
        for entry in (*inputs, output):
            places.append(place := self._places.setdefault(id(entry), len(entries)))
            if place == len(entries):
                entries.append(entry)
                self._specs.append(entry[1] or link.output)
        self._last_readers |= dict.fromkeys(places, place)
        self._joints.append(Joint(link, tuple(places[:-1]), place))
        self.calls.append(call)
        self._is_closed = link.writes or link.plan.reduction is not None or len(self.calls) >= MAX_LINKS
        return output

    def _run_fused(self, joints: list[Joint]) -> bool:
        """Runs the first few links as a formula. False if they have to run in some other way."""
        if joints[-1].link.writes and not self._may_write(joints[-1]):
            return False
        ops = zip((call.op for call in self.calls), (joint.link.plan.inputs for joint in joints), strict=False)
        clock = SharedTime(list(ops)) if is_timed(self.calls[0].op) or is_timed(self.calls[-1].op) else None
        if (fusion := self._fusion_of(joints, clock)) is None:
            return False
        (formula, new, reused), call, has_begun = fusion, self.calls[len(joints) - 1], False
        arrays, outputs = [value for value, _ in self._entries], {}
        try:
            made = call.op.meter.run(_allocate, [fusion], Demand(entries=len(new))) if new else []
            outputs = {joint.output: entry for joint, entry in zip(new, made, strict=True)}
            outputs |= {place: (arrays[spare], self._specs[place]) for place, spare in reused.items()}
            for place, (array, _) in outputs.items():
                arrays[place] = array
            with call.op.meter.room_for_threads(formula.scratch) as threads:
                if not threads:
                    return False
                has_begun = True
                formula.run(arrays, alone=threads == 1)
        except Exception as error:
            if not (has_begun and reused):
                return False
            outputs = self._abandon(joints, reused.values(), Failure.of(error))
        if clock:
            clock.record()
        for joint in joints:
            self._conclude(joint, outputs.get(joint.output))
        return True

    def _abandon(self, joints: list[Joint], overwritten: Iterable[int], failure: Failure) -> dict[int, Entry]:
        """The outputs of a formula that has stopped half way. Only the system's refusal of memory leads here."""
        last = self.calls[len(joints) - 1]
        ((failure, _),) = self._scheduler.fail(last.op, last.op_id, last.source, failure, ())
        entries = dict(enumerate(self._entries)) | dict.fromkeys(overwritten, HALF_WRITTEN)
        for call, joint in zip(self.calls, joints, strict=False):
            (entries[joint.output],) = call.op.failed(failure, [entries[joint.inputs[0]]], call.op_id)
        return {joint.output: entries[joint.output] for joint in joints}

    def _fusion_of(self, joints: list[Joint], clock: SharedTime | None) -> Fusion | None:
        entries, end, needed, spare = self._entries, joints[-1].output, [], []
        for place in range(end + 1):
            is_done_with = self._last_readers[place] <= end and count_references(getitem, entries, place) == 1
            if entries[place][1] is None and not is_done_with:
                needed.append(place)
            elif entries[place][1] is not None and is_done_with and is_sole_owner(entries, place):
                spare.append(place)
        if clock:
            return fuse(joints, self._specs, needed, spare, clock)
        if (key := (tuple(joints), tuple(needed), tuple(spare))) not in self._fusions:
            _remember(self._fusions, key, fuse(joints, self._specs, needed, spare, None), _CACHED_FUSIONS)
        return self._fusions[key]

    def _may_write(self, joint: Joint) -> bool:
        """Whether only the chain leads to the target's memory. In a graph, it may also hold views of that."""
        entries, target = self._entries, joint.inputs[0]
        views = [at for at in range(len(entries)) if getattr(entries[at][0], "base", None) is entries[target][0]]
        if not is_sole_owner(entries, target, views=len(views)):
            return False
        viewed = {inputs[position] for link, inputs, _ in self._joints for position in link.layouts} if views else ()
        return not any(
            at in viewed
            or count_references(getitem, entries, at) > 1
            or count_references(getitem, entries[at], 0) > 1
            or collide(entries[at][0], strided(entries[target][0], joint.link.layouts[0]))
            for at in views
        )

    def _run_alone(self, joint: Joint) -> None:
        op, op_id, source, record, _ = self.calls[0]
        inputs = [self._entries[place] for place in joint.inputs] + [(record, LAYOUTS)] * bool(record)
        self._drop_inputs(joint)
        self._conclude(joint, self._dispatch(op, op_id, source, inputs)[0])

    def _conclude(self, joint: Joint, result: Entry | None) -> None:
        call, place = self.calls.popleft(), joint.output
        self._drop_inputs(joint)
        if result is not None:
            self._deliver(self._entries[place][0], result, call.slot)
        self._entries[place] = result if self._last_readers[place] > place else None

    def _drop_inputs(self, joint: Joint) -> None:
        for place in joint.inputs:
            if self._last_readers[place] == joint.output:
                self._entries[place] = None


def may_be_large(inputs: Sequence[Entry]) -> bool:
    """A quick test that most small ops fail. Inputs that broadcast give at most the product of their sizes."""
    size = 1
    for _, spec in inputs:
        size *= spec.nbytes if spec else 0
    return size >= STENCIL_BYTES


def _allocate(fusion: Fusion) -> list[Entry]:
    outputs = [(link.output, link.plan.reduction) for link, _, _ in fusion.new]
    empty = fusion.formula.empty
    return [
        (np.empty(spec.shape or (), spec.dtype) if reduces else empty(spec.dtype), spec) for spec, reduces in outputs
    ]


def _remember(cache: dict[Hashable, Any], key: Hashable, value: Any, room: int) -> None:
    if len(cache) >= room:
        cache.clear()
    cache[key] = value
