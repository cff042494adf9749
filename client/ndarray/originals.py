"""Uploads that NumPy would not have copied, as by `asarray`. A write to either side warns, since the other misses it.

A write to the tensor warns at once, if the program still has the array. NumPy does not report a write to the array, so
that is found by a checksum, when the tensor is dropped or the program ends. A freed array cannot be checked, so the
newest arrays are kept alive, up to `_KEPT_BYTES` in all.
"""

import contextlib
import threading
import weakref
import zlib
from collections import OrderedDict
from typing import Any

import numpy as np

from teletensor.client.support import callsite
from teletensor.client.tensor.eager import Remote
from teletensor.common.dtypes import HostArray

_KEPT_BYTES = 32 << 20
_EXACT_BYTES = 64 << 10
_COLUMNS = 1021  # A prime, so that rows which trade places hardly ever stay in their columns.
_REMEDY = "Use np.array() if a copy is meant."


def watch(tensor: object, array: HostArray, given: object) -> None:
    """`tensor` is the upload of `array`, which is NumPy's conversion of `given` and may share its memory."""
    owner = array
    while isinstance(base := _exporter(owner.base), np.ndarray) and base.flags.forc:
        owner = base
    if isinstance(tensor, Remote) and owner.flags.writeable and array.size:
        storage = tensor.root
        original = _Original(array, owner, _exporter(given))
        _KEPT.add(original, owner)
        storage.before_first_write(original.on_write_to_tensor)
        weakref.finalize(storage, original.release)


class _Original:
    """Refers to the owner of the memory, since a view such as `data[:10]` is usually gone after the call."""

    def __init__(self, array: HostArray, owner: HostArray, given: object) -> None:
        self._owner = weakref.ref(owner)
        self._view = None if array is owner else (array.shape, array.dtype, _offset(array, owner), array.strides)
        self._lender: weakref.ref[Any] | None = None  # Another library's array, of which `owner` is only a view.
        if owner.base is not None:
            with contextlib.suppress(TypeError):
                self._lender = weakref.ref(given)
        # A `bytearray` has no weak references, and a write to a memory map outlives the map.
        self._lasts = owner.base is not None and isinstance(given, bytearray | np.memmap)
        self._checksum: int | None = _checksum(array)
        self._source = callsite.caller()

    def on_write_to_tensor(self) -> None:
        self.release()
        if self._lasts or self._owner() is not None or (self._lender and self._lender() is not None):
            message = (
                f"This line writes to a tensor that {callsite.describe(self._source)} made from an array on the "
                "client. NumPy would change that array too, but the tensor is a copy. Assign the result to the array, "
                f"or make the array with teletensor.numpy. {_REMEDY}"
            )
            callsite.warn(RuntimeWarning(message))

    def release(self) -> None:
        try:
            self.check()
        finally:
            self._checksum = None
            _KEPT.discard(self)

    def check(self) -> None:
        if self._checksum is None or (array := self._owner()) is None:
            return
        if self._view:
            shape, dtype, offset, strides = self._view
            array = np.ndarray(shape, dtype, array.ravel("K").view(np.uint8), offset, strides)
        if _checksum(array) != self._checksum:
            self._checksum = None
            message = (
                f"An array was written to after {callsite.describe(self._source)} made a tensor from it. In NumPy the "
                f"two would share memory, but the tensor is a copy and kept the old values. {_REMEDY}"
            )
            callsite.warn(RuntimeWarning(message))


class _Kept:
    """The owners of the newest originals. Finalizers call `discard`, so its lock is reentrant."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._owners: OrderedDict[_Original, HostArray] = OrderedDict()
        self._bytes = 0

    def add(self, original: _Original, owner: HostArray) -> None:
        if owner.nbytes > _KEPT_BYTES:
            return
        evicted = []
        with self._lock:
            self._owners[original] = owner
            self._bytes += owner.nbytes
            while self._bytes > _KEPT_BYTES and self._owners:
                evicted.append(self._owners.popitem(last=False))
                self._bytes -= evicted[-1][1].nbytes
        for oldest, _ in evicted:
            oldest.check()

    def discard(self, original: _Original) -> None:
        with self._lock:
            if (owner := self._owners.pop(original, None)) is not None:
                self._bytes -= owner.nbytes


_KEPT = _Kept()


def _exporter(value: object) -> object:
    return value.obj if isinstance(value, memoryview) else value


def _offset(array: HostArray, owner: HostArray) -> int:
    return int(array.ctypes.data - owner.ctypes.data)


def _checksum(array: HostArray) -> int:
    """A CRC of a large array would take half as long as its upload. Sums take a third of that.

    They miss pairs of changed signs, so a sample goes into the CRC as well.
    """
    content = np.ascontiguousarray(array.ravel("K")).view(np.uint8)
    if content.size <= _EXACT_BYTES:
        return zlib.crc32(content.data)
    end = content.size - content.size % (8 * _COLUMNS)
    words = content[:end].view(np.uint64)
    summary = (words.reshape(-1, _COLUMNS).sum(axis=0), words[:: words.size // _COLUMNS | 1], content[end:])
    return zlib.crc32(b"".join(part.tobytes() for part in summary))
