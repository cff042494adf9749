"""Questions about dtypes, which the client answers alone."""

import functools
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from teletensor.client.tensor.operand import Operand
from teletensor.client.tensor.values import WEAK_TYPES
from teletensor.common import dtypes
from teletensor.common.dtypes import DType, as_dtype
from teletensor.common.errors import InvalidArgumentError

_KINDS = {
    "bool": (dtypes.BOOL,),
    "signed integer": dtypes.SIGNED,
    "unsigned integer": dtypes.UNSIGNED,
    "integral": dtypes.INTEGERS,
    "real floating": dtypes.FLOATS,
    "complex floating": dtypes.COMPLEX,
    "numeric": dtypes.NUMBERS,
}


class FloatInfo(NamedTuple):
    """NumPy's `finfo` in Python numbers, which do not widen the tensor that they meet."""

    dtype: DType
    bits: int
    nmant: int
    precision: int
    minexp: int
    maxexp: int
    eps: float
    epsneg: float
    resolution: float
    max: float
    min: float
    smallest_normal: float
    smallest_subnormal: float
    tiny: float


def finfo(type: Any, /) -> FloatInfo:
    return _finfo(_dtype_of(type))


def iinfo(type: Any, /) -> "np.iinfo[Any]":
    dtype = _dtype_of(type)
    if dtype not in dtypes.INTEGERS:
        raise InvalidArgumentError(f"iinfo takes an integer dtype, not {dtype}.")
    return np.iinfo(dtype)


def isdtype(dtype: Any, kind: Any) -> bool:
    if isinstance(kind, tuple):
        return any(isdtype(dtype, item) for item in kind)
    if not isinstance(kind, str):
        return as_dtype(dtype) == as_dtype(kind)
    if kind not in _KINDS:
        raise InvalidArgumentError(f"{kind!r} is not a kind of dtype. Use one of: {', '.join(map(repr, _KINDS))}.")
    return as_dtype(dtype) in _KINDS[kind]


def can_cast(from_: Any, to: Any, /) -> bool:
    """NumPy's safe casting, which also leads from one kind to another, as from int8 to float32."""
    return dtypes.can_cast(_dtype_of(from_), as_dtype(to))


def result_type(*arrays_and_dtypes: Any) -> DType:
    """Python numbers are weak: they decide the kind at most, never the width."""
    return _promote(*[type(item)() if type(item) in WEAK_TYPES else _dtype_of(item) for item in arrays_and_dtypes])


@functools.lru_cache(maxsize=1024, typed=True)
def _promote(*kinds: Any) -> DType:
    if not kinds:
        raise InvalidArgumentError("result_type takes at least one array or dtype.")
    return dtypes.promoted_by(lambda *known: [np.result_type(*known)], kinds)[0]


@functools.cache
def _finfo(dtype: DType) -> FloatInfo:
    if dtype not in dtypes.INEXACT:
        raise InvalidArgumentError(f"finfo takes a floating-point dtype, not {dtype}.")
    info: Any = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    numbers = {name: kind(getattr(info, name)) for name, kind in FloatInfo.__annotations__.items() if name != "dtype"}
    return FloatInfo(as_dtype(info.dtype), **numbers)


def _dtype_of(item: Any) -> DType:
    if isinstance(item, Operand):
        return item.dtype
    return as_dtype(item.dtype if isinstance(item, (np.ndarray, np.generic)) else item)
