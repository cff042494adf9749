"""NumPy and Python values on their way to a worker."""

from typing import Any

import numpy as np

from teletensor.client.tensor.interpreter import noted
from teletensor.common import dtypes
from teletensor.common.dlpack import import_bfloat16
from teletensor.common.dtypes import DType, HostArray
from teletensor.common.errors import Error, InvalidArgumentError, InvalidTypeError

# Python's numbers are weak: they take the dtype of the array that they meet.
WEAK_TYPES = frozenset({bool, int, float, complex})
SCALAR_TYPES = frozenset(dtype.type for dtype in dtypes.ALL)

_KIND_ORDER = {"b": 0, "u": 1, "i": 1, "f": 2, "V": 2, "c": 3}  # NumPy files bfloat16 under "V".
_PYTHON_TYPES = (bool, int, float, complex, list, tuple, range)


def is_python_value(value: object) -> bool:
    """Such a value has no dtype of its own. `np.float64` is a `float`, but does."""
    return isinstance(value, _PYTHON_TYPES) and not isinstance(value, np.generic)


def is_masked(value: object) -> bool:
    """It does not name `np.ma`, which NumPy imports only on demand."""
    return isinstance(value, np.ndarray) and getattr(value, "mask", None) is not None


def host_array(value: Any) -> HostArray:
    """`value` as an array of a supported dtype, in whatever byte order and strides it has."""
    if is_masked(value):
        raise InvalidTypeError("a masked array would lose its mask. Pass value.filled(...)")
    try:
        array = np.asarray(value)
    except Error:
        raise
    except (ValueError, TypeError) as error:
        if (halves := import_bfloat16(value)) is None:
            raise InvalidArgumentError(f"{value!r:.80} is not an array of numbers: {error}") from None
        array = halves
    try:
        dtypes.as_dtype(array.dtype)
    except InvalidTypeError:
        raise InvalidTypeError(
            f"{value!r:.80} has dtype {array.dtype}, but tensors hold booleans and numbers: "
            f"{', '.join(map(dtypes.name_of, dtypes.ALL))}"
        ) from None
    return noted(array)


def on_host(value: Any, dtype: DType | None) -> HostArray:
    """NumPy's conversion of a value that is no tensor."""
    if dtype is None:
        return host_array(value)
    try:
        return np.asarray(noted(value) if isinstance(value, np.ndarray) else value, dtype)
    except Error:
        raise
    except (TypeError, ValueError, OverflowError) as error:
        kind = InvalidTypeError if isinstance(error, TypeError) else InvalidArgumentError
        raise kind(f"{value!r:.80} cannot become {dtype}: {error}") from None


def fitted(value: Any, dtype: DType) -> HostArray | None:
    """A Python value as `dtype`, or None if that would change its kind or overflow an integer."""
    natural = host_array(value)
    if natural.size and _KIND_ORDER[natural.dtype.kind] > _KIND_ORDER[dtype.kind]:
        return None
    if natural.size and dtype.kind in "iu" and natural.dtype != dtype:
        limits = np.iinfo(dtype)
        if int(natural.min()) < limits.min or int(natural.max()) > limits.max:
            return None
    return natural.astype(dtype, copy=False)
