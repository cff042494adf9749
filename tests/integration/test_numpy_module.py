"""`import teletensor.numpy as np`."""

import importlib
import inspect
import pickle

import numpy as np
import pytest

import teletensor as tt
import teletensor.numpy as tnp
from teletensor.client.ndarray.table import FUNCTIONS, dispatched_functions
from tests.support.comparing import assert_alike, lines
from tests.support.helpers import process

GIVE_TENSORS = lines("""
    np.zeros((2, 3)) ; np.ones(2, int, "F") ; np.array([[1, 2]], ndmin=3) ; np.asarray(3) ; np.arange(stop=4)
    np.eye(2) ; np.c_[1:3, 3:5]
    np.ndarray((0, 2), dtype="int8") ; np.linspace(0, 1) ; np.mgrid[:2, :3] ; np.ogrid[:3] ; np.r_[1, 2:5]
    np.hanning(5) ; np.fft.fftfreq(4) ; np.sin([1, 2]) ; np.add.outer([1, 2], [3]) ; np.concatenate([[1], [2]])
    np.linalg.eigh([[2, 0], [0, 1]]) ; np.fromiter(range(3), int) ; np.loadtxt(["1 2", "3 4"]) ; np.zeros(2, like=None)
    np.mean([x[0], x[1]]) ; np.maximum.reduce([x, -x]) ; np.exp([x[0], 1]) ; np.array([[x.sum(), 1]]) ; np.hypot(2, x)
    np.emath.sqrt(x - 2) ; np.lib.stride_tricks.sliding_window_view(x, 2) ; np.piecewise([1.0], [[True]], [np.exp])
    np.add(x, 1, x) ; np.sum(a=x) ; np.full(2, x[0]) ; np.divmod(x, 2) ; np.ones(2, like=x) ; np.dot([1, 0, 1], x)
""")
STAY_HERE = lines("""
    np.sqrt(2) ; np.prod((2, 3)) ; np.max([1, 2]) ; np.array(["a"]) ; np.zeros(1, object) ; np.zeros(1, "i4,f4")
    np.arange("2020-01", "2020-03", dtype="datetime64[M]") ; np.shape([x, x]) ; np.ndim(3) ; np.finfo("f4").eps ; np.pi
    np.isscalar(x[0]) ; np.isscalar(x) ; np.isscalar(np.zeros(())) ; isinstance(x, np.ndarray) ; np.add.nin
    isinstance(x[0], np.ndarray) ; isinstance([], np.ndarray) ; isinstance(np.add, np.ufunc) ; np.iterable(x[0])
""")


@pytest.mark.parametrize("name", ["", ".fft", ".lib", ".lib.scimath", ".lib.stride_tricks", ".linalg", ".random"])
def test_every_public_name_is_there_with_numpys_signature(name):
    theirs, ours = importlib.import_module(f"numpy{name}"), importlib.import_module(f"teletensor.numpy{name}")
    names = getattr(theirs, "__all__", ["as_strided", "sliding_window_view"])
    assert set(names) <= set(ours.__all__) <= set(dir(ours))
    for key in set(names) - {"f2py", "testing"}:  # Those take a second to import.
        original, mirrored = getattr(theirs, key), getattr(ours, key)
        if inspect.isfunction(inspect.unwrap(original)):
            assert inspect.signature(mirrored) == inspect.signature(original), key
    with pytest.raises(AttributeError, match="nonsense"):
        _ = ours.nonsense


def test_few_of_numpys_functions_download():
    assert len([function for function in dispatched_functions() if function in FUNCTIONS]) >= 255


@pytest.mark.parametrize("expressions", [GIVE_TENSORS, STAY_HERE], ids=["tensors", "here"])
def test_arrays_are_tensors_and_the_rest_is_numpys(connect, expressions):
    connect(implicit_downloads="error")
    for expression in expressions:
        actual, expected = (eval(expression, {"np": it, "x": it.array([1.0, 2, 4])}) for it in (tnp, np))
        assert isinstance(actual, tt.Tensor) == (expressions is GIVE_TENSORS and not isinstance(expected, tuple))
        assert_alike(actual, expected, expressions is GIVE_TENSORS, 1e-12)


