"""Torch's back end gives NumPy's results and errors, and leaves to the host only what the docs say."""

import itertools
import re

import ml_dtypes
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices
from numpy import inf, nan

from teletensor.common import dtypes, errors
from teletensor.common.ops import OPS
from teletensor.common.ops.families import numpy_like, special
from tests.support.helpers import ROOT
from tests.support.ops.calls import STRATEGIES
from tests.support.ops.harness import Call, Resource, arrays, device_for, evaluate_on, fresh_state, shapes

pytestmark = pytest.mark.torch

# These hold state that a second run would find changed. `test_worker.py` has them.
COMPARED = sorted(
    name for name, op in OPS.items() if op.family not in ("Files", "Staging areas") and name in STRATEGIES
)
# A vector's sign is each library's own choice, so these are compared by the output that does not depend on it.
INVARIANT_OUTPUT = {"ArrayEigh": 0, "ArrayQr": 1, "ArraySvd": 1, "Qr": 1}
INDEX_NAMES = {"indices", "labels", "offset", "repeats", "segment_ids", "targets"}
REPRODUCIBLE = {"seed": 1, "stable": True}
# These cast NaN to an integer, round an inexact quotient down, and widen an inexact result.
ILL_CONDITIONED = {"ResourceApplyAdam": dtypes.INTEGERS, "FloorDiv": dtypes.COMPLEX, "ComplexAbs": [dtypes.COMPLEX64]}
ON_HOST_SECTION = (ROOT / "docs/gpu.md").read_text("utf-8").split("## What computes on the host")[1].split("\n## ")[0]
ROWS_ON_HOST = re.findall(r"^\| (.*?) \| (`.*) \|$", ON_HOST_SECTION, re.MULTILINE)
GROUPS = {
    "Any": dtypes.ALL,
    "Integers and bool": (dtypes.BOOL, *dtypes.INTEGERS),
    "uint8": [dtypes.UINT8],
    "Complex": dtypes.COMPLEX,
}
SPECIAL_ON_DEVICE = re.findall(r"`(\w+)`", ON_HOST_SECTION.split("special functions")[1].split("\n- ")[0])


@pytest.fixture
def no_leaks():
    """Kernels run in this process."""


def is_listed_as_on_host(name, call):
    """Whether a row of the docs' table names the op or its function, and a dtype of the call."""
    flat = [x for group in call.inputs for x in (group if isinstance(group, list) else [group])]
    used = {np.asarray(x).dtype for x in flat if not isinstance(x, Resource)}
    used |= {value for value in call.attrs.values() if isinstance(value, np.dtype)}
    if used & {dtypes.UINT16, dtypes.UINT32, dtypes.UINT64} or OPS[name].is_random:
        return True
    if name in special.OP_TYPES.values():
        return used & {*dtypes.COMPLEX} or call.attrs["function"] not in SPECIAL_ON_DEVICE
    names = {f"`{name}`", f"`{call.attrs.get('function')}`"}
    return any(used & {*GROUPS[group]} and names & {*ops.split(", ")} for group, ops in ROWS_ON_HOST)


def outcome(device, name, call):
    """The outputs and then the variables' values, or the error's class. And whether the host had a part in it."""
    resources, state = [], fresh_state(name)

    def noting(item):
        return Resource(lambda: resources.append(item.make()) or resources[-1]) if isinstance(item, Resource) else item

    try:
        outputs = evaluate_on(device, Call(list(map(noting, call.inputs)), call.attrs, state, call.as_views), name)
    except errors.Error as error:
        return type(error), False
    outputs = [abs(outputs[INVARIANT_OUTPUT[name]])] if name in INVARIANT_OUTPUT else outputs
    values = [*outputs, *(resource.value for resource in resources)]
    return [value for value in values if isinstance(value, np.ndarray)], bool(state.session.host_ops)


def assert_close(found, expected, last_bits, is_of_sums):
    """Sums may cancel, so their error is measured by the largest result, and not by each."""
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    if found.dtype not in dtypes.INEXACT:
        np.testing.assert_array_equal(found, expected)
        return
    limits = ml_dtypes.finfo(found.dtype)
    rtol = float(limits.eps) * (min(last_bits, 4) if found.dtype in dtypes.HALVES else last_bits)
    with np.errstate(all="ignore"):
        found, expected = (x.astype(complex if x.dtype.kind == "c" else float) for x in (found, expected))
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=4)
        np.testing.assert_allclose(found, expected, rtol, rtol * scale if is_of_sums else float(limits.tiny))


