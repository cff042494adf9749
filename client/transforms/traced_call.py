"""One trace of a function, and how a call of it feeds the graph, takes its results and passes on its writes.

A call takes effect in one uninterrupted step: its run is sent, the tensors that it writes to are rebound, and the lists
and dicts among its arguments are refilled. So Ctrl-C, a signal handler or a thread sees all of the call or none.
If the run fails on a worker, all the tensors that it writes to there are spoilt, and keep their values from before it.
"""

import collections
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from teletensor.client.dispatch.handles import Device, Handle
from teletensor.client.graphs.graph import Graph, Output, Ref
from teletensor.client.graphs.graph_runner import Run, runner_of
from teletensor.client.graphs.steps import Write
from teletensor.client.ndarray.tensor import Tensor
from teletensor.client.support import trees
from teletensor.client.support.interrupts import call_holding, uninterrupted
from teletensor.client.tensor.assignment import replace
from teletensor.client.tensor.interpreter import Untraceable, adopted
from teletensor.client.tensor.open_sessions import evaluator_for
from teletensor.client.tensor.operand import run_op
from teletensor.client.tensor.rearrangements import Rearrangement
from teletensor.client.tensor.scalars import scalar_if
from teletensor.client.tensor.storage import Storage, View
from teletensor.client.tensor.values import host_array
from teletensor.client.tensor.views import PendingView, Pick
from teletensor.client.transforms.guards.bindings import Binding, Rebinding
from teletensor.client.transforms.tracing import Trace, Traced
from teletensor.client.transforms.write_checks import output_of, split_checks
from teletensor.common import dtypes
from teletensor.common.errors import Error, FailedPreconditionError
from teletensor.common.layout import Layout, row_major

_COPIED_BYTES = 256 << 10  # Up to this size, copying the written tensors is faster than a separate run for the checks.
_AGAIN = object()


class _Result(NamedTuple):
    """A tensor that the function returns: one of the inputs and fetches, counted in that order, or a view of it."""

    source: int
    layout: Layout | None
    is_writable: bool


class _Picked(NamedTuple):
    """A returned view whose position is a tensor. Each call makes it anew, from results in place of the tensors."""

    parent: "_Result | _Picked"
    step: Rearrangement | Pick


class _Container(NamedTuple):
    """One of the lists and dicts among the arguments, where the function returns or stores it."""

    number: int


def is_fed(leaf: Any) -> bool:
    """Whether an argument goes into the graph by value."""
    if isinstance(leaf, Tensor):
        return leaf.dtype is not dtypes.RESOURCE
    return isinstance(leaf, np.ndarray | np.number | np.bool_ | dtypes.BFLOAT16.type)


