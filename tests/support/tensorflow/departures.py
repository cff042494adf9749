"""Where our ops knowingly differ from TensorFlow's. docs/tensorflow.md lists each of these."""

import numpy as np

from teletensor.common import dtypes

OTHER_SIGNATURES = {"_FusedConv2D"}
# Only their dtypes and shapes are compared.
OTHER_RANDOM_VALUES = {
    "Multinomial",
    "RandomShuffle",
    "RandomStandardNormal",
    "RandomUniform",
    "RandomUniformInt",
    "StatelessRandomNormal",
    "StatelessRandomUniform",
    "StatelessRandomUniformInt",
    "StatelessTruncatedNormal",
    "TruncatedNormal",
}

_CONVOLUTIONS = "Conv2D Conv2DBackpropFilter Conv2DBackpropInput _FusedConv2D"
_DEPTHWISE = "DepthwiseConv2dNative DepthwiseConv2dNativeBackpropFilter DepthwiseConv2dNativeBackpropInput"
_POOLS = "AvgPool AvgPoolGrad MaxPool MaxPoolGrad"
_NO_KERNEL = ["Could not find device for node", "No OpKernel was registered"]
# Calls that TensorFlow refuses and we compute: a phrase from its error message, and the ops that it applies to.
_REFUSALS = {
    "Signature mismatch": "ComplexAbs",
    "The input data type is not supported": "Tile",
    "Op does not support": "_FusedConv2D",
    "NHWC": f"{_CONVOLUTIONS} {_DEPTHWISE} {_POOLS}",
    "dilation rates larger than 1": _CONVOLUTIONS,
    "grouped convolutions": "Conv2DBackpropInput _FusedConv2D",
    "filter_size does not have enough elements": "Conv2DBackpropFilter",  # Also grouped convolutions.
    "equal length strides": _DEPTHWISE,
    "on the batch dimension": _POOLS,
    "across depth": _POOLS,
    "Depthwise max pooling requires": _POOLS,
    "on the depth dimension": "MaxPoolGrad",
    "Non-spatial pooling": _POOLS,
    "but params is empty": "GatherNd",
    "specified for empty output": "ScatterNd TensorScatterAdd TensorScatterUpdate",
    "must not contain 0": "ResourceScatterDiv",
    "If there is only one output": "SplitV",
    "Unhandled input dimensions": "Where",
    "No WhereOp available": "Where",
    "Do not have a compute function": "_UnaryOpsComposition",
}


def only_we_compute(name, complaint):
    return any(words in complaint for words in _NO_KERNEL + [w for w, ops in _REFUSALS.items() if name in ops.split()])


def _has(test, *inputs):
    return any(x.dtype in dtypes.INEXACT and test(x).any() for x in inputs)


def _is_not_finite(*inputs, **_):
    return _has(lambda x: ~np.isfinite(x), *inputs)


def _is_not_positive_definite(x, **_):
    return _is_not_finite(x) or not (np.linalg.eigvalsh(x.astype(complex)) > 0).all()


def _casts_out_of_range(x, DstT, **_):
    if x.dtype not in dtypes.INEXACT or DstT not in dtypes.INTEGERS:
        return False
    whole = np.trunc(x.astype(complex).real)
    return not ((np.iinfo(DstT).min <= whole) & (whole <= np.iinfo(DstT).max)).all()


def _strides_in_space_and_depth(*_, ksize, strides, **__):
    return ksize[-1] > 1 and max(strides[:-1]) > 1


# Calls for which TensorFlow's result differs from ours: op names, and a predicate on the flat inputs and attrs.
_OTHER_RESULTS = [
    ("ArgMax ArgMin", lambda x, axis, **_: axis.dtype == np.int16),
    ("Cast", _casts_out_of_range),
    ("Cholesky", _is_not_positive_definite),
    ("ClipByValue", lambda *inputs, **_: _has(np.isnan, *inputs)),
    ("Conv2DBackpropFilter DepthwiseConv2dNativeBackpropFilter _FusedMatMul", lambda x, *_, **__: not x.size),
    (_DEPTHWISE, lambda *_, dilations, **__: max(dilations) > 1),
    ("DepthwiseConv2dNativeBackpropFilter DepthwiseConv2dNativeBackpropInput", _is_not_finite),
    (
        "ListDiff Unique",
        lambda *inputs, T, **_: T in dtypes.HALVES and _has(lambda x: (x == 0) & np.signbit(x), *inputs),
    ),
    ("MatrixDeterminant MatrixInverse MatrixSolve MatrixTriangularSolve Qr", _is_not_finite),
    ("MaxPool MaxPoolGrad", lambda x, *_, **__: _has(np.isnan, x) or _has(np.isneginf, x)),
    ("AvgPool MaxPool", _strides_in_space_and_depth),
    ("Mean", lambda x, axes, **_: x.dtype.kind == "c" and not x.size),
    ("ResourceScatterMax ResourceScatterMin", lambda *inputs, **_: _has(np.isnan, *inputs)),
    ("SeluGrad", lambda _, outputs, T: T in dtypes.HALVES and _has(np.isnan, outputs)),
    ("TopKV2", lambda x, k, sorted, **_: not sorted or _has(np.isnan, x)),
]


def has_another_result(name, inputs, attrs):
    return any(test(*inputs, **attrs) for ops, test in _OTHER_RESULTS if name in ops.split())
