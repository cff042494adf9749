"""Dask's reductions, changed so that each worker combines its own partial results before any crosses.

Dask's tree joins neighbours four at a time, wherever they lie. Here a node of the tree whose inputs lie on several
devices leaves one result on each, and only the root brings those together.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from dask._task_spec import GraphNode, Task
from dask.array import reductions, routines
from dask.array.core import _concatenate2
from tlz.functoolz import Compose

from teletensor.client.dask.graphs import tensors_in
from teletensor.client.dask.metas import running_on
from teletensor.client.dispatch.handles import Device
from teletensor.client.ndarray.tensor import Tensor
from teletensor.common.errors import InvalidArgumentError


class Partials(tuple[Any, ...]):
    """Partial results that lie on different devices, in the order of their chunks."""

    __slots__ = ()


def _arg_chunk(extreme: Any, find: Any, x: Any, axes: Sequence[int], offsets: Any) -> Any:
    """Dask's own packs values and positions into a structured array, which a tensor cannot be."""
    if _has_nothing_along(axes, x):
        return x
    axis = None if len(axes) == x.ndim else axes[0]
    values, positions = extreme(x, axis=axis, keepdims=True), _find(find, x, axis)
    if axis is not None:
        return {"vals": values, "arg": positions + offsets}
    flat, stride = positions * 0, 1
    for size, start, total in reversed(list(zip(x.shape, *offsets, strict=True))):
        flat, positions, stride = flat + (positions % size + start) * stride, positions // size, stride * total
    return {"vals": values, "arg": flat}


def _arg_combine(find: Any, data: Any, axis: Sequence[int], keepdims: bool) -> Any:
    if not isinstance(data, dict):  # All of its chunks are empty.
        return data
    values, positions = data["vals"], data["arg"]
    shape = tuple(1 if at in axis else size for at, size in enumerate(values.shape) if keepdims or at not in axis)
    along = axis[0] if len(axis) == 1 else 0
    if len(axis) != 1:  # Of equal values the first wins, and chunks are not in the order of their elements.
        order = np.argsort(positions.ravel())
        values, positions = values.ravel()[order], positions.ravel()[order]
    best = _find(find, values, along)
    values, positions = (np.take_along_axis(it, best, along).reshape(shape) for it in (values, positions))
    return {"vals": values, "arg": positions}


def _arg_aggregate(find: Any, data: Any, axis: Sequence[int], keepdims: bool) -> Any:
    if not isinstance(data, dict):
        raise InvalidArgumentError("An empty array has no position of an extreme.")
    best = _arg_combine(find, data, axis, keepdims)
    if find in _NAN_FILLERS and np.isnan(best["vals"]).any():
        raise InvalidArgumentError("All-NaN slice encountered")
    return best["arg"][()]


def _find(find: Any, x: Any, axis: int | None) -> Any:
    """A chunk of only NaN is no error. Dask catches NumPy's, but a worker's would come too late for that."""
    if find in _NAN_FILLERS:
        find, filler = _NAN_FILLERS[find]
        x = np.where(np.isnan(x), filler, x) if x.dtype.kind not in "biu" else x
    return find(x, axis=axis, keepdims=True)


def _extreme(function: Any, x: Any, axis: Sequence[int], keepdims: bool) -> Any:
    """Dask's own gives an empty chunk a shape that cannot be joined with the results of the others."""
    if _has_nothing_along(axis, x):
        return x
    return (function if x.size else np.max)(x, axis=axis, keepdims=keepdims)


def _has_nothing_along(axes: Sequence[int], part: Any) -> bool:
    """Such a chunk has no extreme. It stands for its own result, which the tree leaves out."""
    return any(size == 0 and at in axes for at, size in enumerate(getattr(part, "shape", ())))


def _moment_combine(parts: Any, **options: Any) -> Any:
    """A part without elements has a mean of NaN, which must not spread. A NaN of the data is in its moments too."""
    return reductions.moment_combine(parts, **options | {"sum": np.nansum})


_NAN_FILLERS = {reductions._nanargmax: (np.argmax, -np.inf), reductions._nanargmin: (np.argmin, np.inf)}
_EXTREMES = (reductions.chunk_min, reductions.chunk_max, reductions._nanmin_skip, reductions._nanmax_skip)
_REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    reductions.arg_chunk: _arg_chunk,
    reductions.arg_combine: _arg_combine,
    reductions.arg_agg: _arg_aggregate,
    reductions.nanarg_agg: _arg_aggregate,
    reductions.moment_combine: _moment_combine,
    **{function: functools.partial(_extreme, function) for function in _EXTREMES},
}
_OWN_COMBINERS = (
    *(np.sum, np.prod, np.min, np.max, np.any, np.all, routines._chunk_sum, _arg_combine),
    *(reductions.mean_combine, _moment_combine, _extreme),
)
# For the function of a node, the one that joins partial results into another. Other reductions keep Dask's tree.
_COMBINERS: dict[Any, Callable[..., Any]] = {
    **{function: function for function in _OWN_COMBINERS},
    reductions.mean_agg: reductions.mean_combine,
    reductions.moment_agg: _moment_combine,
    _arg_aggregate: _arg_combine,
}


