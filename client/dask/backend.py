"""Everything by which Dask learns of tensors: its back-end entry point, its dispatch tables and its defaults."""

import math
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.array import dispatch
from dask.array.backends import ArrayBackendEntrypoint, array_creation_dispatch
from dask.array.percentile import _percentile
from dask.context import globalmethod
from dask.delayed import Delayed
from dask.tokenize import normalize_token

from teletensor.client.dask import graphs, random, scheduler
from teletensor.client.dask.metas import TensorMeta
from teletensor.client.dask.sources import chunks_for, from_array, upload
from teletensor.client.dask.workers import chosen_devices
from teletensor.client.ndarray.tensor import Tensor
from teletensor.client.support import callsite
from teletensor.common import dtypes

_NAME = "teletensor"
_SMALL_COUNTS = 1024  # Up to so many counts of a mean stay on the client, where they cost no ops.


def _creator(name: str) -> Any:
    def create(*args: Any, chunks: Any = "auto", meta: Any = None, **kwargs: Any) -> da.Array:
        shape, *ignored = (kwargs.pop("shape"), *args) if "shape" in kwargs else args  # `full` names the shape.
        if ignored:
            message = f"dask.array.{name} ignores a dtype that is given by position, on any back end. Pass dtype=."
            callsite.warn(RuntimeWarning(message))
        dtype = dtypes.as_dtype(kwargs.get("dtype") or np.float64)
        shape = tuple(np.atleast_1d(shape).tolist()) if not isinstance(shape, tuple) else shape
        chunks, meta = chunks_for(chunks, shape, dtype, chosen_devices()), TensorMeta.of(len(shape), dtype)
        array: da.Array = getattr(array_creation_dispatch.dispatch("numpy"), name)(
            shape, chunks=chunks, meta=meta, **kwargs
        )
        return array

    create.__name__ = name
    return staticmethod(create)


class Backend(ArrayBackendEntrypoint):  # type: ignore[misc]
    """What `dask.config.set({"array.backend": "teletensor"})` selects."""

    RandomState = random.RandomState
    default_bit_generator = random.PCG64
    ones, zeros, empty, full = map(_creator, ("ones", "zeros", "empty", "full"))

    @staticmethod
    def arange(*args: Any, like: Any = None, **kwargs: Any) -> da.Array:
        return array_creation_dispatch.dispatch("numpy").arange(*args, like=TensorMeta.of(1, None), **kwargs)

    @classmethod
    def to_backend_dispatch(cls) -> Callable[[Any], Tensor]:
        return upload

    @staticmethod
    def to_backend(data: da.Array) -> da.Array:
        return data if isinstance(data._meta, TensorMeta) else from_array(data)


class _DefaultScheduler:
    """Ours for a graph with tensors, and Dask's for any other.

    It equals Dask's, since Dask computes collections together only if their defaults are equal.
    """

    def __init__(self, theirs: Callable[..., Any]) -> None:
        self._theirs = theirs

    def __call__(self, graph: Any, keys: Any, **options: Any) -> Any:
        tasks = scheduler.tasks_of(graph)
        is_ours = any(graphs.source_of(task) or list(graphs.held_tensors(task)) for task in tasks.values())
        return scheduler.run(tasks, keys) if is_ours else self._theirs(tasks, keys, **options)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._theirs

    def __hash__(self) -> int:
        return hash(self._theirs)


def _concatenate(arrays: Sequence[Any], axis: int = 0) -> Any:
    """Dask joins along every axis, even where there is one chunk. A whole tensor's `copy` moves no data."""
    return arrays[0].copy() if len(arrays) == 1 else np.concatenate(arrays, axis=axis)


def _count(x: Tensor, axis: Any = None, keepdims: bool = False, dtype: Any = np.float64) -> Any:
    axes = range(x.ndim) if axis is None else np.atleast_1d(axis).tolist()
    shape = tuple(1 if at in axes else size for at, size in enumerate(x.shape) if keepdims or at not in axes)
    count = math.prod(x.shape[at] for at in axes)
    return np.full(shape, count, dtype, like=None if math.prod(shape) <= _SMALL_COUNTS else x)


def _percentiles(x: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, int]:
    """Dask merges the few numbers of each chunk with NumPy."""
    values, count = _percentile(x, *args, **kwargs)
    return None if values is None else values.numpy(), count


def register() -> None:
    for kind in (Tensor, TensorMeta):
        da.register_chunk_type(kind)
    dispatch.concatenate_lookup.register(Tensor, _concatenate)
    dispatch.numel_lookup.register(Tensor, _count)
    dispatch.percentile_lookup.register(Tensor, _percentiles)
    dispatch.to_numpy_dispatch.register(Tensor, lambda tensor, **_: tensor.numpy())
    dispatch.to_numpy_dispatch.register(TensorMeta, lambda meta, **_: meta.array)
    normalize_token.register(Tensor, lambda _: uuid.uuid4().hex)  # Hashing its value would download it.
    array_creation_dispatch.register_backend(_NAME, Backend())
    # Dask makes every result a plain `Array`, so a subclass could not carry these. Its settings still overrule them.
    da.Array.__dask_optimize__ = globalmethod(graphs.optimize, key="array_optimize", falsey=dask.base.dont_optimize)
    da.Array.__dask_scheduler__ = Delayed.__dask_scheduler__ = _DefaultScheduler(da.Array.__dask_scheduler__)


register()  # Dask loads this module by its entry point, even if the program never imports `teletensor.dask`.
