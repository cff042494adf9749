"""One trace of a function, and how a call of it feeds the graph, takes its results and passes on its writes."""

import collections
import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from teletensor.client.dispatch.handles import Device, Handle
from teletensor.client.graphs.graph import Graph, Output, Ref
from teletensor.client.graphs.graph_runner import Run
from teletensor.client.support import trees
from teletensor.client.support.interrupts import uninterrupted
from teletensor.client.tensor.assignment import replace
from teletensor.client.tensor.interpreter import tracing
from teletensor.client.tensor.open_sessions import session_for
from teletensor.client.tensor.tensor import Tensor
from teletensor.client.tensor.values import host_array
from teletensor.client.tensor.views import View
from teletensor.client.transforms.tracing import Trace, Traced
from teletensor.common import dtypes
from teletensor.common.layout import Layout, row_major

_COPIED_BYTES = 256 << 10  # Copying that much takes less time than another run.


class _Result(NamedTuple):
    """A tensor that the function returns: one of the inputs and fetches, counted in that order, or a view of it."""

    source: int
    layout: Layout | None
    is_writable: bool


class _Part(NamedTuple):
    """One of the lists and dicts among the arguments, where the function returns or stores it."""

    number: int


def is_fed(leaf: Any) -> bool:
    """Whether an argument goes into the graph by value."""
    if isinstance(leaf, Tensor):
        return leaf.dtype is not dtypes.RESOURCE
    return isinstance(leaf, np.ndarray | np.number | np.bool_ | dtypes.BFLOAT16.type)


class Replay:
    """Its *inputs* are the arguments that are fed, and then the captured tensors."""

    def __init__(
        self, trace: Trace, f: Callable[..., Any], structure: trees.Branch | None, leaves: Sequence[Any]
    ) -> None:
        home = _home_of(leaves)
        returned: list[Any] = []
        self._fetches: list[Any] = []
        self._fetched: dict[int, int] = {}
        with tracing(trace):
            args, kwargs = trees.unflatten(structure, (_proxy_for(leaf, trace, home) for leaf in leaves))
            trace.arrays.clear()  # Those are fed.
            parts = trees.mutable_parts((args, kwargs))
            before = list(map(trees.contents, parts))
            result = f(*args, **kwargs)
            refills = {
                n: trees.contents(part) for n, part in enumerate(parts) if not trees.has_contents(part, before[n])
            }
            numbered = {id(part): _Part(number) for number, part in enumerate(parts)}
            self._structure = trees.flatten((result, refills), returned, numbered)
            self._needs_parts = bool(refills) or any(id(leaf) in numbered for leaf in returned)
            returned = [numbered.get(id(leaf), leaf) for leaf in returned]
            returned = [trace.adopt(leaf) if isinstance(leaf, Tensor) else leaf for leaf in returned]
            self._sources = {id(proxy.tensor): number for number, proxy in enumerate(trace.proxies)}
            self._results = [self._result(leaf) if isinstance(leaf, Tensor) else leaf for leaf in returned]
        self._writes = {
            number: self._fetch(proxy.tensor)
            for number, proxy in enumerate(trace.proxies)
            if proxy.tensor._value is not proxy.placeholder
        }
        # The trace took its arguments as row-major. For others a reshape may copy where it did not, or the reverse.
        self._row_major = {
            number
            for source, result, value in trace.reshapes
            if (number := self._sources.get(id(source))) is not None
            if number in self._writes or result._value is not value
        }
        self._checks = list(map(self._fetch, trace.checks))
        self._session = trace.session or home.session
        self._graph, self._effects, self._captures = trace.graph, trace.effects, trace.captures
        self._placeholders = [proxy.placeholder.origin for proxy in trace.proxies]
        # A base has to survive a failed check. So either the checks run first on their own, or the writes copy it.
        written = sum(trace.proxies[number].placeholder.spec.nbytes for number in self._writes)
        checks = [self._fetches[check] for check in self._checks]
        self._early_checks = checks if written > _COPIED_BYTES and _is_cheap(trace.graph, checks, written) else []
        self._can_reuse_memory = trace.overwrites and bool(self._early_checks or not checks)

    def fits(self, leaves: Sequence[Any]) -> bool:
        """The graph takes its inputs as independent, which is wrong if it writes to one that another overlaps."""
        if not self._writes and not self._row_major:
            return True
        inputs = self._inputs(leaves)
        if not all(_is_row_major(inputs[number]) for number in self._row_major):
            return False
        roots = [id(given._root) if isinstance(given, Tensor) else None for given in inputs]
        counts = collections.Counter(roots)
        # NumPy arrays are written to on the client, as they are in a plain call.
        return not any(
            roots[number] is None or counts[roots[number]] > 1 or _is_read_only(inputs[number])
            for number in self._writes
        )

    def run(self, arguments: Any, leaves: Sequence[Any]) -> Any:
        inputs = self._inputs(leaves)
        # A call rebinds all of a base that it writes to, so threads take turns at each, in one order.
        with contextlib.ExitStack() as stack:
            for base in sorted([inputs[number]._root for number in self._writes], key=id):
                stack.enter_context(base._turns())
            handles = self._issue(inputs)
        return self._returned(arguments, inputs + list(map(Tensor, handles)))

    def _issue(self, inputs: list[Any]) -> list[Handle]:
        session, feeds = self._session, list(inputs)
        if self._early_checks:
            fed = dict(zip(self._placeholders, inputs, strict=True))
            for check in session.run(self._graph, self._early_checks, fed):
                session._dispatcher.wait(check._handle)
        bases = {number: inputs[number] for number in self._writes if inputs[number]._view is None}
        for number, base in bases.items():
            base._settle_readers()
            if self._can_reuse_memory:
                # A handle of the run's own, which it can consume. The base's is released before the run, if it is free.
                (feeds[number],) = session._apply_all("Identity", [base], {}, base._device)
        fed = dict(zip(self._placeholders, feeds, strict=True))
        run: Run = session._graphs.prepare(self._graph, self._fetches, fed, self._effects, session)
        if self._can_reuse_memory:
            with uninterrupted(), session._connection.issuer.lock:
                for base in bases.values():
                    base._drop_readers()
                    base._value = None
                handles = run.send([feeds[number]._handle for number in bases])
                for number, base in bases.items():
                    base._value = handles[self._writes[number]]
        else:
            handles = run.send()
        run.finish()
        for check in () if self._early_checks else self._checks:
            session._dispatcher.wait(handles[check])
        for number, fetch in self._writes.items():
            replace(inputs[number], Tensor(handles[fetch]))
        return handles

    def _inputs(self, leaves: Sequence[Any]) -> list[Any]:
        return [leaf for leaf in leaves if is_fed(leaf)] + self._captures

    def _returned(self, arguments: Any, sources: list[Any]) -> Any:
        parts = trees.mutable_parts(arguments) if self._needs_parts else []
        leaves = (_rebuilt(leaf, sources[leaf.source]) if type(leaf) is _Result else leaf for leaf in self._results)
        if parts:
            leaves = (parts[leaf.number] if type(leaf) is _Part else leaf for leaf in leaves)
        result, refills = trees.unflatten(self._structure, leaves)
        for number, contents in refills.items():
            trees.refill(parts[number], contents)
        return result

    def _result(self, tensor: Tensor) -> Any:
        if not isinstance(tensor._root._handle, Traced):
            return tensor  # A resource.
        base, layout, is_writable = tensor._view if type(tensor._view) is View else (tensor, None, True)
        source = self._sources.get(id(base))
        return _Result(len(self._sources) + self._fetch(base) if source is None else source, layout, is_writable)

    def _fetch(self, base: Tensor) -> int:
        if id(base) not in self._fetched:
            handle = base._handle
            assert isinstance(handle, Traced)
            assert isinstance(handle.origin, Output)
            self._fetched[id(base)] = len(self._fetches)
            self._fetches.append(handle.origin)
        return self._fetched[id(base)]


