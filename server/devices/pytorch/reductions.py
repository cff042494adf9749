"""Reductions and scans. An empty list of axes means all axes to torch, but none to NumPy."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from teletensor.common import dtypes
from teletensor.common.ops.registry import Namespace
from teletensor.server.devices.pytorch.arrays import TorchArray
from teletensor.server.devices.pytorch.creation import astype
from teletensor.server.devices.pytorch.storage_types import STORED_AS, require_kind

Axes: TypeAlias = int | tuple[int, ...] | None
_Function: TypeAlias = Callable[..., torch.Tensor]


def _reduce(function: _Function, x: TorchArray, axis: Axes, keepdims: bool) -> TorchArray:
    axes = tuple(range(x.ndim)) if axis is None else axis if isinstance(axis, tuple) else (axis,)
    return x.like(function(x.tensor, axes, keepdims) if axes else x.tensor)


def _for_totals(xp: Namespace, x: TorchArray, dtype: Any) -> TorchArray:
    """Casts to the accumulator's dtype. As in NumPy, that is 64 bits wide for integers by default."""
    if dtype is None:
        dtype = {"b": dtypes.INT64, "i": dtypes.INT64, "u": dtypes.UINT64}.get(x.dtype.kind, x.dtype)
    return astype(xp, x, dtype, copy=False)


def sum(xp: Namespace, x: TorchArray, axis: Axes = None, dtype: Any = None, keepdims: bool = False) -> TorchArray:
    x = _for_totals(xp, x, dtype)
    return _reduce(functools.partial(torch.sum, dtype=STORED_AS[x.dtype]), x, axis, keepdims)


def prod(xp: Namespace, x: TorchArray, axis: Axes = None, dtype: Any = None, keepdims: bool = False) -> TorchArray:
    return _reduce(_prod, _for_totals(xp, x, dtype), axis, keepdims)


def _prod(tensor: torch.Tensor, axes: tuple[int, ...], keepdims: bool) -> torch.Tensor:
    for axis in sorted((axis % tensor.ndim for axis in axes), reverse=True):
        tensor = tensor.prod(axis, keepdims, dtype=tensor.dtype)
    return tensor


def _extreme(function: _Function, xp: Namespace, x: TorchArray, axis: Axes = None, keepdims: bool = False) -> Any:
    require_kind(x.dtype, "biuf")
    return _reduce(function, x, axis, keepdims)


def _truth(function: _Function, xp: Namespace, x: TorchArray, axis: Axes = None, keepdims: bool = False) -> Any:
    return _reduce(function, xp.astype(x, dtypes.BOOL, copy=False), axis, keepdims)


def _search(function: _Function, xp: Namespace, x: TorchArray, axis: int | None = None, keepdims: bool = False) -> Any:
    require_kind(x.dtype, "biuf")
    found = function(x.tensor.view(torch.uint8) if x.dtype == dtypes.BOOL else x.tensor, axis, keepdims)
    return TorchArray(xp, found)


def count_nonzero(xp: Namespace, x: TorchArray, axis: Axes = None, keepdims: bool = False) -> TorchArray:
    return sum(xp, xp.astype(x, dtypes.BOOL, copy=False), axis, keepdims=keepdims)


def _scan(
    function: _Function, first: int, xp: Namespace, x: TorchArray, axis: int, dtype: Any, include_initial: bool = False
) -> TorchArray:
    x = _for_totals(xp, x, dtype)
    totals = function(x.tensor, axis, dtype=x.tensor.dtype)
    if include_initial:
        shape = list(x.shape)
        shape[axis] = 1
        totals = torch.cat([totals.new_full(shape, first), totals], axis)
    return x.like(totals)


max, min = functools.partial(_extreme, torch.amax), functools.partial(_extreme, torch.amin)
all, any = functools.partial(_truth, torch.all), functools.partial(_truth, torch.any)
argmax, argmin = functools.partial(_search, torch.argmax), functools.partial(_search, torch.argmin)
cumulative_sum, cumulative_prod = functools.partial(_scan, torch.cumsum, 0), functools.partial(_scan, torch.cumprod, 1)
