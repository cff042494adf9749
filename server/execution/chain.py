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

import math
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from operator import getitem
from typing import Any, NamedTuple

import numpy as np

from teletensor.common.dtypes import HostArray
from teletensor.common.failure import Failure
from teletensor.common.layout import Layout
from teletensor.common.packed import key_of
from teletensor.common.references import count_references
from teletensor.common.specs import Shape, TensorSpec, spec_of
from teletensor.server.devices.numpy.formulas import Formula, collide
from teletensor.server.devices.numpy.grids import ROW_MAJOR, Order, common_order, order_of
from teletensor.server.devices.numpy.strides import strided
from teletensor.server.execution.entries import Entry, Pending
from teletensor.server.execution.plans import Plan
from teletensor.server.execution.prepared import Prepared
from teletensor.server.execution.profiling import SharedTime
from teletensor.server.execution.scheduler import Scheduler, refresh
from teletensor.server.execution.shortcuts import CHAINED_VIEW_BYTES, is_sole_owner
from teletensor.server.execution.views import LAYOUTS
from teletensor.server.memory.budget import LARGE_BYTES
from teletensor.server.memory.meter import Demand

MAX_LINKS = 48  # Reads and peers wait while a chain runs.


class Call(NamedTuple):
    """One run of an op. `record` is there if it has layouts, and `slot` is where a graph keeps its output."""

    op: Prepared
    op_id: int
    source: int
    record: Sequence[Any] | None = None
    slot: int | None = None


@dataclass(slots=True)
class _Link:
    """`inputs` and `output` are places in the chain's entries. `operands` are the positions that its stage reads."""

    call: Call
    plan: Plan
    shape: Shape
    order: Order
    layouts: dict[int, Layout]
    operands: Sequence[int]
    writes: bool  # To the view of its first input.
    inputs: Sequence[int] = ()
    output: int = 0


