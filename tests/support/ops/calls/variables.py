"""Valid calls of the ops on variables."""

from hypothesis import strategies as st

from teletensor.common import dtypes
from tests.support.ops.calls.registry import calls_of
from tests.support.ops.harness import Call, allowed, arrays, shapes, variable_of

SCATTERS = {
    "Update": [[3, 3], [20, 20], [4, 4]],
    "Add": [[15, 15], [20, 20], [34, 34]],
    "Sub": [[5, 5], [20, 20], [26, 26]],
    "Mul": [[60, 60], [20, 20], [120, 120]],
    "Div": [[1, 1], [20, 20], [7, 7]],
    "Min": [[2, 2], [20, 20], [4, 4]],
    "Max": [[10, 10], [20, 20], [30, 30]],
}


def number(draw, shape, dtype=None):
    return draw(arrays(dtype or draw(st.sampled_from(dtypes.NUMBERS)), shape, 1, 4))


@calls_of("VarHandleOp")
def handle(draw, op):
    return Call([], {"dtype": draw(allowed(op, "dtype")), "shape": draw(st.none() | shapes()), "shared_name": "w"})


@calls_of("VarIsInitializedOp", "DestroyResourceOp", "VariableShape", "ReadVariableOp", "ReadVariable")
def reading(draw, op):
    value = draw(arrays(draw(st.sampled_from(dtypes.ALL)), draw(shapes())))
    return Call([variable_of(value)], {name: getattr(value, name) for name in ("dtype", "shape") if name in op.attrs})


@calls_of("PlaceInContainer")
def placing(draw, op):
    return Call([variable_of(number(draw, ()))], {name: draw(st.integers(0, 3)) for name in op.attrs})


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
