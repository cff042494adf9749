"""Valid calls of inverse trigonometric and hyperbolic functions, and the like."""

from hypothesis import strategies as st

from tests.support.ops.calls.registry import calls_of
from tests.support.ops.harness import Call, allowed, arrays, shapes

NAMES = ["Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh", "Erfc", "Lgamma"]


@calls_of(*NAMES, "Digamma")
def within_the_domain_or_not(draw, op):
    low, high = draw(st.sampled_from([(-0.9, 0.9), (1.1, 4), (-4, 4)]))
    return Call([draw(arrays(draw(allowed(op)), draw(shapes()), low, high))])
