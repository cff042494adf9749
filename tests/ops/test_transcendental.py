import math

import numpy as np
import pytest
from hypothesis import strategies as st

from tests.support.ops.examples import assert_values, f32, result
from tests.support.ops.harness import Call, allowed, arrays, calls_of, shapes

NAMES = ["Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh", "Erfc", "Lgamma"]


@calls_of(*NAMES, "Digamma")
def within_the_domain_or_not(draw, op):
    low, high = draw(st.sampled_from([(-0.9, 0.9), (1.1, 4), (-4, 4)]))
    return Call([draw(arrays(draw(allowed(op)), draw(shapes()), low, high))])


@pytest.mark.parametrize(("dtype", "rtol"), [("bfloat16", 1e-2), ("float32", 1e-6), (float, 1e-14)])
@pytest.mark.parametrize("name", NAMES)
def test_functions_agree_with_the_standard_library(name, dtype, rtol):
    points = [1.5, 8.0] if name in ("Acosh", "Erfc") else [-0.25, 0.75]
    assert_values(result(name, np.array(points, dtype)), [getattr(math, name.lower())(x) for x in points], rtol)


def test_poles_and_infinities():
    assert_values(result("Lgamma", f32(0, -2, np.inf, -np.inf)), [np.inf] * 4)
    assert_values(result("Digamma", f32(1, 0, -0.0, -2)), [-np.euler_gamma, -np.inf, -np.inf, np.nan], 1e-6)
