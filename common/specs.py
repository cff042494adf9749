"""What is known about a tensor without its data."""

import functools
import math
from dataclasses import dataclass
from typing import TypeAlias

from teletensor.common.dtypes import DType, name_of
from teletensor.common.errors import InvalidArgumentError

Shape: TypeAlias = tuple[int, ...]
PartialShape: TypeAlias = tuple[int | None, ...] | None

MAX_RANK = 32
_MAX_ELEMENTS = 2**59  # The widest dtype has 16 bytes, and a byte count must fit in an int64.


@dataclass(frozen=True, slots=True, eq=False)
class TensorSpec:
    """A dtype, a shape (None until it is known) and a full device name.

    Specs compare by identity, because they key the caches on both hot paths. Make them with `spec_of`.
    """

    dtype: DType
    shape: Shape | None
    device: str
    nbytes: int  # Of the payload; 0 while the shape is unknown.

    def __str__(self) -> str:
        return f"{name_of(self.dtype)}{'[?]' if self.shape is None else list(self.shape)}"


@functools.lru_cache(maxsize=16384)
def spec_of(dtype: DType, shape: Shape | None, device: str) -> TensorSpec:
    """Gives equal specs the same identity. Eviction costs a miss in the caches that they key, and nothing else."""
    if shape is not None:
        check_shape(shape)
    return TensorSpec(dtype, shape, device, 0 if shape is None else math.prod(shape) * dtype.itemsize)


def check_shape(shape: Shape) -> None:
    if len(shape) > MAX_RANK:
        raise InvalidArgumentError(f"a tensor has at most {MAX_RANK} dimensions, but this one has {len(shape)}")
    if any(size < 0 for size in shape):
        raise InvalidArgumentError(f"shape {shape} has a negative size")
    # NumPy refuses an overflowing shape even if another of its sizes is zero.
    if math.prod(size or 1 for size in shape) >= _MAX_ELEMENTS:
        raise InvalidArgumentError(f"shape {shape} has more elements than any machine can address")


def fits(shape: Shape, pattern: PartialShape) -> bool:
    if pattern is None:
        return True
    return len(shape) == len(pattern) and all(want in (None, size) for size, want in zip(shape, pattern, strict=True))
