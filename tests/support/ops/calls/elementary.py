"""Valid calls of elementary functions and their gradient ops."""

import math

from tests.support.ops.calls.registry import calls_of
from tests.support.ops.harness import Call, allowed, arrays, shapes
from tests.support.ops.operands import elementwise_call

FUNCTIONS = {
    **{name: getattr(math, name.lower()) for name in ("Sqrt", "Exp", "Expm1", "Log", "Log1p", "Erf")},
    **{name: getattr(math, name.lower()) for name in ("Sin", "Cos", "Tan", "Tanh")},
    "Rsqrt": lambda x: x**-0.5,
    "Sigmoid": lambda x: (1 + math.tanh(x / 2)) / 2,
}
FUSED = ("Sigmoid", "Tanh", "Reciprocal", "Sqrt", "Rsqrt")

calls_of(*FUNCTIONS, "Atan2")(elementwise_call)


@calls_of(*(f"{name}Grad" for name in FUSED))
def gradients(draw, op):
    operand = arrays(draw(allowed(op)), draw(shapes()))
    return Call([draw(operand), draw(operand)])
