"""Valid calls of activations and biases."""

from hypothesis import strategies as st

from tests.support.ops.calls.registry import calls_of
from tests.support.ops.harness import Call, allowed, arrays, shapes


@calls_of("Relu", "Relu6", "LeakyRelu", "Elu", "Selu", "Softplus", "Softsign")
@calls_of("ReluGrad", "Relu6Grad", "LeakyReluGrad", "EluGrad", "SeluGrad", "SoftplusGrad", "SoftsignGrad")
def activations(draw, op):
    operands = arrays(draw(allowed(op)), draw(shapes()), -8, 8)
    attrs = {"alpha": draw(st.sampled_from([-0.5, 0.0, 0.2, 1.0, 3.0]))} if "alpha" in op.attrs else {}
    return Call([draw(operands) for _ in op.inputs], attrs)


@calls_of("BiasAdd", "BiasAddGrad")
def biases(draw, op):
    dtype, shape, layout = draw(allowed(op)), draw(shapes(2, 5)), draw(allowed(op, "data_format"))
    bias = draw(arrays(dtype, (shape[1 if layout == "NCHW" else -1],)))
    return Call([draw(arrays(dtype, shape)), bias][: len(op.inputs)], {"data_format": layout})
