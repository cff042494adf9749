"""Idioms that would differ from NumPy without a word, because a tensor is not an array in the client's memory."""

import array
import collections
import gc
import numbers
import operator
import weakref
from decimal import Decimal
from fractions import Fraction
from unittest import mock

import numpy as np
import pytest

import teletensor as tt
import teletensor.numpy as tnp
from teletensor.client.ndarray import originals
from tests.support.comparing import lines
from tests.support.helpers import assert_same, eventually

VALUES = np.array([[0, 0.5, 2], [0, 1, 0.1]])
OBJECTS = [None, "auto", b"1", ..., {}, {1}, float, object(), mock.ANY, Fraction(1, 2), Fraction(1, 10), Decimal(2)]
SEQUENCES = [range(3), collections.deque([0, 1, 2]), array.array("d", [0, 1, 2]), collections.deque([None, 1, "a"])]


@pytest.mark.parametrize("compare", [operator.eq, operator.ne])
def test_equality_with_any_object_is_by_element(session, compare):
    x = session.put(VALUES)
    for other in [*OBJECTS, *SEQUENCES]:
        assert_same(compare(x, other), compare(VALUES, other))
        if other not in SEQUENCES:
            assert_same(compare(x[x > 0], other), compare(VALUES[VALUES > 0], other))
            assert bool(compare(x[0, 1], other)) == compare(VALUES[0, 1], other)
    assert_same(compare("auto", x), compare("auto", VALUES))
    assert_same(compare(tt.Variable(VALUES), None), compare(VALUES, None))
    assert_same(tt.function(lambda x: x[compare(x, None)])(x), VALUES[compare(VALUES, None)])
    assert compare(x, pytest.approx(VALUES)) == compare(1, 1)


def test_the_ufuncs_for_equality_take_none_too(session):
    assert_same(tnp.not_equal(session.put(VALUES), None), np.not_equal(VALUES, None))
    assert_same(np.equal(None, session.put(VALUES)), np.equal(None, VALUES))


def test_a_mask_from_none_is_a_tensor_like_any_other(session):
    x = session.put(VALUES)
    valid = operator.ne(x, None)
    valid &= x > 0
    assert_same(valid, VALUES > 0)
    with pytest.raises(TypeError, match="one element"):
        bool(valid)


def test_a_tensor_is_still_found_among_other_objects(session, cluster):
    def look_up(x):
        assert x not in [None, "auto"]
        assert [None, "auto", x].index(x) == 2
        assert operator.ne(x, None)

    x, variable = session.put(VALUES), tt.Variable(VALUES)
    for operand in x, x[x > 0], x.T, x.sum(), variable, variable.resource_tensor:
        look_up(operand)
    assert None not in x
    assert_same(tt.function(lambda x: x + [None, "auto", x].index(x))(x), VALUES + 2)
    with tt.EagerSession(cluster) as closed:
        x, variable = closed.put(VALUES), tt.Variable(VALUES)
    look_up(x)
    look_up(variable)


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


def test_a_write_to_either_side_of_an_upload_that_numpy_would_share_warns(session):
    for expression in SHARING:
        a = VALUES.copy()
        x = made(expression, a)
        with pytest.warns(RuntimeWarning, match="would change that array too") as caught:
            x[...] = 7
        assert [warning.filename for warning in caught] == [__file__]
        x += 1
        kept = [made(expression, a)]
        a[0, 0] = 7
        del a
        with pytest.warns(RuntimeWarning, match="kept the old values"):
            kept.clear()


def test_every_kind_of_write_to_such_an_upload_warns(session):
    for write in [
        "x += 1",
        "x[x > 0] = 1",
        "x.T[0] *= 2",
        "x.sort()",
        "np.sin(x, out=x)",
        "x @= np.eye(3)",
        "traced(x)",
    ]:
        a = VALUES.copy()
        with pytest.warns(RuntimeWarning, match="would change that array too"):
            exec(write, {"np": tnp, "x": tnp.asarray(a), "traced": tt.function(lambda x: x.fill(1))})


def test_no_write_warns_if_numpy_would_do_the_same(session):
    for expression in [*STAYING, *COPYING]:
        a = VALUES.copy()
        x = made(expression, a)
        x[...] = 7
        assert (a == 7).all() == (expression in STAYING)
        x = made(expression, a)
        a += 1
        del x
    a = VALUES.copy()
    x = tnp.asarray(a[0])
    a[1] = 7
    del x
    gc.collect()


