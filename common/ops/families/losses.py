"""Softmax, the cross-entropies built on it, and weight decay."""

from teletensor.common import dtypes
from teletensor.common.errors import InvalidArgumentError
from teletensor.common.ops import attrs, batches, rules
from teletensor.common.ops.registry import Array, Family, Namespace, Operand
from teletensor.common.specs import Shape

_FLOAT = {"T": attrs.dtype(dtypes.FLOATS)}

FAMILY = Family("Softmax and losses", attrs=_FLOAT, widen=True)
BY_ROWS = FAMILY.having(is_lean=True, batch_axes=batches.before_last)


def _shifted(xp: Namespace, logits: Array) -> Array:
    """Logits with the same softmax and a maximum of 0, whose `exp` cannot overflow."""
    return logits - xp.max(logits, axis=-1, keepdims=True) if logits.shape[-1] else logits


def _normalized(xp: Namespace, shifted: Array) -> tuple[Array, Array]:
    """The softmax, in an array that the caller may write to, and the sum that each row was divided by."""
    weights = xp.exp(shifted)
    totals = xp.sum(weights, axis=-1, keepdims=True)
    weights /= totals
    return weights, totals


def _softmax_shape(logits: Operand) -> Shape:
    rules.require_min_rank("logits", logits, 1)
    return logits.shape


def _softmax_gradient(xp: Namespace, g: Array, softmax: Array) -> Array:
    return softmax * (g - xp.sum(g * softmax, axis=-1, keepdims=True))


@BY_ROWS.op("Softmax", "logits: T -> softmax: T", shape=_softmax_shape, grad={"logits": _softmax_gradient})
def softmax(xp: Namespace, logits: Array) -> Array:
    """`exp(logits) / sum(exp(logits))` along the last axis, without overflow."""
    if 0 in logits.shape:
        return logits
    weights = _shifted(xp, logits)
    xp.exp(weights, out=weights)
    weights /= xp.sum(weights, axis=-1, keepdims=True)
    return weights


def _log_softmax_gradient(xp: Namespace, g: Array, logsoftmax: Array) -> Array:
    return g - xp.exp(logsoftmax) * xp.sum(g, axis=-1, keepdims=True)


@BY_ROWS.op(
    "LogSoftmax",
    "logits: T -> logsoftmax: T",
    shape=_softmax_shape,
    grad={"logits": _log_softmax_gradient},
)
def log_softmax(xp: Namespace, logits: Array) -> Array:
    """`logits - log(sum(exp(logits)))` along the last axis, without overflow."""
    if 0 in logits.shape:
        return logits
    shifted = _shifted(xp, logits)
    shifted -= xp.log(xp.sum(xp.exp(shifted), axis=-1, keepdims=True))
    return shifted


def _cross_entropy_shapes(features: Operand, labels: Operand) -> list[Shape]:
    shape = rules.broadcast(features, labels)
    rules.require(len(shape) == 2, f"features and labels must broadcast to a matrix, but give shape {shape}")
    return [shape[:1], shape]


def _cross_entropy_by_features(
    xp: Namespace, g: list[Array], labels: Array, backprop: Array, reached: list[bool]
) -> Array:
    labels = xp.broadcast_to(labels, backprop.shape)
    softmax = backprop + labels
    through_loss = g[0][:, None] * (softmax * xp.sum(labels, axis=-1, keepdims=True) - labels)
    return through_loss + _softmax_gradient(xp, g[1], softmax) if reached[1] else through_loss


def _cross_entropy_by_labels(xp: Namespace, g: list[Array], features: Array) -> Array:
    return -g[0][:, None] * xp.op("LogSoftmax", xp.broadcast_to(features, g[1].shape)) - g[1]


@FAMILY.op(
    "SoftmaxCrossEntropyWithLogits",
    "features: T, labels: T -> loss: T, backprop: T",
    shape=_cross_entropy_shapes,
    grad={"features": _cross_entropy_by_features, "labels": _cross_entropy_by_labels},
)
def cross_entropy(xp: Namespace, features: Array, labels: Array) -> tuple[Array, Array]:
    """Each row's cross-entropy between `labels` and `softmax(features)`, and `softmax(features) - labels`, which is
    its gradient if the row's labels sum to 1. The inputs broadcast to `[batch, classes]`."""
    if features.shape != labels.shape:
        features, labels = xp.broadcast_arrays(features, labels)
    shifted = _shifted(xp, features)
    backprop, totals = _normalized(xp, shifted)
    backprop -= labels
    return xp.vecdot(labels, xp.log(totals) - shifted), backprop


def _sparse_cross_entropy_shapes(features: Operand, labels: Operand) -> list[Shape]:
    rules.require_rank("features", features, 2)
    batch, classes = features.shape
    rules.require(classes, f"features must have at least one class, but has shape {features.shape}")
    rules.require(labels.shape == (batch,), f"labels must have shape {(batch,)}, one per row, but has {labels.shape}")
    return [labels.shape, features.shape]


def _sparse_cross_entropy_gradient(
    xp: Namespace, g: list[Array], labels: Array, backprop: Array, reached: list[bool]
) -> Array:
    through_loss = g[0][:, None] * backprop
    if not reached[1]:
        return through_loss
    return through_loss + _softmax_gradient(xp, g[1], backprop + (labels[:, None] == xp.arange(backprop.shape[1])))


@FAMILY.op(
    "SparseSoftmaxCrossEntropyWithLogits",
    "features: T, labels: Tlabels -> loss: T, backprop: T",
    attrs={**_FLOAT, "Tlabels": attrs.index_dtype(dtypes.INT64)},
    shape=_sparse_cross_entropy_shapes,
    grad={"features": _sparse_cross_entropy_gradient},
)
def sparse_cross_entropy(xp: Namespace, features: Array, labels: Array) -> tuple[Array, Array]:
    """Each row's cross-entropy between `softmax(features)` and the class in `[0, classes)` that its label names, and
    the gradient with respect to `features`."""
    batch, classes = features.shape
    is_outside = (labels < 0) | (labels >= classes)
    if xp.any(is_outside):
        row = int(xp.nonzero(is_outside)[0][0])
        raise InvalidArgumentError(f"labels[{row}] = {int(labels[row])} is not in [0, {classes})")
    shifted = _shifted(xp, features)
    backprop, totals = _normalized(xp, shifted)
    labelled = xp.arange(batch), labels
    backprop[labelled] -= 1
    return xp.log(totals[:, 0]) - shifted[labelled], backprop


@FAMILY.op("L2Loss", "t: T -> output: T", shape=rules.scalar, grad={"t": lambda xp, g, t: g * t}, is_lean=True)
def l2_loss(xp: Namespace, t: Array) -> Array:
    """`sum(t ** 2) / 2`."""
    flat = xp.reshape(t, (-1,))
    return xp.vecdot(flat, flat) / 2
