"""Runs graphs in one session: registers each part once, and from then on sends one item per worker and run."""

import functools
import hashlib
import itertools
import weakref
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from teletensor.client.dispatch.dispatcher import Dispatcher, naming
from teletensor.client.dispatch.handles import Device, Handle
from teletensor.client.dispatch.loans import as_loan, copy_weight
from teletensor.client.graphs.graph import Builder, Graph, Output, Ref
from teletensor.client.graphs.partition import Fed, Part, Partition, Value
from teletensor.client.graphs.steps import Write
from teletensor.client.ndarray.tensor import Tensor
from teletensor.client.support.interrupts import uninterrupted
from teletensor.client.tensor import tape
from teletensor.client.tensor.eager import Eager
from teletensor.client.tensor.interpreter import RECORDERS
from teletensor.client.tensor.operand import Operand
from teletensor.client.tensor.values import fitted, host_array, is_python_value
from teletensor.client.transport.batching import SizedItem
from teletensor.client.transport.bulk import MAX_VALUE_WEIGHT
from teletensor.client.transport.link import Link
from teletensor.client.transport.templates import OP_WEIGHT
from teletensor.common import dtypes
from teletensor.common.dtypes import HostArray
from teletensor.common.errors import InvalidArgumentError, InvalidTypeError, ResourceExhaustedError, UnimplementedError
from teletensor.common.packed import key_of
from teletensor.common.specs import fits, spec_of
from teletensor.common.transport import MAX_MESSAGE_BYTES
from teletensor.protos.operation_pb2 import RunGraph
from teletensor.protos.worker_pb2 import Item

Feed: TypeAlias = Handle | HostArray

MAX_VARIANTS_PER_GRAPH = 64
_MAX_PART_BYTES = MAX_MESSAGE_BYTES // 2  # Leaves room for the other items in its batch.


class _Registration:
    """A part that a worker keeps until this object is dropped. As with a handle, the finalizer has no Python code."""

    __slots__ = ("__del__", "_item", "_link", "_size", "_stream", "digest", "graph_id")

    def __init__(self, link: Link, graph_id: int, part: Part, size: int, digest: bytes) -> None:
        self.graph_id, self.digest = graph_id, digest
        self._link = link
        self._item, self._size = Item(register_graph=part.message), size
        self._item.register_graph.graph_id = graph_id
        self._stream: object = None

    def deliver(self) -> None:
        """Sends the part if the worker lacks it, as it does after it was lost. Hold the issuer's lock."""
        link = self._link
        if self._stream is not link.stream:
            self.__del__ = functools.partial(link.outgoing.add, SizedItem(Item(drop_graph=self.graph_id)))
            link.send(self._item, self._size)
            self._stream = link.stream


@dataclass(slots=True)
class _Variant:
    """A graph as partitioned for one choice of fetches, targets and feed specs."""

    partition: Partition
    registrations: dict[Link, _Registration]


@dataclass(slots=True)
class _Known:
    """A session's cache for one graph. Variants that differ only in the shapes that are fed share their parts."""

    variants: dict[Hashable, _Variant] = field(default_factory=dict)
    constants: dict[tuple[int, Device], Handle] = field(default_factory=dict)  # Keyed by the id of the graph's array.


