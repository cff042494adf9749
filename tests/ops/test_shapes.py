import numpy as np
import pytest

from tests.support.ops.drawing import assert_refused, values_of
from tests.support.ops.harness import evaluate

X = np.arange(6).reshape(2, 3)


def test_measurements():
    assert values_of("Shape", X) == [[2, 3]]
    assert values_of("ShapeN", [X, X[0, 0]]) == [[2, 3], []]
    assert values_of("Size", X) == [6]
    assert values_of("Rank", X) == [2]


@pytest.mark.usefixtures("numpy_only")  # An upload would lay the view out.
@pytest.mark.parametrize("name", ["Shape", "Size"])
def test_a_size_beyond_int32_needs_int64(name):
    huge = np.broadcast_to(True, (2**31,))
    assert_refused("set out_type to int64", name, huge)
    assert evaluate(name, huge, out_type="int64")[0].item() == 2**31


@pytest.mark.parametrize(
    ("name", "inputs", "expected"),
    [
        ("Reshape", [[3, -1]], [[0, 1], [2, 3], [4, 5]]),
        ("Reshape", [6], [0, 1, 2, 3, 4, 5]),
        ("ExpandDims", [-2], [[[0, 1, 2]], [[3, 4, 5]]]),
        ("Squeeze", [], [[0, 1, 2], [3, 4, 5]]),
        ("Transpose", [[-1, 0]], [[0, 3], [1, 4], [2, 5]]),
        ("BroadcastTo", [[2, 2, 3]], [[[0, 1, 2], [3, 4, 5]]] * 2),
    ],
)
@pytest.mark.usefixtures("numpy_only")
def test_a_new_shape_is_a_view(name, inputs, expected):
    (output,) = evaluate(name, X, *inputs)
    assert output.tolist() == expected
    assert np.shares_memory(output, X)


def test_reshape_follows_the_order_of_the_elements_and_not_of_memory():
    assert values_of("Reshape", X.T, [-1]) == [[0, 3, 1, 4, 2, 5]]


@pytest.mark.parametrize(("target", "expected"), [([0, -1], (0, 6)), ([-1, 5], (0, 5)), ([0, 4, -1], (0, 4, 1))])
def test_reshape_infers_a_size_of_an_empty_tensor(target, expected):
    assert evaluate("Reshape", np.zeros((0, 2, 3)), target)[0].shape == expected


@pytest.mark.parametrize(("dims", "expected"), [([], (2,)), ([-1], (1, 2)), ([0, -3], (2, 1))])
def test_squeeze_removes_the_named_axes_or_else_all_of_size_one(dims, expected):
    assert evaluate("Squeeze", np.zeros((1, 2, 1)), squeeze_dims=dims)[0].shape == expected


@pytest.mark.parametrize(
    ("s0", "s1", "expected"),
    [([2, 1], [2, 1], [[], []]), ([2, 3, 1], [3, 4], [[2], [0]]), ([1, 1], [1], [[0, 1], [0, 1]])],
)
def test_broadcast_gradient_args(s0, s1, expected):
    assert values_of("BroadcastGradientArgs", s0, s1) == expected


def test_refusals_say_what_is_wrong():
    assert_refused("6 elements of shape (2, 3) do not fit shape (4, -1)", "Reshape", X, [4, -1])
    assert_refused("do not fit", "Reshape", X, [0, -1])
    assert_refused("more than one size of -1", "Reshape", X, [-1, -1])
    assert_refused("other than -1", "Reshape", X, [-2, -3])
    assert_refused("at most 32 dimensions", "Reshape", X, [6] + [1] * 32)
    assert_refused("axis 1 of shape (2, 3) is not of size 1", "Squeeze", X, squeeze_dims=[1])
    assert_refused("each axis of shape (2, 3) once", "Transpose", X, [1, -1])
    assert_refused("does not broadcast to (1, 3)", "BroadcastTo", X, [1, 3])


def test_a_shape_that_does_not_fit_is_refused():
    assert_refused("shape (2, 3) does not fit (None, 2)", "EnsureShape", np.ones((2, 3)), shape=[None, 2])