class TracedCall:
    """Its *inputs* are the arguments that are fed, and then the captured tensors."""

    def __init__(
        self, trace: Trace, f: Callable[..., Any], arguments: Any, structure: trees.Branch | None, leaves: Sequence[Any]
    ) -> None:
        home = _home_of(leaves)
        self._fetches: list[Output] = []
        self._are_scalars: list[bool | None] = []
        self._fetched: dict[Storage, int] = {}
        self._rebound: list[tuple[int | None, _Result]] = []  # The capture that each binding feeds, and its new value.
        self._succeeded: list[tuple[int, int]] = []  # Each capture that a commit replaces by a fetch, with that fetch.
        self.bindings: Sequence[Binding] = ()
        proxies = (_proxy_for(leaf, trace, home) for leaf in leaves)
        trace.call(lambda: self._trace(trace, f, *_rebuilt_arguments(arguments, structure, proxies)))
        self._writes = {
            number: self._fetch(proxy.storage)
            for number, proxy in enumerate(trace.proxies)
            if proxy.storage.handle is not proxy.placeholder
        }
        # The trace took its arguments as row-major. For others a reshape may copy where it did not, or the reverse.
        self._row_major = {
            number
            for source, result, value in trace.reshapes
            if (number := self._sources.get(source)) is not None
            if number in self._writes or result.handle is not value
        }
        self.resources = trace.resources
        self._evaluator = trace.evaluator or evaluator_for(home)
        self._graph, self._effects = trace.graph, trace.effects
        self.captures = [Tensor(storage, self._evaluator) for storage in trace.captures]
        self._placeholders = [output_of(proxy.placeholder) for proxy in trace.proxies]
        self._supplies = [(it.placeholder and output_of(it.placeholder.handle), it.supply) for it in trace.supplies]
        self._commits = tuple(Write(self._placeholders[number].ref, fetch) for number, fetch in self._writes.items())
        # A tensor has to survive a failed check. So either the checks run first on their own, or the writes copy it.
        self._bounds, last_check = split_checks(trace)
        checks = [] if last_check is None else [self._fetch(last_check)]
        written = sum(trace.proxies[number].storage.spec.nbytes for number in self._writes)
        outputs = [self._fetches[check] for check in checks]
        are_early = written > _COPIED_BYTES and _is_cheap(trace.graph, outputs, written)
        self._early_checks, self._late_checks = (outputs, []) if are_early else ([], checks)
        self._reuses_memory = trace.overwrites and not self._late_checks
        self._must_wait = bool(self._late_checks) or not (
            self._evaluator.dispatcher.asynchronous or self._reuses_memory
        )

    def rebind(self, rebindings: Sequence[Rebinding]) -> bool:
        """Adds the new scalars to the results. Returns whether later calls can swap each old one for their own.

        An old scalar that was not captured is only overwritten, as an intermediate result is that the function stores.
        """
        numbers = {capture.region: number for number, capture in enumerate(self.captures)}
        regions = [it.old.region if is_tensor(it.old) and it.old.settled_as_scalar() else None for it in rebindings]
        for region, rebinding in zip(regions, rebindings, strict=True):
            number = None if region is None else numbers.get(region)
            self._rebound.append((number, new := self._result(rebinding.new.resolved())))
            fetch = new.source - len(self._sources)
            if number is not None and fetch >= 0 and fetch not in (it.fetch for it in self._commits):
                self._commits += (Write(self._placeholders[number - len(self.captures)].ref, fetch),)
                self._succeeded.append((number - len(self.captures), fetch))
        return None not in regions and len(set(regions)) == len(regions)

    def bound_to(self, bindings: Sequence[Binding]) -> "TracedCall":
        """The call that reads and binds these places, which are in the order that `rebind` saw."""
        if not bindings:
            return self
        call = copy.copy(self)
        call.bindings, call.captures = bindings, self.captures.copy()
        for binding, (number, _) in zip(bindings, self._rebound, strict=True):
            if number is not None:
                call.captures[number] = binding.get()
        return call

    def written(self, leaves: Sequence[Any]) -> list[Storage]:
        inputs = self._inputs(leaves)
        return [inputs[number].resolved(settle=True).storage for number in self._writes if is_tensor(inputs[number])]

    def obstacle(self, leaves: Sequence[Any]) -> str | None:
        """Why the graph would be wrong for these arguments, which it takes as independent, row-major tensors."""
        if not self._writes and not self._row_major:
            return None
        inputs = self._inputs(leaves)
        if not all(_is_row_major(inputs[number]) for number in self._row_major):
            return "it both flattens and writes to an argument that is not row-major. Pass a copy"
        regions = [given.resolved(settle=True) if is_tensor(given) else None for given in inputs]
        counts = collections.Counter(region and region.storage for region in regions)
        for number in self._writes:
            if (region := regions[number]) is None:
                return "it writes to a NumPy argument, which lives on the client. Pass a tensor"
            if not region.is_writable:
                return "it writes to a read-only view"
            if counts[region.storage] > 1:
                return (
                    "it writes to a tensor that shares its base with another input. Pass the base, and slice it inside"
                )
        return None

    def run(self, arguments: Any, leaves: Sequence[Any]) -> Any:
        """Call it only if there is no `obstacle`. A call rebinds all of a storage that it writes to, and locks it."""
        inputs = self._inputs(leaves)
        for bound in self._bounds:
            bound.check(inputs)
        written = [inputs[number].region.storage for number in self._writes]
        locks = [storage.lock for storage in written]
        while (outcome := call_holding(locks, lambda: self._attempt(arguments, inputs, written))) is _AGAIN:
            pass
        run, result = outcome
        if not self._must_wait:
            run.finish()
        return result

    def _attempt(self, arguments: Any, inputs: list[Any], written: list[Storage]) -> Any:
        """Returns the run and the call's result, or `_AGAIN` if a signal handler wrote to the same tensors first."""
        versions = [storage.handle.key for storage in written]
        run, spare = self._prepare(inputs)
        handles: list[Handle] | None = None

        def commit(handles: list[Handle]) -> tuple[Run, Any]:
            storages = list(map(Storage.of, handles))
            for storage, is_scalar in zip(storages, self._are_scalars, strict=True):
                storage.is_scalar = is_scalar
            for number, fetch in self._succeeded:  # To the user it is the same scalar, which can be recovered.
                storages[fetch].sealed_key = inputs[number].root.sealed_key
            results = list(map(self._evaluator.tensor, storages))
            for number, fetch in self._writes.items():
                replace(inputs[number], results[fetch])
            sources = inputs + results
            for binding, (_, new) in zip(self.bindings, self._rebound, strict=False):
                binding.set(sources[new.source])
            return run, self._returned(arguments, sources)

        try:
            with self._evaluator.dispatcher.connection.issuer.lock, uninterrupted():
                if versions != [storage.handle.key for storage in written]:
                    return _AGAIN
                for storage, stand_in in spare:  # Releases the old value before the run, which can then reuse it.
                    storage.rebind(stand_in)
                if not self._must_wait:
                    return commit(run.send([stand_in.handle for _, stand_in in spare]))
                handles = run.send()
            run.finish()
            for check in self._late_checks:
                self._evaluator.dispatcher.wait(handles[check])
            with self._evaluator.dispatcher.connection.issuer.lock, uninterrupted():
                sent, handles = handles, None
                if versions != [storage.handle.key for storage in written]:
                    raise FailedPreconditionError(
                        "A signal handler wrote to a tensor while a tt.function was updating it."
                    )
                return commit(sent)
        except BaseException as error:
            if handles is not None and self._effects and not isinstance(error, Error):
                with uninterrupted():  # Ctrl-C came after the variables were updated, so the tensors must follow.
                    commit(handles)
            raise

    def _prepare(self, inputs: list[Any]) -> tuple[Run, list[tuple[Storage, Storage]]]:
        """Also returns, for each storage whose memory the run may reuse, a second handle for the run to consume."""
        evaluator, runner, feeds, spare = self._evaluator, runner_of(self._evaluator), list(inputs), []
        supplied: dict[Any, Any] = {placeholder: supply() for placeholder, supply in self._supplies}
        supplied.pop(None, None)
        if self._early_checks:
            fed = dict(zip(self._placeholders, inputs, strict=True)) | supplied
            for check in runner.prepare(self._graph, self._early_checks, fed, ()).send():
                evaluator.dispatcher.wait(check)
        for number in self._writes if self._reuses_memory else ():
            if isinstance(storage := inputs[number].region, Storage):
                feeds[number] = _alias_of(inputs[number])
                spare.append((storage, feeds[number].region))
        fed = dict(zip(self._placeholders, feeds, strict=True)) | supplied
        return runner.prepare(self._graph, self._fetches, fed, self._effects, self._commits), spare

    def _trace(self, trace: Trace, f: Callable[..., Any], args: Any, kwargs: Any) -> None:
        trace.arrays.clear()  # Those are fed.
        containers = trees.mutable_parts((args, kwargs))
        before = list(map(trees.contents, containers))
        result = f(*args, **kwargs)
        refills = {n: trees.contents(it) for n, it in enumerate(containers) if not trees.has_contents(it, before[n])}
        numbered = {id(container): _Container(number) for number, container in enumerate(containers)}
        returned: list[Any] = []
        self._structure = trees.flatten((result, refills), returned, numbered)
        self._needs_containers = bool(refills) or any(id(leaf) in numbered for leaf in returned)
        returned = [numbered.get(id(leaf), leaf) for leaf in returned]
        if _alias_without_layout(returned):
            raise Untraceable
        returned = [_region_of(leaf) if is_tensor(leaf) and not _is_real_resource(leaf) else leaf for leaf in returned]
        self._sources = {proxy.storage: number for number, proxy in enumerate(trace.proxies)}
        self._results = [self._described(it) if isinstance(it, Storage | View | PendingView) else it for it in returned]

    def _inputs(self, leaves: Sequence[Any]) -> list[Any]:
        return [leaf for leaf in leaves if is_fed(leaf)] + self.captures

    def _returned(self, arguments: Any, sources: list[Any]) -> Any:
        containers = trees.mutable_parts(arguments) if self._needs_containers else []
        leaves = (_rebuilt(leaf, sources) if type(leaf) in (_Result, _Picked) else leaf for leaf in self._results)
        if containers:
            leaves = (containers[leaf.number] if type(leaf) is _Container else leaf for leaf in leaves)
        result, refills = trees.unflatten(self._structure, leaves)
        for number, contents in refills.items():
            trees.refill(containers[number], contents)
        return result

    def _described(self, region: Storage | View | PendingView) -> _Result | _Picked:
        if not isinstance(region, PendingView):
            return self._result(region)
        if not isinstance(region.origin, tuple):
            return self._result(region.origin)
        parent, step = region.origin
        if isinstance(step, Pick):
            step = Pick(tuple(self._result(it.resolved()) if is_tensor(it) else it for it in step.items))
        return _Picked(self._described(parent), step)

    def _result(self, region: Storage | View) -> _Result:
        source = self._sources.get(region.storage)
        source = len(self._sources) + self._fetch(region.storage) if source is None else source
        return _Result(source, region.layout if isinstance(region, View) else None, region.is_writable)

    def _fetch(self, storage: Storage) -> int:
        if storage not in self._fetched:
            assert isinstance(storage.handle, Traced)
            assert isinstance(storage.handle.origin, Output)
            self._fetched[storage] = len(self._fetches)
            self._fetches.append(storage.handle.origin)
            self._are_scalars.append(storage.is_scalar)
        return self._fetched[storage]


