"""Factorisations that release the GIL where NumPy's would hold it for seconds.

NumPy's generalised ufuncs release it only if their results have over 500 elements, whatever the work. A determinant
has one. SciPy's wrappers of LU and QR release it, but not those of Cholesky and the triangular solve, so these two are
called through ctypes. As in NumPy, factorisations work in double precision.
"""

import ctypes
import functools
import importlib
import math
from types import SimpleNamespace
from typing import Any

import numpy as np

from teletensor.common.dtypes import HostArray

__all__ = ["linalg"]

FEW_RESULTS = 500
_LONG_WORK = 1 << 26  # Multiplications, which take some milliseconds.
_PREFIXES = {"f": "s", "d": "d", "F": "c", "D": "z"}


def _would_hold_gil(x: HostArray, results_per_matrix: int) -> bool:
    return x.size * min(x.shape[-2:]) >= _LONG_WORK and math.prod(x.shape[:-2]) * results_per_matrix <= FEW_RESULTS


def _wide_copy(matrix: HostArray) -> HostArray:
    return matrix.astype(np.result_type(matrix, np.float64), order="F")


def _wide_slogdet(x: HostArray) -> tuple[HostArray, HostArray]:
    from scipy.linalg import get_lapack_funcs

    signs, logarithms = np.zeros(x.shape[:-2], np.result_type(x, np.float64)), np.full(x.shape[:-2], -np.inf)
    getrf: Any = get_lapack_funcs("getrf", dtype=signs.dtype)
    for index in np.ndindex(signs.shape):
        factors, pivots, is_singular = getrf(_wide_copy(x[index]), overwrite_a=True)
        if not is_singular:
            diagonal, swaps = factors.diagonal(), np.count_nonzero(pivots != np.arange(len(pivots)))
            turns = diagonal / abs(diagonal) if x.dtype.kind == "c" else np.where(diagonal < 0, -1, 1)
            signs[index], logarithms[index] = (-1) ** swaps * turns.prod(), np.log(abs(diagonal)).sum()
    return signs, logarithms


def _slogdet(x: HostArray) -> Any:
    if not _would_hold_gil(x, 1):
        return np.linalg.slogdet(x)
    signs, logarithms = _wide_slogdet(x)
    return signs.astype(x.dtype), logarithms.astype(x.real.dtype)


def _det(x: HostArray) -> Any:
    if not _would_hold_gil(x, 1):
        return np.linalg.det(x)
    signs, logarithms = _wide_slogdet(x)
    return np.asarray(signs * np.exp(logarithms), x.dtype)


def _qr_of(matrix: HostArray, mode: str) -> Any:
    from scipy.linalg import qr

    return qr(_wide_copy(matrix), overwrite_a=True, mode=mode, check_finite=False)  # type: ignore[call-overload]


def _qr(x: HostArray, mode: str) -> Any:
    if not _would_hold_gil(x, min(x.shape[-2:])):
        return np.linalg.qr(x, mode)  # type: ignore[call-overload]
    *batch, rows, columns = x.shape
    inner = rows if mode == "complete" else min(rows, columns)
    q, r = np.empty((*batch, rows, inner), x.dtype), np.empty((*batch, inner, columns), x.dtype)
    for index in np.ndindex(*batch):
        q[index], r[index] = _qr_of(x[index], "full" if mode == "complete" else "economic")
    return q, r


def _svdvals(x: HostArray) -> Any:
    """A thin matrix has the singular values of its small triangular factor. LAPACK takes the same first step."""
    count = min(x.shape[-2:])
    if not _would_hold_gil(x, count):
        return np.linalg.svdvals(x)
    tall, values = x if x.shape[-1] == count else x.mT, np.empty((*x.shape[:-2], count), x.real.dtype)
    for index in np.ndindex(x.shape[:-2]):
        values[index] = np.linalg.svdvals(_qr_of(tall[index], "raw")[1])
    return values


def _eigvals(x: HostArray) -> Any:
    """Matrices of zeros cost LAPACK next to nothing, and make the results many enough."""
    size = x.shape[-1]
    if x.size * size < _LONG_WORK // 32 or x.size // size > FEW_RESULTS:  # Each multiplication stands for dozens.
        return np.linalg.eigvals(x)
    padded, count = np.zeros((FEW_RESULTS // size + 1, size, size), x.dtype), math.prod(x.shape[:-2])
    padded[:count] = x.reshape(count, size, size)
    return np.linalg.eigvals(padded)[:count].reshape(x.shape[:-1])


linalg = SimpleNamespace(
    **vars(np.linalg) | {"det": _det, "eigvals": _eigvals, "qr": _qr, "slogdet": _slogdet, "svdvals": _svdvals}
)


def cholesky_in_place(matrix: HostArray) -> bool:
    """Overwrites the lower triangle of a row-major matrix with its factor. Returns whether it is positive definite."""
    failure, size = np.zeros(1, np.int64), len(matrix)
    _call("cython_lapack", "potrf", matrix.dtype.char, b"U", size, matrix, size, failure)
    return not failure[0]


def solve_triangular_in_place(matrix: HostArray, sides: HostArray, lower: bool) -> None:
    """Both are row-major and not empty. BLAS is column-major, so it is given the transposed system."""
    (size, count), one = sides.shape, np.ones(1, sides.dtype)
    options = b"R", b"U" if lower else b"L", b"N", b"N"
    _call("cython_blas", "trsm", sides.dtype.char, *options, count, size, one, matrix, size, sides, count)


def _call(library: str, name: str, dtype_code: str, *arguments: bytes | int | HostArray) -> None:
    """Fortran takes all by reference. On a little-endian machine, a 64-bit integer also suits a 32-bit library."""
    arrays = [np.array(it, np.int64) if isinstance(it, int) else np.asarray(it) for it in arguments]
    _routine(library, _PREFIXES[dtype_code] + name)(*(ctypes.c_void_p(it.ctypes.data) for it in arrays))


@functools.cache
def _routine(library: str, name: str) -> Any:
    """Finds it in the table that SciPy exports for Cython."""
    capsule = importlib.import_module(f"scipy.linalg.{library}").__pyx_capi__[name]
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return ctypes.CFUNCTYPE(None)(prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name_of(capsule)))
