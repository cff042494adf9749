"""Large tensors as streams of chunks. Either side needs the tensor and a few chunks, never a second copy.

`Chunk` and `UploadRequest` both hold their data in field 1. That field is framed here and not by protobuf, whose four
extra copies of every byte cost a third of the speed.
"""

from collections.abc import Callable, Iterator

import numpy as np
from google.protobuf.message import DecodeError

from teletensor.common.device_arrays import DeviceArray
from teletensor.common.dtypes import DType, HostArray
from teletensor.common.errors import DataLossError, InvalidArgumentError
from teletensor.common.specs import spec_of
from teletensor.protos.worker_pb2 import Chunk

CHUNK_BYTES = 1 << 20
_DATA_TAG = 0x0A  # Field 1, length-delimited.

# Called with the number of bytes that have moved so far.
Meter = Callable[[int], None]


def split(array: HostArray | DeviceArray, dtype: DType, offset: int = 0) -> Iterator[bytes]:
    """The array's `pieces`, as serialized chunks."""
    return (b"".join((_prefix(len(data)), data)) for data in pieces(array, dtype, offset))


def pieces(
    array: HostArray | DeviceArray, dtype: DType, offset: int = 0, end: int | None = None
) -> Iterator[memoryview]:
    """The content in row-major order as `dtype`, whatever the strides and byte order. Pieces share a buffer."""
    check_offset(offset, dtype, array.nbytes)
    if isinstance(array, DeviceArray):
        for piece in array.pieces(offset, end or array.nbytes):
            yield from (piece[start : start + CHUNK_BYTES] for start in range(0, len(piece), CHUNK_BYTES))
        return
    runs = np.nditer(
        array,
        flags=["buffered", "external_loop", "ranged", "zerosize_ok"],
        op_dtypes=[dtype],
        order="C",
        casting="equiv",
        buffersize=CHUNK_BYTES // dtype.itemsize,
    )
    if offset or end:
        runs.iterrange = (offset // dtype.itemsize, (end or array.nbytes) // dtype.itemsize)  # type: ignore[misc]
    for run in runs:
        yield np.ascontiguousarray(run).view(np.uint8).data


def check_offset(offset: int, dtype: DType, size: int) -> None:
    if offset % dtype.itemsize or not 0 <= offset <= size:
        raise InvalidArgumentError(f"no element of the tensor begins at byte {offset}")


class Assembly:
    """Fills a row-major array from serialized chunks, and never returns it half filled."""

    def __init__(self, array: HostArray) -> None:
        self.array = array
        self.filled = 0

    def write(self, offset: int, chunk: bytes) -> int:
        """Returns the offset of the next chunk. A retried call may repeat bytes that the earlier try delivered."""
        data, target = _data_of(chunk), self.content()
        end = offset + len(data)
        self.check_resumable_at(offset)
        if end > len(target):
            raise InvalidArgumentError(f"{self._size()}, but more were sent")
        if end > self.filled:
            target[offset:end] = data
            self.reach(end)
        return end

    def check_resumable_at(self, offset: int) -> None:
        if not 0 <= offset <= self.filled:
            raise InvalidArgumentError(f"the content has come up to byte {self.filled}, and cannot go on at {offset}")

    def content(self) -> memoryview:
        return self.array.reshape(-1).view(np.uint8).data

    def reach(self, end: int) -> None:
        """Notes that all of `content` before `end` has been written."""
        if end > self.filled:
            self.filled = end

    def result(self) -> HostArray:
        if self.filled < self.array.nbytes:
            raise DataLossError(f"{self._size()}, but only {self.filled} arrived")
        return self.array

    def _size(self) -> str:
        return f"a {spec_of(self.array.dtype, self.array.shape, '')} tensor has {self.array.nbytes} bytes of content"


def _prefix(size: int) -> bytes:
    """The tag, then the size as a varint."""
    prefix = [_DATA_TAG]
    while size > 0x7F:
        prefix.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*prefix, size])


def _data_of(message: bytes) -> bytes | memoryview:
    for length in range(2, 6):
        if (
            len(message) >= length
            and message.startswith(prefix := _prefix(len(message) - length))
            and len(prefix) == length
        ):
            return memoryview(message)[length:]
    try:
        return Chunk.FromString(message).data  # It has other fields too, as an upload's first message does.
    except DecodeError:
        raise InvalidArgumentError("a chunk is not a valid message") from None
