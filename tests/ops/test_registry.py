"""Properties that hold for every op in the registry."""

import contextlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from teletensor.common import dtypes, errors
from teletensor.common.ops import OPS
from tests.support.ops.calls import CALLABLE, STRATEGIES
from tests.support.ops.harness import Resource, arrays, evaluate, shapes, variable_of


@pytest.mark.parametrize("name", CALLABLE)
@given(data=st.data())
def test_the_rule_agrees_with_the_kernel(name, data):
    call = data.draw(STRATEGIES[name])
    outputs = evaluate(name, *call.inputs, state=call.state, **call.attrs)
    assert len(outputs) >= sum(not arg.is_list for arg in OPS[name].outputs)


def spoil(draw, value):
    """Another input or attr of the same kind, which is most likely wrong where `value` was right."""
    if isinstance(value, list) and value and isinstance(value[0], np.ndarray):
        position = draw(st.integers(0, len(value) - 1))
        return [*value[:position], spoil(draw, value[position]), *value[position + 1 :]]
    if isinstance(value, np.ndarray | np.generic):
        dtype = draw(st.sampled_from([value.dtype] * 45 + list(dtypes.ALL)))
        return draw(arrays(dtype, draw(st.just(value.shape) | shapes()), -6, 6))
    if isinstance(value, Resource):
        return draw(st.sampled_from([np.zeros(()), Resource(object), variable_of(None), variable_of(np.ones(7))]))
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return draw(st.integers(-6, 6))
    if isinstance(value, list | tuple):
        return draw(st.lists(st.integers(-2, 4), max_size=8))
    return draw(st.sampled_from(["", "x", "i->", None, 1.5, "int8"]))


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLABLE)
@given(data=st.data())
def test_bad_input_gives_a_typed_error_or_the_inferred_result(name, data):
    call = data.draw(STRATEGIES[name])
    parts = dict(enumerate(call.inputs)) | call.attrs
    for key in data.draw(st.lists(st.sampled_from(list(parts)), min_size=1, max_size=2)) if parts else ():
        parts[key] = spoil(data.draw, parts[key])
    inputs = [parts.pop(position) for position in range(len(call.inputs))]
    with contextlib.suppress(errors.Error):
        evaluate(
            name, *inputs, state=call.state, **parts
        )  # Any other exception fails the test, and so does a wrong inference.
