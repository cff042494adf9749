"""What the client's array namespace needs of a back end beyond the standard, and where NumPy falls short of it."""

from typing import Any

import numpy as np
from numpy import (
    cbrt,
    deg2rad,
    exp2,
    fabs,
    float_power,
    fmax,
    fmin,
    gcd,
    heaviside,
    lcm,
    logaddexp2,
    rad2deg,
    rint,
    unique,
)

from teletensor.common.dtypes import DType, HostArray
from teletensor.server.devices.numpy import unvectorized

__all__ = [
    "cbrt",
    "deg2rad",
    "exp2",
    "expm1",
    "fabs",
    "float_power",
    "fmax",
    "fmin",
    "full",
    "gcd",
    "heaviside",
    "lcm",
    "logaddexp2",
    "rad2deg",
    "rint",
    "unique",
]


def full(shape: Any, fill_value: Any, dtype: DType | None = None) -> HostArray:
    """Zeros come from the system as pages that cost nothing until they are written."""
    value = np.asarray(fill_value, dtype)
    return np.full(shape, value) if any(value.tobytes()) else np.zeros(shape, value.dtype)


def expm1(x: HostArray) -> HostArray:
    """For a complex number with a real part that is not finite, NumPy's formula gives NaN where the limit exists."""
    result: HostArray = unvectorized.expm1(x)
    if x.dtype.kind == "c" and not (is_finite := np.isfinite(x.real)).all():
        return np.where(is_finite, result, np.exp(x) - 1)
    return result
