"""Gradients that gathers and scatters share, whether they work on tensors or on variables.

`points` are coordinates along the last axis, as GatherNd takes them.
"""

import math
from typing import Any

import numpy as np

from teletensor.common import dtypes
from teletensor.common.layout import row_major
from teletensor.common.ops.gradients import AddInto
from teletensor.common.ops.registry import Array, Namespace
from teletensor.common.specs import Shape


def into_view(xp: Namespace, g: Array, offset: Array, indices: list[Array], **where: Any) -> AddInto:
    """Adds `g` to the elements that a view, and any indices into it, have picked."""
    return AddInto(lambda total: xp.overwrite("ArrayWrite", total, offset, g, indices, accumulate=True, **where))


def array_gather(xp: Namespace, g: Array, x_shape: Shape, indices: list[Array], axis: int) -> AddInto:
    return into_view(xp, g, np.int64(0), indices, shape=x_shape, strides=row_major(x_shape).strides, axis=axis)


def gather(xp: Namespace, g: Array, shape: Shape, indices: Array, axis: int, batch_dims: int = 0) -> AddInto:
    axis %= len(shape)
    batch, picks = indices.shape[:batch_dims], indices.shape[batch_dims:]
    if not batch:
        return array_gather(xp, g, shape, [indices], axis)
    rank = axis + len(picks)
    grid = [xp.arange(size).reshape(size, *[1] * (rank - at - 1)) for at, size in enumerate(shape[:axis])]
    return array_gather(xp, g, shape, [*grid, indices.reshape(batch + (1,) * (axis - len(batch)) + picks)], 0)


def gather_nd(xp: Namespace, g: Array, shape: Shape, points: Array, policy: str = "") -> Array:
    if not points.shape[-1]:
        return g
    return xp.op("ScatterNd", _wide(points)[None], g[None], shape, bad_indices_policy=policy)


def added(xp: Namespace, g: Array, points: Array, policy: str = "") -> Array:
    """The gradient with respect to the updates of a scatter that adds."""
    return xp.op("GatherNd", g, _wide(points), bad_indices_policy=policy)


def written(xp: Namespace, g: Array, points: Array, policy: str = "") -> Array:
    """The gradient with respect to the updates of a scatter that replaces. Where points repeat, only one update
    survives, and scattering serial numbers shows which."""
    outer, depth = points.shape[:-1], points.shape[-1]
    serials, stayed = xp.arange(math.prod(outer)).reshape(outer), xp.zeros(g.shape[:depth], dtype=dtypes.INT64)
    stayed = xp.op("TensorScatterUpdate", stayed, points, serials, bad_indices_policy=policy)
    is_last = added(xp, stayed, points, policy) == serials
    return xp.where(is_last.reshape(outer + (1,) * (g.ndim - depth)), added(xp, g, points, policy), 0)


def unwritten(xp: Namespace, g: Array, points: Array, policy: str = "") -> Array:
    """The gradient with respect to the target of a scatter that replaces."""
    zeros = xp.zeros(points.shape[:-1] + g.shape[points.shape[-1] :], dtype=g.dtype)
    return xp.op("TensorScatterUpdate", g, points, zeros, bad_indices_policy=policy)


def _wide(points: Array) -> Array:
    return points.astype(dtypes.INT64, copy=False)
