import array

import numpy as np
import pytest

import teletensor as tt
from teletensor import array_api as xp
from teletensor.common.ops.families.numpy_like import BINARY_FUNCTIONS, UNARY_FUNCTIONS
from tests.support.comparing import compare_all, lines
from tests.support.expressions import DTYPES, FUNCTIONS
from tests.support.helpers import assert_same

ELEMENTWISE = [f"xp.{name}(m)" for name in UNARY_FUNCTIONS if name in xp.__all__] + [
    f"xp.{name}(m, abs(v))" for name in BINARY_FUNCTIONS if name in xp.__all__
]


@pytest.mark.parametrize("dtype", DTYPES)
def test_functions_give_numpys_results(session, dtype):
    refused = compare_all(session, FUNCTIONS + ELEMENTWISE, dtype)
    assert dtype != "float32" or all("bitwise" in expression for expression in refused)


@pytest.mark.parametrize("dtype", ["uint8", "float64"])
def test_a_descending_sort_is_stable(session, dtype):
    x = session.put(np.array([1, 0, 2, 1, 0], dtype))
    assert xp.argsort(x, descending=True).tolist() == [2, 0, 3, 1, 4]
    assert xp.sort(x, descending=True).tolist() == [2, 1, 1, 0, 0]


def test_a_stable_sort_keeps_the_order_of_signed_zeros(session):
    zeros = np.random.default_rng(0).choice([0.0, -0.0], 200)
    assert_same(xp.signbit(xp.sort(session.put(zeros))), np.signbit(zeros))


def test_where_the_standard_differs_from_numpy_it_wins(session):
    x = session.put(np.float32([-3, 3]))
    assert_same(xp.clip(x, session.put(np.float64(-1))), np.float32([-1, 3]))
    assert_same(x.clip(session.put(np.float64(-1))), np.float64([-1, 3]))
    assert_same(xp.expm1(xp.asarray([np.inf, complex(-np.inf, np.inf), 1e-20])), [np.inf, -1, 1e-20 + 0j])
    assert type(xp.finfo(x).eps) is float


MISTAKES = {
    "xp.sum(m, axis=2)": np.exceptions.AxisError,
    "xp.expand_dims(m, axis=3)": IndexError,
    "xp.flip(m, axis=(0, -2))": ValueError,
    "xp.squeeze(m, axis=0)": ValueError,
    "xp.argmax(m, axis=(0, 1))": TypeError,
    "xp.argmax(m[:0])": ValueError,
    "xp.max(m[:0], axis=0)": ValueError,
    "xp.cumulative_sum(m)": ValueError,
    "xp.concat([])": ValueError,
    "xp.concat([m[0, 0]])": ValueError,
    "xp.stack([m, m.T])": ValueError,
    "xp.repeat(m, 1.5)": TypeError,
    "xp.repeat(m, [1, 2], axis=1)": ValueError,
    "xp.take(m, [0.5])": TypeError,
    "xp.nonzero(m[0, 0])": ValueError,
    "xp.tensordot(m, m, axes=1)": ValueError,
    "xp.zeros(-1)": ValueError,
    "xp.zeros(2.5)": TypeError,
    "xp.zeros(2, dtype=str)": TypeError,
    "xp.full(2, 300, dtype=xp.int8)": ValueError,
    "xp.arange(0, 5, 0)": ValueError,
    "xp.arange(xp.inf)": ValueError,
    "xp.arange(10**30)": ValueError,
    "xp.asarray([[1], [2, 3]])": ValueError,
    "xp.asarray([1], copy=False)": ValueError,
    "xp.asarray(m, dtype=xp.int8, copy=False)": ValueError,
    "xp.result_type()": ValueError,
    "xp.isdtype(xp.int8, 'integer')": ValueError,
    "xp.finfo(xp.int8)": ValueError,
    "m.__array_namespace__(api_version='2020.10')": ValueError,
}


def test_mistakes_raise_at_the_call(session):
    m = session.put(np.ones((2, 3)))
    for expression, built_in in MISTAKES.items():
        with pytest.raises(tt.errors.Error) as caught:
            eval(expression, {"xp": xp, "m": m})
        assert isinstance(caught.value, built_in), expression


def test_every_creation_function_obeys_its_device_in_any_scope(session):
    first, second, third = session.devices
    x = xp.ones(3, device=first)
    for expression in lines("""
        xp.zeros(2, **on) ; xp.empty(2, **on) ; xp.full(2, x[0], **on)
        xp.ones_like(x, **on) ; xp.arange(1., 9, 2, **on)
        xp.linspace(0, 1, 3, **on) ; xp.eye(2, **on) ; xp.asarray([1], **on) ; xp.asarray([x, x], **on)
        xp.asarray(x, dtype=int, **on) ; xp.astype(x, int, **on)
        xp.from_dlpack(x, **on) ; xp.from_dlpack(np.ones(2), **on)
    """):
        for device in (second, "/task:1"):
            with session.device(third):
                assert eval(expression, {"xp": xp, "np": np, "x": x, "on": {"device": device}}).device is second, (
                    expression
                )


