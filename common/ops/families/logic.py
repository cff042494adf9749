"""Comparisons, boolean and bitwise algebra, and choosing between tensors by a condition."""

from teletensor.common.dtypes import FLOATS, INTEGERS, REALS, DType
from teletensor.common.errors import InvalidArgumentError
from teletensor.common.ops import attrs, elementwise, rules
from teletensor.common.ops.registry import Array, Family, Namespace, Operand
from teletensor.common.specs import Shape

FAMILY = Family("Comparisons and logic")
ELEMENTWISE = FAMILY.having(is_elementwise=True)
UNARY = elementwise.unary(FAMILY)
BINARY = elementwise.binary(FAMILY)
PREDICATE = elementwise.unary(FAMILY, "bool")
COMPARISON = elementwise.binary(FAMILY, "bool")

COMPARISON.add("Less", REALS, "less", "`x < y`.")
COMPARISON.add("LessEqual", REALS, "less_equal", "`x <= y`.")
COMPARISON.add("Greater", REALS, "greater", "`x > y`.")
COMPARISON.add("GreaterEqual", REALS, "greater_equal", "`x >= y`.")


def _broadcastable(x: Shape, y: Shape) -> bool:
    return all(a == b or 1 in (a, b) for a, b in zip(reversed(x), reversed(y), strict=False))


def _equality_shape(x: Operand, y: Operand, *, incompatible_shape_error: bool) -> Shape:
    return rules.broadcast(x, y) if incompatible_shape_error or _broadcastable(x.shape, y.shape) else ()


def _add_equality(name: str, function: str, symbol: str, fallback: bool) -> None:
    def kernel(xp: Namespace, x: Array, y: Array, *, incompatible_shape_error: bool) -> Array:
        if incompatible_shape_error or _broadcastable(x.shape, y.shape):
            return getattr(xp, function)(x, y)
        return xp.asarray(fallback)

    ELEMENTWISE.add(
        name,
        "x: T, y: T -> z: bool",
        f"`x {symbol} y`. Without `incompatible_shape_error`, shapes that do not broadcast give a scalar {fallback}.",
        attrs={"T": attrs.dtype(), "incompatible_shape_error": attrs.flag(True)},
        shape=_equality_shape,
        kernel=kernel,
        function=lambda bound: function if bound["incompatible_shape_error"] else None,
    )


_add_equality("Equal", "equal", "==", False)
_add_equality("NotEqual", "not_equal", "!=", True)

PREDICATE.add("IsFinite", FLOATS, "isfinite", "Whether `x` is neither infinite nor NaN.")
PREDICATE.add("IsInf", FLOATS, "isinf", "Whether `x` is infinite, with either sign.")
PREDICATE.add("IsNan", FLOATS, "isnan", "Whether `x` is NaN.")


@FAMILY.op(
    "CheckNumerics",
    "tensor: T -> output: T",
    attrs={"T": attrs.dtype(FLOATS), "message": attrs.string()},
    shape=rules.unchanged,
    stateful=True,
    grad={"tensor": lambda xp, g: g},
    is_view=True,
)
def check_numerics(xp: Namespace, tensor: Array, *, message: str) -> Array:
    """Passes a tensor through, or fails with `message` if it holds an infinity or NaN."""
    if not xp.all(xp.isfinite(tensor)):
        found = [name for name, test in (("Inf", xp.isinf), ("NaN", xp.isnan)) if xp.any(test(tensor))]
        raise InvalidArgumentError(f"{message}: the tensor has {' and '.join(found)} values")
    return tensor


ELEMENTWISE.add("LogicalNot", "x: bool -> y: bool", "`not x`.", attrs={}, shape=rules.unchanged, kernel="logical_not")
_CONNECTIVE = "x: bool, y: bool -> z: bool"
ELEMENTWISE.add("LogicalAnd", _CONNECTIVE, "`x and y`.", attrs={}, shape=rules.broadcast, kernel="logical_and")
ELEMENTWISE.add("LogicalOr", _CONNECTIVE, "`x or y`.", attrs={}, shape=rules.broadcast, kernel="logical_or")

UNARY.add("Invert", INTEGERS, "bitwise_invert", "Flips every bit.")
BINARY.add("BitwiseAnd", INTEGERS, "bitwise_and", "The bits that are set in both `x` and `y`.")
BINARY.add("BitwiseOr", INTEGERS, "bitwise_or", "The bits that are set in `x`, in `y` or in both.")
BINARY.add("BitwiseXor", INTEGERS, "bitwise_xor", "The bits in which `x` and `y` differ.")


def _shift_count(xp: Namespace, count: Array, dtype: DType) -> Array:
    return xp.at_most(xp.at_least(count, 0), 8 * dtype.itemsize - 1)


@BINARY.op("LeftShift", INTEGERS)
def left_shift(xp: Namespace, x: Array, y: Array, *, T: DType) -> Array:
    """`x << y`, with `y` clamped between 0 and the dtype's width in bits minus 1."""
    return x << _shift_count(xp, y, T)


@BINARY.op("RightShift", INTEGERS)
def right_shift(xp: Namespace, x: Array, y: Array, *, T: DType) -> Array:
    """`x >> y`, which keeps the sign, with `y` clamped between 0 and the dtype's width in bits minus 1."""
    return x >> _shift_count(xp, y, T)


def _select_shape(condition: Operand, t: Operand, e: Operand) -> Shape:
    shape = rules.same(t, e)
    if condition.shape not in ((), shape[:1], shape):
        raise InvalidArgumentError(
            f"condition must be a scalar, have one element per row, or have shape {shape}, not {condition.shape}"
        )
    return shape


_SELECTION = "condition: bool, t: T, e: T -> output: T"


@FAMILY.op(
    "Select",
    _SELECTION,
    attrs={"T": attrs.dtype()},
    shape=_select_shape,
    grad={
        "t": lambda xp, g, condition: xp.op("Select", condition, g, xp.zeros_like(g)),
        "e": lambda xp, g, condition: xp.op("Select", condition, xp.zeros_like(g), g),
    },
    is_lean=True,
)
def select(xp: Namespace, condition: Array, t: Array, e: Array) -> Array:
    """`t` where the condition holds and `e` elsewhere. Nothing broadcasts, but a vector condition picks whole rows."""
    return xp.where(condition[(..., *[None] * (t.ndim - condition.ndim))], t, e)


ELEMENTWISE.add(
    "SelectV2",
    _SELECTION,
    "`t` where the condition holds and `e` elsewhere. All three broadcast.",
    attrs={"T": attrs.dtype()},
    shape=rules.broadcast,
    kernel="where",
    grad={
        "t": lambda xp, g, condition: xp.where(condition, g, 0),
        "e": lambda xp, g, condition: xp.where(condition, 0, g),
    },
)
