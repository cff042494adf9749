"""Other libraries' operands, which mean more than their numbers: labels, dates, or a `*` that is a matrix product.

Treated as plain arrays they would give wrong answers. So their own code does the work, on the tensors' downloads.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from teletensor.client.tensor.operand import Operand

ARITHMETIC: dict[np.ufunc, Callable[[Any, Any], Any]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.divide: operator.truediv,
    np.floor_divide: operator.floordiv,
    np.matmul: operator.matmul,
}


def needs_arrays(item: object) -> bool:
    """Whether it takes only NumPy's own arrays: a date, an `np.matrix`, a SciPy sparse matrix or a pandas object."""
    if isinstance(item, np.ndarray | np.generic):
        return item.dtype.kind in "mM" or isinstance(item, np.matrix)
    return hasattr(type(item), "tocsr") or hasattr(type(item), "__pandas_priority__")


def wraps_arrays(item: object) -> bool:
    """Whether it answers NumPy's ufuncs by itself, as a `DataArray` does."""
    return getattr(type(item), "__array_ufunc__", None) is not None and not isinstance(item, Operand | np.ndarray)


def downloaded(items: Sequence[Any]) -> list[Any]:
    return [np.array(item)[()] if isinstance(item, Operand) else item for item in items]