def test_helper_tensors_are_made_next_to_their_operand(connect):
    session = connect(placement_policy=tt.DevicePlacementPolicy.EXPLICIT)
    x = xp.ones((2, 2), device=session.devices[2])
    results = [xp.zeros_like(x), xp.tril(x), xp.take_along_axis(x, xp.argsort(x)), xp.linspace(x, 3, 2), np.diag(x[0])]
    results += [
        xp.isin(x, [1]),
        xp.repeat(x, [1, 2], axis=0),
        xp.diff(x, prepend=0),
        x.clip([0, 1]),
        xp.where([1, 0], x, 0),
    ]
    assert {result.device for result in results} == {x.device}


def test_creation_uploads_no_elements_and_questions_cost_no_round_trip(session):
    before = session.stats()
    made = [xp.ones(10**5), xp.arange(1e5), xp.linspace(0, 1, 10**5), xp.eye(300), xp.triu(xp.full((300, 300), 2))]
    info = xp.__array_namespace_info__()
    assert info.devices() == tuple(session.devices)
    assert info.default_device() is session.devices[0]
    assert list(info.dtypes(kind="real floating")) == ["float32", "float64"]
    assert xp.result_type(*made, 1) == xp.finfo(made[0]).dtype == info.default_dtypes()["real floating"]
    assert xp.isdtype(xp.bfloat16, ("bool", "real floating"))
    assert xp.iinfo(made[-1]).bits == 64
    after = session.stats()
    assert after.round_trips == before.round_trips
    assert after.bytes_sent - before.bytes_sent < 1000


def test_a_shape_that_depends_on_data_is_not_waited_for(session):
    found = xp.unique_values(xp.asarray([3.0, 1.0, 3.0]))
    before = session.stats().round_trips
    results = [found.sum(), found.std(), found.max(), found.argmax(), xp.sort(found), xp.ones_like(found)]
    results += [xp.concat([found, found]), xp.repeat(found, 2), xp.cumulative_sum(found, axis=0), xp.clip(found, 2)]
    assert session.stats().round_trips == before
    assert [x.tolist() for x in results] == [4, 1, 3, 1, [1, 3], [1, 1], [1, 3, 1, 3], [1, 1, 3, 3], [1, 4], [2, 3]]


def test_views_write_through_and_nothing_else_does(session):
    views = """xp.flip(x) ; xp.squeeze(x[None], 0) ; xp.expand_dims(x, 0) ; xp.moveaxis(x, 0, 1) ; xp.unstack(x)[0]
        xp.asarray(x) ; xp.astype(x, x.dtype, copy=False) ; xp.reshape(x, (4,))
        xp.real(x) ; x.ravel() ; x.swapaxes(0, 1)
        np.split(x, 2)[1] ; np.einsum("ij->ji", x) ; np.atleast_1d(x)"""
    copies = """xp.asarray(x, copy=True) ; xp.astype(x, x.dtype) ; xp.concat([x]) ; xp.roll(x, 0, axis=0) ; xp.clip(x)
        xp.round(x) ; xp.take(x, 0, axis=0) ; xp.tile(x, (1, 1))
        xp.meshgrid(x)[0] ; x.flatten() ; xp.sum(x, axis=())"""
    for expression in lines(views) + lines(copies):
        x = xp.ones((2, 2), dtype=xp.int64)
        eval(expression, {"xp": xp, "np": np, "x": x})[...] = 7
        assert (7 in x) == (expression in lines(views)), expression


def test_buffers_and_dlpack(session):
    assert_same(xp.asarray(array.array("h", [1, 2])), np.int16([1, 2]))
    x = xp.from_dlpack(np.float32([[1, 2], [3, 4]]).T)
    assert xp.from_dlpack(x) is x
    np.testing.assert_array_equal(np.from_dlpack(x), np.float32([[1, 3], [2, 4]]), strict=True)
    with pytest.raises(BufferError, match="download"):
        np.from_dlpack(x, copy=False)


def test_variables_and_graph_outputs_are_operands(session):
    value = np.float32([[3, 1], [2, 5]])
    graph = tt.Graph()
    fed = graph.op_builder("Placeholder").set_attr("dtype", "float32").set_attr("shape", [None, 2]).build().output(0)

    def summary(x):
        space = x.__array_namespace__()
        return space.concat([space.sort(x, axis=0), space.ones_like(x)]).std(0) + x.argmax() * x.clip(2).cumsum().mean()

    assert_same(summary(tt.Variable(value)), summary(value), rtol=1e-6)
    assert_same(session.run(graph, [summary(fed)], {fed: value})[0], summary(value), rtol=1e-6)
