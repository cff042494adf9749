"""Elementwise arithmetic. Binary ops broadcast, and integers wrap on overflow."""

import functools
from collections.abc import Callable

import numpy as np

from teletensor.common.dtypes import FLOATS, INDICES, INEXACT, NUMBERS, REALS, SIGNED, UINT8, DType
from teletensor.common.errors import InvalidArgumentError
from teletensor.common.ops import attrs, derivatives, elementwise, rules
from teletensor.common.ops.attrs import Attrs
from teletensor.common.ops.derivatives import OF, conj, nonzero, over, times, times_either
from teletensor.common.ops.gradients import ZERO
from teletensor.common.ops.registry import Array, Family, Namespace, Operand
from teletensor.common.specs import Shape

FAMILY = Family("Arithmetic", is_elementwise=True)
UNARY = elementwise.unary(FAMILY)
BINARY = elementwise.binary(FAMILY)

UNARY.add("Abs", FLOATS + SIGNED, "abs", "The absolute value. ComplexAbs takes complex numbers.", grad=OF["abs"])
UNARY.add("Neg", INEXACT + SIGNED, "negative", "`-x`.", grad=OF["negative"])
UNARY.add(
    "Sign",
    INEXACT + SIGNED,
    "sign",
    "`x / abs(x)`, or 0 where `x` is 0.",
    grad=lambda given: derivatives.sign(given["T"]),
)
UNARY.add("Square", NUMBERS, "square", "`x * x`.", grad=OF["square"])
UNARY.add("Ceil", FLOATS, "ceil", "Rounds up to a whole number.", grad=ZERO)
UNARY.add("Floor", FLOATS, "floor", "Rounds down to a whole number.", grad=ZERO)
UNARY.add("Round", INEXACT + SIGNED, "round", "Rounds to the nearest whole number. Ties go to the even one.", grad=ZERO)
UNARY.add("Rint", FLOATS, "round", "`Round` for floats.", grad=ZERO)

BINARY.add("Add", (*INEXACT, *SIGNED, UINT8), "add", "The older form of `AddV2`.", grad=OF["add"])
BINARY.add("AddV2", NUMBERS, "add", "`x + y`.", grad=OF["add"])
BINARY.add("Sub", NUMBERS, "subtract", "`x - y`.", grad=OF["subtract"])
BINARY.add("Mul", NUMBERS, "multiply", "`x * y`.", grad=OF["multiply"])
BINARY.add("Maximum", REALS, "maximum", "The larger of `x` and `y`, or NaN if either is.", grad=OF["maximum"])
BINARY.add("Minimum", REALS, "minimum", "The smaller of `x` and `y`, or NaN if either is.", grad=OF["minimum"])


@FAMILY.op(
    "AddN",
    "inputs: N * T -> sum: T",
    attrs={"N": attrs.integer(minimum=1), "T": attrs.dtype(NUMBERS)},
    shape=lambda inputs: rules.same(*inputs),
    grad={"inputs": lambda xp, g, N: [g] * N},
)
def add_n(xp: Namespace, inputs: list[Array]) -> Array:
    """The sum of tensors of one shape."""
    return functools.reduce(xp.add, inputs)


def _squared_difference_by_x(xp: Namespace, g: Array, x: Array, y: Array) -> Array:
    return times(xp, xp.real(g), 2 * conj(x - y))


@BINARY.op(
    "SquaredDifference",
    INEXACT + INDICES,
    grad={"x": _squared_difference_by_x, "y": lambda xp, g, x, y: _squared_difference_by_x(xp, g, y, x)},
)
def squared_difference(xp: Namespace, x: Array, y: Array, *, T: DType) -> Array:
    """`conj(x - y) * (x - y)`."""
    if T.kind == "c":
        difference = x - y
        return xp.conj(difference) * difference
    return xp.square(xp.subtract(x, y))


def _if_inexact(function: str) -> Callable[[Attrs], str | None]:
    """For ops that check an integer divisor or exponent, and are otherwise just `function`."""
    return lambda bound: None if bound["T"].kind in "iu" else function


@BINARY.op("Pow", INEXACT + SIGNED, grad=OF["pow"], function=_if_inexact("pow"))
def power(xp: Namespace, x: Array, y: Array, *, T: DType) -> Array:
    """`x ** y`. An integer exponent must not be negative."""
    if T.kind == "i" and 0 not in x.shape and xp.any(y < 0):
        raise InvalidArgumentError(f"an integer exponent must be 0 or more, but y holds {int(xp.min(y))}")
    return xp.pow(x, y)


def _check_divisor(xp: Namespace, dividend: Array, divisor: Array) -> None:
    if not xp.all(divisor) and 0 not in dividend.shape:
        raise InvalidArgumentError("integer division by zero")


@BINARY.op("Div", NUMBERS, grad=OF["divide"], function=_if_inexact("divide"))
def divide(xp: Namespace, x: Array, y: Array, *, T: DType) -> Array:
    """`x / y`. Integers round toward zero, and their divisor must not be zero."""
    if T.kind not in "iu":
        return xp.divide(x, y)
    _check_divisor(xp, x, y)
    return (x - xp.fmod(x, y)) // y if T.kind == "i" else x // y


BINARY.add(
    "RealDiv",
    NUMBERS,
    divide,
    "`x / y`, the same as Div.",
    grad=OF["divide"],
    function=_if_inexact("divide"),
)


@UNARY.op("Reciprocal", INEXACT + SIGNED, grad=OF["reciprocal"], function=_if_inexact("reciprocal"))
def reciprocal(xp: Namespace, x: Array, *, T: DType) -> Array:
    """`1 / x`, where integers divide as in Div."""
    return divide(xp, xp.ones((), dtype=T), x, T=T) if T.kind == "i" else xp.reciprocal(x)


