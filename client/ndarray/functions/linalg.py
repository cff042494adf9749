"""`np.linalg`, where it has more arguments than the standard's, or must raise `LinAlgError` at the call."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from teletensor import array_api as xp
from teletensor.client.arrays.arguments import Array, array_like, distinct_axes, home_of, together
from teletensor.client.arrays.calls import operand
from teletensor.client.arrays.checks import settled
from teletensor.client.arrays.floating import floating
from teletensor.client.ndarray.table import implements
from teletensor.common.errors import InvalidArgumentError, LinAlgError, UnimplementedError


@implements(np.linalg.cholesky)
def cholesky(a: Array, /, *, upper: bool = False) -> Array:
    return settled(xp.linalg.cholesky(_square(a), upper=upper), LinAlgError)


@implements(np.linalg.inv)
def inv(a: Array) -> Array:
    return settled(xp.linalg.inv(_square(a)), LinAlgError)


@implements(np.linalg.solve)
def solve(a: Array, b: Array) -> Array:
    return settled(xp.linalg.solve(_square(a), array_like(b)), LinAlgError)


@implements(np.linalg.det)
def det(a: Array) -> Array:
    return xp.linalg.det(_square(a))


@implements(np.linalg.slogdet)
def slogdet(a: Array) -> Any:
    return xp.linalg.slogdet(_square(a))


@implements(np.linalg.matrix_power)
def matrix_power(a: Array, n: int) -> Array:
    result = xp.linalg.matrix_power(_square(a), n)
    return settled(result, LinAlgError) if n < 0 else result


@implements(np.linalg.lstsq)
def lstsq(a: Array, b: Array, rcond: float | None = None) -> Any:
    a, b = together(a, b)
    if a.ndim != 2 or b.ndim > 2 or b.shape[:1] != a.shape[:1]:
        raise LinAlgError(f"lstsq takes a matrix and as many rows of results, not shapes {a.shape} and {b.shape}.")
    solution, residuals, rank, singular_values = xp.linalg.lstsq(a, b, rcond)
    return settled(solution, LinAlgError), residuals, rank.astype(np.int32), singular_values


@implements(np.linalg.qr)
def qr(a: Array, mode: str = "reduced") -> Any:
    if mode == "raw":
        raise UnimplementedError("Workers do not give a factorisation's reflectors.")
    return xp.linalg.qr(_matrix(a), mode)


@implements(np.linalg.svd)
def svd(a: Array, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False) -> Any:
    return settled(xp.linalg.svd(_matrix(a, hermitian), full_matrices, compute_uv), LinAlgError)


@implements(np.linalg.svdvals)
def svdvals(x: Array, /) -> Array:
    return svd(x, compute_uv=False)


@implements(np.linalg.pinv)
def pinv(a: Array, rcond: Array = None, hermitian: bool = False, *, rtol: Array = 1e-15) -> Array:
    return settled(xp.linalg.pinv(_matrix(a, hermitian), rtol=rtol if rcond is None else rcond), LinAlgError)


@implements(np.linalg.matrix_rank)
def matrix_rank(A: Array, tol: Array = None, hermitian: bool = False, *, rtol: Array = None) -> Array:
    if tol is not None and rtol is not None:
        raise InvalidArgumentError("Give `tol` or `rtol`, but not both.")
    if (a := operand(A)).ndim < 2:
        return xp.linalg.matrix_rank(a)
    if tol is None:
        return settled(xp.linalg.matrix_rank(_matrix(a, hermitian), rtol=rtol), LinAlgError)
    return xp.count_nonzero(svdvals(_matrix(a, hermitian)) > array_like(tol)[..., None], axis=-1)


@implements(np.linalg.eigh)
def eigh(a: Array, UPLO: str = "L") -> Any:
    return settled(xp.linalg.eigh(_as_lower(a, UPLO)), LinAlgError)


@implements(np.linalg.eigvalsh)
def eigvalsh(a: Array, UPLO: str = "L") -> Array:
    return settled(xp.linalg.eigvalsh(_as_lower(a, UPLO)), LinAlgError)


@implements(np.linalg.eig)
def eig(a: Array) -> Any:
    """NumPy's results are real if a real matrix has only real eigenvalues, so this waits to see."""
    result = xp.linalg.eig(a := _square(a))
    return type(result)(*map(xp.real, result)) if _is_real(a, result.eigenvalues) else result


@implements(np.linalg.eigvals)
def eigvals(a: Array) -> Array:
    values = xp.linalg.eigvals(a := _square(a))
    return xp.real(values) if _is_real(a, values) else values


