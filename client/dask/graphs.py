"""What becomes of a graph of tensors in place of Dask's optimization, and what can be read from its tasks."""

import functools
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np
from dask._task_spec import Alias, DataNode, GraphNode, Task, TaskRef, convert_legacy_graph
from dask.array import chunk, optimization, slicing
from dask.core import flatten, toposort
from dask.highlevelgraph import HighLevelGraph, Layer
from dask.utils import ensure_dict, typename
from tlz.functoolz import Compose

from teletensor.client.dask.metas import TensorMeta
from teletensor.client.dask.sources import Source
from teletensor.client.dask.workers import position_of
from teletensor.client.ndarray.tensor import Tensor

Key: TypeAlias = Hashable

_META_TYPE = typename(TensorMeta)
_TENSOR_TYPES = (_META_TYPE, typename(Tensor))
_INDEXERS = (operator.getitem, chunk.getitem, chunk.slice_with_int_dask_array, slicing.getitem_variadic)
_PLAIN_TYPES = frozenset({Alias, TaskRef, bool, float, int, slice, str, type(None)})
_PURE_PACKAGES = frozenset({"_operator", "builtins", "dask", "numpy", "teletensor", "xarray"})


def has_tensors(graph: Any) -> bool:
    layers = graph.layers.values() if isinstance(graph, HighLevelGraph) else ()
    return any(_chunk_type(layer) in _TENSOR_TYPES for layer in layers)


def optimize(graph: Any, keys: Any, **options: Any) -> Any:
    """Gives a position to each chunk that Dask's own functions create. Other graphs get Dask's optimization.

    Nothing is fused: workers fuse elementwise ops themselves, and a fused task would hide where its inputs lie.
    """
    if not has_tensors(graph):
        return optimization.optimize(graph, keys, **options)
    tasks: dict[Key, GraphNode] = convert_legacy_graph(ensure_dict(graph.cull(set(flatten([keys])))))
    for name in _first_layers(graph):
        numblocks = tuple(map(len, graph.layers[name].collection_annotations["chunks"]))
        for index in np.ndindex(numblocks):
            task = tasks.get(key := (name, *index))
            if isinstance(task, Task) and not isinstance(task.func, Source):
                tasks[key] = _as_source(key, task, position_of(index, numblocks))
    for made, position in positions_of(key for key, task in tasks.items() if _is_made_like_a_meta(task)).items():
        tasks[made] = _as_source(made, tasks[made], position)
    return tasks


def _first_layers(graph: HighLevelGraph) -> Iterator[str]:
    """The layers of tensors that are made from nothing, or only from NumPy's chunks."""
    with_tensors: set[str] = set()
    for name in toposort(graph.dependencies, dependencies=graph.dependencies):
        if not with_tensors.isdisjoint(graph.dependencies[name]):
            with_tensors.add(name)
        elif (kind := _chunk_type(graph.layers[name])) in _TENSOR_TYPES:
            with_tensors.add(name)
            if kind == _META_TYPE:
                yield name


def _chunk_type(layer: Layer) -> str | None:
    return (layer.collection_annotations or {}).get("chunk_type")


def positions_of(keys: Iterable[Key]) -> dict[Key, float]:
    """Where each chunk's middle lies among those of the same array that are given."""
    arrays = defaultdict(list)
    for key in keys:
        if isinstance(key, tuple) and index_of(key):
            arrays[key[0]].append(key)
    return {key: (at + 0.5) / len(chunks) for chunks in arrays.values() for at, key in enumerate(sorted(chunks))}


def index_of(key: Key) -> tuple[int, ...]:
    """A chunk's key is the name of its array and its index. Other keys have no index."""
    return key[1:] if isinstance(key, tuple) and all(isinstance(at, int) for at in key[1:]) else ()


def _is_made_like_a_meta(node: GraphNode) -> bool:
    """As the zeros of `da.diag` are, amid chunks that are computed from others."""
    if not isinstance(node, Task) or node.dependencies:
        return False
    return any(isinstance(it.value if isinstance(it, DataNode) else it, TensorMeta) for it in node.args)


def _as_source(key: Key, task: Task, position: float) -> Task:
    needed = list(task.dependencies)
    source = Source(lambda *values: task(dict(zip(needed, values, strict=True))), position, None, is_repeatable(task))
    return Task(key, source, *map(TaskRef, needed))


def source_of(node: GraphNode) -> Source | None:
    return node.func if isinstance(node, Task) and isinstance(node.func, Source) else None


def indexed_key(node: GraphNode) -> Key | None:
    """The chunk that a task takes elements from, if that is all it does."""
    if (
        isinstance(node, Task)
        and any(node.func is it for it in _INDEXERS)
        and isinstance(node.args[0], TaskRef | Alias)
    ):
        key: Key = node.args[0].key
        return key
    return None


def held_tensors(node: Any) -> Iterator[Tensor]:
    """Those that are part of a node, as a persisted chunk is."""
    if isinstance(node, Tensor):
        yield node
    elif isinstance(node, DataNode):
        yield from tensors_in(node.value)
    elif isinstance(node, Task):
        for argument in (*node.args, *node.kwargs.values()):
            yield from held_tensors(argument)


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def is_repeatable(item: Any) -> bool:
    """Whether a task is known to give the same value twice. A user's function may well draw random numbers."""
    if type(item) in _PLAIN_TYPES:
        return True
    if isinstance(item, Task):
        return all(map(is_repeatable, (item.func, item.args, item.kwargs)))
    if isinstance(item, Source):
        return item.is_repeatable
    if isinstance(item, functools.partial):
        return all(map(is_repeatable, (item.func, item.args, item.keywords)))
    if isinstance(item, Compose):
        return all(map(is_repeatable, (item.first, item.funcs)))
    if isinstance(item, list | tuple | dict):
        return all(map(is_repeatable, item.values() if isinstance(item, dict) else item))
    if isinstance(item, GraphNode):
        return not isinstance(item, DataNode) or is_repeatable(item.value)
    if not callable(item) or isinstance(item, type):
        return True
    if isinstance(item, np.ufunc):
        return not item.__name__.endswith("(vectorized)")  # As `np.frompyfunc` names its own.
    module = getattr(item, "__module__", None) or ""
    is_plain = not getattr(item, "__closure__", None) and hasattr(item, "__qualname__")  # Or it may wrap the user's.
    draws = "random" in module and not module.startswith("dask.")  # Dask's draws bring their own seeds.
    return is_plain and module.partition(".")[0] in _PURE_PACKAGES and not draws
