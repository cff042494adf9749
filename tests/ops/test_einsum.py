import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from teletensor.common.errors import InvalidArgumentError
from tests.support.ops.examples import assert_values, result
from tests.support.ops.harness import STRATEGIES, Call, allowed, arrays, calls_of, shapes
from tests.support.ops.operands import broadcastable_shapes


@calls_of("Einsum")
def contractions(draw, op):
    dtype = draw(allowed(op))
    sizes = dict(zip("ijkL", draw(shapes(4, 4, min_size=1) | shapes(4, 4)), strict=True))
    terms, inputs = [], []
    for batch in draw(broadcastable_shapes(draw(st.sampled_from([2, 1])), max_rank=2)):
        labels = draw(st.lists(st.sampled_from(list(sizes)), max_size=3))
        if batch:
            labels.insert(draw(st.integers(0, len(labels))), "...")
        terms.append("".join(labels))
        shape = tuple(size for label in labels for size in (batch if label == "..." else [sizes[label]]))
        inputs.append(draw(arrays(dtype, shape)))
    left = ",".join(terms)
    kept = [label for label in sizes if label in left and draw(st.booleans())] + ["..."] * ("..." in left)
    return Call([inputs], {"equation": f"{left}->{''.join(draw(st.permutations(kept)))}"})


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