def is_tensor(value: object) -> bool:
    return type(value) is Tensor


def _alias_without_layout(leaves: Sequence[Any]) -> bool:
    """Whether two tensors may alias through a shape that depends on data, which a graph's results cannot express."""
    tensors = {id(leaf): leaf for leaf in leaves if is_tensor(leaf) and not leaf.root.is_real}.values()
    counts = collections.Counter(tensor.root for tensor in tensors)
    pending = (it.region for it in tensors if type(it.region) is PendingView and not it.region.is_picked)
    return any(counts[region.root] > 1 for region in pending)


def _alias_of(tensor: Tensor) -> Tensor:
    """A second handle for its value. Unlike Identity, a commit is never cancelled, and keeps a last good value."""
    evaluator, device = tensor.evaluator, tensor.device
    if not device.link.recovers:
        alias: Tensor = run_op(evaluator, "Identity", tensor, device=device)
        return alias
    value = tensor.snapshot()
    return Tensor(Storage.of(evaluator.dispatcher.commit(value.handle, value.handle), value.tracked), evaluator)


def _is_real_resource(tensor: Tensor) -> bool:
    return tensor.dtype is dtypes.RESOURCE and tensor.root.is_real


def _home_of(leaves: Sequence[Any]) -> Device:
    """The device for ops whose only inputs are NumPy arguments."""
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    placer = (tensors[0].evaluator if tensors else evaluator_for(None)).placer
    largest = max(tensors, key=lambda tensor: tensor.size, default=None)
    return placer.requested(None) or (placer.first if largest is None else largest.device)


