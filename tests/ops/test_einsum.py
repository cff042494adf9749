import numpy as np
import pytest
from hypothesis import given, settings

from teletensor.common.errors import InvalidArgumentError
from tests.support.ops.calls import STRATEGIES
from tests.support.ops.examples import assert_values, result


@settings(max_examples=200)
@given(STRATEGIES["Einsum"])
def test_agrees_with_numpy(call):
    inputs = [x.real.astype(np.int64) for x in call.inputs[0]]
    assert_values(result("Einsum", inputs, **call.attrs), np.einsum(call.attrs["equation"], *inputs))


def test_a_repeated_output_label_writes_a_diagonal():
    assert_values(result("Einsum", [[1, np.inf]], equation="i->ii"), [[1, 0], [0, np.inf]])
    spread = result("Einsum", [[1, 2], [10, 20, 30]], equation="i,j->iji")
    assert_values(spread, [[[10, 0], [20, 0], [30, 0]], [[0, 20], [0, 40], [0, 60]]])


@pytest.mark.parametrize(
    ("equation", "input_shapes", "complaint"),
    [
        ("ij,jk", [(2, 2), (2, 2)], "an arrow"),
        ("i,i,i->i", [(2,)] * 3, "one or two inputs"),
        ("i,i->i", [(2,)], "takes 2 inputs, not 1"),
        ("ij->i", [(2,)], "rank 1"),
        ("i->j", [(2,)], "no input has"),
        ("...i->i", [(2, 2)], "needs an ellipsis"),
        ("i,i->i", [(1,), (2,)], "both size 1 and size 2"),
        ("...,...->...", [(3,), (2,)], "do not broadcast"),
    ],
)
def test_refusals(equation, input_shapes, complaint):
    with pytest.raises(InvalidArgumentError, match=complaint):
        result("Einsum", list(map(np.ones, input_shapes)), equation=equation)
