"""Runs graphs in one session: registers each part once, and from then on sends one item per worker and run."""

import hashlib
import itertools
import weakref
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from teletensor.client.dispatch.dispatcher import Dispatcher, Input, naming
from teletensor.client.dispatch.handles import Device, Handle
from teletensor.client.graphs.graph import Graph, Output, Ref
from teletensor.client.graphs.partition import Fed, Part, Partition, Value
from teletensor.client.support.interrupts import uninterrupted
from teletensor.client.tensor.operand import Evaluator, Operand
from teletensor.client.tensor.tape import OPEN_TAPES, is_tracked
from teletensor.client.tensor.tensor import Tensor
from teletensor.client.tensor.values import fitted, host_array, is_python_value
from teletensor.client.transport.bulk import MAX_VALUE_WEIGHT
from teletensor.client.transport.link import Link
from teletensor.client.transport.templates import OP_WEIGHT
from teletensor.common import dtypes
from teletensor.common.errors import InvalidArgumentError, InvalidTypeError, ResourceExhaustedError, UnimplementedError
from teletensor.common.packed import key_of
from teletensor.common.specs import fits
from teletensor.common.transport import MAX_MESSAGE_BYTES
from teletensor.protos.operation_pb2 import RunGraph
from teletensor.protos.worker_pb2 import Item

MAX_PLANS_PER_GRAPH = 64
_MAX_PART_BYTES = MAX_MESSAGE_BYTES // 2  # It may share a batch with other items.


class _Registration:
    """A part that a worker keeps, until this is dropped."""

    def __init__(self, link: Link, graph_id: int, part: Part, size: int) -> None:
        self.graph_id = graph_id
        self._link = link
        self._item, self._size = Item(register_graph=part.message), size
        self._item.register_graph.graph_id = graph_id
        self._stream: object = None
        weakref.finalize(self, link.send, Item(drop_graph=graph_id)).atexit = False

    def deliver(self) -> None:
        """Sends the part if the worker lacks it, as it does after it was lost. Hold the issuer's lock."""
        if self._stream is not self._link.stream:
            self._link.send(self._item, self._size)
            self._stream = self._link.stream


@dataclass(slots=True)
class _Plan:
    partition: Partition
    registrations: dict[Link, _Registration]


@dataclass(slots=True)
class _Known:
    """What a session has for one graph. Plans that differ only in the shapes that are fed share their parts."""

    plans: dict[Hashable, _Plan] = field(default_factory=dict)
    registrations: "weakref.WeakValueDictionary[tuple[Link, bytes], _Registration]" = field(
        default_factory=weakref.WeakValueDictionary
    )
    constants: dict[tuple[int, Device], Handle] = field(default_factory=dict)  # By the id of the graph's array.


class GraphRunner:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._issuer = dispatcher.connection.issuer
        self._known: weakref.WeakKeyDictionary[Graph, _Known] = weakref.WeakKeyDictionary()
        self._graph_ids = itertools.count(1)

    def prepare(self, graph: Graph, fetches: Any, feeds: Mapping[Any, Any], targets: Any, session: Evaluator) -> "Run":
        """Does all of a run that can fail or wait."""
        if not isinstance(feeds, Mapping):
            raise InvalidTypeError(f"`feeds` is a dict from outputs or their names to values, not {feeds!r:.80}.")
        fed = {
            (ref := graph._ref_of(key)): self._feed(Output(graph, ref), value, session) for key, value in feeds.items()
        }
        if len(fed) < len(feeds):
            raise InvalidArgumentError("`feeds` gives the same output twice.")
        known = self._known.setdefault(graph, _Known())
        plan = self._plan(
            graph, known, fed, tuple(map(graph._ref_of, _listed(fetches))), tuple(map(graph._node_of, _listed(targets)))
        )
        for captured in plan.partition.captures if OPEN_TAPES else ():
            _refuse_tracked(captured)
        return Run(self._dispatcher, plan, _Outside(self._dispatcher, known, fed))

    def _feed(self, output: Output, value: Any, session: Evaluator) -> Input:
        if type(value) is Tensor and not OPEN_TAPES:
            handle, declared = value._handle, output._node.outputs[output._ref.output]
            if (
                handle.spec.dtype is declared.dtype
                and declared.shape is not None
                and handle.spec.shape == declared.shape
            ):
                return handle  # The usual case, at a fifth of the cost.
        with naming(f"The feed for {output.name!r}"):
            if isinstance(value, Operand):
                value = value._as_input(session, output.dtype is dtypes.RESOURCE)
            if not isinstance(value, Tensor):
                array = fitted(value, output.dtype) if is_python_value(value) else None
                value = host_array(value) if array is None else array
            given: Input = value._handle if isinstance(value, Tensor) else value
            if OPEN_TAPES and isinstance(value, Tensor):
                _refuse_tracked(value)
            if self._dispatcher.spec(given).dtype != output.dtype:
                raise InvalidTypeError(f"it must be {dtypes.name_of(output.dtype)}, not {value.dtype}. Use astype()")
            if output.shape is not None and not fits(value.shape, output.shape):
                raise InvalidArgumentError(f"it must have shape {output.shape}, not {value.shape}")
        return given

    def _plan(
        self, graph: Graph, known: _Known, fed: Mapping[Ref, Input], fetches: tuple[Ref, ...], targets: tuple[int, ...]
    ) -> _Plan:
        dispatcher = self._dispatcher
        described = {
            ref: Fed(dispatcher.spec(given), given.device if isinstance(given, Handle) else None)
            for ref, given in fed.items()
        }
        key = (fetches, targets, tuple(described.items()), dispatcher.placer.scope.get())
        plan = known.plans.get(key)
        if plan is None:
            partition = Partition(
                graph._nodes, dispatcher.placer, described, fetches, targets, not dispatcher.asynchronous
            )
            for captured in partition.captures:
                dispatcher.spec(captured._handle)  # Refuses another session's.
            with self._issuer.lock:
                plan = _Plan(
                    partition, {link: self._register(known, link, part) for link, part in partition.parts.items()}
                )
                if len(known.plans) >= MAX_PLANS_PER_GRAPH:
                    del known.plans[next(iter(known.plans))]
                known.plans[key] = plan
        return plan

    def _register(self, known: _Known, link: Link, part: Part) -> _Registration:
        content = part.message.SerializeToString(deterministic=True)
        if len(content) > _MAX_PART_BYTES:
            raise ResourceExhaustedError(
                f"The {len(part.message.operations):,} ops for {link} take {len(content) >> 20} MiB to describe, "
                f"and the limit is {_MAX_PART_BYTES >> 20} MiB. Run the graph in several steps."
            )
        key = (link, hashlib.sha256(content).digest())
        registration = known.registrations.get(key)
        if registration is None:
            registration = known.registrations[key] = _Registration(link, next(self._graph_ids), part, len(content))
        return registration


