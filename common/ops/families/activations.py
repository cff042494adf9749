"""Biases and element-wise activations, with their gradients.

Kernels avoid `where` when they can: signs are unpredictable, and on such a mask `where` is several times slower than
arithmetic.
"""

from collections.abc import Callable

from teletensor.common import dtypes
from teletensor.common.errors import InvalidArgumentError
from teletensor.common.ops import attrs, elementwise, rules
from teletensor.common.ops.registry import Array, Family, Namespace, Operand
from teletensor.common.specs import Shape

FAMILY = Family("Activations", is_lean=True)
FORWARD = elementwise.Form(FAMILY.having(widen=True), "features: T -> activations: T", rules.unchanged)
BACKWARD = elementwise.Form(FORWARD.family, "gradients: T, features: T -> backprops: T", rules.same)
FROM_OUTPUTS = elementwise.Form(FORWARD.family, "gradients: T, outputs: T -> backprops: T", rules.same)

_LEAKY = {"alpha": attrs.real(0.2), "T": attrs.dtype(dtypes.FLOATS, dtypes.FLOAT32)}
_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772
_BIAS = {"T": attrs.dtype(dtypes.NUMBERS), "data_format": attrs.string("NHWC", ("NHWC", "NCHW"))}


def _channel_axis(rank: int, data_format: str) -> int:
    return 1 if data_format == "NCHW" else rank - 1


def _bias_shape(value: Operand, *, data_format: str) -> Shape:
    rules.require_min_rank("the input", value, 2)
    return (value.shape[_channel_axis(value.ndim, data_format)],)


def _bias_add_shape(value: Operand, bias: Operand, *, data_format: str) -> Shape:
    wanted = _bias_shape(value, data_format=data_format)
    if bias.shape != wanted:
        raise InvalidArgumentError(f"bias must have shape {wanted}, a value per channel, but has {bias.shape}")
    return value.shape


@FAMILY.op(
    "BiasAdd",
    "value: T, bias: T -> output: T",
    attrs=_BIAS,
    shape=_bias_add_shape,
    grad={"value": lambda xp, g: g, "bias": lambda xp, g, all_attrs: xp.op("BiasAddGrad", g, **all_attrs)},
)
def bias_add(xp: Namespace, value: Array, bias: Array, *, data_format: str) -> Array:
    """Adds a vector along the channels of a tensor of rank 2 or more: its last axis, or axis 1 under `NCHW`."""
    if data_format == "NCHW":
        bias = xp.reshape(bias, (*bias.shape, *[1] * (value.ndim - 2)))
    return value + bias


def _spread_bias(xp: Namespace, g: Array, out_backprop_shape: Shape, data_format: str) -> Array:
    trailing = len(out_backprop_shape) - 2 if data_format == "NCHW" else 0
    return xp.broadcast_to(g.reshape(*g.shape, *[1] * trailing), out_backprop_shape)


@FAMILY.op(
    "BiasAddGrad",
    "out_backprop: T -> output: T",
    attrs=_BIAS,
    shape=_bias_shape,
    widen=True,
    grad={"out_backprop": _spread_bias},
)
def bias_add_grad(xp: Namespace, out_backprop: Array, *, data_format: str) -> Array:
    """The gradient of `BiasAdd` with respect to its bias: the sum over all axes but the channels."""
    channels = _channel_axis(out_backprop.ndim, data_format)
    others = tuple(axis for axis in range(out_backprop.ndim) if axis != channels)
    return xp.sum(out_backprop, axis=others, dtype=out_backprop.dtype)


def _applying(backward: str) -> Callable[..., Array]:
    """An op such as ReluGrad is linear in `gradients`, so it is both Relu's gradient and its own."""
    return lambda xp, g, features, all_attrs: xp.op(backward, g, features, **all_attrs)


@FORWARD.op("Relu", dtypes.REALS, grad={"features": lambda xp, g, activations: xp.op("ReluGrad", g, activations)})
def relu(xp: Namespace, features: Array) -> Array:
    """`max(features, 0)`. NaN stays NaN."""
    return xp.at_least(features, xp.zeros((), features.dtype))


@BACKWARD.op("ReluGrad", dtypes.REALS, grad={"gradients": _applying("ReluGrad")})
def relu_grad(xp: Namespace, gradients: Array, features: Array) -> Array:
    """`gradients * (features > 0)`."""
    return gradients * (features > 0)


@FORWARD.op("Relu6", dtypes.REALS, grad={"features": lambda xp, g, activations: xp.op("Relu6Grad", g, activations)})
def relu6(xp: Namespace, features: Array) -> Array:
    """`min(max(features, 0), 6)`. NaN stays NaN."""
    return xp.clip(features, 0, 6)


@BACKWARD.op("Relu6Grad", dtypes.REALS, grad={"gradients": _applying("Relu6Grad")})
def relu6_grad(xp: Namespace, gradients: Array, features: Array) -> Array:
    """`gradients * (0 < features < 6)`."""
    return gradients * ((features > 0) & (features < 6))


