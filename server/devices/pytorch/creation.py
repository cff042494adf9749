"""Making arrays on the device, and changing their dtype."""

from typing import Any

import numpy as np
import torch

from teletensor.common import dtypes
from teletensor.common.dtypes import HostArray
from teletensor.common.ops.registry import Namespace
from teletensor.server.devices.pytorch.arrays import MAX_MIRRORED_BYTES, Mirrored, TorchArray
from teletensor.server.devices.pytorch.storage_types import KIND, STORED_AS, WIDE_UNSIGNED


def asarray(xp: Namespace, x: Any, dtype: Any = None, *, copy: bool = False, order: str = "K") -> TorchArray:
    """Uploads a host value, or copies an array from another device."""
    if isinstance(x, Mirrored) and x.xp is not xp:
        x = x.to_host()
    if not isinstance(x, TorchArray):
        array = np.asarray(x, dtype)
        if array.nbytes <= MAX_MIRRORED_BYTES and not copy:
            return Mirrored(xp, array)
        return TorchArray(xp, xp.transfers.upload(array), array.dtype)
    if x.xp is not xp:
        x = TorchArray(xp, x.tensor.to(xp.device), x.dtype)
    if copy or (order == "C" and not x.tensor.is_contiguous()):
        x = x.like(x.tensor.clone(memory_format=torch.contiguous_format))
    converted: TorchArray = x if dtype is None else xp.astype(x, dtype, copy=False)
    return converted


def upload_part(xp: Namespace, x: TorchArray, place: tuple[slice, ...], array: HostArray) -> None:
    """`x[place] = array`, for ascending slices and equal dtypes. A contiguous part needs no second copy."""
    part = x.tensor[place]
    if part.is_contiguous():
        xp.transfers.upload(array, part)
    else:
        part.copy_(xp.transfers.upload(array))


def ascontiguousarray(xp: Namespace, x: TorchArray) -> TorchArray:
    return asarray(xp, x, order="C")


def astype(xp: Namespace, x: TorchArray, dtype: Any, copy: bool = True) -> TorchArray:
    dtype = np.dtype(dtype)
    if dtype == x.dtype:
        return x.like(x.tensor.clone()) if copy else x
    kinds = KIND[x.dtype], KIND[dtype]
    if dtypes.UINT64 in (x.dtype, dtype) and ("f" in kinds or "c" in kinds):
        raise NotImplementedError
    tensor = x.tensor
    if x.dtype in WIDE_UNSIGNED and x.dtype != dtypes.UINT64:
        tensor = tensor.to(torch.int64) & (256**x.dtype.itemsize - 1)
    if kinds == ("f", "w"):
        tensor = tensor.to(torch.int64)
    return TorchArray(xp, tensor.to(STORED_AS[dtype], copy=copy), dtype)


def empty(xp: Namespace, shape: Any, dtype: Any = float) -> TorchArray:
    dtype = np.dtype(dtype)
    return TorchArray(xp, torch.empty(shape, dtype=STORED_AS[dtype], device=xp.device), dtype)


def zeros(xp: Namespace, shape: Any, dtype: Any = float) -> TorchArray:
    array = empty(xp, shape, dtype)
    array.tensor.zero_()
    return array


def ones(xp: Namespace, shape: Any, dtype: Any = float) -> TorchArray:
    array = empty(xp, shape, dtype)
    array.tensor.fill_(1)
    return array


def full(xp: Namespace, shape: Any, fill_value: Any, dtype: Any) -> TorchArray:
    array = empty(xp, shape, dtype)
    array[...] = fill_value
    return array


def zeros_like(xp: Namespace, x: TorchArray) -> TorchArray:
    return zeros(xp, x.shape, x.dtype)


def ones_like(xp: Namespace, x: TorchArray) -> TorchArray:
    return ones(xp, x.shape, x.dtype)


def arange(xp: Namespace, *bounds: int, dtype: Any = dtypes.INT64) -> TorchArray:
    steps = range(*bounds)
    tensor = torch.arange(steps.start, steps.stop if steps else steps.start, steps.step, device=xp.device)
    return astype(xp, TorchArray(xp, tensor), dtype, copy=False)


def eye(xp: Namespace, rows: int, columns: int | None = None, *, dtype: Any) -> TorchArray:
    array = zeros(xp, (rows, rows if columns is None else columns), dtype)
    array.tensor.diagonal().fill_(1)
    return array


def tri(xp: Namespace, rows: int, columns: int, k: int, *, dtype: Any) -> TorchArray:
    array = ones(xp, (rows, columns), dtype)
    array.tensor.tril_(k)
    return array
