"""Values that lie on a device with memory of its own, as the rest of a worker sees them."""

import math
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np

from teletensor.common.dtypes import DType, HostArray
from teletensor.common.specs import Shape


class DeviceArray:
    """It has NumPy's dtypes. Not an `ABC`, because `isinstance` of one costs as much as a small kernel."""

    dtype: DType
    shape: Shape

    __array_ufunc__ = None  # Makes NumPy's operators defer to ours.

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("a download waits for the device, so it must be asked for with `to_host`")

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def owner(self) -> "Allocation | HostArray":
        """What stands for its whole buffer, and lives as long as any view of that."""
        raise NotImplementedError

    @property
    def is_exclusive(self) -> bool:
        """Whether it is row-major, and the only array that leads to its memory."""
        raise NotImplementedError

    def pieces(self, begin: int, end: int) -> Iterator[memoryview]:
        """Downloads these bytes of the content in row-major order. Each piece lasts until the next."""
        raise NotImplementedError

    def on_host(self) -> HostArray | None:
        """Its own memory, if that is the host's and nothing can move it."""
        return None

    def to_host(self) -> HostArray:
        array = np.empty(self.shape, self.dtype)
        content, filled = array.reshape(-1).view(np.uint8), 0
        for piece in self.pieces(0, len(content)):
            content[filled : filled + len(piece)] = piece
            filled += len(piece)
        return array

    def tobytes(self) -> bytes:
        return self.to_host().tobytes()


class Allocation:
    """A buffer that NumPy did not make."""

    def __init__(self, nbytes: int, is_on_host: bool) -> None:
        self.nbytes = nbytes
        self.is_on_host = is_on_host


def to_host(value: Any) -> Any:
    """What is not on a device stays as it is. The result must not be written to."""
    return value.to_host() if isinstance(value, DeviceArray) else value


def is_exclusive(value: Any) -> bool:
    """Whether a value that nothing else refers to can be written to in place, as a row-major array."""
    if isinstance(value, np.ndarray):
        return value.base is None and value.flags.writeable and value.flags.c_contiguous
    return isinstance(value, DeviceArray) and value.is_exclusive
