"""Operands that are not plain numbers: they have labels, masks, a dtype that tensors lack, or a `*` of their own.

Treated as plain arrays they would give wrong answers. So their own code does the work, on the tensors' downloads.
"""

import numbers
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from teletensor.client.tensor.operand import Operand
from teletensor.client.tensor.values import is_masked
from teletensor.common import dtypes

# For each ufunc that a binary operator stands for, the name of that operator's method.
OPERATORS: dict[np.ufunc, str] = {
    np.add: "add",
    np.subtract: "sub",
    np.multiply: "mul",
    np.divide: "truediv",
    np.floor_divide: "floordiv",
    np.remainder: "mod",
    np.power: "pow",
    np.matmul: "matmul",
    np.left_shift: "lshift",
    np.right_shift: "rshift",
    np.bitwise_and: "and",
    np.bitwise_or: "or",
    np.bitwise_xor: "xor",
    np.equal: "eq",
    np.not_equal: "ne",
    np.less: "lt",
    np.less_equal: "le",
    np.greater: "gt",
    np.greater_equal: "ge",
}

_DTYPES = frozenset(dtypes.ALL)


def needs_arrays(item: object) -> bool:
    """Whether it takes only NumPy's own arrays, as a date, a masked array, a `Fraction` or a `Series` does."""
    if isinstance(item, np.ndarray | np.generic):
        dtype = item.dtype if item.dtype.isnative else item.dtype.newbyteorder("=")
        return dtype not in _DTYPES or isinstance(item, np.matrix) or is_masked(item)
    if isinstance(item, int | float | complex):
        return False
    return (
        hasattr(type(item), "tocsr") or hasattr(type(item), "__pandas_priority__") or isinstance(item, numbers.Number)
    )


def wraps_arrays(item: object) -> bool:
    """Whether it answers NumPy's ufuncs by itself, as a `DataArray` does."""
    return getattr(type(item), "__array_ufunc__", None) is not None and not isinstance(item, Operand | np.ndarray)


def operate(ufunc: np.ufunc, items: Sequence[Any], in_place: bool = False) -> Any:
    """Applies the operator that stands for the ufunc, with downloads in place of tensors."""
    function = getattr(operator, f"__{'i' * in_place}{OPERATORS[ufunc]}__")
    return function(*(np.array(item)[()] if isinstance(item, Operand) else item for item in items))