@FORWARD.op("LeakyRelu", dtypes.FLOATS, attrs=_LEAKY, grad={"features": _applying("LeakyReluGrad")})
def leaky_relu(xp: Namespace, features: Array, *, alpha: float) -> Array:
    """`features` where it is positive, and `alpha * features` elsewhere."""
    if 0 < alpha <= 1:
        return xp.maximum(features, features * alpha)
    return xp.where(features > 0, features, features * alpha)


@BACKWARD.op("LeakyReluGrad", dtypes.FLOATS, attrs=_LEAKY, grad={"gradients": _applying("LeakyReluGrad")})
def leaky_relu_grad(xp: Namespace, gradients: Array, features: Array, *, alpha: float) -> Array:
    """`gradients` where `features` is positive, and `alpha * gradients` elsewhere."""
    if 0 < alpha <= 1:
        return gradients * xp.maximum(xp.astype(features > 0, features.dtype), alpha)
    return xp.where(features > 0, gradients, gradients * alpha)


@FORWARD.op("Elu", dtypes.FLOATS, grad={"features": lambda xp, g, activations: xp.op("EluGrad", g, activations)})
def elu(xp: Namespace, features: Array) -> Array:
    """`exp(features) - 1` where `features` is negative, and `features` elsewhere."""
    # NumPy vectorises expm1 on few processors. This is as accurate near 0: expm1(x) = 2t / (1 - t) for t = tanh(x / 2).
    t = xp.tanh(xp.at_most(features, xp.zeros((), features.dtype)) * 0.5)
    t /= 1 - t
    t *= 2
    return xp.maximum(features, t)


@FROM_OUTPUTS.op(
    "EluGrad",
    dtypes.FLOATS,
    grad={
        "gradients": lambda xp, outputs: xp.op("EluGrad", xp.ones_like(outputs), outputs),
        "outputs": lambda xp, gradients, outputs: xp.where(outputs < 0, gradients, 0),
    },
)
def elu_grad(xp: Namespace, gradients: Array, outputs: Array) -> Array:
    """`gradients * (outputs + 1)` where `Elu`'s `outputs` are negative, and `gradients` elsewhere."""
    return gradients * (xp.fmin(outputs, 0) + 1)


def _softplus_slope(xp: Namespace, features: Array) -> Array:
    return xp.op("Sigmoid", features)


@FORWARD.op("Softplus", dtypes.FLOATS, grad={"features": _softplus_slope})
def softplus(xp: Namespace, features: Array) -> Array:
    """`log(1 + exp(features))`, without overflow."""
    # NumPy vectorises log1p on few processors. This is as accurate, since the last term restores what the sum rounded
    # away.
    tail = xp.exp(-xp.abs(features))
    rounded = 1 + tail
    return xp.at_least(features, xp.zeros((), features.dtype)) + xp.log(rounded) + (tail - (rounded - 1)) / rounded


@BACKWARD.op(
    "SoftplusGrad",
    dtypes.FLOATS,
    grad={
        "gradients": _softplus_slope,
        "features": lambda xp, features, backprops: xp.op("SoftplusGrad", backprops, -features),
    },
)
def softplus_grad(xp: Namespace, gradients: Array, features: Array) -> Array:
    """`gradients * sigmoid(features)`."""
    return gradients / (xp.exp(-features) + 1)


def _selu_slope(xp: Namespace, activations: Array) -> Array:
    return xp.op("SeluGrad", xp.ones_like(activations), activations)


@FORWARD.op("Selu", dtypes.FLOATS, grad={"features": _selu_slope})
def selu(xp: Namespace, features: Array) -> Array:
    """`1.0507 * 1.6733 * (exp(features) - 1)` where `features` is negative, and `1.0507 * features` elsewhere."""
    return _SELU_SCALE * (xp.maximum(features, 0) + _SELU_ALPHA * elu(xp, xp.minimum(features, 0)))


@FROM_OUTPUTS.op(
    "SeluGrad",
    dtypes.FLOATS,
    grad={
        "gradients": lambda xp, outputs: _selu_slope(xp, outputs),
        "outputs": lambda xp, gradients, outputs: xp.where(outputs < 0, gradients, 0),
    },
)
def selu_grad(xp: Namespace, gradients: Array, outputs: Array) -> Array:
    """`gradients` times the slope of `Selu` where it gave `outputs`."""
    scale = xp.asarray(_SELU_SCALE, dtype=outputs.dtype)  # With equal dtypes, `where` takes its branch-free path.
    return gradients * xp.where(outputs < 0, outputs + _SELU_SCALE * _SELU_ALPHA, scale)


def _softsign_slope(xp: Namespace, features: Array) -> Array:
    return (abs(features) + 1) ** -2


@FORWARD.op("Softsign", dtypes.FLOATS, grad={"features": _softsign_slope})
def softsign(xp: Namespace, features: Array) -> Array:
    """`features / (abs(features) + 1)`."""
    return features / (xp.abs(features) + 1)


@BACKWARD.op(
    "SoftsignGrad",
    dtypes.FLOATS,
    grad={
        "gradients": _softsign_slope,
        "features": lambda xp, features, backprops: -2 * backprops * xp.sign(features) / (abs(features) + 1),
    },
)
def softsign_grad(xp: Namespace, gradients: Array, features: Array) -> Array:
    """`gradients / (abs(features) + 1) ** 2`."""
    return gradients / xp.square(xp.abs(features) + 1)
