import numpy as np
import pytest

from teletensor import errors
from tests.support.ops.calls.variables import SCATTERS
from tests.support.ops.harness import Resource, cell_of, evaluate

ROWS = [[10, 10], [20, 20], [30, 30]]


def run(name, *inputs, **attrs):
    """`evaluate` with cells as resource inputs."""
    given = [Resource(lambda cell=item: cell) if hasattr(item, "lock") else item for item in inputs]
    return evaluate(name, *given, **attrs)


@pytest.mark.parametrize("name", SCATTERS)
def test_scatters_with_a_repeated_index(name):
    cell = cell_of(ROWS)
    run(f"ResourceScatter{name}", cell, [0, 2, 0], [[2, 2], [4, 4], [3, 3]])
    assert cell.value.tolist() == SCATTERS[name]


def test_scatter_by_coordinates_and_with_one_scalar():
    cell = cell_of(ROWS)
    run("ResourceScatterNdSub", cell, [[0, 1], [9, 9], [0, 1]], [1, 5, 2], bad_indices_policy="IGNORE")
    run("ResourceScatterUpdate", cell, [1], 0)
    assert cell.value.tolist() == [[10, 7], [0, 0], [30, 30]]


def test_gathers():
    cell = cell_of([[1, 2], [3, 4]])
    assert run("ResourceGather", cell, [1], dtype="int64")[0].tolist() == [[3, 4]]
    assert run("ResourceGather", cell, [[1], [0]], dtype="int64", batch_dims=1)[0].tolist() == [[2], [3]]
    assert run("ResourceGatherNd", cell, [[1, 0]], dtype="int64")[0].tolist() == [3]


@pytest.mark.parametrize(
    ("name", "inputs", "attrs"),
    [
        ("AssignVariableOp", [np.ones((3, 2))], {}),
        ("AssignVariableOp", [[1]], {"validate_shape": True}),
        ("AssignAddVariableOp", [1], {}),
        ("ResourceScatterAdd", [[0, 3], 1], {}),
        ("ResourceScatterUpdate", [[0, -1], 1], {}),
        ("ResourceScatterDiv", [[0, 1], [[2, 2], [2, 0]]], {}),
        ("ResourceScatterNdAdd", [[[0, 0], [0, 2]], [1, 1]], {}),
        ("ResourceApplyGradientDescent", [[1], ROWS], {}),
        ("ResourceApplyMomentum", [cell_of([1]), 1, ROWS, 1], {}),
    ],
)
def test_a_failed_update_changes_nothing(name, inputs, attrs):
    cell = cell_of(ROWS)
    with pytest.raises(errors.InvalidArgumentError):
        run(name, cell, *inputs, **attrs)
    assert cell.value.tolist() == ROWS


def test_an_update_is_in_place_unless_a_read_or_its_view_is_alive():
    cell = cell_of([1, 2])
    address = cell.value.ctypes.data
    run("AssignAddVariableOp", cell, [1, 1])
    assert cell.value.ctypes.data == address
    view = run("ReadVariableOp", cell, dtype="int64")[0][::-1]
    run("ResourceScatterAdd", cell, [0], 5)
    assert (view.tolist(), cell.value.tolist()) == ([3, 2], [7, 3])


def test_a_variable_without_a_value():
    cell = cell_of([1])
    run("DestroyResourceOp", cell)
    assert not run("VarIsInitializedOp", cell)[0]
    with pytest.raises(errors.FailedPreconditionError, match="has no value"):
        run("ReadVariableOp", cell, dtype="int64")
    with pytest.raises(errors.NotFoundError):
        run("AssignAddVariableOp", cell, [1])
    with pytest.raises(errors.NotFoundError):
        run("DestroyResourceOp", cell, ignore_lookup_error=False)
    run("AssignVariableOp", cell, np.ones((2, 3), bool))
    assert run("VariableShape", cell)[0].tolist() == [2, 3]


@pytest.mark.parametrize(("nesterov", "after_momentum", "after_adam"), [(False, 0.6, 0.76134), (True, 0.5, 0.68974)])
def test_optimizers_give_tensorflows_results(nesterov, after_momentum, after_adam):
    var, accum = cell_of(1.0), cell_of(2.0)
    run("ResourceApplyMomentum", var, accum, 0.1, 3.0, 0.5, use_nesterov=nesterov)
    assert (var.value, accum.value) == pytest.approx((after_momentum, 4))
    var, m, v = cell_of(1.0), cell_of(0.5), cell_of(0.25)
    run("ResourceApplyAdam", var, m, v, 0.9, 0.75, 0.1, 0.9, 0.75, 0.01, 3.0, use_nesterov=nesterov)
    assert (var.value, m.value, v.value) == pytest.approx((after_adam, 0.75, 2.4375), abs=1e-5)
