"""Vectorised casts between float16 and float32, with NumPy's results. NumPy's own casts go element by element."""

import functools
from typing import Any

import numpy as np

from teletensor.common.dtypes import FLOAT16, FLOAT32, HostArray
from teletensor.server.devices.numpy.blocks import LARGE, by_blocks

__all__ = ["astype", "cast_into"]

_ROUNDS_TO_INFINITY = 65520
_EXPONENT = 0x7F800000
_DROPPED_BITS = 13
_REBIAS = (-(127 - 14 + _DROPPED_BITS) << 10) % 2**16  # Removes the smallest power's exponent from the kept 16 bits.


def astype(x: HostArray, dtype: Any, copy: bool = True) -> HostArray:
    if x.size >= LARGE:
        if x.dtype == FLOAT16 and dtype == FLOAT32:
            return by_blocks(_widen, FLOAT32, x)
        if x.dtype == FLOAT32 and dtype == FLOAT16:
            return by_blocks(_narrow, FLOAT16, x)
    return x.astype(dtype, copy=copy)


def cast_into(out: HostArray, x: HostArray) -> None:
    out[...] = astype(x, out.dtype, copy=False) if FLOAT16 in (x.dtype, out.dtype) else x


@functools.cache
def _every_half() -> HostArray:
    return np.arange(1 << 16, dtype=np.uint16).view(FLOAT16).astype(FLOAT32)


def _widen(out: HostArray, x: HostArray) -> None:
    _every_half().take(x.view(np.uint16), out=out, mode="wrap")


def _narrow(out: HostArray, x: HostArray) -> None:
    """Lets the processor round, by adding a power of two so large that the sum keeps only float16's precision."""
    rounded = np.abs(x)
    if not rounded.max() < _ROUNDS_TO_INFINITY:
        out[...] = x
        return
    power = rounded.clip(2.0**-14, np.inf).view(np.uint32)  # Subnormal halves all have the same last bit.
    power &= _EXPONENT
    power += (_DROPPED_BITS << 23) + _REBIAS
    rounded += power.view(FLOAT32)
    # The low bits now count the half's steps from 0, so they include its leading 1, which carries into the exponent.
    bits = rounded.view(np.uint32)
    power >>= _DROPPED_BITS
    bits += power
    np.right_shift(x.view(np.uint32), 16, out=power)
    power &= 0x8000
    bits |= power
    out.view(np.uint16)[...] = bits
