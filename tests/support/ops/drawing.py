"""Small strategies and checks that the tests of several op families share."""

import numpy as np
import pytest
from hypothesis import strategies as st

from teletensor.common.errors import InvalidArgumentError
from tests.support.ops.harness import allowed, arrays, evaluate


def tensor(draw, op, shape, attr="T"):
    """Draws an array of any dtype that the attr allows."""
    return draw(arrays(draw(allowed(op, attr)), shape))


def ints(draw, op, attr, values):
    """Converts the values to a drawn dtype that the attr allows."""
    return np.array(values, draw(allowed(op, attr)))


def axes(rank):
    return st.integers(-rank, rank - 1)


def either_sign(draw, chosen, rank):
    """Rewrites some of the chosen axes as their negative equivalents."""
    return [axis - rank * draw(st.booleans()) for axis in chosen]


def values_of(name, *inputs, **attrs):
    return [output.tolist() for output in evaluate(name, *inputs, **attrs)]


def assert_refused(complaint, name, *inputs, **attrs):
    with pytest.raises(InvalidArgumentError) as caught:
        evaluate(name, *inputs, **attrs)
    assert complaint in str(caught.value)