class GraphRunner:
    def __init__(self, evaluator: Eager[Tensor]) -> None:
        self.evaluator = evaluator
        self._dispatcher = evaluator.dispatcher
        # Not a `WeakKeyDictionary`, whose Python callback would swallow a Ctrl-C.
        self._known: dict[weakref.ref[Graph], _Known] = {}
        self._graph_ids = itertools.count(1)

    def prepare(
        self, graph: Graph, fetches: Any, feeds: Mapping[Any, Any], targets: Any, writes: Sequence[Write] | None = None
    ) -> "Run":
        """Does the part of a run that can fail or wait."""
        if not isinstance(feeds, Mapping):
            raise InvalidTypeError(f"`feeds` is a dict from outputs or their names to values, not {feeds!r:.80}.")
        builder = Builder(graph)
        fed = {(ref := builder.ref_of(key)): self._feed(builder, ref, value) for key, value in feeds.items()}
        if len(fed) < len(feeds):
            raise InvalidArgumentError("`feeds` gives the same output twice.")
        known = self._known.setdefault(weakref.ref(graph, self._known.pop), _Known())
        wanted = tuple(map(builder.ref_of, _listed(fetches))), tuple(map(builder.node_of, _listed(targets)))
        variant = self._variant(builder, known, fed, *wanted, writes)
        return Run(self._dispatcher, variant, _Outside(self._dispatcher, known, fed))

    def _feed(self, builder: Builder, ref: Ref, value: Any) -> Feed:
        declared = builder.nodes[ref.node].outputs[ref.output]
        if type(value) is Tensor and value.dtype is declared.dtype and value.region.shape == declared.shape is not None:
            return _value_of(value)  # The usual case, at a fifth of the cost.
        output = Output(builder, ref)
        with naming(f"The feed for {output.name!r}"):
            if isinstance(value, Operand):
                value = value.as_input(self.evaluator, output.dtype is dtypes.RESOURCE)
            if isinstance(value, Tensor):
                self._dispatcher.placer.check_own(value.root)
            else:
                array = fitted(value, output.dtype) if is_python_value(value) else None
                value = host_array(value) if array is None else array
            if dtypes.as_dtype(value.dtype) != output.dtype:
                raise InvalidTypeError(f"it must be {dtypes.name_of(output.dtype)}, not {value.dtype}. Use astype()")
            if output.shape is not None and not fits(value.shape, output.shape):
                raise InvalidArgumentError(f"it must have shape {output.shape}, not {value.shape}")
            return _value_of(value) if isinstance(value, Tensor) else value

    def _variant(
        self,
        builder: Builder,
        known: _Known,
        fed: Mapping[Ref, Feed],
        fetches: tuple[Ref, ...],
        targets: tuple[int, ...],
        writes: Sequence[Write] | None,
    ) -> _Variant:
        placer = self._dispatcher.placer
        kinds = [(ref, it.type if isinstance(it, Handle) else it.dtype, it.shape) for ref, it in fed.items()]
        if variant := known.variants.get(key := (fetches, targets, writes is None, placer.scope, *kinds)):
            return variant
        described = {ref: _described(given) for ref, given in fed.items()}
        waits = not self._dispatcher.asynchronous
        partition = Partition(builder.nodes, placer, described, fetches, targets, waits, writes)
        for given in (*fed.values(), *(captured.root for captured in partition.captures)):
            if not isinstance(given, np.ndarray):
                placer.check_own(given)
        variant = _Variant(partition, {link: self._register(known, link, it) for link, it in partition.parts.items()})
        for oldest in list(known.variants)[: 1 - MAX_VARIANTS_PER_GRAPH]:
            known.variants.pop(oldest, None)
        return known.variants.setdefault(key, variant)

    def _register(self, known: _Known, link: Link, part: Part) -> _Registration:
        content = part.message.SerializeToString(deterministic=True)
        if len(content) > _MAX_PART_BYTES:
            raise ResourceExhaustedError(
                f"The {len(part.message.operations):,} ops for {link} take {len(content) >> 20} MiB to describe, "
                f"and the limit is {_MAX_PART_BYTES >> 20} MiB. Run the graph in several steps."
            )
        digest = hashlib.sha256(content).digest()
        for variant in list(known.variants.values()):
            if (registration := variant.registrations.get(link)) and registration.digest == digest:
                return registration
        return _Registration(link, next(self._graph_ids), part, len(content), digest)


_RUNNERS: dict[Eager[Tensor], GraphRunner] = {}


def runner_of(evaluator: Eager[Tensor]) -> GraphRunner:
    evaluator.dispatcher.connection.check()
    return _RUNNERS.get(evaluator) or _RUNNERS.setdefault(evaluator, GraphRunner(evaluator))


def forget_graphs(evaluator: Eager[Tensor]) -> None:
    """For a session that has closed."""
    _RUNNERS.pop(evaluator, None)


