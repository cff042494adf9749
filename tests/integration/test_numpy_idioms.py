"""Idioms that would differ from NumPy without a word, because a tensor is not an array in the client's memory."""

import weakref

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import teletensor as tt
import teletensor.numpy as tnp
from teletensor.client.support.deadline import NEVER
from tests.support.comparing import lines

pytestmark = pytest.mark.one_worker

VALUES = np.array([[0, 0.5, 2], [0, 1, 0.1]])
SHARING = lines("""
    np.asarray(a) ; np.asanyarray(a, float) ; np.array(a, copy=None, ndmin=3) ; np.ascontiguousarray(a) ; np.require(a)
    np.asfortranarray(a.T) ; np.asarray(a[::-1, ::2]) ; np.asarray(memoryview(a)) ; np.asarray_chkfinite(a)
    np.broadcast_arrays(x, a)[1] ; np.split(a, x)[0] ; np.reshape(a, 6 * x) ; np.meshgrid(a[0], copy=False)[0]
    np.flip(a, x[0]) ; np.asarray(Labelled(a)) ; np.ravel(Labelled(a))
""")
STAYING = lines("np.ravel(a) ; np.transpose(a) ; np.atleast_1d(a) ; np.array(a, copy=False) ; np.atleast_2d(x, a)[1]")
COPYING = lines("""
    np.array(a) ; np.asarray(a, "f4") ; np.asarray(a, order="F") ; np.asarray(a.tolist()) ; np.asarray(a + 1)
    np.asarray(a, copy=True) ; np.meshgrid(a[0])[0] ; np.copy(a) ; np.asarray(a[0, 0]) ; np.sort(Labelled(a))
""")


class Labelled:
    """Wraps an array and answers NumPy's ufuncs itself, as a `DataArray` does."""

    def __init__(self, values):
        self.values = values

    def __array__(self, dtype=None, copy=None):
        return self.values

    def __array_ufunc__(self, *args, **kwargs):
        return NotImplemented


def made(expression, a):
    return eval(expression, {"np": tnp, "Labelled": Labelled, "a": a, "x": tnp.array([1])})


def test_a_write_to_an_upload_that_numpy_would_share_warns_once(session):
    for expression in SHARING:
        a = VALUES.copy()
        x = made(expression, a)
        with pytest.warns(RuntimeWarning, match="would change that array too") as caught:
            x[...] = 7
        assert [warning.filename for warning in caught] == [__file__]
        x += 1


def test_every_kind_of_write_to_such_an_upload_warns(session):
    for write in lines(
        "x += 1 ; x[x > 0] = 1 ; x.T[0] *= 2 ; x.sort() ; np.sin(x, out=x) ; x @= np.eye(3) ; traced(x)"
    ):
        a = np.ones((2, 3, 4)).transpose(2, 0, 1).astype("f4")  # It owns its memory, in neither of the usual orders.
        with pytest.warns(RuntimeWarning, match="would change that array too"):
            exec(write, {"np": tnp, "x": tnp.asarray(a[0]), "traced": tt.function(lambda x: x.fill(1))})


def test_no_write_warns_if_numpy_would_do_the_same(session):
    for expression in [*STAYING, *COPYING]:
        a = VALUES.copy()
        x = made(expression, a)
        x[...] = 7
        assert (a == 7).all() == (expression in STAYING)


def test_an_upload_does_not_keep_its_original_alive(session):
    a = VALUES.copy()
    x, reference = tnp.asarray(a), weakref.ref(a)
    del a
    assert reference() is None
    x += 1


def test_no_thread_holds_what_a_transfer_held_once_it_has_returned(session):
    """Or else a large temporary would pass for an array that the program still has."""
    stream = session._connection.links[0].stream
    for _ in range(20):
        array = np.ones(1)
        reference = weakref.ref(array)
        stream.call(stream.transport.bulk_channel, lambda _, array=array: array.size, NEVER)
        del array
        assert reference() is None


def test_nditer_goes_in_numpys_order(session):
    views = """
        a ; a.T ; a[::-1, :, ::-2] ; a.transpose(1, 2, 0)[::-1] ; a.copy('F') ; np.broadcast_to(a[0].T, (2, 4, 3))
        a[0, 0, 0] ; a[:1, None].T ; a[:0].T
    """
    for view in lines(views):
        for order in "KACF":
            visits = []
            for module in tnp, np:
                array = eval(view, {"np": module, "a": module.arange(24).reshape(2, 3, 4)})
                iterator = module.nditer(array, ["multi_index", "zerosize_ok"], order=order)
                visits.append([(iterator.multi_index, int(element)) for element in iterator])
            assert visits[0] == visits[1], (view, order)


