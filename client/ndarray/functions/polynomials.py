"""Polynomials as vectors of coefficients, with the highest power first."""

from typing import Any

import numpy as np

from teletensor import array_api as xp
from teletensor.client.arrays.arguments import Array, array_like, home_of, integer, together
from teletensor.client.arrays.calls import operand
from teletensor.client.arrays.floating import floating
from teletensor.client.ndarray.functions.linalg import eigvals, inv, lstsq
from teletensor.client.ndarray.table import implements
from teletensor.client.support import callsite
from teletensor.client.support.handlers import caller_may_catch
from teletensor.client.tensor.interpreter import is_tracing
from teletensor.client.tensor.operand import Operand
from teletensor.common import dtypes
from teletensor.common.errors import InvalidArgumentError, InvalidTypeError, UnimplementedError


@implements(np.vander, creates=True)
def vander(x: Array, N: int | None = None, increasing: bool = False) -> Array:
    (x,) = _coefficients(x, least_rank=1)
    x, count = x.astype(xp.result_type(x, dtypes.INT64), copy=False), x.size if N is None else integer(N, "N")
    factors = xp.where(
        xp.arange(max(count, 0), device=home_of(x)) == 0, 1, xp.broadcast_to(x[:, None], (x.size, count))
    )
    powers = factors.cumprod(1, x.dtype)
    return powers if increasing else powers[:, ::-1].copy()


@implements(np.polyval)
def polyval(p: Array, x: Array) -> Array:
    if isinstance(x, np.poly1d):
        raise UnimplementedError("NumPy composes polynomials.")
    p = array_like(p)
    x = x if isinstance(x, Operand) else xp.asarray(x, device=home_of(p))
    result = xp.zeros_like(x)
    for coefficient in p:
        result = result * x + coefficient
    return result


@implements(np.polyfit)
def polyfit(
    x: Array, y: Array, deg: int, rcond: float | None = None, full: bool = False, w: Array = None, cov: Any = False
) -> Any:
    x, y, *weights = map(floating, together(x, y) if w is None else together(x, y, w))
    if deg < 0:
        raise InvalidArgumentError(f"`deg` must not be negative, but is {deg}.")
    if x.ndim != 1 or not x.size or y.ndim > 2 or y.shape[:1] != x.shape or any(it.shape != x.shape for it in weights):
        raise InvalidTypeError(f"`x` and `w` must be vectors with an element for each row of `y`, of shape {y.shape}.")
    rcond = x.size * xp.finfo(x).eps if rcond is None else rcond
    design, by_row = vander(x, int(deg) + 1), (..., *[None] * (y.ndim - 1))
    for weight in weights:
        design, y = design * weight[:, None], (y * weight[by_row]).astype(y.dtype, copy=False)
    norms = xp.sqrt((design * design).sum(0))  # Columns of one length are far better conditioned.
    design, (points, unknowns) = design / norms, design.shape
    solution, residuals, rank, singular_values = lstsq(design, y, rcond)
    coefficients = solution / norms[by_row]
    if full:
        return coefficients, residuals, rank, singular_values, rcond
    if points < unknowns or (not is_tracing() and caller_may_catch(np.exceptions.RankWarning) and rank < unknowns):
        callsite.warn(np.exceptions.RankWarning("Polyfit may be poorly conditioned"))
    if not cov:
        return coefficients
    covariance = (inv(design.T @ design) / (norms[:, None] * norms))[by_row]
    if cov == "unscaled":
        return coefficients, covariance
    if points <= unknowns:
        raise InvalidArgumentError(f"Scaling the covariance takes more than {unknowns} points, but there are {points}.")
    return coefficients, covariance * (residuals / (points - unknowns))


@implements(np.polyadd)
def polyadd(a1: Array, a2: Array) -> Array:
    return np.add(*_equally_long(*_coefficients(a1, a2)))


@implements(np.polysub)
def polysub(a1: Array, a2: Array) -> Array:
    return np.subtract(*_equally_long(*_coefficients(a1, a2)))


@implements(np.polymul)
def polymul(a1: Array, a2: Array) -> Array:
    factors = [p if p.size else xp.zeros_like(p.sum(keepdims=True, dtype=p.dtype)) for p in _coefficients(a1, a2)]
    return xp.convolve(*(_from_first(p, p != 0) for p in factors))


