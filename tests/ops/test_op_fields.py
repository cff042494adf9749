"""What an op's record says about it is true of its kernel."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from teletensor.common import dtypes
from teletensor.common.ops import OPS
from teletensor.common.ops.binding import bind, convert_attrs
from teletensor.common.specs import spec_of
from teletensor.server.devices.numpy import NUMPY
from tests.support.ops.calls import STRATEGIES
from tests.support.ops.harness import evaluate

STRETCHED_ELEMENTS = 1 << 14
PYTHON_OBJECT_BYTES = 1 << 14


def names(condition):
    return sorted(name for name, op in OPS.items() if condition(op))


def bound_and_flat(name, call):
    op = OPS[name]
    groups = [list(map(np.asarray, x if arg.is_list else [x])) for arg, x in zip(op.inputs, call.inputs, strict=True)]
    bound = bind(op, [[x.dtype for x in group] for group in groups], convert_attrs(op, call.attrs))
    return bound, [x for group in groups for x in group]


def run_on_numpy(bound, flat):
    with np.errstate(all="ignore"):
        return np.asarray(bound.kernel(NUMPY)(*flat))


@pytest.mark.slow
@pytest.mark.parametrize("name", names(lambda op: op.is_elementwise))
@given(data=st.data())
def test_an_elementwise_op_commutes_with_slicing(name, data):
    call = data.draw(STRATEGIES[name])
    bound, flat = bound_and_flat(name, call)
    assume(bound.attrs.get("incompatible_shape_error", True))
    whole = run_on_numpy(bound, flat)
    assert whole.shape == np.broadcast_shapes(*(x.shape for x in flat))
    part = (*(data.draw(st.slices(size)) for size in whole.shape), ...)
    of_parts = run_on_numpy(bound, [np.broadcast_to(x, whole.shape)[part] for x in flat])
    # NumPy's loops for strided and for contiguous arrays may round differently.
    np.testing.assert_allclose(of_parts.astype(complex), whole[part].astype(complex), rtol=1e-2, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", names(lambda op: op.function or isinstance(op.kernel, str)))
@given(data=st.data())
def test_the_named_function_gives_the_kernels_bits(name, data):
    bound, flat = bound_and_flat(name, data.draw(STRATEGIES[name]))
    if function := OPS[name].function_name(bound.attrs):
        with np.errstate(all="ignore"):
            direct = np.asarray(getattr(NUMPY, function)(*flat))
        expected = run_on_numpy(bound, flat)
        assert (direct.dtype, direct.shape, direct.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())


@pytest.mark.parametrize(
    ("name", "dtype", "attrs", "function"),
    [
        ("AddV2", dtypes.INT8, {}, "add"),
        ("RealDiv", dtypes.FLOAT32, {}, "divide"),
        ("RealDiv", dtypes.INT32, {}, None),
        ("Pow", dtypes.INT64, {}, None),
        ("Atan2", dtypes.FLOAT16, {}, None),
        ("Equal", dtypes.BOOL, {}, "equal"),
        ("Equal", dtypes.BOOL, {"incompatible_shape_error": False}, None),
        ("ArrayBinary", dtypes.INT64, {"function": "floor_divide", "Tout": "int64"}, "floor_divide"),
        ("ArrayBinary", dtypes.INT64, {"function": "pow", "Tout": "int64"}, None),
        ("ArrayBinary", dtypes.INT64, {"function": "add", "Tout": "float32"}, None),
        ("ArrayBinary", dtypes.FLOAT32, {"function": "gcd", "Tout": "float32"}, None),
    ],
)
def test_only_a_function_that_cannot_fail_or_differ_is_named(name, dtype, attrs, function):
    op = OPS[name]
    assert op.function_name(bind(op, [[dtype]] * 2, convert_attrs(op, attrs)).attrs) == function


@pytest.mark.slow
@pytest.mark.parametrize("name", names(lambda op: op.is_lean))
@given(data=st.data())
def test_a_lean_op_has_one_output_of_known_shape_and_few_temporaries(name, data):
    op, call = OPS[name], data.draw(STRATEGIES[name])
    bound, flat = bound_and_flat(name, call)
    assert bound.has_bare_output
    assert not op.stateful
    (output,) = evaluate(name, *call.inputs, **call.attrs)
    specs = [spec_of(x.dtype, x.shape, "") for x in flat]
    inferred = bound.infer(specs, dict(enumerate(flat)), "")[0].shape
    has_mask = name == "ArrayGather" and any(index.dtype == bool for index in flat[1:])
    assert inferred == output.shape or (has_mask and inferred is None)

    # Stretching all long axes alike keeps a call valid, unless a const input names their sizes.
    if not op.is_view:
        largest, rank = max(x.size for x in (output, *flat)), max(x.ndim for x in (output, *flat))
        factor = max(int((STRETCHED_ELEMENTS / max(largest, 1)) ** (1 / max(rank, 1))), 1)
        flat = [x if at in bound.const_positions else stretched(x, factor) for at, x in enumerate(flat)]
    run_on_numpy(bound, flat)  # The first call may import a library or build a table.
    tracemalloc.start()
    try:
        output = run_on_numpy(bound, flat)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak <= 12 * (output.nbytes + sum(x.nbytes for x in flat)) + PYTHON_OBJECT_BYTES


def stretched(x, factor):
    return np.tile(x, [factor if size > 1 else 1 for size in x.shape]) if x.ndim else x
