"""The warning about large implicit downloads. In these tests, any warning that is not expected is an error."""

import linecache
import subprocess

import numpy as np
import pytest

import teletensor as tt
from tests.support.helpers import script

pytestmark = pytest.mark.one_worker


@pytest.fixture
def large(session):
    return lambda: session.execute("Fill", [1024, 1024], np.float64(1))[0]


def through_scipy(x):
    from scipy import ndimage

    return ndimage.maximum(x)


def through_scikit_learn(x):
    from sklearn.preprocessing import Binarizer

    return Binarizer().fit_transform(x)


@pytest.mark.parametrize(
    ("convert", "line"),
    [
        (lambda x: np.asarray(x), "np.asarray(x)"),
        (lambda x: np.array(tt.Variable(x)), "np.array(tt.Variable(x))"),
        (through_scipy, "ndimage.maximum(x)"),
        pytest.param(through_scikit_learn, "fit_transform(x)", marks=pytest.mark.slow),
    ],
)
def test_a_session_warns_once_at_the_users_line(large, convert, line):
    with pytest.warns(tt.DownloadWarning, match=r"\(1024, 1024\) \(8.0 MiB\)") as caught:
        convert(large())
    (warning,) = caught
    assert warning.filename == __file__
    assert line in linecache.getline(__file__, warning.lineno)
    convert(large())


def test_small_and_explicit_downloads_are_silent(large):
    assert large().numpy().sum() == 2**20
    assert np.asarray(large()[1:]).shape == (1023, 1024)


def test_as_an_error_it_refuses_every_download(large):
    for _ in range(2):
        with pytest.raises(tt.DownloadWarning):
            np.asarray(large())


def test_small_downloads_add_up(large):
    part = large()[:300]
    for _ in range(3):
        np.asarray(part)
    with pytest.warns(tt.DownloadWarning, match="9.4 MiB in 4 such downloads"):
        np.asarray(part)


def test_a_session_can_forbid_or_allow_them(connect):
    x = connect(implicit_downloads="error").put([1.0, 2.0])
    for convert in np.asarray, through_scipy, np.array_repr, lambda x: np.array([x, x]):
        with pytest.raises(tt.errors.FailedPreconditionError, match=r"shape \(2,\)"):
            convert(x)
    assert (x.numpy().sum(), x.tolist(), float(x[0]), np.asarray(x[1]), str(x)) == (3, [1, 2], 1, 2, "[1. 2.]")
    assert np.asarray(connect(implicit_downloads="allow").put(np.ones(1 << 20))).all()
    with pytest.raises(tt.errors.InvalidArgumentError, match="implicit_downloads"):
        connect(implicit_downloads=True)


def test_a_write_that_a_library_makes_to_a_download_is_not_lost_silently(session):
    from scipy import ndimage

    x = session.put(np.arange(4.0))
    with pytest.warns(tt.DownloadWarning, match="the tensor has not changed") as caught:
        ndimage.uniform_filter(x, 3, output=x)
    assert caught[0].filename == __file__
    with pytest.warns(tt.DownloadWarning, match="the tensor has not changed"):
        np.asarray(x)[::-1].sort()
    np.array(x)[0] = np.asarray(x, "float32")[0] = np.asarray(x + 1)[0] = x.numpy()[0] = 5


def test_a_write_to_a_download_warns_whichever_is_dropped_first(session):
    x = session.put(np.arange(4.0))
    with pytest.warns(tt.DownloadWarning, match="the tensor has not changed"):
        np.asarray(x[1:])[0] = 5
    array = np.asarray(x)
    array[0] = 5
    with pytest.warns(tt.DownloadWarning, match="the tensor has not changed"):
        del x


def test_a_write_to_a_download_that_is_never_dropped_warns_at_exit(cluster):
    code = "x = tt.EagerSession().put([1, 2]); read, written = np.asarray(x), np.asarray(x); written[0] = 5"
    with script(code, cluster, stderr=subprocess.STDOUT) as child:
        assert child.communicate()[0].count("<string>:2 took from a tensor was written to") == 1
    assert child.returncode == 0


def test_a_download_keeps_its_values_after_its_tensor_is_dropped(session):
    x = session.put(np.arange(32.0))
    downloads = [np.asarray(x + step)[::2] for step in range(20)]  # Each would take the memory of the one before.
    np.testing.assert_array_equal(downloads, np.arange(0, 32, 2) + np.arange(20)[:, None])
