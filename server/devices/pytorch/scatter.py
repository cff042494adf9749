"""Writes through indices that may repeat. `server/devices/numpy/scatter.py` defines their meaning."""

import torch

from teletensor.common.ops.registry import Namespace
from teletensor.server.devices.pytorch.arrays import TorchArray
from teletensor.server.devices.pytorch.indexing import as_positions
from teletensor.server.devices.pytorch.storage_types import require_kind

_REDUCTIONS = {"multiply": "prod", "minimum": "amin", "maximum": "amax"}
_CROWDED = 256  # Updates for each row.


def scatter_into(
    xp: Namespace, target: TorchArray, index: tuple[TorchArray, ...], updates: TorchArray, combine: str
) -> None:
    """The caller has checked the indices. Only the last step writes, so running out of memory changes nothing."""
    if combine == "divide":
        raise NotImplementedError
    grids = torch.broadcast_tensors(*map(as_positions, index))
    row = target.shape[len(index) :]
    values = updates.tensor.expand((*grids[0].shape, *row)).reshape(grids[0].numel(), *row)
    if not values.numel():
        return
    positions = tuple(grid.reshape(-1) for grid in grids)
    if combine in ("add", "subtract"):
        values = values if combine == "add" else -values
        if len(positions) == 1 and _suits_atomics(target, len(values)):
            target.tensor.index_add_(0, positions[0] % target.shape[0], values)
        else:
            target.tensor.index_put_(positions, values, accumulate=True)
        return
    # A GPU writes in no particular order, so all updates of one position must write the same value.
    last = _last_duplicates(positions, target.shape)
    if combine != "update":
        require_kind(target.dtype, "iuf")
        slots = last.view(-1, *[1] * len(row)).expand(values.shape)
        values = target.tensor[positions].scatter_reduce_(0, slots, values, _REDUCTIONS[combine])
    target.tensor[positions] = values[last]


def weighted_counts(xp: Namespace, x: TorchArray, weights: TorchArray, length: int) -> TorchArray:
    bins: TorchArray = xp.zeros(length, dtype=weights.dtype)
    scatter_into(xp, bins, (x,), weights if weights.ndim else xp.ones((), dtype=weights.dtype), "add")
    return bins if weights.ndim else xp.multiply(bins, weights, out=bins)


def _suits_atomics(target: TorchArray, count: int) -> bool:
    """On CUDA, `index_put_` sorts the indices and adds the updates of a row one by one, which is slow for many.

    `index_add_` adds them all at once, in any order. So floats take it only then, and otherwise stay reproducible.
    """
    return target.dtype.itemsize >= 4 and (target.dtype.kind in "iu" or count >= _CROWDED * target.shape[0])


def _last_duplicates(positions: tuple[torch.Tensor, ...], shape: tuple[int, ...]) -> torch.Tensor:
    """For each point, the index of the last point that has the same position."""
    flat = positions[0] % shape[0]
    for coordinates, size in zip(positions[1:], shape[1:], strict=False):
        flat = flat * size + coordinates % size
    ordered, order = flat.sort(stable=True)
    return order[torch.searchsorted(ordered, flat, right=True) - 1]