def assert_agrees(device, name, *inputs, last_bits=8, is_of_sums=False, as_views=False, **attrs):
    call = Call(list(inputs), attrs, as_views=as_views)
    (found, used_host), (expected, _) = outcome(device, name, call), outcome(device_for("cpu"), name, call)
    assert not used_host or is_listed_as_on_host(name, call), (
        f"docs/gpu.md must list it: {name} {attrs.get('function', '')}"
    )
    if isinstance(expected, type) or isinstance(found, type):
        assert found is expected
        return
    for pair in zip(found, expected, strict=True):
        assert_close(*pair, last_bits, is_of_sums)


def shifted(draw, indices):
    if isinstance(indices, list):
        return [shifted(draw, each) for each in indices]
    indices = np.asarray(indices)
    return indices if indices.dtype == bool else indices + draw(arrays(indices.dtype, indices.shape, -5, 5))


def corners(dtype):
    if dtype in dtypes.INTEGERS:
        limits = np.iinfo(dtype)
        values = [limits.min, limits.min + 1, -7, -2, -1, 0, 1, 2, 3, 7, 8, 31, 64, limits.max - 1, limits.max]
        return np.array([value for value in values if value >= limits.min], dtype)
    if dtype in dtypes.COMPLEX:
        return np.array([0, 1, -1, 1j, 0.5 - 2j, -3 + 0.25j, -2.5 - 1.5j, 1e-3j, complex(nan, nan)], dtype)
    return np.array([0.0, -0.0, 1, -1, 0.1, -0.5, 1.5, 2.5, -7, 1e-4, 300, inf, -inf, nan, -nan]).astype(dtype)


@pytest.mark.parametrize("name", COMPARED)
@given(data=st.data())
def test_every_op_agrees_with_numpy(device, name, data):
    call = data.draw(STRATEGIES[name])
    assume(name not in ILL_CONDITIONED or call.inputs[-1].dtype not in ILL_CONDITIONED[name])
    call.attrs |= {attr: value for attr, value in REPRODUCIBLE.items() if attr in OPS[name].attrs}
    as_views = data.draw(st.booleans())
    assert_agrees(device, name, *call.inputs, last_bits=256, is_of_sums=True, as_views=as_views, **call.attrs)


@pytest.mark.parametrize("name", [name for name in COMPARED if INDEX_NAMES & {arg.name for arg in OPS[name].inputs}])
@given(data=st.data())
def test_bad_indices_are_refused_as_numpy_refuses_them(device, name, data):
    """One that reached torch would give another error here, and on a GPU would break the context."""
    call = data.draw(STRATEGIES[name])
    arguments = zip(OPS[name].inputs, call.inputs, strict=True)
    inputs = [shifted(data.draw, x) if arg.name in INDEX_NAMES else x for arg, x in arguments]
    assert_agrees(device, name, *inputs, last_bits=256, is_of_sums=True, **call.attrs)


@pytest.mark.parametrize("function", numpy_like.UNARY_FUNCTIONS + numpy_like.BINARY_FUNCTIONS)
def test_elementwise_functions_agree_at_the_corners(device, function):
    ufunc = getattr(np, function)
    mixed = [(dtypes.INT8, dtypes.UINT8), (dtypes.INT64, dtypes.UINT64), (dtypes.INT32, dtypes.FLOAT32)]
    for types in [(dtype,) * ufunc.nin for dtype in dtypes.ALL] + mixed * (ufunc.nin - 1):
        operands = [corners(types[0])[:, None], *map(corners, types[1:])]
        try:
            result = ufunc.resolve_dtypes((*types, None))[-1]
        except TypeError:
            result = dtypes.FLOAT64
        name = ("ArrayUnary", "ArrayBinary")[ufunc.nin - 1]
        assert_agrees(device, name, *operands, is_of_sums="logaddexp" in function, function=function, Tout=result)
        if function == "pow" and result.kind == "i":
            assert_agrees(device, name, operands[0], operands[1][operands[1] >= 0], function=function, Tout=result)


