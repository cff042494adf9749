"""`==` and `!=` with an operand that other operators refuse, such as `None`, a string or a `range`.

NumPy compares each element with it. Python's containers use `==` too, as in `x in [None, "auto"]`, and need one truth
value. So a result whose elements are equal whatever the tensor holds has that truth value, at any size.
"""

import numbers
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from teletensor.client.tensor import foreign
from teletensor.client.tensor.eager import Remote
from teletensor.client.tensor.operand import Operand, run_op
from teletensor.client.tensor.storage import Storage
from teletensor.common import dtypes
from teletensor.common.errors import Error

# By handle, so that a write to the result ends its entry.
_TRUTHS: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


def compared(x: Remote, compare: Callable[[Any, Any], Any], other: object) -> Any:
    if x.dtype is dtypes.RESOURCE or _compares_arrays_itself(other):
        return NotImplemented
    if isinstance(other, numbers.Number):  # A `Fraction` or a `Decimal`, which no dtype holds exactly.
        return _on_download(x, compare, other)
    if not isinstance(other, str | bytes) and (array := np.asarray(other)).ndim:
        return compare(x, array) if array.dtype in dtypes.ALL else _on_download(x, compare, array)
    if x.known_shape == ():
        return NotImplemented
    equals: Callable[[object, object], Any] = type(other).__eq__
    is_equal = equals(other, x)  # `mock.ANY` equals everything.
    if is_equal is not NotImplemented and type(is_equal) is not bool:
        return NotImplemented
    try:
        return _filled(x, compare(is_equal is True, True))
    except Error:  # A tensor can still be looked up in a list when its session or worker has gone.
        return NotImplemented


def truth_of(x: Remote) -> bool | None:
    """None unless `x` is the result of comparing with something that is no number."""
    return _TRUTHS.get(x.region.handle) if type(x.region) is Storage else None


def _compares_arrays_itself(other: object) -> bool:
    """As `pytest.approx`, a `Series` and a PyTorch tensor do."""
    has_protocol = hasattr(type(other), "__array_ufunc__") or hasattr(type(other), "__array_priority__")
    return has_protocol or isinstance(other, Operand) or foreign.needs_arrays(other)


def _on_download(x: Remote, compare: Callable[[Any, Any], Any], other: object) -> Any:
    result = compare(np.array(x).astype(object), other)
    return x.evaluator.put(result, x.root.device) if np.ndim(result) else result


def _filled(x: Remote, truth: bool) -> Any:
    evaluator, device, shape = x.evaluator, x.root.device, x.known_shape
    sizes = run_op(evaluator, "Shape", x, device=device) if shape is None else np.array(shape, np.int64)
    result = run_op(evaluator, "Fill", sizes, np.bool_(truth), device=device)
    _TRUTHS[result.region.handle] = truth
    return result
