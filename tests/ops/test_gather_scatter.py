import numpy as np
import pytest
from hypothesis import given

from teletensor.common.errors import InvalidArgumentError
from teletensor.common.ops import indexing
from teletensor.server.devices.numpy import NUMPY
from tests.support.ops.calls import STRATEGIES
from tests.support.ops.drawing import assert_refused, values_of
from tests.support.ops.harness import evaluate

X = np.arange(6).reshape(2, 3)


@given(STRATEGIES["GatherV2"])
def test_a_batched_gather_is_a_take_for_each_member(call):
    params, indices, axis = call.inputs
    batch = indices.shape[: call.attrs["batch_dims"]]
    (output,) = evaluate("GatherV2", *call.inputs, **call.attrs)
    for member in np.ndindex(batch):
        assert np.array_equal(output[member], params[member].take(indices[member], axis % params.ndim - len(batch)))


@pytest.mark.usefixtures("numpy_only")
def test_a_gather_from_a_view_does_not_copy_the_whole():
    huge = np.broadcast_to([1, 2], (2**50, 2))
    assert values_of("GatherV2", huge, [2**49], 0) == [[[1, 2]]]


def test_a_negative_index_is_refused_even_if_its_bits_are_in_range():
    assert_refused("indices = -1 is not in [0, 70000)", "GatherV2", np.zeros(70000), np.int16(-1), 0)


def test_gather_nd_takes_elements_slices_or_the_whole():
    assert values_of("GatherNd", X, [1, 2]) == [5]
    assert values_of("GatherNd", X, [[1], [0]]) == [[[3, 4, 5], [0, 1, 2]]]
    assert values_of("GatherNd", X, np.zeros((2, 0), int)) == [[X.tolist()] * 2]


def test_slices_may_be_empty():
    empty = np.zeros((2, 0))
    assert values_of("GatherNd", empty, [[1]]) == [[[]]]
    assert values_of("TensorScatterAdd", empty, [[1]], empty[:1]) == [[[], []]]


def test_repeated_indices_add_up_or_the_last_wins():
    indices, updates = [[1], [0], [1]], [1, 2, 4]
    assert values_of("ScatterNd", indices, updates, [3]) == [[2, 5, 0]]
    assert values_of("TensorScatterAdd", [10, 10, 10], indices, updates) == [[12, 15, 10]]
    assert values_of("TensorScatterUpdate", [10, 10, 10], indices, updates) == [[2, 4, 10]]


def test_bad_indices_can_be_ignored():
    indices = [[0, 3], [1, 1], [-1, 0]]
    assert values_of("GatherNd", X, indices, bad_indices_policy="IGNORE") == [[0, 4, 0]]
    assert values_of("GatherNd", X, [2], bad_indices_policy="IGNORE") == [[0, 0, 0]]
    assert values_of("ScatterNd", indices, [7, 8, 9], [2, 2], bad_indices_policy="IGNORE") == [[[0, 0], [0, 8]]]


def test_invert_permutation():
    assert values_of("InvertPermutation", [2, 0, 1]) == [[1, 2, 0]]


def test_refusals_say_what_is_wrong():
    assert_refused("indices[1, 0] = 3 is not in [0, 3)", "GatherV2", X, [[0], [3]], 1)
    assert_refused("must begin with the batch shape (1,)", "GatherV2", X, [[0]], 1, batch_dims=1)
    assert_refused("axis 0 is one of the 1 batch axes", "GatherV2", X, [[0], [0]], 0, batch_dims=1)
    assert_refused("indices[1] = [0, -1] lies outside shape (2, 3)", "GatherNd", X, [[0, 0], [0, -1]])
    assert_refused("3 coordinates", "GatherNd", X, [0, 0, 0])
    assert_refused("updates must have shape (1, 3), not (1, 1)", "TensorScatterAdd", X, [[0]], [[1]])
    assert_refused("no coordinates", "TensorScatterAdd", X, np.zeros((1, 0), int), [X])
    assert_refused("it lacks 1", "InvertPermutation", [0, 2, 2])


def test_an_update_of_rows_has_their_shape_or_is_a_scalar():
    indexing.check_scatter_shapes((5, 3), (2,), (2, 3))
    indexing.check_scatter_shapes((5, 3), (2,), ())
    with pytest.raises(InvalidArgumentError, match=r"have shape \(2, 3\), not \(3,\)"):
        indexing.check_scatter_shapes((5, 3), (2,), (3,))


def test_a_vector_of_scatter_coordinates_lists_rows():
    indexing.check_scatter_nd_shapes((2, 3), (2,), (2, 3))
    index, _ = indexing.scatter_nd_operands(NUMPY, (2, 3), np.array([1, 0]), X)
    assert [positions.tolist() for positions in index] == [[1, 0]]


@pytest.mark.parametrize("combine", ["update", "add", "subtract", "multiply", "divide", "minimum", "maximum"])
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize(("count", "width"), [(5, 3), (300, 1), (150, 300), (300, 500), (9, 2048)])
def test_scatter_into_applies_each_update_in_turn_at_any_size(combine, order, depth, count, width):
    random = np.random.default_rng(0)
    target = np.array(random.uniform(1, 2, (3,) * depth + (width,)), order=order)
    index, updates = random.integers(-3, 3, (depth, count)), random.uniform(1, 2, (count, width))
    expected = target.copy()
    for *point, update in zip(*index, updates, strict=True):
        expected[*point] = update if combine == "update" else getattr(np, combine)(expected[*point], update)
    NUMPY.scatter_into(target, tuple(index), updates, combine)
    np.testing.assert_allclose(target, expected, rtol=1e-12)


def test_scatter_into_broadcasts_indices_and_updates():
    target = np.zeros((2, 3), int)
    NUMPY.scatter_into(target, (np.array([[1], [1]]), np.array([0, 2])), np.array(5), "add")
    assert target.tolist() == [[0, 0, 0], [10, 0, 10]]


def test_the_last_update_is_the_last_in_row_major_order():
    target = np.zeros(2, int)
    NUMPY.scatter_into(target, (np.array([[0, 1], [1, 0]]).T,), np.array([[1, 2], [3, 4]]).T, "update")
    assert target.tolist() == [4, 2]


def test_the_last_update_wins_in_reversed_views_too():
    indices, updates = np.zeros((2, 2), int)[::-1], np.array([2, 1])[::-1]
    assert values_of("TensorScatterUpdate", [[0]], indices, updates) == [[[2]]]


def test_scatter_into_divides_integers_toward_zero_and_never_by_zero():
    target, index = np.int8([-7, 7, -128, 9]), (np.array([0, 1, 2, 2]),)
    NUMPY.scatter_into(target, index, np.int8([2, -2, 3, -5]), "divide")
    assert target.tolist() == [-3, -3, 8, 9]
    with pytest.raises(InvalidArgumentError, match="division by zero"):
        NUMPY.scatter_into(target, index, np.int8([2, 2, 2, 0]), "divide")
    assert target.tolist() == [-3, -3, 8, 9]
