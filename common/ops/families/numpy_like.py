"""Our own ops, for operators that need NumPy's results where no op of TensorFlow gives them.

For example, TensorFlow cannot add booleans or negate unsigned integers, and it rejects an integer zero divisor.
"""

import numpy as np

from teletensor.common.dtypes import FLOAT32, HALVES, DType, HostArray
from teletensor.common.errors import InvalidArgumentError, InvalidTypeError
from teletensor.common.ops import attrs, derivatives, rules, scratch
from teletensor.common.ops.attrs import Attrs
from teletensor.common.ops.gradients import Partials
from teletensor.common.ops.registry import Array, Family, Namespace, Operand, Origin
from teletensor.common.specs import Shape

FAMILY = Family("NumPy's semantics", origin=Origin.TELETENSOR, is_lean=True)

# Names in the array API standard, and on the last line NumPy's names for what it lacks.
UNARY_FUNCTIONS = tuple(
    """abs acos acosh asin asinh atan atanh bitwise_invert ceil conj cos cosh exp expm1 floor isfinite isinf isnan log
    log10 log1p log2 logical_not negative positive reciprocal sign signbit sin sinh sqrt square tan tanh trunc
    cbrt deg2rad exp2 fabs rad2deg rint
    """.split()  # noqa: SIM905
)
BINARY_FUNCTIONS = tuple(
    """add atan2 bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor copysign divide equal
    floor_divide greater greater_equal hypot less less_equal logaddexp logical_and logical_or logical_xor maximum
    minimum multiply nextafter not_equal pow remainder subtract
    float_power fmax fmin fmod gcd heaviside lcm logaddexp2
    """.split()  # noqa: SIM905
)


def _gradient_of(given: Attrs) -> Partials | None:
    return derivatives.sign(given["T"]) if given["function"] == "sign" else derivatives.OF.get(given["function"])


def _exact_function(bound: Attrs) -> str | None:
    """The attr `function`, if it gives `Tout` without a cast. An integer power fails on a negative exponent."""
    function: str = bound["function"]
    inputs = (bound["T"],) if "T" in bound else (bound["Tx"], bound["Ty"])
    try:
        result = getattr(np, function).resolve_dtypes((*inputs, None))[-1]
    except TypeError:
        return None
    return function if result == bound["Tout"] and not (function == "pow" and result.kind == "i") else None


@FAMILY.op(
    "ArrayUnary",
    "x: T -> y: Tout",
    attrs={"function": attrs.string(allowed=UNARY_FUNCTIONS), "T": attrs.dtype(), "Tout": attrs.dtype()},
    shape=rules.unchanged,
    grad=_gradient_of,
    function=_exact_function,
    is_elementwise=True,
)
def array_unary(xp: Namespace, x: Array, *, function: str, Tout: DType) -> Array:
    """The array API standard's elementwise `function` of one argument, with NumPy's result, as `Tout`."""
    return _call(xp, function, Tout, x)


@FAMILY.op(
    "ArrayBinary",
    "x: Tx, y: Ty -> z: Tout",
    attrs={
        "function": attrs.string(allowed=BINARY_FUNCTIONS),
        "Tx": attrs.dtype(),
        "Ty": attrs.dtype(),
        "Tout": attrs.dtype(),
    },
    shape=rules.broadcast,
    grad=_gradient_of,
    function=_exact_function,
    is_elementwise=True,
)
def array_binary(xp: Namespace, x: Array, y: Array, *, function: str, Tout: DType) -> Array:
    """The array API standard's elementwise `function` of two arguments, with NumPy's result, as `Tout`."""
    return _call(xp, function, Tout, x, y)


def _matmul_shape(x: Operand, y: Operand) -> Shape:
    left, right = x.shape, y.shape
    if not (left and right):
        rules.require_min_rank("x", x, 1)
        rules.require_min_rank("y", y, 1)
    inner = right[0] if len(right) == 1 else right[-2]
    if left[-1] != inner:
        raise InvalidArgumentError(f"shapes {left} and {right} do not align: {left[-1]} is not {inner}")
    if len(right) == 1:
        return left[:-1]
    if len(right) == 2:
        return left[:-1] + right[1:]
    return rules.broadcast_shapes(left[:-2], right[:-2]) + left[-2:-1] + right[-1:]


