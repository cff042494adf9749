"""What is known about a tensor without its data."""

import functools
from dataclasses import dataclass
from typing import TypeAlias

from teletensor.common.dtypes import DType, name_of
from teletensor.common.errors import InvalidArgumentError

Shape: TypeAlias = tuple[int, ...]
PartialShape: TypeAlias = tuple[int | None, ...] | None

MAX_RANK = 32
_MAX_ELEMENTS = 2**59  # The widest dtype has 16 bytes, and a byte count must fit in an int64.


@dataclass(slots=True, eq=False)
class TensorSpec:
    """A dtype, a shape (None until it is known) and a full device name. Treat it as frozen.

    Specs compare by identity, because they key caches on the worker's hot path. Make them with `spec_of`.

    Attributes:
        nbytes: The size of the payload, or 0 while the shape is unknown.
        kind: One object for all specs with this dtype and device.
    """

    dtype: DType
    shape: Shape | None
    device: str
    nbytes: int
    kind: object

    def __str__(self) -> str:
        return f"{name_of(self.dtype)}{'[?]' if self.shape is None else list(self.shape)}"


@functools.lru_cache(maxsize=16384)
def spec_of(dtype: DType, shape: Shape | None, device: str) -> TensorSpec:
    """Gives equal specs the same identity. Eviction costs a miss in the caches that they key, and nothing else."""
    nbytes = 0 if shape is None else check_shape(shape) * dtype.itemsize
    return TensorSpec(dtype, shape, device, nbytes, _kind_of(dtype, device))


@functools.lru_cache(maxsize=4096)
def _kind_of(dtype: DType, device: str) -> object:
    return object()


def check_shape(shape: Shape) -> int:
    """Returns the number of elements."""
    if len(shape) > MAX_RANK:
        raise InvalidArgumentError(f"a tensor has at most {MAX_RANK} dimensions, but this one has {len(shape)}")
    count = span = 1
    for size in shape:
        if size < 0:
            raise InvalidArgumentError(f"shape {shape} has a negative size")
        count *= size
        span *= size or 1  # NumPy refuses an overflowing shape even if another of its sizes is zero.
    if span >= _MAX_ELEMENTS:
        raise InvalidArgumentError(f"shape {shape} has more elements than any machine can address")
    return count


def fits(shape: Shape, pattern: PartialShape) -> bool:
    if pattern is None:
        return True
    return len(shape) == len(pattern) and all(want in (None, size) for size, want in zip(shape, pattern, strict=True))
