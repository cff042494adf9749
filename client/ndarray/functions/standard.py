"""NumPy's functions that a method, or a function of the array API, already is."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from teletensor import array_api as xp
from teletensor.client.arrays.arguments import array_like
from teletensor.client.arrays.calls import operand
from teletensor.client.ndarray.methods import NumpyMethods, dot
from teletensor.client.ndarray.table import FUNCTIONS, Table
from teletensor.client.tensor.operand import Operand
from teletensor.client.tensor.scalars import scalar_if
from teletensor.common.dtypes import as_dtype, can_cast


def _namesakes(numpy: ModuleType, ours: Any, names: str) -> Table:
    return {getattr(numpy, name): getattr(ours, name) for name in names.split()}


def _methods(names: str) -> Table:
    return {function: _as_function(method) for function, method in _namesakes(np, NumpyMethods, names).items()}


def _as_function(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def function(a: Any, /, *args: Any, **kwargs: Any) -> Any:
        return method(operand(a), *args, **kwargs)

    return function


def _giving_array(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function whose result is an array in NumPy even at rank 0, and so changes in place."""
    return functools.wraps(function)(lambda *args, **kwargs: scalar_if(False, function(*args, **kwargs)))


def _by_dtype(question: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: question(*(np.empty(0, x.dtype) if isinstance(x, Operand) else x for x in args))


FUNCTIONS |= {
    **_methods(
        """all any argmax argmin argsort cumprod cumsum diagonal max mean min nonzero prod round squeeze std sum
        trace var"""
    ),
    **_namesakes(
        np,
        xp,
        """count_nonzero diff matrix_transpose unique_all unique_counts
        unique_inverse unique_values unstack""",
    ),
    **_namesakes(
        np.linalg,
        xp.linalg,
        "cross diagonal matmul matrix_norm matrix_transpose norm outer trace vecdot vector_norm",
    ),
    **_namesakes(
        np.fft,
        xp.fft,
        "fft fft2 fftn fftshift hfft ifft ifft2 ifftn ifftshift ihfft irfft irfft2 irfftn rfft rfft2 rfftn",
    ),
    **{question: _by_dtype(question) for question in (np.common_type, np.iscomplexobj, np.isrealobj)},
    np.can_cast: lambda from_, to, casting="safe": can_cast(xp.result_type(from_), as_dtype(to), casting),
    np.result_type: xp.result_type,
    np.amax: _as_function(NumpyMethods.max),
    np.amin: _as_function(NumpyMethods.min),
    np.around: _as_function(NumpyMethods.round),
    np.dot: dot,
    np.imag: lambda val: val.imag,
    np.min_scalar_type: lambda a, /: x.dtype if (x := operand(a)).ndim else np.min_scalar_type(x.item()),
    np.ndim: lambda a: array_like(a).ndim,
    np.real: lambda val: val.real,
    np.shape: lambda a: array_like(a).shape,
    np.size: lambda a, axis=None: np.size(np.broadcast_to(0, array_like(a).shape), axis),
    np.where: _giving_array(xp.where),
    **dict.fromkeys((np.tensordot, np.linalg.tensordot), _giving_array(xp.tensordot)),
}
