"""Valid calls of comparisons, logical and bitwise ops."""

from hypothesis import strategies as st

from tests.support.ops.calls.registry import calls_of
from tests.support.ops.harness import Call, allowed, arrays, shapes
from tests.support.ops.operands import elementwise_call

calls_of("Less", "LessEqual", "Greater", "GreaterEqual", "IsFinite", "IsInf", "IsNan")(elementwise_call)
calls_of("LogicalNot", "LogicalAnd", "LogicalOr", "SelectV2")(elementwise_call)
calls_of("Invert", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "LeftShift", "RightShift")(elementwise_call)


@calls_of("Equal", "NotEqual")
def equalities(draw, op):
    if draw(st.booleans()):
        return elementwise_call(draw, op)
    dtype = draw(allowed(op))
    return Call([draw(arrays(dtype, draw(shapes()))) for _ in op.inputs], {"incompatible_shape_error": False})


@calls_of("CheckNumerics")
def checks(draw, op):
    return Call(elementwise_call(draw, op).inputs, {"message": "loss"})


@calls_of("Select")
def selections(draw, op):
    shape = draw(shapes())
    branch = arrays(draw(allowed(op)), shape)
    return Call([draw(arrays(bool, draw(st.sampled_from([(), shape[:1], shape])))), draw(branch), draw(branch)])
