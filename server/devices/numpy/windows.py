"""What pooling and activations need beyond the array API standard."""

from collections.abc import Callable
from typing import Any

import numpy as np

from teletensor.common.dtypes import HostArray

__all__ = ["at_least", "at_most", "maximum_into"]

_ROW = 1 << 13
_MIN_SIZE = 4 * _ROW


def maximum_into(target: HostArray, x: HostArray) -> None:
    """`target = maximum(target, x)` in place. `target` may be a view."""
    np.maximum(target, x, out=target)


def _bounding(ufunc: np.ufunc) -> Callable[[HostArray, Any], Any]:
    def bounded(x: HostArray, bound: Any) -> Any:
        """NumPy vectorises only for two arrays, so this repeats a scalar bound over a row. It must fit the dtype."""
        if x.size < _MIN_SIZE or np.ndim(bound) or not x.flags.c_contiguous:
            return ufunc(x, bound)
        result = np.empty(x.shape, x.dtype)
        flat, out, rest = x.reshape(-1), result.reshape(-1), x.size % _ROW
        ufunc(flat[:rest], bound, out=out[:rest])
        ufunc(flat[rest:].reshape(-1, _ROW), np.full(_ROW, bound, x.dtype), out=out[rest:].reshape(-1, _ROW))
        return result

    return bounded


at_least, at_most = _bounding(np.maximum), _bounding(np.minimum)
