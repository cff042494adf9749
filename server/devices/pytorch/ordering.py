"""Sorting, searching and sets. All use integer keys, so the order of NaNs and zeros does not depend on the device."""

from typing import Any

import numpy as np
import torch

from teletensor.common.ops.registry import Namespace
from teletensor.server.devices.pytorch.arrays import TorchArray
from teletensor.server.devices.pytorch.storage_types import BITS_OF_WIDTH, KIND


def _keys(x: TorchArray) -> torch.Tensor:
    """Integers that sort as NumPy sorts the elements. 0.0 equals -0.0, and all NaNs are equal and come last."""
    tensor = x.tensor
    match KIND[x.dtype]:
        case "b":
            return tensor.to(torch.uint8)
        case "w":
            return tensor ^ torch.iinfo(tensor.dtype).min
        case "f":
            bits = tensor.view(BITS_OF_WIDTH[x.dtype.itemsize])
            highest = torch.iinfo(bits.dtype).max
            magnitudes = bits & highest
            return torch.where(bits < 0, -magnitudes, magnitudes).masked_fill_(tensor.isnan(), highest)
        case "c":
            raise NotImplementedError
    return tensor


def argsort(xp: Namespace, x: TorchArray, axis: int = -1, stable: bool = True) -> TorchArray:
    return TorchArray(xp, _keys(x).argsort(dim=axis, stable=True))


def sort(xp: Namespace, x: TorchArray, axis: int = -1, stable: bool = True) -> TorchArray:
    return x.like(x.tensor.gather(axis, argsort(xp, x, axis).tensor))


def top_k_indices(xp: Namespace, rows: TorchArray, k: int) -> TorchArray:
    """Torch's `topk` breaks ties in no particular way."""
    keys = _keys(rows)
    order = keys.argmax(1, keepdim=True) if k == 1 else keys.argsort(dim=1, descending=True, stable=True)
    return TorchArray(xp, order[:, :k].contiguous())


def searchsorted(xp: Namespace, ordered: TorchArray, values: TorchArray, side: str) -> TorchArray:
    return TorchArray(xp, torch.searchsorted(_keys(ordered).contiguous(), _keys(values).contiguous(), side=side))


def isin(xp: Namespace, x: TorchArray, members: TorchArray, invert: bool) -> Any:
    dtype = np.result_type(x.dtype, members.dtype)
    if dtype.kind == "f" and x.dtype.kind != "f" and members.dtype.kind != "f":  # No integer dtype holds both.
        raise NotImplementedError
    x, members = (xp.astype(each, dtype, copy=False) for each in (x, members))
    keys, pool = _keys(x).contiguous(), _keys(members).reshape(-1).sort().values
    found = (torch.searchsorted(pool, keys, right=True) > torch.searchsorted(pool, keys)) & ~x.tensor.isnan()
    return TorchArray(xp, ~found if invert else found)


def unique(
    xp: Namespace, x: TorchArray, return_index: bool, return_inverse: bool, return_counts: bool, equal_nan: bool
) -> Any:
    flat = x.like(x.tensor.reshape(-1))
    keys, order = _keys(flat).sort(stable=True)
    is_first = torch.ones_like(keys, dtype=torch.bool)
    is_first[1:] = keys[1:] != keys[:-1]
    if not equal_nan:
        is_first |= flat.tensor.isnan()[order]
    (starts,) = is_first.nonzero(as_tuple=True)
    details = [order[starts]] if return_index else []
    if return_inverse:
        details.append(torch.empty_like(order).scatter_(0, order, is_first.long().cumsum(0) - 1).view(x.shape))
    if return_counts:
        details.append(starts.diff(append=starts.new_full((1,), x.size)))
    values = x.like(flat.tensor[order[starts]])
    return [values, *(TorchArray(xp, detail) for detail in details)] if details else values


def unique_inverse(xp: Namespace, x: TorchArray) -> Any:
    return xp.unique(x, False, True, False, equal_nan=False)
