"""Gradients of elementwise functions, by NumPy's names for them. TensorFlow's ops and ours share them.

A unary function maps `x` to `y`, and a binary one maps `x` and `y` to `z`. An untracked argument may be a NumPy scalar,
so expressions of that argument alone use NumPy's ufuncs, which keep it on the host.

Most functions here return the derivative alone. One that is a quotient takes `g` and uses `over`, since the reciprocal
of a tiny divisor could overflow.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from teletensor.common.dtypes import DType
from teletensor.common.ops.gradients import ZERO, Partials
from teletensor.common.ops.registry import Array, Namespace
from teletensor.common.specs import Shape


def _is_on_host(x: Array) -> bool:
    return isinstance(x, np.generic)


def over(xp: Namespace, g: Array, divisor: Array) -> Array:
    """`g / divisor`, but zero wherever `g` is zero."""
    if _is_on_host(divisor) and abs(divisor) > 0:
        return g / divisor
    return xp.op("Xdivy", g, divisor.astype(g.dtype, copy=False))


def times(xp: Namespace, g: Array, factor: Array) -> Array:
    """`g * factor`, but zero wherever `g` is zero. Clearing the product by a mask would lose its derivative by `g`."""
    if _is_on_host(factor) and np.isfinite(factor):
        return g * factor
    if factor.dtype != g.dtype:
        dtype = xp.result_type(g, factor) if factor.dtype.kind == "c" else g.dtype
        g, factor = g.astype(dtype, copy=False), factor.astype(dtype, copy=False)
    return xp.op("MulNoNan", factor, g)


def times_either(xp: Namespace, g: Array, factor: Array) -> Array:
    """`g * factor`, but zero wherever either is zero: the gradient of an op that keeps the zeros of `factor`."""
    return times(xp, xp.where((factor == 0) & ~xp.isfinite(g), 0, g), factor)


def conj(x: Array) -> Array:
    return x.conj() if x.dtype.kind == "c" else x


def nonzero(x: Array) -> Array:
    """`x`, with its zeros replaced by ones."""
    return x + (x == 0)


def _direction(xp: Namespace, g: Array, x: Array, y: Array) -> Array:
    return over(xp, 1j * xp.imag(times(xp, g, y)), nonzero(x))


def sign(dtype: DType) -> Partials:
    return {"x": _direction} if dtype.kind == "c" else ZERO


def _power_by_base(xp: Namespace, x: Array, y: Array) -> Array:
    if not _is_on_host(y):
        return y * (x + ((x == 0) & (y == 0))) ** (y - 1)  # The slope of x ** 0 is 0 at x = 0 too.
    if y == 2:
        return y * x
    return y * x ** y.dtype.type(y - 1) if y else None


def _by_divisor(xp: Namespace, g: Array, y: Array, y_shape: Shape, z: Array) -> Array:
    return -over(xp, xp.sum_to(times(xp, g, z), y_shape), y)


def over_squared_norm(xp: Namespace, numerator: Array, x: Array, y: Array) -> Array:
    norm = nonzero(xp.hypot(x, y))
    return numerator / norm / norm


def _log_of_sum(exp: Callable[[Any], Any]) -> Partials:
    return {"x": lambda xp, x, z: exp(x - z), "y": lambda xp, y, z: exp(y - z)}


_OF_ONE: dict[str, Callable[..., Any]] = {
    "abs": lambda xp, g, x: times(xp, xp.real(g), conj(xp.sign(x))),
    "acos": lambda xp, g, x: -over(xp, g, xp.sqrt((1 - x) * (1 + x))),
    "acosh": lambda xp, g, y: over(xp, g, xp.sinh(y)),
    "asin": lambda xp, g, x: over(xp, g, xp.sqrt((1 - x) * (1 + x))),
    "asinh": lambda xp, g, y: over(xp, g, xp.cosh(y)),
    "atan": lambda xp, g, x: over(xp, g, 1 + x * x),
    "atanh": lambda xp, g, x: over(xp, g, (1 - x) * (1 + x)),
    "cbrt": lambda xp, g, y: over(xp, g, 3 * y * y),
    "conj": lambda xp, g: conj(g),
    "cos": lambda xp, x: -xp.sin(x),
    "cosh": lambda xp, x: xp.sinh(x),
    "deg2rad": lambda xp, g: g * (math.pi / 180),
    "exp": lambda xp, y: y,
    "exp2": lambda xp, y: y * math.log(2),
    "expm1": lambda xp, x: xp.exp(x),
    "fabs": lambda xp, x: xp.sign(x),
    "log": lambda xp, g, x: over(xp, g, x),
    "log10": lambda xp, g, x: over(xp, g, x * math.log(10)),
    "log1p": lambda xp, g, x: over(xp, g, 1 + x),
    "log2": lambda xp, g, x: over(xp, g, x * math.log(2)),
    "negative": lambda xp, g: -g,
    "positive": lambda xp, g: g,
    "rad2deg": lambda xp, g: g * (180 / math.pi),
    "reciprocal": lambda xp, y: -(y * y),
    "sin": lambda xp, x: xp.cos(x),
    "sinh": lambda xp, x: xp.cosh(x),
    "sqrt": lambda xp, g, y: over(xp, g, 2 * y),
    "square": lambda xp, x: 2 * x,
    "tan": lambda xp, y: 1 + y * y,
    "tanh": lambda xp, y: 1 - y * y,
}
_STEPS = """ceil floor rint trunc floor_divide bitwise_invert isfinite isinf isnan logical_not signbit bitwise_and
    bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor equal gcd greater greater_equal lcm less less_equal
    logical_and logical_or logical_xor not_equal""".split()  # noqa: SIM905

# At a tie, `y` gets the whole gradient. That takes one comparison where splitting it would take two, and it gives
# `maximum(x, 0)` a slope of 0 at 0, like Relu.
_EXTREME: Partials = {
    "x": lambda xp, g, y, z: xp.where(z != y, g, 0),
    "y": lambda xp, g, y, z: xp.where(z == y, g, 0),
}
_POWER: Partials = {"x": _power_by_base, "y": lambda xp, x, z: z * np.log(nonzero(x))}
_REMAINDER: Partials = {"x": lambda xp, g: g, "y": lambda xp, x, y, z: xp.round((z - x) / y)}

OF: dict[str, Partials] = {
    **dict.fromkeys(_STEPS, ZERO),
    **{name: {"x": function} for name, function in _OF_ONE.items()},
    **dict.fromkeys(["maximum", "minimum", "fmax", "fmin"], _EXTREME),
    **dict.fromkeys(["pow", "float_power"], _POWER),
    **dict.fromkeys(["remainder", "fmod"], _REMAINDER),
    "add": {"x": lambda xp, g: g, "y": lambda xp, g: g},
    "subtract": {"x": lambda xp, g: g, "y": lambda xp, g, y_shape: -xp.sum_to(g, y_shape)},
    "multiply": {"x": lambda xp, y: y, "y": lambda xp, x: x},
    "divide": {"x": lambda xp, g, y: over(xp, g, y), "y": _by_divisor},
    "atan2": {
        "x": lambda xp, x, y: over_squared_norm(xp, y, x, y),
        "y": lambda xp, x, y: over_squared_norm(xp, -x, x, y),
    },
    "hypot": {"x": lambda xp, x, z: x / nonzero(z), "y": lambda xp, y, z: y / nonzero(z)},
    "copysign": {"x": lambda xp, x, z: xp.sign(x) * xp.sign(z)},
    "heaviside": {"y": lambda xp, g, x: g * (x == 0)},
    "logaddexp": _log_of_sum(np.exp),
    "logaddexp2": _log_of_sum(np.exp2),
    "nextafter": {"x": lambda xp, g: g},
}
