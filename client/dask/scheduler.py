"""Runs a Dask graph on the calling thread. Its tasks issue ops without waiting, and the workers run those side by side.

- A task runs on the device that has most of its input.
- Devices take turns, each in Dask's order, which finishes with one chunk before it starts the next. A worker runs its
  ops and releases in the order of their issue, so it needs little more memory than the values that are held here.
- A value that waits long for a task, as `x` does in `x - x.mean()`, is dropped if memory is short, and made again.
- Tasks that involve no tensor run only when a task that does needs them.
"""

import functools
import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from dask._task_spec import Alias, DataNode, GraphNode, convert_legacy_graph
from dask.core import flatten
from dask.local import nested_get
from dask.order import order
from dask.utils import ensure_dict

from teletensor.client.dask import graphs, reductions
from teletensor.client.dask.graphs import Key, held_tensors, indexed_key, is_repeatable, source_of, tensors_in
from teletensor.client.dask.holdings import FAN_OUT, Holdings
from teletensor.client.dask.metas import running_on
from teletensor.client.dask.sources import upload
from teletensor.client.dask.substitutes import substituted
from teletensor.client.dask.workers import chosen_devices, device_at, is_lost, living
from teletensor.client.dispatch.handles import Device
from teletensor.client.ndarray.tensor import Tensor
from teletensor.client.tensor.interpreter import refuse_in_trace
from teletensor.client.tensor.open_sessions import evaluator_for
from teletensor.client.tensor.storage import View
from teletensor.client.transport.link import Link
from teletensor.common import dtypes
from teletensor.common.errors import Error, UnavailableError

_MAX_REPEATED_TASKS = 32  # To make one value again.
_MAX_LOSSES = 3  # After these, the work itself may be what kills workers that keep being restarted.
_NEAR_TIE = 2 / 3


def get(graph: Any, keys: Any, **_: Any) -> Any:
    """A scheduler for Dask, which arrays of tensors use by default. It returns once the workers have the results."""
    return run(tasks_of(graph), keys)


def tasks_of(graph: Any) -> dict[Key, GraphNode]:
    tasks: dict[Key, GraphNode] = convert_legacy_graph(
        ensure_dict(graph if isinstance(graph, Mapping) else graph.__dask_graph__())
    )
    return tasks


def run(tasks: dict[Key, GraphNode], keys: Any) -> Any:
    """Starts over on the workers that are left, if one is lost on the way."""
    refuse_in_trace("compute a Dask array", "Compute it outside, and use the tensor inside")
    losses = 0
    while True:
        attempt = _Run(tasks, list(flatten([keys])))
        try:
            return nested_get(keys, attempt.results())
        except Error as error:
            attempt.holdings.clear()
            if others := attempt.other_failures():
                error.add_note(f"Also failed: {others}")
            if not (isinstance(error, UnavailableError) and attempt.has_lost_a_worker()) or losses == _MAX_LOSSES:
                raise
            losses += 1
        finally:
            attempt.holdings.clear()  # A traceback would keep the workers' memory.