class Run:
    """One run, whose feeds are on their way and whose workers have room for it."""

    def __init__(self, dispatcher: Dispatcher, plan: _Plan, outside: "_Outside") -> None:
        self._dispatcher = dispatcher
        self._plan = plan
        partition = plan.partition
        self._feeds = {link: [outside.handle(*feed) for feed in part.feeds] for link, part in partition.parts.items()}
        self._results = {
            value: outside.handle(value, value.home) for value in partition.fetches if value.origin is not None
        }
        for link in partition.parts:
            link.make_room()

    def send(self, spare: Collection[Handle] = ()) -> list[Handle]:
        """Gives a handle per fetch. `spare` are feeds that the caller is done with, whose memory the run may reuse."""
        partition, results, issuer = self._plan.partition, self._results, self._dispatcher.connection.issuer
        # A feed that another worker has yet to take, or that is fetched as it is, has to stay.
        consumed = {handle for handle in spare if not handle.copies}.difference(results.values())
        # If only some parts were sent, they would wait for the others for ever.
        with uninterrupted(), issuer.lock:
            base = issuer.take_ids(partition.id_count + 1)
            crossing = (value for part in partition.parts.values() for _, value in part.crossings)
            for value in {*partition.fetches, *partition.completions, *crossing}:
                if value.origin is None:
                    results[value] = Handle(value.device, key_of(base) + value.key, value.spec)
                    results[value].resource = value.resource
            for link, part in partition.parts.items():
                weight = len(part.message.operations) * OP_WEIGHT
                for number, value in part.crossings:
                    link.pins[base + number] = results[value]
                    weight += value.spec.nbytes // 16
                feeds = self._feeds[link]
                self._plan.registrations[link].deliver()
                run = RunGraph(
                    graph_id=self._plan.registrations[link].graph_id,
                    base_op_id=base,
                    feeds=[handle.key for handle in feeds],
                    consumed=[handle.key for handle in feeds if handle in consumed],
                )
                link.send(Item(run_graph=run), 8 * len(feeds), min(weight, MAX_VALUE_WEIGHT))
                link.ops += part.user_ops
        return [results[value] for value in partition.fetches]

    def finish(self) -> None:
        """In a synchronous session, waits for the run and raises its failure."""
        partition = self._plan.partition
        for value in () if self._dispatcher.asynchronous else (*partition.fetches, *partition.completions):
            self._dispatcher.wait_for_op(self._results[value])


class _Outside:
    """Brings the values that one run takes from outside to the devices that use them."""

    def __init__(self, dispatcher: Dispatcher, known: _Known, fed: Mapping[Ref, Input]) -> None:
        self._dispatcher = dispatcher
        self._constants = known.constants
        self._fed = fed
        self._uploads: dict[tuple[int, Device], Handle] = {}

    def handle(self, value: Value, device: Device | None) -> Handle:
        origin = value.origin
        given = (
            self._fed[origin] if isinstance(origin, Ref) else origin._handle if isinstance(origin, Tensor) else origin
        )
        assert given is not None
        device = device or self._dispatcher.placer.first
        if isinstance(given, np.ndarray):
            # A constant goes up once, and a feed once per run. If it is pinned, other devices take it from its own.
            uploads = self._uploads if isinstance(origin, Ref) else self._constants
            key = (id(given), value.home or device)
            if key not in uploads or not uploads[key].is_trusted:
                uploads[key] = self._dispatcher.put(given, value.home or device)
            given = uploads[key]
        return self._dispatcher.copy(given, device)


def _refuse_tracked(tensor: Tensor) -> None:
    if is_tracked(tensor._snapshot()):
        raise UnimplementedError("A Graph has no gradient. Write it as a tt.function, or use tt.stop_gradient().")


def _listed(items: Any) -> Iterable[Any]:
    if isinstance(items, Mapping):
        raise InvalidTypeError("Fetches and targets are lists, not dicts. Feeds are the third argument of run().")
    return items if isinstance(items, Iterable) and not isinstance(items, str | Operand) else [items]
