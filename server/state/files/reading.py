"""Reads tensors into their own memory. With mmap, a change to the file would alter them or crash the worker."""

import contextlib
import functools
import hashlib
import math
import os
import weakref
from typing import Any

import numpy as np

from teletensor.common.chunks import CHUNK_BYTES
from teletensor.common.dtypes import DType
from teletensor.common.errors import DataLossError, InvalidArgumentError
from teletensor.common.ops.registry import Array, Namespace
from teletensor.common.ops.state import Part
from teletensor.common.specs import Shape
from teletensor.server.devices.numpy import NUMPY
from teletensor.server.state.files import headers, hub, parts
from teletensor.server.state.files.archives import Archive
from teletensor.server.state.files.data_dir import DataDir
from teletensor.server.state.files.headers import Stored

_SAMPLED_TENSORS = 1024
_SAMPLE_BYTES = 1024


class Reader:
    """Keeps the file open, so a save that replaces the file does not affect a load in progress.

    An index of shards has no tensors. The client opens the shards that it needs, each on the workers that need it.
    """

    nbytes = 0

    def __init__(self, data_dir: DataDir, path: str, finds_model: bool = False) -> None:
        self._data_dir = data_dir
        self._archive: Archive | None = None
        self._stored: dict[str, Stored] = {}
        self._shards: dict[str, str] = {}
        self._metadata: dict[str, str] = {}
        with data_dir.explaining("load", path):
            self._path = hub.find_weights(data_dir, path) if finds_model else path
        with data_dir.explaining("load", self._path):
            self._file = data_dir.open_to_read(self._path)
            weakref.finalize(self, os.close, self._file)
            self._version = self._current_version()
            head, size = os.pread(self._file, headers.PEEK_BYTES, 0), self._version[0]
            self._format = headers.format_of(head, self._path)
            if self._format == "npy":
                self._stored = {"": headers.read_lone_npy(head, size)}
            elif self._format == "npz":
                self._archive = Archive(self._file)
                self._stored = self._archive.arrays
            elif self._format == "safetensors":
                self._stored, self._metadata = headers.read_safetensors(self._file, head, size)
            elif finds_model:
                self._shards, self._metadata = hub.read_index(self._file)
            else:
                raise InvalidArgumentError("it is JSON. To read an index of shards, upgrade the client")

    def contents(self) -> dict[str, Any]:
        tensors = {name: [str(stored.dtype), stored.shape] for name, stored in self._stored.items()}
        with self._data_dir.explaining("load", self._path):
            sample = self._archive.checksums() if self._archive else self._sample()
        return {"format": self._format, "tensors": tensors, "sample": hashlib.sha256(sample).hexdigest()}

    def details(self) -> dict[str, Any]:
        return {"path": self._path, "shards": self._shards, "metadata": self._metadata}

    def read(self, name: str, dtype: DType, shape: Shape, part: Part | None = None, xp: Namespace = NUMPY) -> Array:
        with self._data_dir.explaining("load", self._path):
            stored = self._stored.get(name)
            if stored is None or not _can_give(stored, dtype, shape, part):
                raise InvalidArgumentError(f"it has no tensor {name!r:.200} that gives {dtype}{list(shape)}")
            plain = contextlib.nullcontext(functools.partial(headers.read_into, self._file))
            try:
                with self._archive.source(name) if self._archive else plain as source:
                    return _read(xp, source, stored, dtype, shape, part)
            finally:
                if self._current_version() != self._version:  # Then that is the cause of any other failure too.
                    raise DataLossError("it was changed while it was being read")

    def _sample(self) -> bytes:
        return b"".join(
            os.pread(self._file, min(_SAMPLE_BYTES, stored.end - start), start)
            for stored in list(self._stored.values())[:: len(self._stored) // _SAMPLED_TENSORS + 1]
            for start in (stored.start, (stored.start + stored.end) // 2)
        )

    def _current_version(self) -> tuple[int, int]:
        status = os.fstat(self._file)
        return status.st_size, status.st_mtime_ns


def _can_give(stored: Stored, dtype: DType, shape: Shape, part: Part | None) -> bool:
    if not stored.is_readable or (stored.element.kind == "c" and dtype.kind != "c"):
        return False
    if part is not None and not _lies_within(part, stored.shape):
        return False
    counts = stored.shape if part is None else map(len, part)
    return [count for count in counts if count != 1] == [size for size in shape if size != 1]


def _lies_within(part: Part, shape: Shape) -> bool:
    return len(part) == len(shape) and all(
        not taken or (0 <= taken[0] < size and 0 <= taken[-1] < size) for taken, size in zip(part, shape, strict=True)
    )


def _read(xp: Namespace, source: parts.Source, stored: Stored, dtype: DType, shape: Shape, part: Part | None) -> Array:
    taken = tuple(map(range, stored.shape)) if part is None else part
    counts = tuple(map(len, taken))
    blocks = ((place, NUMPY.astype(block, dtype, copy=False)) for place, block in parts.blocks(source, stored, taken))
    if xp is not NUMPY and math.prod(shape) * dtype.itemsize > CHUNK_BYTES:  # It is never on the host as a whole.
        target = xp.reshape(result := xp.empty(shape, dtype), counts)
        for place, block in blocks:
            xp.upload_part(target, place, block)
        return result
    order: Any = "F" if stored.is_column_major else "C"
    target = (result := np.empty(shape, dtype, order)).reshape(counts, order=order)
    if part is None and dtype == stored.element:
        parts.read_whole(source, stored, result)
    else:
        for place, block in blocks:
            target[place] = block
    return xp.asarray(result)