class _Run:
    def __init__(self, tasks: Mapping[Key, GraphNode], wanted: Sequence[Key]) -> None:
        self.holdings = Holdings()
        self._wanted = set(wanted)
        self._tasks, self._dependents = _needed(tasks, wanted)
        self._tasks = {key: substituted(task) for key, task in self._tasks.items()}
        self._tasks |= reductions.rewritten(self._tasks, self._dependents, self._wanted)
        self._rank: dict[Key, int] = order(self._tasks)
        self._uses = {key: len(dependents) for key, dependents in self._dependents.items()}
        self._homes = self._find_homes()
        self._streams = {device.link: device.link.stream for device in self._devices}
        self._waiting: dict[Key, int] = {}  # For each task with tensors, how many such tasks it still waits for.
        self._costs: dict[Key, float] = {}  # For each task that has run, how many would run to repeat it.
        self._ready: defaultdict[Device, list[tuple[int, Key]]] = defaultdict(list)

    def results(self) -> dict[Key, Any]:
        for key in sorted(self._tasks, key=self._rank.__getitem__):
            inputs = sum(it in self._waiting for it in self._tasks[key].dependencies)
            if inputs or key in self._homes:
                self._waiting[key] = inputs
                if not inputs:
                    self._enqueue(key)
        while queues := [(device, queue) for device, queue in self._ready.items() if queue]:
            earliest = min(queue[0] for _, queue in queues)
            for device, queue in queues:
                # A device that is full runs nothing ahead of Dask's order.
                self.holdings.make_room(device)
                if queue[0] <= earliest or not self.holdings.is_full(device):
                    self._take_turn(heapq.heappop(queue)[1])
        results = {key: self._value(key) for key in self._wanted}
        _await(list(tensors_in(results)))
        return results

    def other_failures(self) -> Error | None:
        """Chunks tend to fail alike, and the failures that were not raised would come up again at the next `sync`."""
        self._devices[0].session.stats()  # It waits for each worker, and so also learns of a loss that a peer saw.
        return evaluator_for(self._devices[0]).dispatcher.connection.failures.take_unreported()

    def has_lost_a_worker(self) -> bool:
        return any(stream.failure is not None for stream in self._streams.values())

    def _find_homes(self) -> dict[Key, Device]:
        """The device of each task that brings tensors into the graph. Also sets the living devices that it uses."""
        homes, sources = {}, {}
        for key, task in self._tasks.items():
            if source := source_of(task):
                sources[key] = source
            for tensor in held_tensors(task):
                _check_kept(key, tensor)
                homes[key] = tensor.device
        groups = dict.fromkeys(source.devices for source in sources.values() if source.devices)
        named = dict.fromkeys(
            [*(it for group in groups for it in group), *(homes[it] for it in sorted(homes, key=graphs.index_of))]
        )
        # One tensor beside a large new array is no reason to put all of that on its device.
        is_spread = len(homes) > 1 or bool(groups)
        usable = list(named) if is_spread else next(iter(named)).session.devices if named else chosen_devices()
        self._devices = living(usable)

        @functools.cache
        def left_of(devices: tuple[Device, ...] | None) -> Sequence[Device]:
            if not (left := [it for it in devices or usable if it in self._devices]):
                (devices or usable)[0].link.stream.check()
            return left

        return homes | {key: device_at(source.position, left_of(source.devices)) for key, source in sources.items()}

    def _enqueue(self, key: Key) -> None:
        heapq.heappush(self._ready[self._home_of(key)], (self._rank[key], key))

    def _take_turn(self, key: Key) -> None:
        self._value(key)
        for dependent in self._dependents[key]:
            self._waiting[dependent] -= 1
            if not self._waiting[dependent]:
                self._enqueue(dependent)

    def _home_of(self, key: Key) -> Device:
        """If devices have about equal shares, as in a rechunk, the chunk's position decides. So results stay spread."""
        if key not in self._homes:
            sizes: Counter[Device] = Counter()
            for needed in self._tasks[key].dependencies:
                sizes.update(self.holdings.sizes.get(needed, ()))
            most = max(sizes.values(), default=0)
            near = [it for it in self._devices if it in sizes and sizes[it] >= most * _NEAR_TIE] or self._devices
            own = near[0] if len(near) == 1 else device_at(self._positions.get(key, 0), self._devices)
            self._homes[key] = own if own in near else max(near, key=sizes.__getitem__)
        return self._homes[key]

    @functools.cached_property
    def _positions(self) -> dict[Key, float]:
        return graphs.positions_of(self._tasks)

    def _value(self, key: Key) -> Any:
        """Also runs what the task needs and is not held: tasks without tensors, and those whose values were dropped."""
        values, stack = self.holdings.values, [key]
        while stack:
            if (top := stack[-1]) in values:
                stack.pop()
            elif missing := [it for it in self._tasks[top].dependencies if it not in values]:
                stack += missing
            else:
                self._execute(stack.pop())
                for needed in self._tasks[top].dependencies:
                    if not self._uses[needed] and needed not in self._wanted:
                        self.holdings.drop(needed)
        return values[key]

    def _execute(self, key: Key) -> None:
        task, values = self._tasks[key], self.holdings.values
        if isinstance(task, DataNode | Alias) or key not in self._waiting:
            value = task(values)
        else:
            device = self._home_of(key)
            inputs = {needed: self._near(needed, device) for needed in task.dependencies}
            with running_on(device):
                if (host := indexed_key(task)) and _is_array(inputs[host]):  # Or NumPy would download the index.
                    inputs[host] = upload(inputs[host])
                value = task(inputs)
            value = _compacted(value)
        if is_first := key not in self._costs:
            for needed in task.dependencies:
                self._uses[needed] -= 1
            cost = 1 + sum(map(self._costs.__getitem__, task.dependencies))
            self._costs[key] = cost if cost <= _MAX_REPEATED_TASKS and is_repeatable(task) else math.inf
        is_temporary = key not in self._wanted and not isinstance(task, DataNode)
        # A value like a mean stays, so that the many chunks which are computed from it can be made again.
        is_summary = is_first and len(self._dependents[key]) > FAN_OUT and self._costs[key] > 1
        self.holdings.add(key, value, is_temporary, self._costs[key] < math.inf)
        if not is_temporary or (is_summary and self.holdings.pin(key)):
            self._costs[key] = 0

    def _near(self, key: Key, device: Device) -> Any:
        value = self.holdings.values[key]
        is_shared = len(self._dependents[key]) > FAN_OUT and len(self._devices) > FAN_OUT + 1
        return self.holdings.relayed(key, device) if is_shared and isinstance(value, Tensor) else value


def _needed(tasks: Mapping[Key, GraphNode], wanted: Sequence[Key]) -> tuple[dict[Key, GraphNode], dict[Key, list[Key]]]:
    """The tasks that lead to the wanted keys, and the dependents of each."""
    dependents: dict[Key, list[Key]] = {key: [] for key in wanted}
    stack = list(dependents)
    while stack:
        for needed in tasks[key := stack.pop()].dependencies:
            if needed not in dependents:
                dependents[needed] = []
                stack.append(needed)
            dependents[needed].append(key)
    return {key: tasks[key] for key in dependents}, dependents


def _check_kept(key: Key, tensor: Tensor) -> None:
    tensor.evaluator.dispatcher.connection.check()
    if is_lost(tensor):
        raise UnavailableError(
            f"The chunk {key} was persisted on {tensor.device}, and was lost with its worker at "
            f"{tensor.device.link.address}. Compute or persist again the array that it came from."
        )


def _is_array(value: Any) -> bool:
    return type(value) is np.ndarray and value.dtype in dtypes.ALL


def _compacted(value: Any) -> Any:
    """A small view, such as a halo, would keep its whole chunk in memory."""
    is_view = isinstance(value, Tensor) and type(value.region) is View
    return value.copy() if is_view and 2 * value.size <= value.root.size else value


def _await(tensors: Sequence[Tensor]) -> None:
    by_link: defaultdict[Link, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        by_link[tensor.device.link].append(tensor)
    for group in by_link.values():
        group[0].evaluator.dispatcher.wait(*(tensor.resolved().storage.read().handle for tensor in group))