def test_a_write_to_a_large_original_is_found_without_keeping_it_alive(session, monkeypatch):
    for write in ["a[12_345] = 0", "a *= -1", "a[[5, 6]] = a[[6, 5]]", "a[-1] = 0"]:
        monkeypatch.setattr(originals, "_KEPT_BYTES", 1000)
        a = np.arange(1.0, 20 * 1021 + 2)
        kept = [tnp.asarray(a)]
        exec(write, {"a": a})
        with pytest.warns(RuntimeWarning, match="kept the old values"):
            kept.clear()
        x, reference = tnp.asarray(a), weakref.ref(a)
        x.numpy()
        del a
        eventually(lambda reference=reference: reference() is None, "the array is freed")


@pytest.mark.parametrize("nditer", [np.nditer, tnp.nditer], ids=["numpy", "teletensor"])
def test_nditer_goes_in_numpys_order(session, nditer):
    views = "a ; a.T ; a[::-1, :, ::-2] ; a.transpose(1, 2, 0)[::-1] ; a.copy('F') ; np.broadcast_to(a[0].T, (2, 4, 3))"
    for view in lines(views):
        ours, theirs = (eval(view, {"np": it, "a": it.arange(24).reshape(2, 3, 4)}) for it in (tnp, np))
        for order in "KACF":
            actual, expected = (
                nditer(ours, ["multi_index"], order=order),
                np.nditer(theirs, ["multi_index"], order=order),
            )
            assert [(actual.multi_index, int(it)) for it in actual] == [(expected.multi_index, it) for it in expected]


def test_nditer_warns_where_numpys_order_is_not_known(session):
    with pytest.warns(RuntimeWarning, match="row-major"):
        assert isinstance(tnp.nditer(tnp.ones((2, 3)).T + 1), tnp.nditer)


def test_other_downloads_stay_row_major(session):
    assert np.asarray(tnp.ones((2, 3)).T).flags.c_contiguous


def test_a_scalar_is_an_instance_of_what_numpys_is(session):
    kinds = [float, int, complex, bool, numbers.Number, numbers.Real, numbers.Integral, np.generic, np.floating]
    kinds += [np.integer, np.bool_, np.float32, tnp.ndarray, (int, float)]
    values = (
        "x ; x.sum() ; x[0] * 1j ; x.argmax() ; x.any() ; x.astype('f4')[0] ; x[x > 0].mean() ; x[x > 0] ; x[0, ...]"
    )
    for value in lines(values):
        ours, theirs = (eval(value, {"x": it.arange(3.0)}) for it in (tnp, np))
        assert [isinstance(ours, kind) for kind in kinds] == [isinstance(theirs, kind) for kind in kinds], value
        assert isinstance(ours, tt.Tensor)
    match tnp.ones(2).sum():
        case float(total):
            assert total == 2
        case _:
            pytest.fail("A sum did not match float().")


def test_a_scalar_is_no_float_to_a_module_that_does_not_import_ours(session):
    assert not eval("isinstance(x, float)", {"x": tnp.ones(2).sum(), "np": np, "tt": tt})


def test_the_type_of_an_array_equals_ndarray(session):
    kinds = [type(it) for it in (tnp.ones(2), np.ones(2), np.ma.ones(2), [1.0], 1.0)]
    assert [kind == tnp.ndarray for kind in kinds] == [True, True, False, False, False]
    assert [kind != tnp.ndarray for kind in kinds] == [False, False, True, True, True]


def test_a_write_through_nditer_is_never_lost_silently(session):
    x = tnp.ones(3)
    for options in {"op_flags": ["readwrite"]}, {"op_flags": [["readonly"], ["writeonly"]]}:
        with pytest.raises(ValueError, match="cannot write to a tensor"):
            tnp.nditer([np.ones(3), x], **options)
    assert len(list(tnp.nditer([x, np.ones(3)], [], [["readonly"], ["writeonly"]]))) == 3
    elements = list(np.nditer(x, op_flags=["readwrite"]))
    elements[0][...] = 2
    del x
    with pytest.warns(tt.DownloadWarning, match="was written to"):
        elements.clear()


def test_from_dlpack_of_a_tensor_is_a_view(session):
    x = tnp.zeros(2)
    tnp.from_dlpack(x)[0] = 1
    assert x.tolist() == [1, 0]


@pytest.mark.parametrize("weights", [None, [1, 2, 3]])
def test_the_total_weight_of_an_average_is_a_scalar(session, weights):
    assert all(map(tnp.isscalar, tnp.average(tnp.arange(3), weights=weights, returned=True)))
