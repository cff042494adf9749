"""Upper estimates of the memory that BLAS, LAPACK and the FFT allocate without going through NumPy."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from teletensor.common.dtypes import HostArray
from teletensor.common.ops.attrs import Attrs
from teletensor.common.specs import TensorSpec

Scratch: TypeAlias = Callable[[Sequence[HostArray], Sequence[TensorSpec], Attrs], int]


def product(inputs: Sequence[HostArray], outputs: Sequence[TensorSpec], attrs: Attrs) -> int:
    """A matrix that BLAS cannot read in place, such as a broadcast one, is copied first."""
    return sum(math.prod(x.shape[-2:]) * x.itemsize for x in inputs if not (x.flags.forc or _suits_blas(x)))


def contraction(inputs: Sequence[HostArray], outputs: Sequence[TensorSpec], attrs: Attrs) -> int:
    """Einsum may merge any axes into its matrices, so a whole input may be copied."""
    return sum(x.nbytes for x in inputs if len(inputs) > 1 and not (x.flags.forc or (x.ndim == 2 and _suits_blas(x))))


def _suits_blas(x: HostArray) -> bool:
    (short, count), (long, _) = sorted(zip(x.strides[-2:], x.shape[-2:], strict=True))
    return 1 in x.shape[-2:] or (short == x.itemsize and long >= short * count)


def factorization(copies: int) -> Scratch:
    """LAPACK works on one matrix of a batch at a time, in double precision, and keeps `copies` of it."""

    def estimate(inputs: Sequence[HostArray], outputs: Sequence[TensorSpec], attrs: Attrs) -> int:
        shapes = [x.shape for x in inputs] + [spec.shape or () for spec in outputs]
        elements = sum(math.prod(shape[-2:]) for shape in shapes if len(shape) >= inputs[0].ndim)
        return copies * elements * (16 if inputs[0].dtype.kind == "c" else 8) if inputs[0].size else 0

    return estimate


def transform(inputs: Sequence[HostArray], outputs: Sequence[TensorSpec], attrs: Attrs) -> int:
    """A length with a large prime factor is padded to more than twice itself, in several buffers."""
    (x,), (y,) = inputs, outputs
    assert y.shape is not None
    length = y.shape[attrs["axis"]]
    points: int = attrs["n"] or (length if y.dtype.kind == "f" else x.shape[attrs["axis"]])
    is_smooth = pow(2 * 3 * 5 * 7 * 11, 64, points) == 0
    lines = min(x.size // x.shape[attrs["axis"]], 4) if x.size else 0  # As many as a vector register holds.
    return points * 16 * (1 + lines) * (1 if is_smooth else 5) if lines else 0