def test_nditer_warns_where_numpys_order_is_not_known(session):
    with pytest.warns(RuntimeWarning, match="row-major"):
        assert isinstance(tnp.nditer(tnp.ones((2, 3)).T + 1), tnp.nditer)


def test_the_type_of_an_array_equals_ndarray(session):
    kinds = [type(it) for it in (tnp.ones(2), np.ones(2), np.ma.ones(2), [1.0], 1.0)]
    assert [kind == tnp.ndarray for kind in kinds] == [True, True, False, False, False]
    assert [kind != tnp.ndarray for kind in kinds] == [False, False, True, True, True]


def test_nditer_refuses_to_write_to_a_tensor(session):
    x = tnp.ones(3)
    for options in {"op_flags": ["readwrite"]}, {"op_flags": [["readonly"], ["writeonly"]]}:
        with pytest.raises(ValueError, match="cannot write to a tensor"):
            tnp.nditer([np.ones(3), x], **options)
    assert len(list(tnp.nditer([x, np.ones(3)], [], [["readonly"], ["writeonly"]]))) == 3


def test_from_dlpack_of_a_tensor_is_a_view(session):
    x = tnp.zeros(2)
    tnp.from_dlpack(x)[0] = 1
    assert x.tolist() == [1, 0]


@pytest.mark.parametrize("weights", [None, [1, 2, 3]])
def test_the_total_weight_of_an_average_is_a_scalar(session, weights):
    assert all(map(tnp.isscalar, tnp.average(tnp.arange(3), weights=weights, returned=True)))


@pytest.mark.parametrize("result", [None, "ab", {"k": 1}, ["a", "b"], np.datetime64("2020"), np.ma.masked_all(2)])
def test_a_function_runs_once_for_each_line_whatever_it_returns(session, result):
    def double(line):
        line *= 2
        return result

    x, a = tnp.array(VALUES), VALUES.copy()
    np.testing.assert_array_equal(tnp.apply_along_axis(double, 0, x), np.apply_along_axis(double, 0, a), strict=True)
    assert x.tolist() == a.tolist()


def test_a_call_does_not_start_again_once_the_users_function_has_run(session):
    calls = []

    def refused(x, *_):
        calls.append(type(x))
        return x.view(np.ma.MaskedArray)

    for expression in lines("""
        np.apply_along_axis(f, 0, x) ; np.apply_over_axes(f, x, 0) ; np.fromfunction(f, (2,)) ; np.mask_indices(2, f)
        np.pad(x, 1, f) ; np.piecewise(x, [x > 0], [f]) ; np.fromiter(map(f, x), float, like=x)
    """):
        calls.clear()
        with pytest.raises(tt.errors.UnimplementedError, match="run your code twice"):
            eval(expression, {"np": tnp, "f": refused, "x": tnp.array(VALUES)})
        assert calls == [tt.Tensor], expression
    assert tnp.apply_along_axis("".join, 1, np.array([["a", "b"]])).tolist() == ["ab"]


def by_hand(iterator):
    with iterator as entered:
        entered.iterindex = 1
        while not entered.finished:
            yield entered[0] + entered.value
            entered.iternext()


def test_iterators_see_the_writes_that_their_loop_makes(session):
    for expression in lines("""
        (value + sum(index) for index, value in np.ndenumerate(a.T[::-1])) ; (u * v for u, v in np.broadcast(a, a[0]))
        np.nditer(a.T) ; np.nditer(a[::-1, 1:]).copy() ; map(sum, np.nditer([a, a[1, 1, ...]])) ; by_hand(np.nditer(a))
    """):
        visits = {tnp: [], np: []}
        for module, visited in visits.items():
            a = module.array(VALUES)
            for value in eval(expression, {"np": module, "a": a, "by_hand": by_hand}):
                visited.append(float(value))
                a += len(visited) % 2
        assert visits[tnp] == visits[np], expression
    pairs = tnp.broadcast(tnp.ones((2, 1)), [1, 2, 3])
    assert isinstance(pairs, tnp.broadcast)
    assert pairs.shape == tnp.broadcast(pairs, 1).shape == (2, 3)


def test_numpys_own_as_strided_finds_a_views_elements_where_its_strides_say(session):
    for view in lines("a[..., 0] ; a[::-1, 1, ::-2] ; a.T[1] ; a[1, :1] ; a[a[0, 0, 1]] ; a[0, 0, 1:2, None] ; a[0]"):
        x, a = (eval(view, {"a": it.arange(48).reshape(4, 4, 3)}) for it in (tnp, np))
        assert x.strides == a.strides or 1 in a.shape
        for arguments in (), ((2, 2), a.strides), ((2, 2), (24, 8)):
            assert as_strided(x, *arguments).tolist() == as_strided(a, *arguments).tolist(), view
