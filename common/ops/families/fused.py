"""The ops that TensorFlow's optimiser makes of several others. Each runs the kernels of those, as stages, in turn.

The optimiser runs after gradients are taken, so these have none.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from teletensor.common import dtypes
from teletensor.common.dtypes import DType
from teletensor.common.errors import UnimplementedError
from teletensor.common.ops import attrs, rules
from teletensor.common.ops.attrs import Attr
from teletensor.common.ops.binding import BoundOp, bind
from teletensor.common.ops.families import activations, convolution, elementary, linalg, transcendental
from teletensor.common.ops.registry import OPS, Array, Family, Namespace, Operand
from teletensor.common.specs import Shape

FAMILY = Family("Fusions of TensorFlow's optimiser", widen=True)

_OP_OF_STAGE = {"Inv": "Reciprocal"} | {
    name: name
    for name in """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Elu Exp Expm1 Floor Log Log1p Neg Reciprocal Relu
    Relu6 Rint Round Rsqrt Selu Sigmoid Sin Sinh Sqrt Square Tan Tanh""".split()  # noqa: SIM905
}
# Activations that no single op computes.
_FORMULAS: dict[str, Callable[[Namespace, Array], Array]] = {
    "GeluExact": lambda xp, x: 0.5 * x * transcendental.erfc(xp, x * -math.sqrt(0.5)),
    "GeluApproximate": lambda xp, x: 0.5 * x * (1 + xp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))),
    "Mish": lambda xp, x: x * xp.tanh(activations.softplus(xp, x)),
    "_MklSwish": lambda xp, x: x * elementary.sigmoid(xp, x),
}
UNARY_STAGES = (*_OP_OF_STAGE, *_FORMULAS)
# How many of a fused product's `args` each stage takes.
ARGS_OF_STAGE = {"BiasAdd": 1, "Add": 1, "FusedBatchNorm": 4, "LeakyRelu": 0} | dict.fromkeys(UNARY_STAGES, 0)

_STAGES = (
    "Then it applies `fused_ops` in turn: `BiasAdd` and `Add`, which take one of `args` each; `FusedBatchNorm`, which "
    "takes a scale, offset, mean and variance; `LeakyRelu`; and any stage of `_UnaryOpsComposition`."
)
_NO_BFLOAT16 = attrs.dtype((dtypes.FLOAT16, dtypes.FLOAT32, dtypes.FLOAT64))
_STAGE_ATTRS = {
    "num_args": attrs.integer(minimum=0),
    "fused_ops": Attr("string", (), is_list=True),
    "epsilon": attrs.real(0.0001),
    "leakyrelu_alpha": attrs.real(0.2),
}


def _require_known(stages: Sequence[str], known: Sequence[str]) -> None:
    for stage in stages:
        if stage not in known:
            raise UnimplementedError(
                f"there is no fused stage {stage!r:.80}. Call the function inside a `tf.device` scope, so that "
                "TensorFlow does not optimise it"
            )


@functools.cache
def _bound(stage: str, dtype: DType) -> BoundOp:
    return bind(OPS[_OP_OF_STAGE[stage]], [[dtype]], {})


def _apply_unary(xp: Namespace, stage: str, x: Array) -> Array:
    return _FORMULAS[stage](xp, x) if stage in _FORMULAS else _bound(stage, x.dtype).kernel(xp)(x)


def _composition_shape(x: Operand, *, op_names: Sequence[str]) -> Shape:
    _require_known(op_names, UNARY_STAGES)
    return x.shape


def composition(xp: Namespace, x: Array, *, op_names: Sequence[str]) -> Array:
    for stage in op_names:
        x = _apply_unary(xp, stage, x)
    return x


FAMILY.add(
    "_UnaryOpsComposition",
    "x: T -> y: T",
    f"Applies `op_names` in turn, out of {', '.join(f'`{stage}`' for stage in sorted(UNARY_STAGES))}.",
    attrs={"T": _NO_BFLOAT16, "op_names": Attr("string", is_list=True)},
    shape=_composition_shape,
    kernel=composition,
    is_elementwise=True,
)


def _staged_shape(product: Shape, dtype: DType, args: list[Operand], stages: Sequence[str], layout: str) -> Shape:
    _require_known(stages, tuple(ARGS_OF_STAGE))
    count = sum(ARGS_OF_STAGE[stage] for stage in stages)
    rules.require(len(args) == count, f"fused_ops takes {count} args, but there are {len(args)}")
    takers = (stage for stage in stages for _ in range(ARGS_OF_STAGE[stage]))
    for stage, arg in zip(takers, args, strict=True):
        rules.require(arg.dtype == dtype, f"args must be {dtype}, not {arg.dtype}")
        if stage == "Add":
            fits = rules.broadcast_shapes(product, arg.shape) == product
        else:  # The optimiser also takes the addition of, say, a [1, 1, 1, channels] tensor for a BiasAdd.
            fits = arg.ndim > 0 and arg.size == arg.shape[-1] == product[1 if layout == "NCHW" else -1]
        rules.require(fits, f"{stage} cannot apply an arg of shape {arg.shape} to a product of shape {product}")
    return product


def _apply_stages(
    xp: Namespace, x: Array, args: list[Array], stages: Sequence[str], epsilon: float, alpha: float, layout: str
) -> Array:
    per_channel, rest = (-1, 1, 1) if layout == "NCHW" else (-1,), iter(args)
    for stage in stages:
        match stage:
            case "Add":
                x = x + next(rest)
            case "BiasAdd":
                x = x + xp.reshape(next(rest), per_channel)
            case "FusedBatchNorm":
                scale, offset, mean, variance = (xp.reshape(arg, per_channel) for arg in itertools.islice(rest, 4))
                x = (x - mean) * (scale / xp.sqrt(variance + epsilon)) + offset
            case "LeakyRelu":
                x = activations.leaky_relu(xp, x, alpha=alpha)
            case _:
                x = _apply_unary(xp, stage, x)
    return x


def _matmul_shape(
    a: Operand, b: Operand, args: list[Operand], *, transpose_a: bool, transpose_b: bool, fused_ops: Sequence[str]
) -> Shape:
    product = OPS["MatMul"].shape(a, b, transpose_a=transpose_a, transpose_b=transpose_b)
    return _staged_shape(product, a.dtype, args, fused_ops, "NHWC")


def matmul(
    xp: Namespace,
    a: Array,
    b: Array,
    args: list[Array],
    *,
    transpose_a: bool,
    transpose_b: bool,
    fused_ops: Sequence[str],
    epsilon: float,
    leakyrelu_alpha: float,
) -> Array:
    product = linalg.matmul(xp, a, b, transpose_a=transpose_a, transpose_b=transpose_b)
    return _apply_stages(xp, product, args, fused_ops, epsilon, leakyrelu_alpha, "NHWC")


FAMILY.add(
    "_FusedMatMul",
    "a: T, b: T, args: num_args * T -> product: T",
    f"Multiplies as `MatMul` does. {_STAGES}",
    attrs={
        "transpose_a": attrs.flag(False),
        "transpose_b": attrs.flag(False),
        "T": attrs.dtype((*dtypes.HALVES, dtypes.FLOAT32)),
        **_STAGE_ATTRS,
    },
    shape=_matmul_shape,
    kernel=matmul,
)


@convolution.with_window
def _conv_shape(x: Operand, weights: Operand, args: list[Operand], *, fused_ops: Sequence[str], **window: Any) -> Shape:
    return _staged_shape(OPS["Conv2D"].shape(x, weights, **window), x.dtype, args, fused_ops, window["data_format"])


@convolution.with_window
def conv2d(
    xp: Namespace,
    x: Array,
    weights: Array,
    args: list[Array],
    *,
    fused_ops: Sequence[str],
    epsilon: float,
    leakyrelu_alpha: float,
    **window: Any,
) -> Array:
    product = convolution.conv2d(xp, x, weights, **window)
    return _apply_stages(xp, product, args, fused_ops, epsilon, leakyrelu_alpha, window["data_format"])


FAMILY.add(
    "_FusedConv2D",
    "input: T, filter: T, args: TArgs -> output: T",
    f"Convolves as `Conv2D` does. {_STAGES}",
    attrs={
        **OPS["Conv2D"].attrs,
        "T": _NO_BFLOAT16,
        "TArgs": attrs.dtype_list(minimum=1),
        **_STAGE_ATTRS,
        "num_host_args": Attr("int", 0, (0,)),
        "filter_format": attrs.string("HWIO", ("HWIO",)),
    },
    shape=_conv_shape,
    kernel=conv2d,
)