def _rebuilt_arguments(arguments: Any, structure: trees.Branch | None, proxies: Iterator[Any]) -> Any:
    rebuilt = trees.unflatten(structure, proxies)
    for old, new in zip(trees.subclassed_parts(arguments), trees.subclassed_parts(rebuilt), strict=False):
        if attributes := trees.attributes(old):
            vars(new).update(attributes)
    return rebuilt


def _proxy_for(leaf: Any, trace: Trace, home: Device) -> Any:
    if not is_fed(leaf):
        return leaf
    if isinstance(leaf, Tensor):
        proxy = trace.proxy(leaf.dtype, leaf.shape, leaf.device)
        return scalar_if(leaf.settled_as_scalar(), Tensor(proxy, leaf.evaluator))
    proxy = trace.proxy(dtypes.as_dtype(host_array(leaf).dtype), leaf.shape, home, is_placed=False)
    return scalar_if(isinstance(leaf, np.generic), Tensor(proxy, evaluator_for(home)))


def _is_cheap(graph: Graph, outputs: list[Output], budget: int) -> bool:
    """Whether the outputs can be computed an extra time, with no effect and in less than `budget` bytes."""
    needed = {output.ref.node for output in outputs}
    for number, node in reversed(list(enumerate(graph.definition.nodes))):
        if number in needed and node.type != "Placeholder":
            if node.bound.op.stateful or any(spec.shape is None for spec in node.outputs):
                return False
            budget -= sum(spec.nbytes for spec in node.outputs)
            needed.update(node.controls, (given.node for given in node.inputs if isinstance(given, Ref)))
    return budget > 0


def _is_row_major(given: Any) -> bool:
    if not isinstance(given, Tensor):
        return bool(given.flags.c_contiguous)
    shape, strides, _ = given.resolved(settle=True).layout
    return all(size == 1 or a == b for size, a, b in zip(shape, strides, row_major(shape).strides, strict=True))


def _region_of(tensor: Tensor) -> Storage | View | PendingView:
    region = tensor.region
    if type(region) is PendingView and region.is_picked and not region.root.is_real:
        return region
    return adopted(tensor.resolved())


def _rebuilt(result: _Result | _Picked, sources: list[Any]) -> Any:
    if isinstance(result, _Picked):
        parent, step = _rebuilt(result.parent, sources), result.step
        parent = parent if isinstance(parent, Tensor) else evaluator_for(None).put(parent)
        if not isinstance(step, Pick):
            return parent.rearranged(step)
        return parent[tuple(_rebuilt(item, sources) if type(item) is _Result else item for item in step.items)]
    source = sources[result.source]
    if result.layout is None:
        return source
    source = source if isinstance(source, Tensor) else evaluator_for(None).put(source)
    region = source.resolved(settle=True)
    layout = result.layout.within(region.layout) if isinstance(region, View) else result.layout
    if layout is None:
        region, layout = source.copy().region, result.layout
    return Tensor(View(region.storage, *layout, region.is_writable and result.is_writable), source.evaluator)