def test_creation_uploads_nothing_of_its_size(session):
    made = [tnp.zeros((500, 500)), tnp.arange(1e5), tnp.tile([1, 2], 10**5), *tnp.mgrid[:500, :500], tnp.eye(500)]
    assert session.stats().bytes_sent < 1000 < min(tensor.size for tensor in made)


def test_an_array_of_numpys_keeps_its_views_and_its_class(session):
    array = np.arange(4.0)
    tnp.reshape(array, (2, 2))[0, 0] = 7
    assert tnp.multiply(array, 2, out=array) is array
    assert array.tolist() == [14, 2, 4, 6]
    assert tnp.concatenate([np.ma.masked_equal(array, 2)]).mask is not None

    class Subclass(tnp.ndarray):
        pass

    assert isinstance(array.view(Subclass), Subclass)
    assert not isinstance(tnp.zeros(2), Subclass)


def test_functions_can_be_pickled_and_compared():
    for function in tnp.sin, tnp.mean, tnp.linalg.norm:
        assert pickle.loads(pickle.dumps(function)) == function


def test_asking_for_floating_point_errors_is_not_silent():
    with pytest.warns(RuntimeWarning, match="Workers do not report"), tnp.errstate(divide="raise"):
        assert np.geterr()["divide"] == "raise"
    with tnp.errstate(all="ignore"):
        assert np.geterr()["divide"] == "ignore"


@pytest.mark.slow
def test_the_first_array_opens_a_session():
    code = "from teletensor.numpy import *; import psutil; sqrt(2); print(len(psutil.Process().children()), r_[1:3])"
    with process("-c", code) as child:
        assert child.communicate()[0] == "0 [1 2]\n"
    assert child.returncode == 0


def test_assertions_take_tensors(connect):
    connect(implicit_downloads="error")
    x = tnp.arange(3.0)
    tnp.testing.assert_equal({"x": x}, {"x": [0, 1, 2]})
    with pytest.raises(AssertionError, match="not almost equal"):
        tnp.testing.assert_almost_equal(x, x + 1)


def test_big_endian_arrays_keep_their_bytes_and_mix_with_tensors(session, tmp_path):
    np.save(path := tmp_path / "b.npy", np.array([3, 1, 258], ">u2"))
    keeping = lines("""
        np.array([1, 2], ">u2") ; np.arange(2, dtype=">u4") ; np.ones(2, ">f4") ; np.load(path) ; np.asarray(b)
        np.fromfile(path, ">i2") ; np.copy(b) ; np.sort(b) ; np.tile(b, 2) ; np.ones_like(b) ; np.asarray(x, ">u2")
        np.delete(b, x[0]) ; np.compress(x > 0, b) ; np.insert(b, 0, x) ; np.array([b, b])
    """)
    mixing = lines("x + b ; b * x ; np.dot(b, x[:, None]) ; np.concatenate([b, x]) ; np.asarray(b, float) ; x[b % 3]")
    for expression in keeping + mixing:
        actual, expected = (
            eval(expression, {"np": it, "path": path, "b": np.load(path), "x": it.arange(3)}) for it in (tnp, np)
        )
        assert isinstance(actual, tt.Tensor) == expected.dtype.isnative, expression
        assert (actual.dtype, actual.tobytes()) == (expected.dtype, expected.tobytes()), expression


def test_an_array_that_the_client_made_keeps_its_order_in_memory(session, tmp_path):
    np.save(path := tmp_path / "f.npy", np.arange(24.0).reshape(2, 3, 4).T)
    for expression in lines("""
        np.load(path) ; np.loadtxt(["1 2 3", "4 5 6"], unpack=True) ; np.exp(numpy.load(path).swapaxes(0, 1))
        np.transpose([[1, 2], [3, 4]])
    """):
        actual, expected = (eval(expression, {"np": it, "numpy": np, "path": path}) for it in (tnp, np))
        assert (actual.strides, actual.ravel("K").tolist()) == (expected.strides, expected.ravel("K").tolist())
        actual.reshape(-1)[0] = -1  # This is a copy.
        assert_alike(actual, expected, True, 0)
