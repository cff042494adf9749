"""Inverse and hyperbolic trigonometry, and the special functions that TensorFlow has ops for."""

from teletensor.common.dtypes import FLOATS, INEXACT
from teletensor.common.ops import derivatives, elementwise
from teletensor.common.ops.families.special import KNOWN_PARTIALS
from teletensor.common.ops.registry import Array, Family, Namespace

UNARY = elementwise.unary(Family("Elementary functions", widen=True))

for _name, _what in {
    "asin": "inverse sine",
    "acos": "inverse cosine",
    "atan": "inverse tangent",
    "sinh": "hyperbolic sine",
    "cosh": "hyperbolic cosine",
    "asinh": "inverse hyperbolic sine",
    "acosh": "inverse hyperbolic cosine",
    "atanh": "inverse hyperbolic tangent",
}.items():
    UNARY.add(_name.title(), INEXACT, _name, f"The {_what}.", grad=derivatives.OF[_name])


@UNARY.op("Erfc", FLOATS, grad=KNOWN_PARTIALS["erfc"])
def erfc(xp: Namespace, x: Array) -> Array:
    """`1 - erf(x)`, accurate for a large `x`."""
    return xp.special_function("erfc", x)


@UNARY.op("Lgamma", FLOATS, grad=KNOWN_PARTIALS["gammaln"])
def lgamma(xp: Namespace, x: Array) -> Array:
    """`log(abs(gamma(x)))`."""
    return xp.where(x == -xp.inf, xp.inf, xp.special_function("gammaln", x))


@UNARY.op("Digamma", FLOATS, grad=KNOWN_PARTIALS["psi"])
def digamma(xp: Namespace, x: Array) -> Array:
    """The derivative of `Lgamma`. It is `-inf` at either zero, and NaN at negative integers."""
    return xp.special_function("psi", x + 0)
