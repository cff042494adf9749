import math

import numpy as np
import pytest

from tests.support.ops.calls.transcendental import NAMES
from tests.support.ops.examples import assert_values, f32, result


@pytest.mark.parametrize(("dtype", "rtol"), [("bfloat16", 1e-2), ("float32", 1e-6), (float, 1e-14)])
@pytest.mark.parametrize("name", NAMES)
def test_functions_agree_with_the_standard_library(name, dtype, rtol):
    points = [1.5, 8.0] if name in ("Acosh", "Erfc") else [-0.25, 0.75]
    assert_values(result(name, np.array(points, dtype)), [getattr(math, name.lower())(x) for x in points], rtol)


def test_poles_and_infinities():
    assert_values(result("Lgamma", f32(0, -2, np.inf, -np.inf)), [np.inf] * 4)
    assert_values(result("Digamma", f32(1, 0, -0.0, -2)), [-np.euler_gamma, -np.inf, -np.inf, np.nan], 1e-6)
