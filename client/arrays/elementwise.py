"""Functions that go element by element, with NumPy's broadcasting and promotion."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from teletensor.client.arrays.arguments import Array, array_like, integer, truth
from teletensor.client.arrays.calls import call, cast_together, elementwise, operand
from teletensor.client.arrays.data_types import finfo, result_type
from teletensor.client.tensor.eager import Remote
from teletensor.client.tensor.operand import Operand
from teletensor.client.tensor.tape import is_tracked
from teletensor.client.tensor.values import WEAK_TYPES
from teletensor.common import dtypes

F = TypeVar("F", bound=Callable[..., Array])


def _unary(name: str) -> Callable[[Array], Array]:
    ufunc = getattr(np, name)
    return _named(name, lambda x, /: elementwise(ufunc, x))


def _binary(name: str) -> Callable[[Array, Array], Array]:
    ufunc = getattr(np, name)
    return _named(name, lambda x1, x2, /: elementwise(ufunc, x1, x2))


def _named(name: str, function: F) -> F:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"`numpy.{name}`, computed on a worker."
    return function


abs = _unary("abs")
acos = _unary("acos")
acosh = _unary("acosh")
asin = _unary("asin")
asinh = _unary("asinh")
atan = _unary("atan")
atanh = _unary("atanh")
bitwise_invert = _unary("bitwise_invert")
ceil = _unary("ceil")
conj = _unary("conj")
cos = _unary("cos")
cosh = _unary("cosh")
exp = _unary("exp")
expm1 = _unary("expm1")
floor = _unary("floor")
isfinite = _unary("isfinite")
isinf = _unary("isinf")
isnan = _unary("isnan")
log = _unary("log")
log10 = _unary("log10")
log1p = _unary("log1p")
log2 = _unary("log2")
logical_not = _unary("logical_not")
negative = _unary("negative")
positive = _unary("positive")
reciprocal = _unary("reciprocal")
sign = _unary("sign")
signbit = _unary("signbit")
sin = _unary("sin")
sinh = _unary("sinh")
sqrt = _unary("sqrt")
square = _unary("square")
tan = _unary("tan")
tanh = _unary("tanh")
trunc = _unary("trunc")

add = _binary("add")
atan2 = _binary("atan2")
bitwise_and = _binary("bitwise_and")
bitwise_left_shift = _binary("bitwise_left_shift")
bitwise_or = _binary("bitwise_or")
bitwise_right_shift = _binary("bitwise_right_shift")
bitwise_xor = _binary("bitwise_xor")
copysign = _binary("copysign")
divide = _binary("divide")
equal = _binary("equal")
floor_divide = _binary("floor_divide")
greater = _binary("greater")
greater_equal = _binary("greater_equal")
hypot = _binary("hypot")
less = _binary("less")
less_equal = _binary("less_equal")
logaddexp = _binary("logaddexp")
logical_and = _binary("logical_and")
logical_or = _binary("logical_or")
logical_xor = _binary("logical_xor")
maximum = _binary("maximum")
minimum = _binary("minimum")
multiply = _binary("multiply")
nextafter = _binary("nextafter")
not_equal = _binary("not_equal")
pow = _binary("pow")
remainder = _binary("remainder")
subtract = _binary("subtract")


def real(x: Array, /) -> Array:
    x = operand(x)
    return call("Real", x, Tout=finfo(x).dtype) if x.dtype.kind == "c" else x


def imag(x: Array, /) -> Array:
    x = operand(x)
    return call("Imag", x, Tout=finfo(x).dtype) if x.dtype.kind == "c" else call("ZerosLike", x)


def round(x: Array, /, decimals: int = 0) -> Array:
    """Halves go to the even neighbour. `decimals` is NumPy's addition to the standard."""
    x, decimals = operand(x), integer(decimals, "decimals")
    if x.dtype in dtypes.INTEGERS and decimals >= 0:
        return x.copy()
    if decimals == 0:
        return elementwise(np.rint, x)
    if x.dtype.kind == "c":
        return call("Complex", round(real(x), decimals), round(imag(x), decimals), Tout=x.dtype)
    scale = float(f"1e{max(decimals, -decimals)}")
    rounded = round(x * scale) / scale if decimals > 0 else round(x / scale) * scale
    return rounded.astype(x.dtype, copy=False)


def clip(x: Array, /, min: Any = None, max: Any = None) -> Array:
    """Keeps the dtype of `x`, unless a bound is of another kind. NumPy's `x.clip` always promotes."""
    x = operand(x)
    if x.dtype.kind in "iu":  # A Python integer beyond the dtype's range bounds nothing.
        limits = np.iinfo(x.dtype)
        min = None if type(min) is int and min <= limits.min else min
        max = None if type(max) is int and max >= limits.max else max
    if min is None and max is None:
        return x.copy()
    common = result_type(x, *(weak_or_array(bound) for bound in (min, max) if bound is not None))
    clipped = x.astype(common, copy=False)
    clipped = clipped if min is None else maximum(clipped, min)
    clipped = clipped if max is None else minimum(clipped, max)
    is_same_kind = any(x.dtype in kind and common in kind for kind in (dtypes.INTEGERS, dtypes.FLOATS))
    return clipped.astype(x.dtype, copy=False) if is_same_kind else clipped


def where(condition: Array, x1: Any, x2: Any, /) -> Array:
    condition, choices = truth(array_like(condition)), [weak_or_array(x1), weak_or_array(x2)]
    return call("SelectV2", condition, *promoted("SelectV2", choices))


def flat_at_zero(size: Array) -> Array:
    """`size`, which is not negative, with no gradient where it is 0. There a root of it has an infinite slope, but a
    norm or a standard deviation is at its minimum, so its gradient is 0, as in PyTorch."""
    return maximum(size, 0) if isinstance(size, Remote) and is_tracked(size.root) else size


def promoted(op_type: str, operands: list[Any]) -> list[Any]:
    """An op's inputs in their common dtype."""
    dtype = getattr(operands[0], "dtype", None)
    for item in operands:
        if not isinstance(item, Operand) or item.dtype is not dtype:
            return cast_together(op_type, operands, result_type(*operands))
    return operands  # Promotion would cost as much as issuing the op.


def weak_or_array(value: Any) -> Any:
    return value if type(value) in WEAK_TYPES else array_like(value)
