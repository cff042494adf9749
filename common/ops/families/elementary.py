"""Roots, exponentials and trigonometry, and the fused gradients that are written in terms of a function's result."""

from collections.abc import Callable

from teletensor.common.dtypes import FLOATS, INEXACT, DType
from teletensor.common.ops import derivatives, elementwise, rules
from teletensor.common.ops.derivatives import conj, over, over_squared_norm, times, times_either
from teletensor.common.ops.families.special import KNOWN_PARTIALS
from teletensor.common.ops.registry import Array, Family, K, Namespace

FAMILY = Family("Elementary functions")
UNARY = elementwise.unary(FAMILY)
ANGLE = elementwise.Form(FAMILY, "y: T, x: T -> z: T", rules.broadcast)
GRADIENT = elementwise.Form(FAMILY, "y: T, dy: T -> z: T", rules.same)

UNARY.add("Sqrt", INEXACT, "sqrt", "The square root.", grad=derivatives.OF["sqrt"])
UNARY.add("Exp", INEXACT, "exp", "`e ** x`.", grad=derivatives.OF["exp"])
UNARY.add("Expm1", INEXACT, "expm1", "`exp(x) - 1`, accurate for a real `x` near 0.", grad=derivatives.OF["expm1"])
UNARY.add("Log", INEXACT, "log", "The natural logarithm.", grad=derivatives.OF["log"])
UNARY.add("Log1p", INEXACT, "log1p", "`log(1 + x)`, accurate for a real `x` near 0.", grad=derivatives.OF["log1p"])
UNARY.add("Sin", INEXACT, "sin", "The sine of radians.", widen=True, grad=derivatives.OF["sin"])
UNARY.add("Cos", INEXACT, "cos", "The cosine of radians.", widen=True, grad=derivatives.OF["cos"])
UNARY.add("Tan", INEXACT, "tan", "The tangent of radians.", widen=True, grad=derivatives.OF["tan"])
UNARY.add("Tanh", INEXACT, "tanh", "The hyperbolic tangent.", widen=True, grad=derivatives.OF["tanh"])
UNARY.add("Erf", FLOATS, "erf", "The Gauss error function.", widen=True, grad=KNOWN_PARTIALS["erf"])
ANGLE.add(
    "Atan2",
    FLOATS,
    "atan2",
    "The angle of the point `(x, y)`, from -pi to pi.",
    widen=True,
    grad={
        "y": lambda xp, x, y: over_squared_norm(xp, x, x, y),
        "x": lambda xp, x, y: over_squared_norm(xp, -y, x, y),
    },
)


@UNARY.op("Rsqrt", INEXACT, widen=True, grad={"x": lambda xp, y: -0.5 * y * y * y})
def rsqrt(xp: Namespace, x: Array) -> Array:
    """`1 / sqrt(x)`."""
    return xp.one_over(xp.sqrt(x))


@UNARY.op("Sigmoid", INEXACT, widen=True, grad={"x": lambda xp, y: (1 - y) * y})
def sigmoid(xp: Namespace, x: Array) -> Array:
    """`1 / (1 + exp(-x))`."""
    return xp.one_over(xp.exp(-x) + 1)


def _fused(name: str, by_y: Callable[..., Array], by_dy: Callable[..., Array] | None = None) -> Callable[[K], K]:
    """Declares one of the fused gradients. One that keeps the zeros of `dy` is its own gradient by that."""
    by_dy = by_dy or (lambda xp, g, y: xp.op(name, y, g))
    return GRADIENT.op(name, INEXACT, grad={"y": by_y, "dy": by_dy}, widen=True)


@_fused("SigmoidGrad", lambda xp, y, dy: dy * (1 - 2 * y), lambda xp, y: (1 - y) * y)
def sigmoid_grad(xp: Namespace, y: Array, dy: Array) -> Array:
    """`dy * y * (1 - y)`, where `y` is Sigmoid's result."""
    return (1 - y) * y * dy


@_fused("TanhGrad", lambda xp, y, dy: -2 * dy * y, lambda xp, y: 1 - y * y)
def tanh_grad(xp: Namespace, y: Array, dy: Array) -> Array:
    """`dy * (1 - y * y)`, where `y` is Tanh's result."""
    return (1 - y * y) * dy


@_fused("ReciprocalGrad", lambda xp, g, y, dy: conj(times(xp, times_either(xp, g, dy), -2 * conj(y))))
def reciprocal_grad(xp: Namespace, y: Array, dy: Array, *, T: DType) -> Array:
    """`-dy * conj(y) ** 2`, where `y` is Reciprocal's result. It is 0 wherever `dy` is, even at a pole."""
    y = xp.conj(y) if T.kind == "c" else y
    return xp.cleared_at_zeros(-dy * y * y, dy)


@_fused("SqrtGrad", lambda xp, g, y, z: -over(xp, conj(times_either(xp, g, z)), y))
def sqrt_grad(xp: Namespace, y: Array, dy: Array, *, T: DType) -> Array:
    """`dy / (2 * conj(y))`, where `y` is Sqrt's result. It is 0 wherever `dy` is, even at a pole."""
    y = xp.conj(y) if T.kind == "c" else y
    return xp.cleared_at_zeros(0.5 * dy / y, dy)


@_fused("RsqrtGrad", lambda xp, g, y, dy: conj(times(xp, times_either(xp, g, dy), -1.5 * conj(y * y))))
def rsqrt_grad(xp: Namespace, y: Array, dy: Array, *, T: DType) -> Array:
    """`-dy * conj(y) ** 3 / 2`, where `y` is Rsqrt's result. It is 0 wherever `dy` is, even at a pole."""
    y = xp.conj(y) if T.kind == "c" else y
    return xp.cleared_at_zeros(-0.5 * dy * y * y * y, dy)
