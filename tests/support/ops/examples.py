"""Short forms for example tests of ops with one output."""

import numpy as np

from tests.support.ops.harness import evaluate


def f32(*values):
    return np.array(values, np.float32)


def i32(*values):
    return np.array(values, np.int32)


def result(name, *inputs, **attrs):
    (output,) = evaluate(name, *inputs, **attrs)
    return output


def assert_values(actual, expected, rtol=0.0):
    """Compares shapes too, takes NaN as equal to NaN, and understands bfloat16."""
    actual = actual.astype(np.float32) if actual.dtype.kind == "V" else actual
    assert actual.shape == np.shape(expected)
    if rtol:
        np.testing.assert_allclose(actual, expected, rtol=rtol)
    else:
        np.testing.assert_array_equal(actual, expected)
