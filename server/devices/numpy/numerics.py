"""The scalar functions and matrix factorisations that the array API standard lacks."""

import contextlib
import math

import numpy as np

from teletensor.common.dtypes import HostArray
from teletensor.common.errors import LinAlgError
from teletensor.server.devices.numpy.lapack import cholesky_in_place, solve_triangular_in_place

__all__ = ["cholesky_or_nan", "complex_from_parts", "inverse", "solve", "solve_triangular", "truncate_mantissa"]

_SINGULAR = "the matrix is not invertible"
_LARGE_MATRIX = 128


def complex_from_parts(real: HostArray, imag: HostArray) -> HostArray:
    """Unlike `real + 1j * imag`, keeps an infinity or NaN in one part out of the other."""
    result = np.empty(np.broadcast(real, imag).shape, np.result_type(real, np.complex64))
    result.real, result.imag = real, imag
    return result


def truncate_mantissa(x: HostArray, dropped_bits: int) -> HostArray:
    """Clears the lowest bits of real floats."""
    cleared = x.view(f"u{x.itemsize}") >> dropped_bits << dropped_bits
    # A NaN whose payload lies wholly in those bits would become an infinity.
    return np.where(np.isnan(x), x, cleared.view(x.dtype))


def cholesky_or_nan(matrices: HostArray) -> HostArray:
    """The lower factors, all NaN below and on the diagonal for a matrix that is not positive definite."""
    if not matrices.size:  # NumPy would loop over the batch, which can be huge when it is empty.
        return matrices
    if matrices.shape[-1] >= _LARGE_MATRIX:
        return _cholesky_by_matrix(matrices)
    with contextlib.suppress(np.linalg.LinAlgError):
        return np.linalg.cholesky(matrices)
    # NumPy fails the whole batch and does not say which matrix was at fault.
    factors = np.tril(np.full(matrices.shape, np.nan, matrices.dtype))
    for index in np.ndindex(matrices.shape[:-2]):
        with contextlib.suppress(np.linalg.LinAlgError):
            factors[index] = np.linalg.cholesky(matrices[index])
    return factors


def _cholesky_by_matrix(matrices: HostArray) -> HostArray:
    """In double precision, as NumPy's is, but without transposing to column-major order and back, which is slow."""
    wide = np.result_type(matrices, np.float64)
    factors, is_lower = np.zeros(matrices.shape, matrices.dtype), np.tri(matrices.shape[-1], dtype=bool)
    for index in np.ndindex(matrices.shape[:-2]):
        factor = matrices[index].astype(wide, order="C")
        if not cholesky_in_place(factor):
            factor[...] = np.nan
        np.copyto(factors[index], factor, "same_kind", where=is_lower)
    return factors


def inverse(matrices: HostArray) -> HostArray:
    """`linalg.inv` with a typed error: the standard does not say what a singular matrix does."""
    if not matrices.size:
        return matrices
    try:
        return np.linalg.inv(matrices)
    except np.linalg.LinAlgError:
        raise LinAlgError(_SINGULAR) from None


def solve(matrices: HostArray, rhs: HostArray) -> HostArray:
    """`linalg.solve` with a typed error."""
    try:
        return np.linalg.solve(matrices, rhs)
    except np.linalg.LinAlgError:
        raise LinAlgError(_SINGULAR) from None


def solve_triangular(matrices: HostArray, rhs: HostArray, *, lower: bool) -> HostArray:
    """Reads one triangle only and broadcasts the batch axes. A zero on the diagonal gives infinities or NaN."""
    batch = np.broadcast_shapes(matrices.shape[:-2], rhs.shape[:-2])
    solution = np.empty(batch + rhs.shape[-2:], rhs.dtype)
    if solution.size:
        # BLAS takes one system per call, so Python loops over either systems or rows: whichever are fewer.
        fill = _substitute_by_system if math.prod(batch) <= matrices.shape[-1] else _substitute_by_row
        fill(solution, matrices, rhs, lower)
    return solution


def _substitute_by_system(solution: HostArray, matrices: HostArray, rhs: HostArray, lower: bool) -> None:
    batch = solution.shape[:-2]
    matrices, solution[...] = np.broadcast_to(matrices, batch + matrices.shape[-2:]), rhs
    for index in np.ndindex(batch):
        solve_triangular_in_place(np.require(matrices[index], solution.dtype, ("C", "A")), solution[index], lower)


def _substitute_by_row(solution: HostArray, matrices: HostArray, rhs: HostArray, lower: bool) -> None:
    size = matrices.shape[-1]
    for row in range(size) if lower else reversed(range(size)):
        solved = slice(row) if lower else slice(row + 1, size)
        known = np.einsum("...k,...kj->...j", matrices[..., row, solved], solution[..., solved, :])
        solution[..., row, :] = (rhs[..., row, :] - known) / matrices[..., row, row, None]
