"""The supported dtypes, which are NumPy's, and the groups that op signatures are written in."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from teletensor.common.errors import InvalidTypeError

DType: TypeAlias = np.dtype[Any]
HostArray: TypeAlias = np.ndarray[Any, DType]

BOOL: DType = np.dtype("bool")
INT8: DType = np.dtype("int8")
INT16: DType = np.dtype("int16")
INT32: DType = np.dtype("int32")
INT64: DType = np.dtype("int64")
UINT8: DType = np.dtype("uint8")
UINT16: DType = np.dtype("uint16")
UINT32: DType = np.dtype("uint32")
UINT64: DType = np.dtype("uint64")
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT16: DType = np.dtype("float16")
FLOAT32: DType = np.dtype("float32")
FLOAT64: DType = np.dtype("float64")
COMPLEX64: DType = np.dtype("complex64")
COMPLEX128: DType = np.dtype("complex128")
# The dtype of a handle to state on a worker. Users cannot make arrays of it, and it never crosses the wire as data.
RESOURCE: DType = np.dtype([("resource", "u1")])

SIGNED = (INT8, INT16, INT32, INT64)
UNSIGNED = (UINT8, UINT16, UINT32, UINT64)
INTEGERS = SIGNED + UNSIGNED
INDICES = (INT32, INT64)
HALVES = (BFLOAT16, FLOAT16)
FLOATS = (*HALVES, FLOAT32, FLOAT64)
COMPLEX = (COMPLEX64, COMPLEX128)
INEXACT = FLOATS + COMPLEX
REALS = INTEGERS + FLOATS
NUMBERS = REALS + COMPLEX
ALL = (BOOL, *NUMBERS)

MANTISSA_BITS = {BFLOAT16: 7, FLOAT16: 10, FLOAT32: 23, COMPLEX64: 23, FLOAT64: 52, COMPLEX128: 52}
LOWEST = {dtype: np.iinfo(dtype).min for dtype in INTEGERS}
HIGHEST = {dtype: np.iinfo(dtype).max for dtype in INTEGERS}

_CANONICAL = {dtype: dtype for dtype in (*ALL, RESOURCE)}


def name_of(dtype: DType) -> str:
    return "resource" if dtype == RESOURCE else dtype.name


def real_of(dtype: DType) -> DType:
    """The dtype of a complex number's parts. Any other dtype is returned unchanged."""
    return {COMPLEX64: FLOAT32, COMPLEX128: FLOAT64}.get(dtype, dtype)


def complex_of(dtype: DType) -> DType:
    return np.result_type(dtype, COMPLEX64)


def promoted_by(rule: Callable[..., Sequence[Any]], kinds: Sequence[Any]) -> list[DType]:
    """The dtypes that a rule of NumPy's gives for `kinds`, which are canonical dtypes or whatever else it takes.

    NumPy would widen bfloat16 at every turn. Here it promotes as float16 does, and the two together give float32.
    """
    if not any(kind is BFLOAT16 for kind in kinds):
        return list(map(as_dtype, rule(*kinds)))
    stand_in = FLOAT32 if any(kind is FLOAT16 for kind in kinds) else FLOAT16
    found = rule(*(stand_in if kind is BFLOAT16 else kind for kind in kinds))
    return [BFLOAT16 if dtype is FLOAT16 else dtype for dtype in map(as_dtype, found)]


def loop_of(ufunc: np.ufunc, kinds: Sequence[Any], signature: Any = None, **options: Any) -> list[DType]:
    """`ufunc.resolve_dtypes`, with the promotion of `promoted_by`."""
    if not isinstance(signature, tuple):
        options |= {} if signature is None else {"signature": signature}
        return promoted_by(lambda *known: ufunc.resolve_dtypes(known, **options), kinds)
    if named := [it for it in signature if it is BFLOAT16 or it is FLOAT16]:  # It wins over the other 16-bit float.
        kinds = [named[0] if kind is BFLOAT16 or kind is FLOAT16 else kind for kind in kinds]
    count = len(kinds)
    return promoted_by(
        lambda *known: ufunc.resolve_dtypes(known[:count], signature=known[count:], **options), [*kinds, *signature]
    )


def can_cast(source: DType, target: DType, casting: Any = "safe") -> bool:
    """NumPy's `can_cast`, with bfloat16 as a float like float16. Neither of the two holds all of the other's values."""
    if source != target and source in HALVES and target in HALVES:
        return casting in ("same_kind", "unsafe")
    return np.can_cast(FLOAT16 if source == BFLOAT16 else source, FLOAT16 if target == BFLOAT16 else target, casting)


def as_dtype(value: Any) -> DType:
    """Converts anything that `np.dtype` accepts to a supported dtype in native byte order."""
    try:
        # np.dtype(None) is float64, which would turn a forgotten argument into a silent choice.
        dtype = np.dtype("O" if value is None else value)
        return _CANONICAL[dtype if dtype.isnative else dtype.newbyteorder("=")]
    except (TypeError, ValueError, KeyError, SyntaxError):
        supported = ", ".join(map(name_of, ALL))
        raise InvalidTypeError(f"{value!r} is not a supported dtype. Use one of: {supported}.") from None