def _home_of(leaves: Sequence[Any]) -> Device:
    """Where ops go that have only NumPy arguments to follow."""
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    placer = (tensors[0]._evaluator if tensors else session_for(None))._dispatcher.placer
    largest = max(tensors, key=lambda tensor: tensor.size, default=None)
    device: Device = placer.requested(None) or (placer.first if largest is None else largest.device)
    return device


def _proxy_for(leaf: Any, trace: Trace, home: Device) -> Any:
    if not is_fed(leaf):
        return leaf
    if isinstance(leaf, Tensor):
        return trace.proxy(leaf.dtype, leaf.shape, leaf.device)
    return trace.proxy(dtypes.as_dtype(host_array(leaf).dtype), leaf.shape, home, is_placed=False)


def _is_cheap(graph: Graph, outputs: list[Output], budget: int) -> bool:
    """Whether the outputs can be computed an extra time, with no effect and in less than `budget` bytes."""
    needed = {output._ref.node for output in outputs}
    for number, node in reversed(list(enumerate(graph._nodes))):
        if number in needed and node.type != "Placeholder":
            if node.bound.op.stateful or any(spec.shape is None for spec in node.outputs):
                return False
            budget -= sum(spec.nbytes for spec in node.outputs)
            needed.update(node.controls, (given.node for given in node.inputs if isinstance(given, Ref)))
    return budget > 0


def _is_row_major(given: Any) -> bool:
    if not isinstance(given, Tensor):
        return bool(given.flags.c_contiguous)
    shape, strides, _ = given._settled_layout()
    return all(size == 1 or a == b for size, a, b in zip(shape, strides, row_major(shape).strides, strict=True))


def _is_read_only(tensor: Tensor) -> bool:
    return type(tensor._view) is View and not tensor._view.is_writable


def _rebuilt(result: _Result, source: Any) -> Any:
    if not isinstance(source, Tensor):
        source = source if result.layout is None else session_for(None).put(source)
    if result.layout is None:
        return source
    layout = result.layout.within(source._settled_layout()) if source._view else result.layout
    if layout is None:
        source, layout = source.copy(), result.layout
    return source._viewing(source._view_at(layout, result.is_writable))
