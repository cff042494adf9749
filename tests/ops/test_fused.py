import math

import numpy as np
import pytest

from teletensor.common.errors import UnimplementedError
from tests.support.ops.drawing import assert_refused
from tests.support.ops.examples import assert_values, f32, result

ROW, IDENTITY, BIAS = f32([-1, 2]), f32([1, 0], [0, 1]), f32(0.5, 1)


@pytest.mark.parametrize(
    ("stages", "args", "formula"),
    [
        (["Relu"], [], lambda x: max(x, 0)),
        (["LeakyRelu"], [], lambda x: max(x, 0.2 * x)),
        (["Add", "Tanh"], [f32([1, 1])], lambda x: math.tanh(x + 1)),
        (["GeluExact"], [], lambda x: x * (1 + math.erf(x / math.sqrt(2))) / 2),
        (["GeluApproximate"], [], lambda x: x * (1 + math.tanh(0.79788456 * (x + 0.044715 * x**3))) / 2),
        (["Mish"], [], lambda x: x * math.tanh(math.log1p(math.exp(x)))),
        (["_MklSwish"], [], lambda x: x / (1 + math.exp(-x))),
    ],
)
def test_stages_follow_a_product_in_turn(stages, args, formula):
    fused = result("_FusedMatMul", ROW, IDENTITY, [BIAS, *args], fused_ops=["BiasAdd", *stages])
    assert_values(fused, [[formula(-0.5), formula(3)]], 1e-6)


@pytest.mark.parametrize(("layout", "shape"), [("NHWC", (1, 1, 1, 2)), ("NCHW", (1, 2, 1, 1))])
def test_a_convolution_is_normalised_by_channel(layout, shape):
    attrs = {"strides": [1] * 4, "padding": "VALID", "data_format": layout, "num_args": 4, "epsilon": 1.0}
    inputs = ROW.reshape(shape), IDENTITY[None, None], [f32(2, 3), BIAS, f32(1, 0), f32(3, 0)]
    assert_values(result("_FusedConv2D", *inputs, fused_ops=["FusedBatchNorm"], **attrs), f32(-1.5, 7).reshape(shape))


def test_unary_stages_apply_in_order():
    assert_values(result("_UnaryOpsComposition", f32(-4, 1), op_names=["Neg", "Relu", "Inv"]), [0.25, np.inf])


def test_other_stages_are_refused_by_name():
    with pytest.raises(UnimplementedError, match=r"'Requantize'.*tf\.device"):
        result("_FusedMatMul", ROW, IDENTITY, [BIAS], fused_ops=["BiasAdd", "Requantize"])
    with pytest.raises(UnimplementedError, match="'BiasAdd'"):
        result("_UnaryOpsComposition", ROW, op_names=["BiasAdd"])


def test_args_must_fit_their_stages():
    assert_refused("takes 2 args, but there are 1", "_FusedMatMul", ROW, IDENTITY, [BIAS], fused_ops=["BiasAdd", "Add"])
    assert_refused("BiasAdd cannot apply", "_FusedMatMul", ROW, IDENTITY, [f32(1)], fused_ops=["BiasAdd"])
    assert_refused("Add cannot apply", "_FusedMatMul", ROW, IDENTITY, [IDENTITY], fused_ops=["Add"])
