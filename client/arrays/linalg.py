"""The `linalg` extension. Axes before the last two are batch axes, and integers are taken as float64.

A factorisation that fails raises `LinAlgError` where its result is read, not at the call.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from teletensor.client.arrays import reductions
from teletensor.client.arrays.arguments import Array, Axes, array_like, home_of, integer, one_axis, reduced_axes
from teletensor.client.arrays.calls import call, call_all, elementwise, operand
from teletensor.client.arrays.creation import eye
from teletensor.client.arrays.data_types import finfo
from teletensor.client.arrays.elementwise import abs, conj, flat_at_zero, real, sqrt, where
from teletensor.client.arrays.floating import floating, floating_together
from teletensor.client.arrays.manipulation import broadcast_to, moveaxis, stack, unstack
from teletensor.client.arrays.products import matmul
from teletensor.client.tensor.rearrangements import Diagonal
from teletensor.common import dtypes
from teletensor.common.errors import InvalidArgumentError


class EigResult(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array


class QRResult(NamedTuple):
    Q: Array
    R: Array


class SlogdetResult(NamedTuple):
    sign: Array
    logabsdet: Array


class SVDResult(NamedTuple):
    U: Array
    S: Array
    Vh: Array


def cholesky(x: Array, /, *, upper: bool = False) -> Array:
    """Reads only the triangle that it returns."""
    x = floating(x)
    return call("ArrayCholesky", x.mT).mT if upper else call("ArrayCholesky", x)


def qr(x: Array, /, mode: str = "reduced") -> Any:
    if mode not in ("reduced", "complete", "r"):
        raise InvalidArgumentError(f"`mode` is 'reduced', 'complete' or 'r', not {mode!r:.80}.")
    result = QRResult(*call_all("ArrayQr", floating(x), full_matrices=mode == "complete"))
    return result.R if mode == "r" else result


def svd(x: Array, /, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    if not compute_uv:
        return svdvals(x)
    x = floating(x)
    return SVDResult(*call_all("ArraySvd", x, full_matrices=bool(full_matrices), Tout=dtypes.real_of(x.dtype)))


def svdvals(x: Array, /) -> Array:
    x = floating(x)
    return call("ArraySpectrum", x, function="svdvals", Tout=dtypes.real_of(x.dtype))


def eigh(x: Array, /) -> EigResult:
    """Reads only the lower triangle."""
    x = floating(x)
    return EigResult(*call_all("ArrayEigh", x, Tout=dtypes.real_of(x.dtype)))


def eigvalsh(x: Array, /) -> Array:
    x = floating(x)
    return call("ArraySpectrum", x, function="eigvalsh", Tout=dtypes.real_of(x.dtype))


def eig(x: Array, /) -> EigResult:
    """Always complex, because the dtype must be known before the values are."""
    x = floating(x)
    return EigResult(*call_all("ArrayEig", x, Tout=dtypes.complex_of(x.dtype)))


def eigvals(x: Array, /) -> Array:
    x = floating(x)
    return call("ArraySpectrum", x, function="eigvals", Tout=dtypes.complex_of(x.dtype))


def det(x: Array, /) -> Array:
    return _without_bfloat16("MatrixDeterminant", floating(x))


def slogdet(x: Array, /) -> SlogdetResult:
    x = floating(x)
    return SlogdetResult(*call_all("ArraySlogdet", x, Tout=dtypes.real_of(x.dtype)))


def inv(x: Array, /) -> Array:
    return _without_bfloat16("MatrixInverse", floating(x))


def solve(x1: Array, x2: Array, /) -> Array:
    matrix, rhs = floating_together("ArraySolve", x1, x2)
    return call("ArraySolve", matrix, rhs[:, None])[..., 0] if rhs.ndim == 1 else call("ArraySolve", matrix, rhs)


def pinv(x: Array, /, *, rtol: Array = None) -> Array:
    x = floating(x)
    return call("ArrayPinv", x, array_like(_cutoff(x, rtol)).astype(dtypes.FLOAT64, copy=False))


def matrix_rank(x: Array, /, *, rtol: Array = None) -> Array:
    x = floating(x)
    if x.ndim < 2:
        return reductions.any(x).astype(dtypes.INT64)
    return reductions.count_nonzero(_significant(svdvals(x), _cutoff(x, rtol)), axis=-1)


def lstsq(a: Array, b: Array, rcond: float | None = None) -> tuple[Array, Array, Array, Array]:
    """The least-squares solution of least norm, the squared residuals, the rank and the singular values. As in NumPy,
    there are residuals only if `a` is tall and of full rank."""
    a, b = map(operand, floating_together("ArraySvd", a, b))
    if a.ndim != 2 or b.ndim not in (1, 2):
        raise InvalidArgumentError(f"lstsq takes a matrix, and a vector or matrix, not shapes {a.shape} and {b.shape}.")
    columns = b[:, None] if b.ndim == 1 else b
    u, s, vh = svd(a, full_matrices=False)
    kept = _significant(s, finfo(a).eps if rcond is not None and rcond < 0 else _cutoff(a, rcond))
    solution = conj(vh).mT @ (conj(u).mT @ columns / where(kept, s, math.inf)[:, None])
    residuals = reductions.sum(_squared(a @ solution - columns), axis=0)
    residuals = residuals[broadcast_to(reductions.all(kept) & (a.shape[0] > a.shape[1]), residuals.shape)]
    return solution[:, 0] if b.ndim == 1 else solution, residuals, reductions.count_nonzero(kept), s


def matrix_power(x: Array, n: int, /) -> Array:
    x, n = operand(x), integer(n, "n")
    if x.ndim < 2 or x.shape[-2] != x.shape[-1]:
        raise InvalidArgumentError(f"Only a square matrix has powers, but the shape is {x.shape}.")
    if n < 0:
        return matrix_power(inv(x), -n)
    if n == 0:
        return broadcast_to(eye(x.shape[-1], dtype=x.dtype, device=home_of(x)), x.shape).copy()
    result = x
    for bit in f"{n:b}"[1:]:
        result = matmul(result, result)
        result = matmul(result, x) if bit == "1" else result
    return result


def diagonal(x: Array, /, *, offset: int = 0) -> Array:
    return operand(x).rearranged(Diagonal(integer(offset, "offset")))


def trace(x: Array, /, *, offset: int = 0, dtype: Any = None) -> Array:
    return reductions.sum(diagonal(x, offset=offset), axis=-1, dtype=dtype)


def outer(x1: Array, x2: Array, /) -> Array:
    x1, x2 = array_like(x1), array_like(x2)
    if x1.ndim != 1 or x2.ndim != 1:
        raise InvalidArgumentError(f"outer takes two vectors, not shapes {x1.shape} and {x2.shape}.")
    return elementwise(np.multiply, x1[:, None], x2)


def cross(x1: Array, x2: Array, /, *, axis: int = -1) -> Array:
    x1, x2 = operand(x1), operand(x2)
    if any(x.shape[one_axis(axis, x.ndim)] != 3 for x in (x1, x2)):
        raise InvalidArgumentError(f"Axis {axis} must have 3 elements, but the shapes are {x1.shape} and {x2.shape}.")
    a, b = unstack(x1, axis=axis), unstack(x2, axis=axis)
    return stack([a[i] * b[j] - a[j] * b[i] for i, j in ((1, 2), (2, 0), (0, 1))], axis=axis)


def vector_norm(x: Array, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Array:
    x = floating(x)

    def total(terms: Array) -> Array:
        return reductions.sum(terms, axis=axis, dtype=dtypes.real_of(x.dtype), keepdims=keepdims)

    match ord:
        case 2 if axis is None and not keepdims and x.dtype is dtypes.FLOAT64 and len(x.known_shape or ()) == 1:
            return sqrt(flat_at_zero(x @ x))  # One op less.
        case 2:
            return sqrt(flat_at_zero(total(_squared(x))))
        case 1:
            return total(abs(x))
        case 0:
            return total(x != 0)
        case math.inf:
            return _largest(abs(x), axis, keepdims)
        case _ if ord == -math.inf:
            return reductions.min(abs(x), axis=axis, keepdims=keepdims)
        case int() | float() | np.integer() | np.floating():
            return flat_at_zero(total(flat_at_zero(abs(x)) ** float(ord))) ** (1 / float(ord))
    raise InvalidArgumentError(f"The `ord` of a vector is a number, not {ord!r:.80}.")


def matrix_norm(x: Array, /, *, keepdims: bool = False, ord: float | str | None = "fro") -> Array:
    x = floating(x)
    if ord in ("fro", None):
        return vector_norm(x, axis=(-2, -1), keepdims=keepdims)
    if ord == "nuc":
        result = reductions.sum(svdvals(x), axis=-1)
    elif ord in (1, -1, 2, -2, math.inf, -math.inf):
        sizes = svdvals(x) if ord in (2, -2) else reductions.sum(abs(x), axis=-2 if ord in (1, -1) else -1)
        result = _largest(sizes, -1, False) if float(ord) > 0 else reductions.min(sizes, axis=-1)
    else:
        raise InvalidArgumentError(f"The `ord` of a matrix is 'fro', 'nuc', or plus or minus 1, 2 or inf, not {ord!r}.")
    return result[..., None, None] if keepdims else result


def norm(x: Array, ord: Any = None, axis: Axes = None, keepdims: bool = False) -> Array:
    """NumPy's function for both kinds of norm: a matrix's if `axis` names two axes, and else a vector's."""
    x = operand(x)
    if ord is None:
        return vector_norm(x, axis=axis, keepdims=keepdims)
    axes = tuple(range(x.ndim)) if axis is None else tuple(np.atleast_1d(axis).tolist())
    if len(axes) == 1:
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=ord)
    if len(axes) != 2:
        raise InvalidArgumentError(f"A norm with an `ord` spans one axis or two, not {len(axes)}.")
    result = matrix_norm(moveaxis(x, axes, (-2, -1)), keepdims=keepdims, ord=ord)
    return moveaxis(result, (-2, -1), axes) if keepdims else result


def _without_bfloat16(op_type: str, x: Array) -> Array:
    """For TensorFlow's ops, which take float16 but not bfloat16."""
    return call(op_type, x.astype(dtypes.FLOAT32)).astype(x.dtype) if x.dtype is dtypes.BFLOAT16 else call(op_type, x)


def _cutoff(x: Array, rtol: Array) -> Array:
    """By default, what rounding alone could make of a singular value of zero."""
    return max(x.shape[-2:], default=0) * finfo(x).eps if rtol is None else rtol


def _significant(singular_values: Array, rtol: Array) -> Array:
    return singular_values > (_largest(singular_values, -1, False) * rtol)[..., None]


def _squared(x: Array) -> Array:
    return real(conj(x) * x) if x.dtype.kind == "c" else x * x


def _largest(magnitudes: Array, axis: Axes, keepdims: bool) -> Array:
    """0 if there are none, where `max` would raise and this op gives minus infinity."""
    largest = call("Max", magnitudes, reduced_axes(magnitudes, axis), keep_dims=bool(keepdims))
    return where(largest < 0, 0, largest)
