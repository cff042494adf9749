"""NumPy's `out` argument."""

from typing import Any

from teletensor.client.arrays.arguments import Array
from teletensor.common import dtypes
from teletensor.common.errors import InvalidArgumentError, InvalidTypeError


def written(out: Array, result: Array, casting: Any = "same_kind") -> Array:
    """`result`, or `out` if there is one, with the result in it. An `out` that is a NumPy array takes a download."""
    if out is None:
        return result
    if out.shape != result.shape:
        raise InvalidArgumentError(f"A result of shape {result.shape} does not fit an `out` of shape {out.shape}.")
    out[...] = converted_for(out, result, casting)
    return out


def converted_for(out: Array, result: Array, casting: Any) -> Array:
    if result.dtype == out.dtype:
        return result
    if not dtypes.can_cast(result.dtype, out.dtype, casting):
        raise InvalidTypeError(f"A {result.dtype} result does not fit an `out` of {out.dtype}.")
    return result.astype(out.dtype)
