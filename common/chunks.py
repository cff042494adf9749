"""Large tensors as streams of chunks. Either side needs the tensor and a few chunks, never a second copy."""

from collections.abc import Iterable, Iterator

import numpy as np

from teletensor.common.dtypes import DType, HostArray
from teletensor.common.errors import DataLossError, InvalidArgumentError
from teletensor.common.specs import TensorSpec

CHUNK_BYTES = 1 << 20


def split(array: HostArray, dtype: DType) -> Iterator[bytes]:
    """The content in row-major order as `dtype`, whatever the array's strides and byte order."""
    pieces = np.nditer(
        array,
        flags=["buffered", "external_loop", "zerosize_ok"],
        op_dtypes=[dtype],
        order="C",
        casting="equiv",
        buffersize=CHUNK_BYTES // dtype.itemsize,
    )
    for piece in pieces:
        yield np.asarray(piece).tobytes()


def assemble(spec: TensorSpec, chunks: Iterable[bytes]) -> HostArray:
    """A new array of the chunks, or an error: never a partial tensor."""
    assert spec.shape is not None
    array = np.empty(spec.shape, spec.dtype)
    target = array.reshape(-1).view(np.uint8).data
    filled = 0
    for chunk in chunks:
        if filled + len(chunk) > len(target):
            raise InvalidArgumentError(f"a {spec} tensor has {len(target)} bytes of content, but more were sent")
        target[filled : filled + len(chunk)] = chunk
        filled += len(chunk)
    if filled < len(target):
        raise DataLossError(f"a {spec} tensor has {len(target)} bytes of content, but only {filled} arrived")
    return array