def _matmul_by_x(xp: Namespace, g: Array, x_shape: Shape, y: Array) -> Array:
    if y.ndim == 1:
        return derivatives.times(xp, g[..., None], y)
    return (y @ g[..., None])[..., 0] if len(x_shape) == 1 else g @ y.mT


def _matmul_by_y(xp: Namespace, g: Array, x: Array, y_shape: Shape) -> Array:
    if len(y_shape) == 1:
        return derivatives.times(xp, g, x) if x.ndim == 1 else (g[..., None, :] @ x)[..., 0, :]
    return x[:, None] * g[..., None, :] if x.ndim == 1 else x.mT @ g


@FAMILY.op(
    "ArrayMatMul",
    "x: T, y: T -> product: T",
    attrs={"T": attrs.dtype()},
    shape=_matmul_shape,
    function=lambda bound: None if bound["T"] in HALVES else "matmul",
    grad={"x": _matmul_by_x, "y": _matmul_by_y},
)
def array_matmul(xp: Namespace, x: Array, y: Array, *, T: DType) -> Array:
    """NumPy's `matmul`, which also takes vectors and booleans."""
    return xp.half_matmul(x, y) if T in HALVES else xp.matmul(x, y)


MIXED_FACTORS = [{FLOAT32, half} for half in HALVES]


def _mixed_matmul_shape(x: Operand, y: Operand) -> Shape:
    rules.require({x.dtype, y.dtype} in MIXED_FACTORS, "one factor must be float32, and the other a 16-bit float")
    return _matmul_shape(x, y)


@FAMILY.op(
    "ArrayMixedMatMul",
    "x: Tx, y: Ty -> product: float32",
    attrs=dict.fromkeys(("Tx", "Ty"), attrs.dtype((*HALVES, FLOAT32))),
    shape=_mixed_matmul_shape,
    grad={"x": _matmul_by_x, "y": _matmul_by_y},
    scratch=scratch.product,
)
def array_mixed_matmul(xp: Namespace, x: Array, y: Array) -> Array:
    """`matmul` of float32 and a 16-bit float, in either order. It needs no float32 copy of large 16-bit weights."""
    return xp.half_matmul(x, y)


def _non_empty_shape(x: Operand, axes: HostArray) -> Shape:
    shape = x.shape
    for axis in rules.int_vector("axes", axes):
        if not shape[rules.axis_index(axis, len(shape))]:
            raise InvalidArgumentError(f"an empty axis has no maximum or minimum: {shape}")
    return shape


@FAMILY.op(
    "RequireNonEmpty",
    "x: T, const axes: Tidx -> y: T",
    attrs={"T": attrs.dtype(), "Tidx": attrs.index_dtype()},
    shape=_non_empty_shape,
    grad={"x": lambda xp, g: g},
    is_view=True,
)
def require_non_empty(xp: Namespace, x: Array, axes: HostArray) -> Array:
    """The input, unless one of `axes` is empty. NumPy refuses such a maximum, where `Max` gives the lowest value."""
    return x


@FAMILY.op(
    "ArrayRequire",
    "x: T, condition: bool -> y: T",
    attrs={"T": attrs.dtype(), "message": attrs.string()},
    shape=rules.unchanged,
    grad={"x": lambda xp, g: g},
)
def array_require(xp: Namespace, x: Array, condition: Array, *, message: str) -> Array:
    """The input, if all of `condition` is true. Otherwise it fails with `message`."""
    rules.require(xp.all(condition), message)
    return x


def _call(xp: Namespace, function: str, dtype: DType, *inputs: Array) -> Array:
    try:
        result = getattr(xp, function)(*inputs)
    except TypeError:
        raise InvalidTypeError(f"{function} does not take {' and '.join(str(x.dtype) for x in inputs)}") from None
    except ValueError as error:
        raise InvalidArgumentError(f"{function}: {error}") from None
    if result.dtype == dtype:
        return result
    if result.dtype.kind == "c" and dtype.kind != "c":
        raise InvalidTypeError(f"the result of {function} is {result.dtype}, which {dtype} cannot hold")
    return xp.astype(xp.asarray(result), dtype)
