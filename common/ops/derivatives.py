"""Gradients of elementwise functions, by NumPy's names for them. TensorFlow's ops and ours share them.

A unary function maps `x` to `y`, and a binary one maps `x` and `y` to `z`. An untracked argument may be a NumPy scalar,
so expressions of that argument alone use NumPy's ufuncs, which keep it on the host.

A derivative with poles or a limited domain is applied with `over` or `times`. Then a branch that `where` did not take
contributes zero instead of NaN.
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
    """`g * factor`, but zero wherever `g` is zero."""
    return xp.op("MulNoNan", factor.astype(g.dtype, copy=False), g)


def conj(x: Array) -> Array:
    return x.conj() if x.dtype.kind == "c" else x


def nonzero(x: Array) -> Array:
    """`x`, with its zeros replaced by ones."""
    return x + (x == 0)


def _direction(xp: Namespace, g: Array, x: Array, y: Array) -> Array:
    return 1j * xp.imag(g * y) / nonzero(x)


def sign(dtype: DType) -> Partials:
    return {"x": _direction} if dtype.kind == "c" else ZERO


def _power_by_base(xp: Namespace, g: Array, x: Array, y: Array) -> Array:
    if not _is_on_host(y):
        return times(xp, g, y * (x + ((x == 0) & (y == 0))) ** (y - 1))  # The slope of x ** 0 is 0 at x = 0 too.
    if y == 2:
        return g * y * x
    return times(xp, g, y * x ** (y - 1)) if y else None


def _power_by_exponent(xp: Namespace, g: Array, x: Array, z: Array) -> Array:
    return times(xp, g, z * np.log(nonzero(x)))


def _by_divisor(xp: Namespace, g: Array, y: Array, y_shape: Shape, z: Array) -> Array:
    return -over(xp, xp.sum_to(times(xp, g, z), y_shape), y)


def _remainder_by_divisor(xp: Namespace, g: Array, x: Array, y: Array, z: Array) -> Array:
    return g * xp.round((z - x) / y)


def over_squared_norm(xp: Namespace, g: Array, x: Array, y: Array) -> Array:
    norm = nonzero(xp.hypot(x, y))
    return g / norm / norm


def _log_of_sum(exp: Callable[[Any], Any]) -> Partials:
    return {"x": lambda xp, g, x, z: times(xp, g, exp(x - z)), "y": lambda xp, g, y, z: times(xp, g, exp(y - z))}


_OF_ONE: dict[str, Callable[..., Any]] = {
    "abs": lambda xp, g, x: xp.real(g) * conj(xp.sign(x)),
    "acos": lambda xp, g, x: -over(xp, g, xp.sqrt((1 - x) * (1 + x))),
    "acosh": lambda xp, g, y: over(xp, g, xp.sinh(y)),
    "asin": lambda xp, g, x: over(xp, g, xp.sqrt((1 - x) * (1 + x))),
    "asinh": lambda xp, g, y: g / xp.cosh(y),
    "atan": lambda xp, g, x: g / (1 + x * x),
    "atanh": lambda xp, g, x: over(xp, g, (1 - x) * (1 + x)),
    "cbrt": lambda xp, g, y: over(xp, g, 3 * y * y),
    "conj": lambda xp, g: conj(g),
    "cos": lambda xp, g, x: -g * xp.sin(x),
    "cosh": lambda xp, g, x: g * xp.sinh(x),
    "deg2rad": lambda xp, g: g * (math.pi / 180),
    "exp": lambda xp, g, y: g * y,
    "exp2": lambda xp, g, y: g * y * math.log(2),
    "expm1": lambda xp, g, x: g * xp.exp(x),
    "fabs": lambda xp, g, x: g * xp.sign(x),
    "log": lambda xp, g, x: over(xp, g, x),
    "log10": lambda xp, g, x: over(xp, g, x * math.log(10)),
    "log1p": lambda xp, g, x: over(xp, g, 1 + x),
    "log2": lambda xp, g, x: over(xp, g, x * math.log(2)),
    "negative": lambda xp, g: -g,
    "positive": lambda xp, g: g,
    "rad2deg": lambda xp, g: g * (180 / math.pi),
    "reciprocal": lambda xp, g, y: -times(xp, g, y * y),
    "sin": lambda xp, g, x: g * xp.cos(x),
    "sinh": lambda xp, g, x: g * xp.cosh(x),
    "sqrt": lambda xp, g, y: over(xp, g, 2 * y),
    "square": lambda xp, g, x: g * 2 * x,
    "tan": lambda xp, g, y: g * (1 + y * y),
    "tanh": lambda xp, g, y: xp.op("TanhGrad", y, g),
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
_POWER: Partials = {"x": _power_by_base, "y": _power_by_exponent}
_REMAINDER: Partials = {"x": lambda xp, g: g, "y": _remainder_by_divisor}

OF: dict[str, Partials] = {
    **dict.fromkeys(_STEPS, ZERO),
    **{name: {"x": function} for name, function in _OF_ONE.items()},
    **dict.fromkeys(["maximum", "minimum", "fmax", "fmin"], _EXTREME),
    **dict.fromkeys(["pow", "float_power"], _POWER),
    **dict.fromkeys(["remainder", "fmod"], _REMAINDER),
    "add": {"x": lambda xp, g: g, "y": lambda xp, g: g},
    "subtract": {"x": lambda xp, g: g, "y": lambda xp, g, y_shape: -xp.sum_to(g, y_shape)},
    "multiply": {"x": lambda xp, g, y: g * y, "y": lambda xp, g, x: g * x},
    "divide": {"x": lambda xp, g, y: over(xp, g, y), "y": _by_divisor},
    "atan2": {
        "x": lambda xp, g, x, y: over_squared_norm(xp, g * y, x, y),
        "y": lambda xp, g, x, y: over_squared_norm(xp, -g * x, x, y),
    },
    "hypot": {"x": lambda xp, g, x, z: g * x / nonzero(z), "y": lambda xp, g, y, z: g * y / nonzero(z)},
    "copysign": {"x": lambda xp, g, x, z: g * xp.sign(x) * xp.sign(z)},
    "heaviside": {"y": lambda xp, g, x: g * (x == 0)},
    "logaddexp": _log_of_sum(np.exp),
    "logaddexp2": _log_of_sum(np.exp2),
    "nextafter": {"x": lambda xp, g: g},
}
