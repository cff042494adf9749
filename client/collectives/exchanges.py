"""Who sends what to whom. A *row* is the tensors of one device that travel together.

Each element is reduced on one device, its owner, and the others get copies. So all have the same bits, whatever their
hardware. Pieces go straight to their owners. A ring would send as many bytes in as many copies, but it takes n - 1 hops
in place of one, and the order of its sums depends on where an element lies in its pack.
Only a sum on two devices has no owner.
"""

import itertools
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from teletensor.client.collectives.backends import Backend
from teletensor.client.collectives.packing import pack, unpack
from teletensor.client.collectives.reductions import Reduction
from teletensor.client.dispatch.handles import Device

Row: TypeAlias = Sequence[Any]


def all_reduce(backend: Backend, rows: Sequence[Row], devices: Sequence[Device], reduction: Reduction) -> list[Row]:
    vectors = [_vector_of(backend, row) for row in rows]
    if len(devices) == 2 and reduction.ufunc is np.add:
        wholes = _add_on_both(backend, vectors, devices, reduction)
    else:
        shares = reduce_scatter(backend, [[x] for x in vectors], _owners(devices, vectors[0]), 0, reduction)
        wholes = [whole for (whole,) in all_gather(backend, shares, devices, 0)]
    return [unpack(backend, whole, rows[0]) for whole in wholes]


def broadcast(backend: Backend, row: Row, devices: Sequence[Device]) -> list[Row]:
    """The source deals its tensors out in pieces, and the others pass theirs on. So none sends more than one whole."""
    source, copies = backend.device_of(row[0]), {}
    if others := [device for device in devices if device is not source]:
        vector = _vector_of(backend, row)
        owners = _owners(others, vector)
        shares = backend.move(list(zip(_pieces_of(backend, vector, len(owners), 0), owners, strict=True)))
        wholes = all_gather(backend, [[share] for share in shares], others, 0)
        copies = {device: unpack(backend, whole, row) for device, (whole,) in zip(others, wholes, strict=True)}
    with backend.on(source):
        return [copies.get(device) or list(map(backend.copy, row)) for device in devices]


def reduce_scatter(
    backend: Backend, rows: Sequence[Row], owners: Sequence[Device], axis: int, reduction: Reduction
) -> list[Row]:
    # For each sender, a row for each owner.
    cuts = [list(zip(*[_pieces_of(backend, x, len(owners), axis) for x in row], strict=True)) for row in rows]
    arrivals = _deliver(backend, [[pack(backend, cut[at]) for cut in cuts] for at in range(len(owners))], owners)
    results: list[Row] = []
    for owner, parts, pieces in zip(owners, arrivals, cuts[0], strict=True):
        with backend.on(owner):
            results.append(unpack(backend, reduction.of(backend, parts), pieces))
    return results


def all_gather(backend: Backend, rows: Sequence[Row], devices: Sequence[Device], axis: int) -> list[Row]:
    arrivals = _deliver(backend, [[pack(backend, row) for row in rows]] * len(devices), devices)
    results: list[Row] = []
    for device, packs in zip(devices, arrivals, strict=True):
        pieces = [unpack(backend, packed, row) for packed, row in zip(packs, rows, strict=True)]
        with backend.on(device):
            results.append([backend.join(column, axis % column[0].ndim) for column in zip(*pieces, strict=True)])
    return results


def _add_on_both(backend: Backend, vectors: Row, devices: Sequence[Device], reduction: Reduction) -> list[Any]:
    """Two devices swap their parts whole, which sends as many bytes in one hop, and leaves nothing to join.

    They need no owner, since all hardware rounds a single addition alike.
    """
    totals = []
    for device, parts in zip(devices, _deliver(backend, [vectors] * 2, devices), strict=True):
        with backend.on(device):
            totals.append(reduction.of(backend, parts))
    return totals


def _deliver(backend: Backend, wanted: Sequence[Row], devices: Sequence[Device]) -> list[Row]:
    """Takes each device the tensors that it wants."""
    moved = iter(backend.move([(x, device) for row, device in zip(wanted, devices, strict=True) for x in row]))
    return [list(itertools.islice(moved, len(row))) for row in wanted]


def _vector_of(backend: Backend, row: Row) -> Any:
    with backend.on(backend.device_of(row[0])):
        packed = pack(backend, row)
        return packed if packed.ndim == 1 else packed.reshape(-1)


def _owners(devices: Sequence[Device], vector: Any) -> Sequence[Device]:
    """Leaves out those whose pieces would be empty."""
    return devices[: max(vector.shape[0], 1)]


def _pieces_of(backend: Backend, x: Any, count: int, axis: int) -> Sequence[Any]:
    """As `np.array_split` cuts it."""
    size, longer = divmod(x.shape[axis], count)
    with backend.on(backend.device_of(x)):
        return backend.split(x, [size + (at < longer) for at in range(count)], axis % x.ndim)
