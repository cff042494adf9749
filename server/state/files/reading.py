"""Reads tensors into their own memory. With mmap, a change to the file would alter them or crash the worker."""

import hashlib
import json
import os
import weakref

import numpy as np

from teletensor.common import dtypes
from teletensor.common.dtypes import DType, HostArray
from teletensor.common.errors import DataLossError, InvalidArgumentError
from teletensor.common.specs import Shape
from teletensor.server.state.files.data_dir import DataDir
from teletensor.server.state.files.headers import read_header

_SAMPLED_TENSORS = 1024
_SAMPLE_BYTES = 1024
_MAX_READ_BYTES = 1 << 30  # Systems cap one read at about 2 GiB.


class Reader:
    """Keeps the file open, so a save that replaces the file does not affect a load in progress."""

    nbytes = 0

    def __init__(self, data_dir: DataDir, path: str) -> None:
        self._data_dir = data_dir
        self._path = path
        with data_dir.explaining("load", path):
            self._file = data_dir.open_to_read(path)
            weakref.finalize(self, os.close, self._file)
            self._version = self._current_version()
            self._format, self._stored = read_header(self._file)

    def index(self) -> bytes:
        tensors = {name: [str(stored.dtype), stored.shape] for name, stored in self._stored.items()}
        digest = hashlib.sha256()
        with self._data_dir.explaining("load", self._path):
            for stored in list(self._stored.values())[:: len(tensors) // _SAMPLED_TENSORS + 1]:
                for start in (stored.start, (stored.start + stored.end) // 2):
                    digest.update(os.pread(self._file, min(_SAMPLE_BYTES, stored.end - start), start))
        return json.dumps({"format": self._format, "tensors": tensors, "sample": digest.hexdigest()}).encode()

    def read(self, name: str, dtype: DType, shape: Shape) -> HostArray:
        with self._data_dir.explaining("load", self._path):
            stored = self._stored.get(name)
            if stored is None or isinstance(stored.dtype, str) or (stored.dtype, stored.shape) != (dtype, shape):
                raise InvalidArgumentError(f"it has no {dtype}{list(shape)} tensor named {name!r:.200}")
            array = np.empty(shape, dtype, "F" if stored.is_column_major else "C")
            content = array.ravel("K").view(np.uint8)
            filled = 0
            while count := os.preadv(self._file, [content[filled:][:_MAX_READ_BYTES].data], stored.start + filled):
                filled += count
            if filled < content.size or self._current_version() != self._version:
                raise DataLossError("it was changed while it was being read")
        if dtype == dtypes.BOOL:
            np.minimum(content, 1, out=content)  # NumPy computes nonsense with any other byte.
        return array.byteswap(inplace=True) if stored.is_swapped else array

    def _current_version(self) -> tuple[int, int]:
        status = os.fstat(self._file)
        return status.st_size, status.st_mtime_ns
