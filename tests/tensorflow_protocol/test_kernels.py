"""Our kernels against TensorFlow's, on the calls that `ops.calls` draws, with and without awkward numbers in them."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from teletensor.common import dtypes, errors
from teletensor.common.ops import OPS
from teletensor.common.ops.attrs import REQUIRED
from teletensor.common.ops.binding import bind, convert_attrs
from teletensor.common.ops.registry import Origin
from tests.support.ops.calls import STRATEGIES
from tests.support.ops.harness import Resource, cell_of, evaluate
from tests.support.tensorflow import departures, reference_kernels
from tests.support.tensorflow.reference_kernels import Outcome, Stored
from tests.support.tensorflow.remote_calls import process_after

pytestmark = pytest.mark.tensorflow

SHARED = sorted(name for name, op in OPS.items() if op.origin is Origin.TENSORFLOW)
AWKWARD = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, 100.0, -100.0, np.inf, -np.inf, np.nan]
ROUNDINGS = 32  # How many a result may be off by, at the scale of the largest number in it.


@pytest.fixture
def no_leaks():
    """The check would take longer than these tests, which start nothing."""


@pytest.fixture(scope="module")
def tensorflow():
    with process_after(reference_kernels.start) as call:
        yield call


def test_every_shared_op_has_tensorflows_arguments_and_defaults(tensorflow):
    theirs = tensorflow(reference_kernels.signatures, list(OPS))
    assert sorted(theirs) == SHARED
    for name in theirs.keys() - departures.OTHER_SIGNATURES:
        op = OPS[name]
        defaults = {key: ... if attr.default is REQUIRED else attr.default for key, attr in op.attrs.items()}
        assert ([arg.name for arg in op.inputs], [arg.name for arg in op.outputs], defaults) == theirs[name], name


# A placeholder has no valid call, since it is fed instead.
@pytest.mark.parametrize("name", [name for name in SHARED if name != "Placeholder"])
def test_results_are_tensorflows(tensorflow, name):
    compared = []

    @given(STRATEGIES[name], st.none() | st.integers(0, 2**16))
    def compare(call, seed):
        op = OPS[name]
        groups = [x if arg.is_list else [x] for arg, x in zip(op.inputs, call.inputs, strict=True)]
        bound = bind(op, [[x.dtype for x in group] for group in groups], convert_attrs(op, call.attrs))
        random = None if seed is None else np.random.default_rng(seed)
        inputs = [prepared(x, random) for group in groups for x in group]
        assume(not departures.has_another_result(name, [getattr(x, "value", x) for x in inputs], bound.attrs))
        staged = call.state and call.state.staging_area("", "area", 0, 0).peek(0, bound.attrs["dtypes"])
        theirs = tensorflow(reference_kernels.run, name, inputs, dict(bound.attrs), len(bound.output_dtypes), staged)
        assume(not departures.only_we_compute(name, theirs.message))
        ours = our_outcome(bound, inputs, call.state)
        described = f"{name} of {inputs} with {bound.attrs}"
        assert ours.code == theirs.code, f"{described}: {ours.message or theirs.message}"
        for actual, expected in zip(ours.values, theirs.values, strict=True):
            assert_close(actual, expected, described, only_form=name in departures.OTHER_RANDOM_VALUES)
        compared.append(ours.code)

    compare()
    assert "OK" in compared


def prepared(x, random):
    """With `random`, about a third of any real floats become awkward ones."""
    if isinstance(x, Resource):
        return Stored(prepared(x.make().value, random))
    if random is None or x.dtype not in dtypes.FLOATS:
        return np.asarray(x)
    return np.where(random.random(x.shape) < 0.3, random.choice(AWKWARD, x.shape).astype(x.dtype), x)


def our_outcome(bound, inputs, state):
    cells = {at: cell_of(x.value) for at, x in enumerate(inputs) if isinstance(x, Stored)}
    flat = [Resource(lambda at=at: cells[at]) if at in cells else x for at, x in enumerate(inputs)]
    try:
        outputs = evaluate(bound.op.name, *bound.group(flat), state=state, **bound.attrs)
    except errors.Error as error:
        return Outcome(code=error.code.name.title().replace("_", "") + "Error", message=str(error))
    values = [y if isinstance(y, np.ndarray) else None for y in outputs] + [cell.value for cell in cells.values()]
    return Outcome(values + ([np.int32(state.staging_area("", "area", 0, 0).size())] if state else []))


def assert_close(actual, expected, described, only_form):
    if expected is None:  # A resource, or a variable without a value.
        assert actual is None, described
        return
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), described
    if only_form:
        return
    if actual.dtype not in dtypes.INEXACT:
        np.testing.assert_array_equal(actual, expected, described)
        return
    tolerance = ROUNDINGS * float(ml_dtypes.finfo(actual.dtype).eps)
    actual, expected = (np.asarray(x, complex if x.dtype.kind == "c" else float) for x in (actual, expected))
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    np.testing.assert_allclose(actual, expected, 0, tolerance * scale, err_msg=described)
