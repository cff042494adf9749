"""Ops that pass their input through, and ops that exist only to structure a program."""

from typing import NoReturn

from teletensor.common import dtypes
from teletensor.common.dtypes import DType, HostArray
from teletensor.common.errors import InvalidArgumentError
from teletensor.common.ops import attrs, rules
from teletensor.common.ops.attrs import Attr
from teletensor.common.ops.gradients import ZERO
from teletensor.common.ops.registry import Array, Family, Namespace, Operand
from teletensor.common.specs import PartialShape, Shape, fits

FAMILY = Family("Values and control")
IDENTITIES = FAMILY.having(shape=rules.unchanged, is_view=True, is_lean=True)


@IDENTITIES.op(
    "Identity",
    "input: T -> output: T",
    attrs={"T": attrs.dtype((*dtypes.ALL, dtypes.RESOURCE))},
    grad={"input": lambda xp, g: g},
    is_explicit_copy=True,
)
def identity(xp: Namespace, x: Array) -> Array:
    """The input, on the op's device. This is the explicit copy, which no placement policy refuses."""
    return x


@FAMILY.op(
    "IdentityN",
    "input: T -> output: T",
    attrs={"T": attrs.dtype_list(minimum=1)},
    shape=lambda inputs: [x.shape for x in inputs],
    grad={"input": lambda xp, g: g},
    is_view=True,
    is_explicit_copy=True,
)
def identity_n(xp: Namespace, inputs: list[Array]) -> list[Array]:
    """`Identity` for a list of tensors of any dtypes."""
    return inputs


IDENTITIES.add(
    "StopGradient",
    "input: T -> output: T",
    "The input, as a constant for gradients.",
    attrs={"T": attrs.dtype()},
    kernel=identity,
    grad=ZERO,
)


def _const_shape(*, value: HostArray, dtype: DType) -> Shape:
    rules.require(value.dtype == dtype, f"attr 'value' is {value.dtype}, but attr 'dtype' is {dtype}")
    return tuple(value.shape)


@FAMILY.op("Const", "-> output: dtype", attrs={"value": Attr("tensor"), "dtype": attrs.dtype()}, shape=_const_shape)
def const(xp: Namespace, *, value: HostArray) -> Array:
    """The attr `value`. A Python number or list takes `dtype`; for an array, `dtype` may be left out."""
    return xp.asarray(value)


@FAMILY.op(
    "Placeholder",
    "-> output: dtype",
    attrs={"dtype": attrs.dtype(), "shape": Attr("shape", default=None)},
    shape=lambda *, shape: None if shape is None or None in shape else shape,
)
def placeholder(xp: Namespace) -> NoReturn:
    """A graph's input, which each run must feed. Sizes in `shape` that are None or -1 match any."""
    raise InvalidArgumentError("a placeholder has no value of its own. Use it in a Graph, and feed it")


def _default_shape(default: Operand, *, shape: PartialShape) -> Shape:
    rules.require(fits(default.shape, shape), f"the default has shape {default.shape}, which does not fit {shape}")
    return default.shape


IDENTITIES.add(
    "PlaceholderWithDefault",
    "input: dtype -> output: dtype",
    "A graph's input that is `input` unless it is fed.",
    attrs={"dtype": attrs.dtype(), "shape": Attr("shape")},
    shape=_default_shape,
    kernel=identity,
    grad={"input": lambda xp, g: g},
)


@FAMILY.op("NoOp", "->", attrs={}, shape=rules.no_outputs)
def no_op(xp: Namespace) -> list[Array]:
    """Nothing. It groups control inputs."""
    return []


def _assert_shape(condition: Operand, data: list[Operand]) -> list[Shape]:
    rules.require_rank("condition", condition, 0)
    return []


@FAMILY.op(
    "Assert",
    "condition: bool, data: T ->",
    attrs={"T": attrs.dtype_list(minimum=1), "summarize": attrs.integer(3)},
    shape=_assert_shape,
    stateful=True,
)
def assert_(xp: Namespace, condition: Array, data: list[Array], *, summarize: int) -> list[Array]:
    """Fails unless `condition` is true, showing the first `summarize` elements of each tensor in `data`."""
    if condition:
        return []
    shown = 100 if summarize < 0 else min(summarize, 100)
    heads = (xp.reshape(x, (-1,)) for x in data)
    details = (f"[{' '.join(map(str, xp.to_host(x[:shown])))}{' ...' if x.shape[0] > shown else ''}]" for x in heads)
    raise InvalidArgumentError(f"assertion failed: {' '.join(details)}")
