"""The `special` extension: `scipy.special` on workers. Integers are taken as float64."""

import math
from collections.abc import Callable

from teletensor.client.arrays import reductions
from teletensor.client.arrays.arguments import Array, Axes, integer, reduced_axes
from teletensor.client.arrays.calls import call, operand
from teletensor.client.arrays.elementwise import abs, exp, isfinite, log, log1p, real, sign, where
from teletensor.client.arrays.floating import floating, floating_together
from teletensor.client.arrays.manipulation import broadcast_arrays
from teletensor.common.errors import InvalidArgumentError, InvalidTypeError
from teletensor.common.ops.families.special import FUNCTIONS, OP_TYPES, TAKE_COMPLEX


def scipy_function(name: str) -> Callable[..., Array]:
    op_types = {count: OP_TYPES[count] for count, names in FUNCTIONS.items() if name in names}

    def function(*arguments: Array) -> Array:
        op_type = op_types.get(len(arguments))
        if op_type is None:
            raise InvalidTypeError(f"{name} takes {' or '.join(map(str, op_types))} arguments, not {len(arguments)}.")
        inputs = floating_together(op_type, *arguments)
        if inputs[0].dtype.kind == "c" and name not in TAKE_COMPLEX:
            raise InvalidTypeError(f"{name} takes real numbers, not {inputs[0].dtype}.")
        return call(op_type, *inputs, function=name)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"`scipy.special.{name}`, computed on a worker."
    return function


gammaln = scipy_function("gammaln")
_zeta = scipy_function("zeta")


def zeta(x: Array, q: Array = None) -> Array:
    """Riemann's zeta function, or with `q` Hurwitz's."""
    return _zeta(x) if q is None else _zeta(x, q)


def multigammaln(a: Array, d: int) -> Array:
    """NaN where `a` is at most `(d - 1) / 2`. SciPy raises there, which would take a round trip."""
    a, d = floating(a), integer(d, "d")
    if d < 1:
        raise InvalidArgumentError(f"The dimension `d` must be positive, but is {d}.")
    total = sum(gammaln(a - step / 2) for step in range(d)) + d * (d - 1) / 4 * math.log(math.pi)
    return where(a > (d - 1) / 2, total, math.nan)


def softmax(x: Array, axis: Axes = None) -> Array:
    x = floating(x)
    if axis == -1 and x.dtype.kind != "c":
        return call("Softmax", x)
    weights = exp(x - _peak(x, axis))
    return weights / reductions.sum(weights, axis=axis, keepdims=True)


def log_softmax(x: Array, axis: Axes = None) -> Array:
    x = floating(x)
    shifted = x - _finite(_peak(x, axis))
    return shifted - log(reductions.sum(exp(shifted), axis=axis, keepdims=True))


def logsumexp(a: Array, axis: Axes = None, b: Array = None, keepdims: bool = False, return_sign: bool = False) -> Array:
    """`log(sum(b * exp(a)))` without overflow. With `return_sign`, that of the sum's magnitude, and the sum's sign."""
    if b is None:
        a = floating(a)
    else:
        a, b = broadcast_arrays(*map(operand, floating_together("Mul", a, b)))
        a = where(b == 0, -math.inf, a)  # A term without weight counts for nothing, even if it is infinite.
    peak = _finite(_peak(a, axis))
    shifted = a - peak
    terms = exp(shifted) if b is None else b * exp(shifted)
    total = reductions.sum(terms, axis=axis, keepdims=True)
    if b is None and a.dtype.kind != "c":
        # The peak's term is exactly 1, and would swamp tiny terms. So it is left out of the sum, for `log1p`.
        is_peak = shifted == 0
        peaks = reductions.sum(is_peak, axis=axis, dtype=a.dtype, keepdims=True)
        logarithm = log1p(reductions.sum(terms - is_peak, axis=axis, keepdims=True) + (peaks - 1))
    else:
        logarithm = log(abs(total) if return_sign else total)
    results = [logarithm + peak, sign(total)] if return_sign else [logarithm + peak]
    if not keepdims:  # Unlike `squeeze`, a sum does not need to know the shape.
        results = [reductions.sum(result, axis=axis) for result in results]
    return tuple(results) if return_sign else results[0]


def _peak(x: Array, axis: Axes) -> Array:
    """What to subtract so that `exp` cannot overflow. It cancels out, so it needs no gradient."""
    # Unlike `max`, this op takes an empty axis.
    return call("Max", call("StopGradient", real(x)), reduced_axes(x, axis), keep_dims=True)


def _finite(x: Array) -> Array:
    return where(isfinite(x), x, 0)