@implements(np.linalg.cond)
def cond(x: Array, p: Any = None) -> Array:
    x = floating(_matrix(x))
    if 0 in x.shape[-2:]:
        raise LinAlgError(f"A matrix of shape {x.shape} has no condition number.")
    if p in (None, 2, -2):
        sizes = svdvals(x)
        ratio = sizes[..., -1] / sizes[..., 0] if p == -2 else sizes[..., 0] / sizes[..., -1]
        return xp.where(xp.isnan(ratio), math.inf, ratio)
    is_singular = slogdet(x).sign == 0
    identity = xp.eye(x.shape[-1], dtype=x.dtype, device=home_of(x))
    inverse = xp.linalg.inv(xp.where(is_singular[..., None, None], identity, x))
    return xp.where(is_singular, math.inf, xp.linalg.matrix_norm(x, ord=p) * xp.linalg.matrix_norm(inverse, ord=p))


@implements(np.linalg.multi_dot)
def multi_dot(arrays: Sequence[Array]) -> Array:
    chain = together(*arrays)
    if len(chain) < 2:
        raise InvalidArgumentError("multi_dot takes at least two arrays.")
    if len(chain) == 2:
        return chain[0].dot(chain[1])
    if any(x.ndim != 2 for x in chain[1:-1]) or not {chain[0].ndim, chain[-1].ndim} <= {1, 2}:
        raise LinAlgError("multi_dot takes matrices, and at either end also a vector.")
    ends = [x.shape[end] if x.ndim == 2 else 1 for x, end in ((chain[0], 0), (chain[-1], 1))]
    cuts = _cheapest_cuts([ends[0], *(x.shape[0] for x in chain[1:]), ends[1]])

    def product(start: int, stop: int) -> Array:
        return (
            chain[start] if stop - start == 1 else product(start, cuts[start, stop]) @ product(cuts[start, stop], stop)
        )

    return product(0, len(chain))


@implements(np.linalg.tensorinv)
def tensorinv(a: Array, ind: int = 2) -> Array:
    if ind <= 0:
        raise InvalidArgumentError(f"`ind` must be positive, but is {ind}.")
    a = operand(a)
    return inv(a.reshape(math.prod(a.shape[ind:]), -1)).reshape(a.shape[ind:] + a.shape[:ind])


@implements(np.linalg.tensorsolve)
def tensorsolve(a: Array, b: Array, axes: Sequence[int] | None = None) -> Array:
    a, b = together(a, b)
    if axes is not None:
        a = xp.moveaxis(a, distinct_axes(axes, a.ndim), range(-len(axes), 0))
    unknowns = math.prod(shape := a.shape[b.ndim - a.ndim :])
    if a.size != unknowns**2:
        raise LinAlgError(f"Shapes {a.shape} and {b.shape} do not have as many equations as unknowns.")
    return solve(a.reshape(unknowns, unknowns), b.reshape(-1)).reshape(shape)


def _matrix(a: Array, hermitian: bool = False) -> Array:
    """As in NumPy, a Hermitian matrix is read from its lower triangle."""
    if (a := operand(a)).ndim < 2:
        raise LinAlgError(f"A matrix has at least 2 dimensions, but the shape is {a.shape}.")
    if not hermitian:
        return a
    below = xp.tril(_square(a), k=-1)
    return below + below.conj().mT + xp.triu(xp.tril(xp.real(a)))


def _square(a: Array) -> Array:
    shape = (a := operand(a)).known_shape  # If it is not known yet, the worker checks it.
    if shape is not None and (len(shape) < 2 or shape[-2] != shape[-1]):
        raise LinAlgError(f"Shape {shape} does not end in a square matrix.")
    return a


def _as_lower(a: Array, triangle: str) -> Array:
    if triangle.upper() not in ("L", "U"):
        raise InvalidArgumentError(f"`UPLO` is 'L' or 'U', not {triangle!r:.80}.")
    return _square(a) if triangle.upper() == "L" else _square(a).conj().mT


def _is_real(a: Array, eigenvalues: Array) -> bool:
    return a.dtype.kind != "c" and not xp.any(xp.imag(eigenvalues))


def _cheapest_cuts(sizes: list[int]) -> dict[tuple[int, int], int]:
    """Where to split each run of a chain of matrices, the `i`th of which is `sizes[i]` by `sizes[i + 1]`."""
    costs, cuts = {(start, start + 1): 0 for start in range(len(sizes) - 1)}, {}
    for length in range(2, len(sizes)):
        for start, stop in enumerate(range(length, len(sizes))):
            costs[start, stop], cuts[start, stop] = min(
                (costs[start, cut] + costs[cut, stop] + sizes[start] * sizes[cut] * sizes[stop], cut)
                for cut in range(start + 1, stop)
            )
    return cuts