@BINARY.op("FloorDiv", NUMBERS, grad=ZERO)
def floor_divide(xp: Namespace, x: Array, y: Array, *, T: DType) -> Array:
    """`floor(x / y)`, of each part if complex. An integer divisor must not be zero.

    A float quotient is rounded first, so 1 by 0.1 gives 10 where Python's `//` gives 9.
    """
    if T.kind in "iu":
        _check_divisor(xp, x, y)
        return xp.floor_divide(x, y)
    quotient = xp.divide(x, y)
    if T.kind == "c":
        return xp.complex_from_parts(xp.floor(xp.real(quotient)), xp.floor(xp.imag(quotient)))
    return xp.floor(quotient)


@BINARY.op("FloorMod", REALS, grad=OF["remainder"], function=_if_inexact("remainder"))
def floor_mod(xp: Namespace, x: Array, y: Array, *, T: DType) -> Array:
    """The remainder that has the sign of `y`, as Python's `%` does. An integer divisor must not be zero."""
    if T.kind in "iu":
        _check_divisor(xp, x, y)
    return xp.remainder(x, y)


@BINARY.op("Mod", FLOATS + INDICES, grad=OF["fmod"], function=_if_inexact("fmod"))
def mod(xp: Namespace, x: Array, y: Array, *, T: DType) -> Array:
    """The remainder that has the sign of `x`, as C's does. An integer divisor must not be zero."""
    if T.kind == "i":
        _check_divisor(xp, x, y)
    return xp.fmod(x, y)


def _over_nonzero(xp: Namespace, g: Array, y: Array) -> Array:
    return over(xp, xp.where(y == 0, 0, g), nonzero(y))


@BINARY.op(
    "DivNoNan",
    INEXACT,
    widen=True,
    grad={"x": _over_nonzero, "y": lambda xp, g, y, z: _over_nonzero(xp, -times(xp, g, z), y)},
)
def div_no_nan(xp: Namespace, x: Array, y: Array) -> Array:
    """`x / y`, but 0 wherever `y` is 0."""
    return xp.cleared_at_zeros(x / y, y)


BINARY.add(
    "MulNoNan",
    INEXACT,
    "multiply_keeping_zeros",
    "`x * y`, but 0 wherever `y` is 0, even if `x` is infinite or NaN.",
    grad={"x": lambda xp, g, y: times_either(xp, g, y), "y": lambda xp, x: x},
    stays_whole=lambda _: True,  # Its zeros keep their signs only if there is no NaN to clear.
)


@BINARY.op(
    "Xdivy",
    INEXACT,
    widen=True,
    grad={"x": OF["divide"]["x"], "y": lambda xp, g, y, z: -over(xp, times_either(xp, g, z), y)},
)
def xdivy(xp: Namespace, x: Array, y: Array) -> Array:
    """`x / y`, but 0 wherever `x` is 0."""
    return xp.cleared_at_zeros(x / y, x)


@BINARY.op(
    "Xlogy",
    INEXACT,
    widen=True,
    grad={"x": lambda xp, y: np.log(y), "y": lambda xp, g, x, y: over(xp, times(xp, g, x), y)},
)
def xlogy(xp: Namespace, x: Array, y: Array) -> Array:
    """`x * log(y)`, but 0 wherever `x` is 0."""
    return xp.cleared_at_zeros(x * xp.log(y), x)


@BINARY.op(
    "Xlog1py",
    INEXACT,
    widen=True,
    grad={"x": lambda xp, y: np.log1p(y), "y": lambda xp, g, x, y: over(xp, times(xp, g, x), 1 + y)},
)
def xlog1py(xp: Namespace, x: Array, y: Array) -> Array:
    """`x * log1p(y)`, but 0 wherever `x` is 0."""
    return xp.cleared_at_zeros(x * xp.log1p(y), x)


def _clip_shape(t: Operand, low: Operand, high: Operand) -> Shape:
    for name, bound in ("clip_value_min", low), ("clip_value_max", high):
        if bound.shape not in ((), t.shape):
            raise InvalidArgumentError(f"{name} must be a scalar or have shape {t.shape}, not {bound.shape}")
    return t.shape


def _clip_gradient(which: int) -> Callable[..., Array]:
    """The gradient with respect to input number `which`. At a tie, `t` gets it."""

    def gradient(xp: Namespace, g: Array, t: Array, clip_value_min: Array, clip_value_max: Array) -> Array:
        if g.dtype.kind == "c":
            real = gradient(xp, g.real, t.real, clip_value_min.real, clip_value_max.real)
            return real + 1j * gradient(xp, g.imag, t.imag, clip_value_min.imag, clip_value_max.imag)
        chosen = xp.where(np.minimum(t, clip_value_max) < clip_value_min, 1, xp.where(t > clip_value_max, 2, 0))
        return xp.where(chosen == which, g, 0)

    return gradient


@FAMILY.op(
    "ClipByValue",
    "t: T, clip_value_min: T, clip_value_max: T -> output: T",
    attrs={"T": attrs.dtype(NUMBERS)},
    shape=_clip_shape,
    grad={name: _clip_gradient(which) for which, name in enumerate(("t", "clip_value_min", "clip_value_max"))},
)
def clip_by_value(xp: Namespace, t: Array, low: Array, high: Array, *, T: DType) -> Array:
    """Limits `t`, or each part of a complex `t`, to bounds that are scalars or have its shape.

    Where the bounds cross, the lower one wins.
    """
    if T.kind == "c":
        parts = (xp.maximum(xp.minimum(part(t), part(high)), part(low)) for part in (xp.real, xp.imag))
        return xp.complex_from_parts(*parts)
    return xp.at_least(xp.at_most(t, high), low)
