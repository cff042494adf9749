"""The ufuncs that are not a single elementwise op. Entries take only the inputs, and `ufunc_options.py` the rest."""

import math
from typing import Any

import numpy as np

from teletensor import array_api as xp
from teletensor.client.arrays.arguments import Array, array_like
from teletensor.client.arrays.calls import operand
from teletensor.client.arrays.checks import call_recent
from teletensor.client.arrays.elementwise import weak_or_array
from teletensor.client.ndarray.table import FUNCTIONS, implements
from teletensor.client.tensor.operand import kind_of
from teletensor.common import dtypes
from teletensor.common.dtypes import DType
from teletensor.common.errors import InvalidArgumentError, InvalidTypeError

_FAR = 1 << 20  # An exponent beyond this gives zero or an infinity in every float type.


@implements(np.ldexp)
def ldexp(x: Array, exponent: Array, /) -> Array:
    x, exponent = weak_or_array(x), weak_or_array(exponent)
    if type(exponent) is int:
        exponent = np.int64(max(-_FAR, min(exponent, _FAR)))
    dtype, exponent = _loop(np.ldexp, x, exponent)[0], array_like(exponent).astype(dtypes.INT64, copy=False)
    x = array_like(x).astype(_widened(dtype), copy=False)
    return call_recent("ArrayLdexp", x, exponent)[0].astype(dtype, copy=False)


@implements(np.frexp)
def frexp(x: Array, /) -> tuple[Array, Array]:
    x = _as_input(np.frexp, x)
    mantissa, exponent = call_recent("ArrayFrexp", x.astype(_widened(x.dtype), copy=False))
    return mantissa.astype(x.dtype, copy=False), exponent


@implements(np.modf)
def modf(x: Array, /) -> tuple[Array, Array]:
    x = _as_input(np.modf, x)
    whole = xp.trunc(x)
    fraction = xp.where(xp.isinf(x), 0, x - whole)
    return xp.where(fraction == 0, xp.copysign(fraction, x), fraction), whole


@implements(np.spacing)
def spacing(x: Array, /) -> Array:
    x = _as_input(np.spacing, x)
    if x.dtype == dtypes.BFLOAT16:
        return xp.nextafter(x, xp.copysign(x.dtype.type(math.inf), x)) - x
    return call_recent("ArraySpacing", x)[0]


@implements(np.bitwise_count)
def bitwise_count(x: Array, /) -> Array:
    return call_recent("ArrayBitCount", _as_input(np.bitwise_count, x))[0]


def matvec(matrix: Array, vector: Array, /) -> Array:
    matrix, vector = _with_ranks(matrix, 2), _with_ranks(vector, 1)
    return xp.matmul(matrix, vector[..., None])[..., 0]


def vecmat(vector: Array, matrix: Array, /) -> Array:
    vector, matrix = _with_ranks(vector, 1), _with_ranks(matrix, 2)
    return xp.matmul(vector.conj()[..., None, :], matrix)[..., 0, :]


def _with_ranks(x: Array, rank: int) -> Array:
    if (x := array_like(x)).ndim < rank:
        raise InvalidArgumentError(f"This operand needs at least {rank} dimensions, but the shape is {x.shape}.")
    return x


def _loop(ufunc: np.ufunc, *operands: Any) -> list[DType]:
    kinds = [dtypes.BOOL if type(it) is bool else kind_of(it) for it in operands]
    try:
        return dtypes.loop_of(ufunc, (*kinds, *[None] * ufunc.nout))
    except TypeError:
        raise InvalidTypeError(f"{ufunc.__name__} does not take these dtypes. Convert with astype().") from None


def _as_input(ufunc: np.ufunc, x: Array) -> Array:
    x = operand(x)
    return x.astype(_loop(ufunc, x)[0], copy=False)


def _widened(dtype: DType) -> DType:
    return dtypes.FLOAT32 if dtype == dtypes.BFLOAT16 else dtype


FUNCTIONS |= {
    np.degrees: lambda x, /: np.rad2deg(x),
    np.divmod: lambda x1, x2, /: (np.floor_divide(x1, x2), np.remainder(x1, x2)),
    np.radians: lambda x, /: np.deg2rad(x),
    np.vecdot: xp.vecdot,
    **{getattr(np, ours.__name__): ours for ours in (matvec, vecmat) if hasattr(np, ours.__name__)},  # Since NumPy 2.2.
}