class Run:
    """One run, whose feeds are on their way and whose workers have room for it."""

    def __init__(self, dispatcher: Dispatcher, variant: _Variant, outside: "_Outside") -> None:
        self._dispatcher = dispatcher
        self._variant = variant
        partition = variant.partition
        self._feeds = {link: [outside.handle(*feed) for feed in part.feeds] for link, part in partition.parts.items()}
        self._results = {
            value: outside.handle(value, value.home) for value in partition.fetches if value.origin is not None
        }
        for link in partition.parts:
            link.make_room()

    def send(self, spare: Collection[Handle] = ()) -> list[Handle]:
        """Gives a handle per fetch. `spare` are feeds that the caller is done with, whose memory the run may reuse."""
        partition, results, issuer = self._variant.partition, self._results, self._dispatcher.connection.issuer
        # A feed that another worker has yet to take, or that is fetched as it is, has to stay.
        consumed = {handle for handle in spare if not handle.copies}.difference(results.values())
        # If only some parts were sent, they would wait for the others for ever.
        with issuer.lock, uninterrupted():
            base = issuer.take_ids(partition.id_count + 1)
            crossing = (value for part in partition.parts.values() for _, value in part.crossings if not value.is_loan)
            for value in {*partition.fetches, *partition.completions, *crossing}:
                if value.origin is None:
                    results[value] = _handle_of(value, base)
            for link, part in partition.parts.items():
                weight = len(part.message.operations) * OP_WEIGHT
                for number, value in part.crossings:
                    link.pins[base + number] = as_loan(_handle_of(value, base)) if value.is_loan else results[value]
                    weight += copy_weight(value.spec)
                feeds, registration = self._feeds[link], self._variant.registrations[link]
                registration.deliver()
                run = RunGraph(
                    graph_id=registration.graph_id,
                    base_op_id=base,
                    feeds=[handle.key for handle in feeds],
                    consumed=[handle.key for handle in feeds if handle in consumed],
                )
                link.send(Item(run_graph=run), 8 * len(feeds), min(weight, MAX_VALUE_WEIGHT))
                link.ops += part.user_ops
        return [results[value] for value in partition.fetches]

    def finish(self) -> None:
        """In a synchronous session, waits for the run and raises its failure."""
        partition = self._variant.partition
        for value in () if self._dispatcher.asynchronous else (*partition.fetches, *partition.completions):
            self._dispatcher.wait_for_op(self._results[value])


class _Outside:
    """Sends one run's feeds, captured tensors and large constants to the devices that use them."""

    def __init__(self, dispatcher: Dispatcher, known: _Known, fed: Mapping[Ref, Feed]) -> None:
        self._dispatcher = dispatcher
        self._constants = known.constants
        self._fed = fed
        self._uploads: dict[tuple[int, Device], Handle] = {}

    def handle(self, value: Value, device: Device | None) -> Handle:
        origin = value.origin
        assert origin is not None
        given = (
            self._fed[origin]
            if isinstance(origin, Ref)
            else _value_of(origin)
            if isinstance(origin, Tensor)
            else origin
        )
        device = device or self._dispatcher.placer.first
        if isinstance(given, np.ndarray):
            # A constant is uploaded once, and a feed once per run. Other devices copy a pinned one from its device.
            uploads = self._uploads if isinstance(origin, Ref) else self._constants
            key = (id(given), value.home or device)
            if key not in uploads or not uploads[key].is_trusted:
                uploads[key] = self._dispatcher.put(given, value.home or device)
            given = uploads[key]
        return self._dispatcher.copy(given, device)


def _handle_of(value: Value, base: int) -> Handle:
    dtype, shape = value.spec.dtype, value.spec.shape
    handle = Handle(key_of(base) + value.key, value.device.types(dtype).of(shape), shape)
    handle.resource = value.resource
    return handle


def _value_of(tensor: Tensor) -> Handle:
    value = tensor.snapshot()
    if RECORDERS and tape.is_tracked(value):
        raise UnimplementedError("A Graph has no gradient. Write it as a tt.function, or use tt.stop_gradient().")
    return value.handle


def _described(given: Feed) -> Fed:
    if isinstance(given, Handle):
        return Fed(given.spec, given.device)
    return Fed(spec_of(dtypes.as_dtype(given.dtype), given.shape, ""), None)


def _listed(items: Any) -> Iterable[Any]:
    if isinstance(items, Mapping):
        raise InvalidTypeError("Fetches and targets are lists, not dicts. Feeds are the third argument of run().")
    return items if isinstance(items, Iterable) and not isinstance(items, str | Operand) else [items]