@dataclass(frozen=True)
class TreeNode:
    """The function of a node of the tree. It takes nested lists, one level for each reduced axis."""

    function: functools.partial[Any]
    concatenates: bool
    is_root: bool = True

    def __call__(self, nest: Any) -> Any:
        parts, axes = list(_flattened(nest)), self.function.keywords["axis"]
        parts = [part for part in parts if not _has_nothing_along(axes, part)] or parts[:1]
        if self.concatenates and len(axes) > 1:
            # The chunk function of `da.reduction` may leave any shape, and a flat list can only join equal ones.
            shapes = {tuple(part.shape[at] for at in axes) for part in parts if hasattr(part, "shape")}
            parts = [self._apply(self._combiner, [part]) for part in parts] if len(shapes) > 1 else parts
        runs = [(device, list(run)) for device, run in itertools.groupby(parts, _device_of)]
        if len(runs) > 1 and all(device for device, _ in runs):
            parts = [self._combined(run, device) for device, run in runs if device]
            if not self.is_root:
                return Partials(parts)
        return self._apply(self.function, parts)

    @property
    def _combiner(self) -> functools.partial[Any]:
        function = self.function
        return functools.partial(_COMBINERS[function.func], *function.args, **function.keywords | {"keepdims": True})

    def _combined(self, parts: list[Any], device: Device) -> Any:
        if len(parts) == 1:
            return parts[0]
        with running_on(device):
            return self._apply(self._combiner, parts)

    def _apply(self, function: functools.partial[Any], parts: list[Any]) -> Any:
        axes = sorted(function.keywords["axis"])
        for _ in axes[1:]:
            parts = [[part] for part in parts]
        return function(_concatenate2(parts, axes=axes) if self.concatenates else parts)


def rewritten(tasks: dict[Any, GraphNode], dependents: dict[Any, list[Any]], wanted: set[Any]) -> dict[Any, GraphNode]:
    """The tasks that take the place of some of these."""
    nodes = {key: node for key, task in tasks.items() if (node := _tree_node(task))}
    changed = {}
    for key, node in nodes.items():
        # The root of one reduction is never the direct input of another's tree: a step on each chunk lies between.
        is_inner = key not in wanted and all(dependent in nodes for dependent in dependents[key])
        changed[key] = Task(key, TreeNode(node.function, node.concatenates, not is_inner), *tasks[key].args)
    for key, task in tasks.items():
        if key not in nodes and isinstance(task, Task) and _is_replaced_step(task.func):
            changed[key] = Task(key, _replaced(functools.partial(task.func)), *task.args, **task.kwargs)
    return changed


def _is_replaced_step(function: Any) -> bool:
    """Whether it is one of the first steps of a reduction, on each chunk, that we have our own version of."""
    plain = getattr(function, "func", function)
    return any(plain is it for it in (reductions.arg_chunk, *_EXTREMES))


def _tree_node(task: GraphNode) -> TreeNode | None:
    if not isinstance(task, Task) or len(task.args) != 1 or not isinstance(task.args[0], Task):
        return None
    function = task.func
    if concatenates := isinstance(function, Compose):
        if getattr(function.first, "func", None) is not _concatenate2 or len(function.funcs) != 1:
            return None
        (function,) = function.funcs
    if not isinstance(function, functools.partial) or not {"axis", "keepdims"} <= function.keywords.keys():
        return None
    function = _replaced(function)
    is_known = any(function.func is known for known in _COMBINERS)
    return TreeNode(function, concatenates) if is_known and function.keywords["axis"] else None


def _replaced(function: functools.partial[Any]) -> functools.partial[Any]:
    ours = next((ours for theirs, ours in _REPLACEMENTS.items() if function.func is theirs), None)
    return functools.partial(ours, *function.args, **function.keywords) if ours else function


def _flattened(nest: Any) -> Iterator[Any]:
    if isinstance(nest, list | Partials):
        for item in nest:
            yield from _flattened(item)
    else:
        yield nest


def _device_of(part: Any) -> Device | None:
    first: Tensor | None = next(tensors_in(part), None)
    return None if first is None else first.device
