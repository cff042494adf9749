import numpy as np
import pytest
from hypothesis import strategies as st

from teletensor import errors
from teletensor.common import dtypes
from tests.support.ops.harness import Call, Resource, allowed, arrays, calls_of, cell_of, evaluate, shapes, variable_of

SCATTERS = {
    "Update": [[3, 3], [20, 20], [4, 4]],
    "Add": [[15, 15], [20, 20], [34, 34]],
    "Sub": [[5, 5], [20, 20], [26, 26]],
    "Mul": [[60, 60], [20, 20], [120, 120]],
    "Div": [[1, 1], [20, 20], [7, 7]],
    "Min": [[2, 2], [20, 20], [4, 4]],
    "Max": [[10, 10], [20, 20], [30, 30]],
}
ROWS = [[10, 10], [20, 20], [30, 30]]


def number(draw, shape, dtype=None):
    return draw(arrays(dtype or draw(st.sampled_from(dtypes.NUMBERS)), shape, 1, 4))


@calls_of("VarHandleOp")
def handle(draw, op):
    return Call([], {"dtype": draw(allowed(op, "dtype")), "shape": draw(st.none() | shapes()), "shared_name": "w"})


@calls_of("VarIsInitializedOp", "DestroyResourceOp", "VariableShape", "ReadVariableOp", "ReadVariable")
def reading(draw, op):
    value = draw(arrays(draw(st.sampled_from(dtypes.ALL)), draw(shapes())))
    return Call([variable_of(value)], {name: getattr(value, name) for name in ("dtype", "shape") if name in op.attrs})


@calls_of("AssignVariableOp", "InitializeVariable", "AssignAddVariableOp", "AssignSubVariableOp")
def assigning(draw, op):
    value = number(draw, draw(shapes()))
    return Call([variable_of(value), value])


@calls_of("ResourceGather", "ResourceGatherNd", *(f"ResourceScatter{name}" for name in SCATTERS))
@calls_of("ResourceScatterNdUpdate", "ResourceScatterNdAdd", "ResourceScatterNdSub")
def indexed(draw, op):
    value, outer = number(draw, draw(shapes(min_rank=1, min_size=1))), draw(shapes(min_rank=1, max_rank=2))
    indices = draw(arrays(draw(allowed(op, "Tindices")), outer + (1,) * ("Nd" in op.name), 0, len(value) - 1))
    if "Gather" in op.name:
        return Call([variable_of(value), indices], {"dtype": value.dtype})
    return Call([variable_of(value), indices, number(draw, outer + value.shape[1:], value.dtype)])


@calls_of("ResourceApplyGradientDescent", "ResourceApplyMomentum", "ResourceApplyAdam")
def optimizing(draw, op):
    value = number(draw, draw(shapes()))
    inputs = [
        variable_of(value) if arg.dtype else value if arg.name in ("grad", "delta") else number(draw, (), value.dtype)
        for arg in op.inputs
    ]
    return Call(inputs, {"use_nesterov": draw(st.booleans())} if "use_nesterov" in op.attrs else {})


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
