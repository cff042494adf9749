"""Valid calls of fused ops."""

from hypothesis import strategies as st

from teletensor.common.ops.families.fused import ARGS_OF_STAGE, UNARY_STAGES
from tests.support.ops.calls.convolution import draw_convolution
from tests.support.ops.calls.registry import calls_of
from tests.support.ops.harness import Call, allowed, arrays, shapes

ACTIVATIONS = [[], ["Relu"], ["Relu6"], ["Elu"], ["LeakyRelu"]]


@calls_of("_UnaryOpsComposition")
def compositions(draw, op):
    stages = draw(st.lists(st.sampled_from(UNARY_STAGES), min_size=1, max_size=2))
    return Call([draw(arrays(draw(allowed(op)), draw(shapes())))], {"op_names": stages})


def draw_stages(draw, first, dtype, channels):
    args = [draw(arrays(dtype, (channels,), 1, 2)) for _ in range(ARGS_OF_STAGE[first])]
    stages = [first, *draw(st.sampled_from(ACTIVATIONS))]
    return args, {"fused_ops": stages, "num_args": len(args), "leakyrelu_alpha": 0.5, "epsilon": 0.25}


@calls_of("_FusedMatMul")
def products(draw, op):
    dtype, (rows, inner, columns) = draw(allowed(op)), draw(shapes(3, 3))
    a, b = draw(arrays(dtype, (rows, inner))), draw(arrays(dtype, (inner, columns)))
    args, attrs = draw_stages(draw, "BiasAdd", dtype, columns)
    attrs |= {"transpose_a": draw(st.booleans()), "transpose_b": draw(st.booleans())}
    return Call([a.T if attrs["transpose_a"] else a, b.T if attrs["transpose_b"] else b, args], attrs)


@calls_of("_FusedConv2D")
def convolutions(draw, op):
    (x, weights, _), order, window, _ = draw_convolution(draw, op, draw(allowed(op)))
    args, attrs = draw_stages(draw, draw(st.sampled_from(["BiasAdd", "FusedBatchNorm"])), x.dtype, weights.shape[-1])
    return Call([x.transpose(order), weights, args], window | attrs)
