"""The names of NumPy that are no plain functions of arrays, and yet have to know of tensors."""

import functools
from typing import Any

import numpy as np

from teletensor.client.ndarray.functions import grids
from teletensor.client.ndarray.tensor import Tensor
from teletensor.client.numpy.functions import remote_function
from teletensor.client.session import current_session
from teletensor.client.support import callsite

_empty = remote_function(np.empty)


class _Brackets:
    """`r_`, `mgrid` and the like, which make arrays, and so may have to open a session."""

    def __init__(self, maker: grids.Grid | grids.Concatenator) -> None:
        self._maker = maker

    def __getitem__(self, key: Any) -> Any:
        current_session()
        return self._maker[key]


c_, r_ = _Brackets(grids.c_), _Brackets(grids.r_)
mgrid, ogrid = _Brackets(grids.mgrid), _Brackets(grids.ogrid)


class _AnyArray(type):
    """Only `ndarray` itself is special. A program's subclass of it is a plain subclass of NumPy's."""

    def __instancecheck__(cls, value: object) -> bool:
        if cls is not ndarray:
            return super().__instancecheck__(value)
        return not value.settled_as_scalar() if isinstance(value, Tensor) else isinstance(value, np.ndarray)

    def __subclasscheck__(cls, kind: type) -> bool:
        return issubclass(kind, Tensor | np.ndarray) if cls is ndarray else super().__subclasscheck__(kind)

    def __eq__(cls, kind: object) -> bool:
        """For `type(x) == np.ndarray`."""
        return kind is cls or (cls is ndarray and (kind is Tensor or kind is np.ndarray))

    __hash__ = type.__hash__

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is not ndarray:
            return super().__call__(*args, **kwargs)
        is_plain = len(args) <= 2 and kwargs.keys() <= {"shape", "dtype", "order"}
        return (_empty if is_plain else np.ndarray)(*args, **kwargs)


class ndarray(np.ndarray[Any, Any], metaclass=_AnyArray):
    """Tensors and NumPy's arrays are both instances of this. Calling it is `empty`."""


@functools.wraps(np.isscalar)
def isscalar(element: Any) -> bool:
    return element.settled_as_scalar() if isinstance(element, Tensor) else np.isscalar(element)


@functools.wraps(np.seterr)
def seterr(*args: Any, **kwargs: Any) -> Any:
    _warn_if_strict(*args, *kwargs.values())
    return np.seterr(*args, **kwargs)


class errstate(np.errstate):
    def __init__(self, **modes: Any) -> None:
        _warn_if_strict(*modes.values())
        super().__init__(**modes)


def _warn_if_strict(*modes: Any) -> None:
    if "raise" in modes or "call" in modes:
        message = "Workers do not report overflow, division by zero or invalid values. Test results with np.isfinite."
        callsite.warn(RuntimeWarning(message))
