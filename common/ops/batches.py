"""The usual choices of an op's `batch_axes`."""

from collections.abc import Sequence

from teletensor.common.dtypes import HostArray
from teletensor.common.ops.attrs import Attrs


def beside_axis(attrs: Attrs, rank: int, *_: object) -> Sequence[int]:
    """For a kernel that takes one line along the attr `axis` at a time, and keeps the rank."""
    return [axis for axis in range(rank) if axis != attrs["axis"] % rank]


def before_axis(attrs: Attrs, rank: int, *_: object) -> Sequence[int]:
    return range(attrs["axis"] % rank)


def before_given_axes(attrs: Attrs, rank: int, axes: HostArray, *_: object) -> Sequence[int]:
    """For a kernel whose second input lists its axes. NumPy vectorises across the later ones, so those stay whole."""
    return range(min((axis % rank for axis in axes.ravel().tolist()), default=0))


def before_last(attrs: Attrs, rank: int) -> Sequence[int]:
    return range(rank - 1)
