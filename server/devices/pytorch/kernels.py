"""Replacements for registry kernels that would wait for the device, launch more work, or need negative strides."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from teletensor.common.dtypes import DType, HostArray
from teletensor.common.layout import Layout, row_major
from teletensor.common.ops.families import array_ordering, losses, reductions, views
from teletensor.common.ops.registry import Kernel, Namespace
from teletensor.common.specs import Shape
from teletensor.server.devices.pytorch.arrays import TorchArray
from teletensor.server.devices.pytorch.indexing import as_positions
from teletensor.server.devices.pytorch.manipulation import forwards


def _along_rows(function: Callable[..., torch.Tensor], xp: Namespace, logits: TorchArray) -> TorchArray:
    return logits.like(function(logits.tensor, -1))


def _mean(xp: Namespace, x: TorchArray, indices: HostArray, *, keep_dims: bool, T: DType) -> Any:
    if T.kind in "iu" or not indices.size:
        return reductions.reduce_mean(xp, x, indices, keep_dims=keep_dims, T=T)
    return x.like(x.tensor.mean(indices.ravel().tolist(), keep_dims))


def _sparse_cross_entropy(xp: Namespace, features: TorchArray, labels: TorchArray) -> Any:
    if not xp.all_in_range(labels, features.shape[1]):
        return losses.sparse_cross_entropy(xp, features, labels)  # That kernel names the bad label.
    logarithms, classes = features.tensor.log_softmax(1), as_positions(labels)[:, None]
    labelled = logarithms.gather(1, classes)
    return features.like(-labelled[:, 0]), features.like(logarithms.exp_().scatter_(1, classes, labelled.expm1()))


def _search(name: str, nan: float, xp: Namespace, x: TorchArray, dimension: HostArray, *, output_type: DType) -> Any:
    if x.dtype.kind == "f":
        x = x.like(x.tensor.nan_to_num(nan, math.inf, -math.inf))
    return xp.astype(getattr(xp, name)(x, axis=int(dimension)), output_type, copy=False)


def _sort(xp: Namespace, x: TorchArray, *, axis: int, descending: bool) -> Any:
    return array_ordering.in_order(xp, xp.sort, x, axis, descending, stable=True)


def _write(
    xp: Namespace,
    x: TorchArray,
    offset: TorchArray,
    value: TorchArray,
    indices: list[TorchArray],
    *,
    T: DType,
    shape: Shape,
    strides: Shape,
    axis: int,
    accumulate: bool,
) -> Any:
    """Torch has no negative strides, so a reversed view is a copy. This writes to the copy, and then copies it back."""
    write = functools.partial(views.array_write, value=value, indices=indices, T=T, axis=axis, accumulate=accumulate)
    if 0 in shape or min(strides, default=0) >= 0:
        return write(xp, x, offset, shape=shape, strides=strides)
    part = xp.ascontiguousarray(views.array_view(xp, x, offset, shape=shape, strides=strides, copy=False))
    write(xp, part, 0, shape=shape, strides=row_major(shape).strides)
    layout, backward = forwards(Layout(shape, strides, int(offset)))
    xp.strided(x, layout)[...] = xp.flip(part, backward)
    return x


OWN: dict[str, Kernel] = {
    "ArgMax": functools.partial(_search, "argmax", -math.inf),
    "ArgMin": functools.partial(_search, "argmin", math.inf),
    "ArraySort": _sort,
    "ArrayWrite": _write,
    "LogSoftmax": functools.partial(_along_rows, torch.log_softmax),
    "Mean": _mean,
    "Softmax": functools.partial(_along_rows, torch.softmax),
    "SparseSoftmaxCrossEntropyWithLogits": _sparse_cross_entropy,
}
