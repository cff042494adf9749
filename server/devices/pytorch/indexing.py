"""Reading and writing by subscripts. Checking indices that were computed on the device means waiting for them."""

from typing import Any, NamedTuple

import numpy as np
import torch

from teletensor.common import dtypes
from teletensor.common.ops.registry import Namespace
from teletensor.server.devices.numpy import selection
from teletensor.server.devices.pytorch.arrays import Mirrored, TorchArray

_ALL = slice(None)


def extremes(xp: Namespace, indices: TorchArray) -> tuple[int, int]:
    if isinstance(indices, Mirrored):
        return selection.extremes(indices.to_host())
    # A uint64 is stored as an int64. Flipping its top bit makes signed order match unsigned order.
    shift = 2**63 if indices.dtype == dtypes.UINT64 else 0
    tensor = as_positions(indices)
    low, high = TorchArray(xp, torch.stack((tensor ^ -shift if shift else tensor).aminmax())).to_host().tolist()
    return low + shift, high + shift


def all_in_range(xp: Namespace, indices: TorchArray, size: int) -> bool:
    return _are_within(xp, indices, 0, size)


def nonzero(xp: Namespace, x: TorchArray) -> tuple[TorchArray, ...]:
    return tuple(TorchArray(xp, positions) for positions in x.tensor.nonzero(as_tuple=True))


def take_slices(xp: Namespace, x: TorchArray, indices: TorchArray, axis: int) -> TorchArray:
    """The caller has checked the indices."""
    taken = x.tensor[(_ALL,) * axis + (as_positions(indices).reshape(-1),)]
    return x.like(taken.reshape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :]))


def take(xp: Namespace, x: TorchArray, indices: TorchArray, axis: int = 0) -> TorchArray:
    return subscript(xp, x, (_ALL,) * axis + (indices,))


def take_along_axis(xp: Namespace, x: TorchArray, indices: TorchArray, axis: int) -> TorchArray:
    """The kernel must pass indices in range. Clamping them guards against a bug without waiting for the device."""
    return x.like(x.tensor.gather(axis, as_positions(indices).clamp(0, x.shape[axis] - 1)))


def subscript(xp: Namespace, x: TorchArray, key: Any) -> TorchArray:
    part, backward, rest = _resolve(xp, x, key)
    return x.like((part.flip(backward) if backward else part)[rest])


def assign(xp: Namespace, x: TorchArray, key: Any, value: Any) -> None:
    """Of repeated indices, any may win."""
    value = value if isinstance(value, TorchArray) else xp.operand(np.asarray(value, x.dtype))
    source = xp.astype(value, x.dtype, copy=False).tensor
    if not value.ndim and (mask := _broadcast_mask(x, key)) is not None:
        x.tensor.copy_(torch.where(mask, source, x.tensor))  # Finding the mask's positions would wait for the device.
        return
    if key is ... and value.ndim <= x.ndim:
        x.tensor.copy_(source)
        return
    part, backward, rest = _resolve(xp, x, key)
    target = part.flip(backward) if backward else part
    target[rest] = source
    if backward:
        part.copy_(target.flip(backward))


def as_positions(indices: TorchArray) -> torch.Tensor:
    """Converts indices to int64. Torch refuses narrow indices, and reads uint8 as a mask."""
    return indices.xp.astype(indices, dtypes.INT64, copy=False).tensor


class _Resolved(NamedTuple):
    """A subscript in torch's terms: flip the `backward` axes of the view `part`, and index the result by `rest`."""

    part: torch.Tensor
    backward: list[int]
    rest: tuple[Any, ...]


def _resolve(xp: Namespace, x: TorchArray, key: Any) -> _Resolved:
    items = key if isinstance(key, tuple) else (key,)
    part, backward, axis = x.tensor, [], 0
    rest: list[Any] = []
    for item in items:
        if item is ...:
            axis += x.ndim - sum(map(_axes_taken, items))
        if isinstance(item, slice):
            chosen = range(x.shape[axis])[item]
            if len(chosen) < 2:  # Such a slice can have any step, and a start out of range.
                rest.append(slice(chosen[0], chosen[0] + 1) if chosen else slice(0))
            elif chosen.step > 0:
                rest.append(slice(chosen.start, chosen.stop, chosen.step))
            else:
                part = part[(_ALL,) * axis + (slice(chosen[-1], chosen[0] + 1, -chosen.step),)]
                backward.append(axis)
                rest.append(_ALL)
        elif isinstance(item, TorchArray):
            rest += _checked(xp, item, x.shape[axis : axis + _axes_taken(item)])
        else:
            rest.append(item)
        axis += _axes_taken(item)
    return _Resolved(part, backward, tuple(rest))


def _axes_taken(item: Any) -> int:
    if isinstance(item, TorchArray) and item.dtype == dtypes.BOOL:
        return item.ndim
    return int(item is not None and item is not ...)


def _checked(xp: Namespace, index: TorchArray, sizes: tuple[int, ...]) -> list[Any]:
    if index.dtype != dtypes.BOOL:
        if not _are_within(xp, index, -sizes[0], sizes[0]):
            raise IndexError(f"an index is out of bounds for an axis of size {sizes[0]}")
        return [as_positions(index) if index.ndim else int(index)]
    if index.size and index.shape != sizes:
        raise IndexError(f"a mask of shape {index.shape} does not match axes of sizes {sizes}")
    return list(index.tensor.nonzero(as_tuple=True)) if index.ndim else [bool(index)]


def _are_within(xp: Namespace, indices: TorchArray, start: int, stop: int) -> bool:
    return not indices.size or all(start <= extreme < stop for extreme in extremes(xp, indices))


def _broadcast_mask(x: TorchArray, key: Any) -> torch.Tensor | None:
    """If the subscript is colons followed by one mask, returns that mask in a shape that broadcasts to `x`."""
    *colons, mask = key if isinstance(key, tuple) and key else (key,)
    if not (isinstance(mask, TorchArray) and mask.dtype == dtypes.BOOL):
        return None
    after = x.shape[len(colons) :]
    if after[: mask.ndim] != mask.shape or not all(isinstance(item, slice) and item == _ALL for item in colons):
        return None
    return mask.tensor.reshape(mask.shape + (1,) * (len(after) - mask.ndim))