@implements(np.polydiv)
def polydiv(u: Array, v: Array) -> tuple[Array, Array]:
    u, v = map(floating, _coefficients(u, v))
    remainder = u.astype(xp.result_type(u, v))
    quotient = xp.zeros(max(u.size - v.size + 1, 1), dtype=remainder.dtype, device=home_of(u))
    scale = 1 / v[0]
    for power in range(u.size - v.size + 1):
        quotient[power] = factor = scale * remainder[power]
        remainder[power : power + v.size] -= factor * v
    return quotient, _from_first(remainder, ~(abs(remainder) <= 1e-8))


@implements(np.polyder)
def polyder(p: Array, m: int = 1) -> Array:
    (p,) = _coefficients(p, least_rank=1)
    for _ in range(min(_order(m), p.size + 1)):
        p = p[:-1] * xp.arange(p.size - 1, 0, -1, device=home_of(p))
    return p


@implements(np.polyint)
def polyint(p: Array, m: int = 1, k: Array = None) -> Array:
    p, constants = _coefficients(p, 0.0 if k is None else k)
    if 1 != constants.size < _order(m):
        raise InvalidArgumentError(f"`k` needs one constant, or one for each of {m} integrations.")
    for step in range(_order(m)):
        constant = constants if constants.size == 1 else constants[step : step + 1]
        p = xp.concat([p / xp.arange(p.size, 0, -1, device=home_of(p)), constant])
    return p


@implements(np.poly)
def poly(seq_of_zeros: Array) -> Any:
    """For complex zeros it waits, since the result is real if they come in conjugate pairs."""
    zeros = operand(seq_of_zeros)
    (zeros,) = _coefficients(eigvals(zeros) if zeros.ndim == 2 and zeros.size else zeros)
    if not zeros.size:
        return 1.0
    zeros = zeros.astype(np.mintypecode(zeros.dtype.char), copy=False)
    factors = xp.stack([xp.ones_like(zeros), -zeros], axis=1)
    product = factors[0].copy()
    for factor in factors[1:]:
        product = xp.convolve(product, factor)
    is_real = zeros.dtype.kind == "c" and bool((xp.sort(zeros) == xp.sort(zeros.conj())).all())
    return xp.real(product) if is_real else product


@implements(np.roots)
def roots(p: Array) -> Array:
    """The eigenvalues of the companion matrix. Their number and dtype depend on the values, so it waits."""
    (p,) = _coefficients(p)
    (present,) = np.nonzero((p != 0).numpy())
    if len(present) < 2:
        return xp.zeros(p.size - 1 - present[0] if len(present) else 0, device=home_of(p))
    kept = floating(p[present[0] : present[-1] + 1])
    below = xp.eye(kept.size - 2, kept.size - 1, dtype=kept.dtype, device=home_of(p))
    found = eigvals(xp.concat([-kept[None, 1:] / kept[0], below]))
    return xp.concat([found, np.zeros(p.size - 1 - present[-1], found.dtype)])


def _coefficients(*given: Any, least_rank: int = 0) -> list[Array]:
    if any(isinstance(p, np.poly1d) for p in given):
        raise UnimplementedError("NumPy gives a poly1d for a poly1d.")
    arrays = together(*given)
    if any(not least_rank <= p.ndim <= 1 for p in arrays):
        raise InvalidArgumentError(f"This takes vectors, not shapes {' and '.join(str(p.shape) for p in arrays)}.")
    return [p.reshape(-1) for p in arrays]


def _equally_long(*polynomials: Array) -> list[Array]:
    length = max(p.size for p in polynomials)
    return [p if p.size == length else xp.concat([np.zeros(length - p.size, p.dtype), p]) for p in polynomials]


def _from_first(p: Array, is_significant: Array) -> Array:
    """Without the leading coefficients that do not count, but with at least the last."""
    return p[(is_significant.cumsum() > 0) | (xp.arange(p.size, device=home_of(p)) == p.size - 1)]


def _order(m: int) -> int:
    if int(m) < 0:
        raise InvalidArgumentError(f"The order `m` must not be negative, but is {m}.")
    return int(m)
