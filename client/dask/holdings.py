"""The values that a run holds for later tasks, and which of them it lets go when a worker's memory gets short."""

import math
from collections import Counter, defaultdict
from typing import Any

from teletensor.client.dask.graphs import Key, tensors_in
from teletensor.client.dask.workers import free_bytes
from teletensor.client.dispatch.handles import Device
from teletensor.client.ndarray.tensor import Tensor

FAN_OUT = 2  # To how many devices each one passes on a tensor that all need.
_UNKNOWN_BYTES = 1 << 20  # What counts for a shape that depends on data, since learning it would take a wait.
_SMALL_BYTES = 4 << 20  # To hold this little, nobody asks a worker for its free memory.
_SHARE_OF_FREE = 1 / 3  # The rest is for temporaries, copies and results.
_CHUNK_RATIO = 8  # A value that is this much smaller than the largest is not worth dropping.
_WORKING_SET = 2  # So many values stay in any case, or a chunk could go between one task and the next.


def _bytes_of(tensor: Tensor) -> int:
    shape = tensor.known_shape
    return _UNKNOWN_BYTES if shape is None else math.prod(shape) * tensor.dtype.itemsize


def _bytes_by_device(value: Any) -> Counter[Device]:
    sizes: Counter[Device] = Counter()
    for tensor in tensors_in(value):
        sizes[tensor.device] += _bytes_of(tensor)
    return sizes


class Holdings:
    """`sizes` has the bytes of each value by device. It outlasts the value, since placing a task needs it."""

    def __init__(self) -> None:
        self.values: dict[Key, Any] = {}
        self.sizes: dict[Key, Counter[Device]] = {}
        self._temporary: set[Key] = set()
        self._copies: dict[Key, dict[Device, Tensor]] = {}
        self._held: Counter[Device] = Counter()
        self._pinned: set[Key] = set()
        self._pinned_bytes: Counter[Device] = Counter()
        self._largest = 0
        self._budgets: dict[Device, float] = {}
        self._expendable: defaultdict[Device, dict[Key, None]] = defaultdict(dict)  # Oldest first.

    def add(self, key: Key, value: Any, is_temporary: bool, is_expendable: bool) -> None:
        self.values[key] = value
        self.sizes[key] = sizes = _bytes_by_device(value)
        self._largest = max(self._largest, sizes.total())
        if is_temporary:
            self._temporary.add(key)
            self._held.update(sizes)
            for device in sizes if is_expendable and not self._is_small(key) else ():
                self._expendable[device][key] = None

    def pin(self, key: Key) -> bool:
        """Keeps a value to the end of the run, if it is smaller than a chunk and there is room for it."""
        totals = {device: self._pinned_bytes[device] + size for device, size in self.sizes[key].items()}
        if not self._is_small(key) or any(self._exceeds_budget(device, 2 * total) for device, total in totals.items()):
            return False
        self._pinned.add(key)
        self._pinned_bytes.update(self.sizes[key])
        return True

    def drop(self, key: Key) -> None:
        if key in self._pinned:
            return
        self.values.pop(key, None)
        self._copies.pop(key, None)
        if key in self._temporary:
            self._temporary.remove(key)
            for device, size in self.sizes[key].items():
                self._held[device] -= size
                self._expendable[device].pop(key, None)

    def relayed(self, key: Key, device: Device) -> Tensor:
        """A tensor that many devices need spreads along a tree, so that no worker sends it to all the others."""
        copies = self._copies.setdefault(key, {self.values[key].device: self.values[key]})
        if device not in copies:
            copies[device] = list(copies.values())[(len(copies) - 1) // FAN_OUT].to_device(device)
        return copies[device]

    def is_full(self, device: Device) -> bool:
        return self._exceeds_budget(device, self._held[device])

    def make_room(self, device: Device) -> None:
        """Lets go of values that can be made again."""
        expendable = self._expendable[device]
        while len(expendable) > _WORKING_SET and self.is_full(device):
            self.drop(next(iter(expendable)))

    def clear(self) -> None:
        self.values.clear()
        self._copies.clear()

    def _is_small(self, key: Key) -> bool:
        return self.sizes[key].total() * _CHUNK_RATIO < self._largest

    def _exceeds_budget(self, device: Device, size: int) -> bool:
        if size <= _SMALL_BYTES:
            return False
        if device not in self._budgets:
            self._budgets[device] = free_bytes(device) * _SHARE_OF_FREE
        return size > self._budgets[device]