@pytest.mark.parametrize("function", SPECIAL_ON_DEVICE)
def test_special_functions_agree_at_the_corners(device, function):
    count = 1 if function in special.FUNCTIONS[1] else 2
    for dtype in dtypes.FLOAT32, dtypes.FLOAT64:
        operands = np.meshgrid(*[corners(dtype)] * count)
        assert_agrees(device, special.OP_TYPES[count], *operands, last_bits=64, function=function)


@pytest.mark.parametrize("source", dtypes.ALL, ids=str)
def test_casts_agree_wherever_they_are_defined(device, source):
    for target in dtypes.ALL:
        x = corners(source)
        if source in dtypes.INEXACT and target in dtypes.INTEGERS:
            x = np.array([0, 0.9, 1.5, 100, np.iinfo(target).max * 0.75 if source.itemsize > 2 else 3]).astype(source)
        assert_agrees(device, "Cast", x, last_bits=0, DstT=target)


@pytest.mark.parametrize("dtype", [dtypes.BOOL, *dtypes.REALS], ids=str)
def test_ties_zeros_and_nan_are_in_numpys_order(device, dtype):
    x = np.random.default_rng(0).permutation(np.tile(corners(dtype), 5))
    for descending in False, True:
        assert_agrees(device, "ArrayArgSort", x, descending=descending)
        found, expected = (
            outcome(it, "ArraySort", Call([x], {"descending": descending}))[0][0] for it in (device, device_for("cpu"))
        )
        assert_close(found, expected, 0, False)
        assert np.signbit(found[found == 0]).tolist() == np.signbit(expected[expected == 0]).tolist()
    for side in "left", "right":
        assert_agrees(device, "ArraySearchSorted", expected[::-1], x, side=side)
    details = dict.fromkeys(("return_index", "return_inverse", "return_counts"), True)
    assert_agrees(device, "ArrayUnique", x, equal_nan=True, **details)
    assert_agrees(device, "ArrayIsIn", x, x[:20])
    assert_agrees(device, "Unique", x)
    for k in 1, 20:
        assert_agrees(device, "TopKV2", x, np.int32(k))
    for name in "ArgMax", "ArgMin", "Max", "Min":
        assert_agrees(device, name, x, np.int32(0))
    for function in "argmax", "argmin":
        assert_agrees(device, "ArrayReduce", x, np.int32([0]), function=function)


@pytest.mark.parametrize("name", ["Softmax", "LogSoftmax"])
def test_softmax_agrees_on_masked_rows(device, name):
    assert_agrees(device, name, np.float32([[1, -inf, 3], [-inf] * 3, [0, inf, 1], [nan, 0, 1], [1e30, 0, -1e30]]))


@given(data=st.data())
def test_subscripts_read_and_write_as_numpys_do(device, data):
    x = data.draw(arrays("int32", data.draw(shapes(min_rank=1, min_size=1)), -99, 99))
    key = data.draw(basic_indices(x.shape, allow_newaxis=True))
    remote = device.xp.asarray(x, copy=True)
    np.testing.assert_array_equal(remote[key].to_host(), x[key], strict=True)
    x[key] = remote[key] = np.arange(x[key].size, dtype="int32").reshape(x[key].shape)
    np.testing.assert_array_equal(remote.to_host(), x)


@pytest.mark.parametrize("dtype", dtypes.INTEGERS, ids=str)
def test_indices_of_any_dtype_are_positions(device, dtype):
    x, limits = np.arange(300.0), np.iinfo(dtype)
    for index in [1, 0, 1], [min(limits.max, 299)], [max(limits.min, -300)], [limits.max // 2 + 1], 5:
        assert_agrees(device, "ArrayGather", x, [np.array(index, dtype)])


def test_half_precision_products_add_up_in_float32(device):
    for dtype, name in itertools.product(dtypes.HALVES, ["MatMul", "BatchMatMulV2", "ArrayMatMul"]):
        for rows in 1, 8:
            assert_agrees(device, name, np.ones((rows, 4096), dtype), np.ones((4096, rows), dtype), last_bits=0)
