"""Booleans as the bits of bytes."""

import numpy as np

from teletensor import array_api as xp
from teletensor.client.arrays.arguments import Array, flattened, integer, one_axis, truth
from teletensor.client.arrays.calls import call, operand
from teletensor.client.ndarray.table import implements
from teletensor.common import dtypes
from teletensor.common.dtypes import HostArray
from teletensor.common.errors import InvalidArgumentError, InvalidTypeError


@implements(np.packbits)
def packbits(a: Array, /, axis: int | None = None, bitorder: str = "big") -> Array:
    x, axis = _along_last_axis(a, axis)
    if x.dtype.kind not in "biu":
        raise InvalidTypeError(f"Only booleans and integers are packed, not {x.dtype}.")
    count = -(-x.shape[-1] // 8)
    octets = _with_length(truth(x), 8 * count).reshape(*x.shape[:-1], count, 8)
    return xp.moveaxis((octets.astype(dtypes.UINT8) << _shifts(bitorder)).sum(-1, dtypes.UINT8), -1, axis)


@implements(np.unpackbits)
def unpackbits(a: Array, /, axis: int | None = None, count: int | None = None, bitorder: str = "big") -> Array:
    x, axis = _along_last_axis(a, axis)
    if x.dtype != dtypes.UINT8:
        raise InvalidTypeError(f"Only uint8 is unpacked, not {x.dtype}.")
    total = 8 * x.shape[-1]
    length = total if count is None else integer(count, "count")
    if length < -total:
        raise InvalidArgumentError(f"{-length} bits cannot be left off {total}.")
    bits = ((x[..., None] >> _shifts(bitorder)) & 1).reshape(*x.shape[:-1], total)
    return xp.moveaxis(_with_length(bits, length if length >= 0 else total + length), -1, axis)


def _along_last_axis(a: Array, axis: int | None) -> tuple[Array, int]:
    x = operand(a)
    x = flattened(x) if axis is None or not x.ndim else x
    axis = one_axis(axis or 0, x.ndim)
    return xp.moveaxis(x, axis, -1), axis


def _with_length(x: Array, length: int) -> Array:
    """Cuts the last axis, or adds zeros to it."""
    if length <= x.shape[-1]:
        return x[..., :length]
    widths = np.zeros((x.ndim, 2), np.int64)
    widths[-1, 1] = length - x.shape[-1]
    return call("PadV2", x, widths, x.dtype.type(0))


def _shifts(bitorder: str) -> HostArray:
    if bitorder not in ("big", "little"):
        raise InvalidArgumentError(f"`bitorder` is 'big' or 'little', not {bitorder!r:.80}.")
    return np.arange(8, dtype=np.uint8)[:: -1 if bitorder == "big" else 1]