class Chain:
    def __init__(
        self,
        scheduler: Scheduler,
        dispatch: Callable[[Prepared, int, int, Sequence[Entry]], list[Entry]],
        deliver: Callable[[Pending, Entry, int | None], None],
    ) -> None:
        """`dispatch` runs an op alone. `deliver` replaces a pending output, which may also be in a graph's slot."""
        self.links: deque[_Link] = deque()
        self._scheduler, self._dispatch, self._deliver = scheduler, dispatch, deliver
        self._entries: list[Any] = []
        self._specs: list[TensorSpec] = []
        self._places: dict[int, int] = {}  # By the `id` of an entry.
        self._last_reads: dict[int, _Link] = {}
        self._is_closed = False

    def offer(self, call: Call, inputs: list[Entry]) -> Entry | None:
        """The op's pending output if it joins. If not, it may run at once, and `inputs` has what the chain owed it."""
        link = self._link_for(call, inputs)
        if self.links and not (self._fits(link) if link else self._lets_pass(call.op, inputs)):
            self.run()
            refresh(inputs)
            link = self._link_for(call, inputs)
        return self._append(link, inputs) if link and (self.links or _is_worth_starting(link)) else None

    def run(self) -> None:
        links = self.links
        if not self._fuse(list(links)) and links[-1].writes and len(links) > 1:
            self._fuse(list(links)[:-1])
        while links:
            self._run_alone(links.popleft())
        self.clear()

    def output_keys(self) -> Iterator[int]:
        return (key_of(link.call.op_id) for link in self.links)

    def held(self) -> Iterator[Entry]:
        return filter(None, self._entries.copy())

    def clear(self) -> None:
        for collection in (self.links, self._entries, self._specs, self._places, self._last_reads):
            collection.clear()
        self._is_closed = False

    def _link_for(self, call: Call, inputs: list[Entry]) -> _Link | None:
        """None unless the op is valid, and could run in blocks on inputs that exist or are the chain's."""
        if not call.op.may_chain:
            return None
        try:
            return self._describe(call, inputs)
        except Exception:
            return None  # The op runs alone, which explains the error.

    def _describe(self, call: Call, inputs: list[Entry]) -> _Link | None:
        op, viewed = call.op, inputs.copy()
        for position, (value, spec) in enumerate(inputs):
            if spec is None:
                if (place := self._places.get(id(inputs[position]))) is None:
                    return None
                viewed[position] = value, self._specs[place]
        layouts = op.layouts(call.record) if call.record else {}
        for position, layout in layouts.items():
            base, spec = inputs[position]
            if spec is None or not _is_view_of(base, layout):
                return None
            viewed[position] = base, spec_of(spec.dtype, layout.shape, spec.device)
        plan, values = op.plan_for(viewed)
        operands: Sequence[int] = range(len(plan.inputs))
        shape = plan.outputs[0].shape
        if plan.reduction:
            operands, shape = (0,), plan.inputs[0].shape
        elif plan.stage is None:
            return None
        elif op.overwrites:  # ArrayWrite, whose layout is in its attrs.
            shape, attrs = plan.bound.attrs["shape"], plan.bound.attrs
            operands, layouts[0] = (0, 2), Layout(shape, attrs["strides"], int(values[1]))
            if not _is_view_of(values[0], layouts[0]):
                return None
        elif op.updates and (plan.outputs[0].dtype, shape) != (plan.inputs[0].dtype, plan.inputs[0].shape):
            return None
        writes = (op.updates or op.overwrites) and 0 in layouts
        if shape is None or (writes and layouts[0].may_overlap):
            return None
        order = ROW_MAJOR
        if len(shape) > 1 and not plan.bound.op.is_row_major:
            order = common_order([self._order_of(inputs[at], layouts.get(at), shape) for at in operands])
        return _Link(call, plan, shape, order, layouts, operands, writes)

    def _order_of(self, entry: Entry, layout: Layout | None, shape: Shape) -> Order | None:
        if entry[1] is None:
            return self.links[0].order
        array = layout or entry[0]
        return order_of(array.shape, array.strides, shape)

    def _fits(self, link: _Link) -> bool:
        first = self.links[0]
        return not self._is_closed and link.shape == first.shape and link.order == first.order

    def _lets_pass(self, op: Prepared, inputs: list[Entry]) -> bool:
        """Whether the op may run before the chain: it needs nothing of it, writes nothing and takes little memory."""
        specs = [spec for _, spec in inputs if spec is not None]
        if self._is_closed or len(specs) < len(inputs) or op.updates:
            return False
        return op.is_view or (op.is_elementwise and all(spec.nbytes < LARGE_BYTES for spec in specs))

    def _append(self, link: _Link, inputs: list[Entry]) -> Entry:
        link.inputs = [self._place(entry, entry[1]) for entry in inputs]
        output: Entry = (Pending(key_of(link.call.op_id)), None)
        link.output = self._place(output, self._specs[link.inputs[0]] if link.writes else link.plan.outputs[0])
        for place in (*link.inputs, link.output):
            self._last_reads[place] = link
        self.links.append(link)
        self._is_closed = link.writes or link.plan.reduction is not None or len(self.links) >= MAX_LINKS
        return output

    def _place(self, entry: Entry, spec: Any) -> int:
        place = self._places.setdefault(id(entry), len(self._entries))
        if place == len(self._entries):
            self._entries.append(entry)
            self._specs.append(spec)
        return place

    def _fuse(self, links: list[_Link]) -> bool:
        """Runs the first few links as a formula, and drops them. False if they have to run in some other way."""
        last, entries = links[-1], self._entries
        may_overwrite = not any(link.plan.stage and link.plan.stage.may_fail for link in links)
        if last.writes and not (may_overwrite and self._owns(last.inputs[0])):
            return False
        stored = [link for link in links if self._is_needed(link.output, last) or link.plan.reduction or link.writes]
        results = self._reusable(links, stored) if may_overwrite else {}
        if last.writes:
            results[last.output] = entries[last.inputs[0]][0]
        overwrites, has_begun = bool(results), False
        formula, meter = Formula(last.shape, last.order), last.call.op.meter
        clock = SharedTime.among([(link.call.op, link.plan.inputs) for link in links])
        try:
            new = [link for link in stored if link.output not in results]
            made = meter.run(_allocate, [formula, new], Demand(entries=len(new))) if new else []
            results |= {link.output: array for link, (array, _) in zip(new, made, strict=True)}
            del made
            if not self._write_out(formula, links, results, clock):
                return False
            with meter.room_for_threads(formula.scratch()) as threads:
                if not threads:
                    return False
                has_begun = True
                formula.run(alone=threads == 1)
        except Exception as error:
            if not (has_begun and overwrites):
                return False
            # The inputs are spoilt, so there is no second try. Only the system's refusal of memory leads here.
            call = last.call
            failed = self._scheduler.fail(call.op, call.op_id, call.source, Failure.of(error))[0]
            outputs = dict.fromkeys(results, failed)
        else:
            outputs = {place: (array, self._specs[place]) for place, array in results.items()}
            if clock:
                clock.record()
        for link in links:
            self._conclude(self.links.popleft(), outputs.get(link.output))
        return True

    def _write_out(
        self, formula: Formula, links: list[_Link], results: dict[int, HostArray], clock: SharedTime | None
    ) -> bool:
        """False if the last link writes to memory that another block reads."""
        last, entries = links[-1], self._entries
        outs, target = results.copy(), None
        if last.writes:
            outs[last.output] = target = strided(results[last.output], last.layouts[0])
            value = last.inputs[last.operands[-1]]
            is_plain_copy = last.plan.assigns and self._specs[value].dtype == target.dtype
            if is_plain_copy and len(links) > 1 and value == links[-2].output and value not in outs:
                links, outs[value] = links[:-1], target
        values: dict[Hashable, int] = {}
        for number, link in enumerate(links):
            inputs = []
            for position in link.operands:
                place, layout = link.inputs[position], link.layouts.get(position)
                if (place, layout) not in values:
                    array = strided(entries[place][0], layout) if layout else entries[place][0]
                    if target is not None and collide(array, target):
                        return False
                    values[place, layout] = formula.operand(array)
                inputs.append(values[place, layout])
            if reduction := link.plan.reduction:
                formula.reduce(clock.timed(number, reduction) if clock else reduction, inputs[0], outs[link.output])
            elif stage := link.plan.stage:
                stage = clock.timed(number, stage) if clock else stage
                values[link.output, None] = formula.step(stage, inputs, outs.get(link.output))
        return True

    def _is_needed(self, place: int, last: _Link) -> bool:
        """Whether anything can ask for an entry after the links up to `last` have run."""
        is_read_later = self._last_reads[place].output > last.output
        return is_read_later or count_references(getitem, self._entries, place) > 1

    def _owns(self, place: int) -> bool:
        """Whether only the chain leads to an input's memory. In a graph, it may also hold views of it."""
        entries = self._entries
        views = [at for at in range(len(entries)) if getattr(entries[at][0], "base", None) is entries[place][0]]
        for at in views:
            if count_references(getitem, entries, at) > 1 or count_references(getitem, entries[at], 0) > 1:
                return False
        return is_sole_owner(entries, place, views=len(views))

    def _reusable(self, links: list[_Link], stored: list[_Link]) -> dict[int, HostArray]:
        """For some of the results, an input that is of no more use by the time that the result is written."""
        takers = [link for link in stored if not (link.writes or link.plan.reduction)]
        if not takers or links[0].order:
            return {}
        entries, specs, results = self._entries, self._specs, {}
        viewed = {link.inputs[position] for link in self.links for position in link.layouts}
        spare = [
            place
            for place, spec in enumerate(specs)
            if spec.shape == links[0].shape and place not in viewed and is_sole_owner(entries, place)
        ]
        for link in takers:
            for place in spare:
                if specs[place].dtype == specs[link.output].dtype and self._last_reads[place].output <= link.output:
                    results[link.output] = entries[place][0]
                    spare.remove(place)
                    break
        return results

    def _run_alone(self, link: _Link) -> None:
        op, op_id, source, record, _ = link.call
        inputs = [self._entries[place] for place in link.inputs] + [(record, LAYOUTS)] * bool(record)
        self._drop_inputs(link)
        self._conclude(link, self._dispatch(op, op_id, source, inputs)[0])

    def _conclude(self, link: _Link, result: Entry | None) -> None:
        self._drop_inputs(link)
        if result is not None:
            self._deliver(self._entries[link.output][0], result, link.call.slot)
        self._entries[link.output] = None if self._last_reads[link.output] is link else result

    def _drop_inputs(self, link: _Link) -> None:
        for place in link.inputs:
            if self._last_reads[place] is link:
                self._entries[place] = None


def may_be_large(inputs: Sequence[Entry]) -> bool:
    """A quick test that most small ops fail. Inputs that broadcast give at most the product of their sizes."""
    size = 1
    for _, spec in inputs:
        size *= spec.nbytes if spec else 0
    return size >= CHAINED_VIEW_BYTES


def _is_worth_starting(link: _Link) -> bool:
    """A smaller op is quicker alone, unless it is the beginning of a stencil."""
    plan = link.plan
    size = math.prod(link.shape) * max(spec.dtype.itemsize for spec in (plan.inputs[0], *plan.outputs))
    return size >= (CHAINED_VIEW_BYTES if link.layouts else LARGE_BYTES)


def _is_view_of(base: Any, layout: Layout) -> bool:
    lowest, highest = layout.bounds
    return isinstance(base, np.ndarray) and base.flags.c_contiguous and lowest >= 0 and highest < base.size


def _allocate(formula: Formula, links: list[_Link]) -> list[Entry]:
    specs = [(link.plan.outputs[0], link.plan.reduction) for link in links]
    return [(np.empty(it.shape or (), it.dtype) if reduces else formula.empty(it.dtype), it) for it, reduces in specs]
