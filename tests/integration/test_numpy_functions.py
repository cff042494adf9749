import inspect

import numpy as np
import pytest
from numpy.lib.recfunctions import unstructured_to_structured
from scipy import special

from teletensor.client.ndarray.table import FUNCTIONS
from teletensor.client.tensor.ufuncs import FUNCTIONS as UFUNCS
from tests.support.comparing import compare_all, lines
from tests.support.expressions import DTYPES
from tests.support.helpers import assert_same

pytestmark = pytest.mark.one_worker

METHODS = lines("""
    t.sum(1, None, None, True) ; t.prod(0) ; t.mean((0, 1))
    m.mean(0, "complex128") ; t.var(1, None, None, 1) ; t.std()
    m.var(dtype="complex128") ; t.max(2) ; t.min(keepdims=True) ; m.argmax(1) ; m.argmin() ; m.any(0) ; m.all()
    m.cumsum() ; m.cumsum(0) ; m.cumprod(1) ; m.clip(0, f)
    m.clip(max=1) ; m.clip([0, 1, 2, 3]) ; m.round(1) ; m.conj()
    m.dot(v) ; v.dot(w) ; t.dot(n) ; m.dot(t.mT) ; v.dot(t.mT) ; m.dot(2.0) ; t.ravel() ; t.ravel("F") ; t.flatten()
    t[:1].squeeze() ; t.swapaxes(0, -1) ; t.swapaxes(1, -2) ; t.diagonal() ; t.diagonal(-1, 2, 0) ; t.trace(1, 1, 2)
    m.take([5, -1]) ; m.take(i, 1) ; m.take([]) ; m.repeat(2, 0)
    m.nonzero() ; m.argsort(None, "stable") ; m.real ; m.imag
    m.sort(0) ; m[1].sort() ; m[:, 1].fill(1) ; m.fill(s) ; m.tolist() ; s.tolist() ; t.nbytes ; t.itemsize
    divmod(m, 2) ; divmod(7, abs(v) + 1) ; 0 in m ; 9 in m ; round(f.sum()) ; round(f.std(), 2) ; m.sum(0, dtype, v)
""")
ON_WORKERS = lines("""
    np.sum(t, 1) ; np.mean(t, axis=0, keepdims=True) ; np.std(m, ddof=1) ; np.var(m, 0) ; np.amax(m, 0) ; np.min(m)
    np.argmax(m, 1) ; np.cumsum(m) ; np.all(m) ; np.ptp(m, 1) ; np.count_nonzero(m, 0) ; np.trace(m) ; np.around(m, 1)
    np.concatenate([m, n]) ; np.concatenate((m, m), 1) ; np.concatenate([h, v], axis=None) ; np.stack([v, h], 1)
    np.hstack([v, s, 1]) ; np.hstack([m, m]) ; np.vstack([m, v, h]) ; np.column_stack([v, n]) ; np.append(m, 1.0)
    np.split(m, 2, 1) ; np.split(v, [1, 3, 9]) ; np.array_split(t, 3, axis=-1) ; np.atleast_1d(s) ; np.atleast_2d(v)
    np.where(m) ; np.where(mask, m, h) ; np.argwhere(t) ; np.flatnonzero(m)
    np.nonzero(m) ; np.clip(m, 0, 1) ; np.clip(h, v, 2)
    np.dot(m, h) ; np.dot(h, n) ; np.dot(2, m) ; np.outer(m, h) ; np.inner(t, m) ; np.vdot(m, m) ; np.tensordot(t, n, 1)
    np.einsum("ij,jk", m, n) ; np.einsum("...j, j -> ...", t, f) ; np.einsum("ii", n) ; np.einsum("ii->i", n)
    np.einsum("bij,jk,k,i->b", t, n, h, v[:3]) ; np.einsum("ij,ij->j", m, m[:1])
    np.einsum("ba", m) ; np.einsum(",i", s, v)
    np.einsum("i...,...->...i", t, v, optimize=True) ; np.einsum("i,j,k", v, w, f)
    np.transpose(t) ; np.transpose(t, (1, 0, 2)) ; np.reshape(t, (6, 4))
    np.reshape(m, -1, "F") ; np.ravel(m) ; np.copy(m)
    np.squeeze(m[None]) ; np.expand_dims(m, 1) ; np.swapaxes(t, 0, 1)
    np.moveaxis(t, 0, 2) ; np.flip(t, 1) ; np.fliplr(m)
    np.flipud(m) ; np.roll(m, 1, 0) ; np.tile(v, 2) ; np.repeat(v, abs(i)) ; np.take(v, i) ; np.broadcast_to(v, (2, 4))
    np.take_along_axis(m, i, None) ; np.take_along_axis(m, np.argsort(m, 0), 0) ; np.tril(m, -1) ; np.triu(m, 1)
    np.pad(m, 1) ; np.pad(m, ((0, 1), (2, 0)), constant_values=1) ; np.diag(m, 1)
    np.diag(v) ; np.diag(v, -2) ; np.diag(v, 1)
    np.sort(m) ; np.sort(m, None) ; np.argsort(m, kind="stable")
    np.searchsorted(np.sort(h), m, "right") ; np.diff(m, 2, 0)
    np.unique(m) ; np.unique(f / f, return_counts=True) ; np.unique(m, True, True)
    np.isin(m, [0, 1]) ; np.meshgrid(v, f)
    np.zeros_like(m) ; np.ones_like(m, int) ; np.full_like(m, 3)
    np.linspace(s, 3, 5, False) ; np.nan_to_num(f / i, nan=2)
    np.isclose(m, v) ; np.isclose(h, v, atol=1) ; np.isclose(f / f, f / f, equal_nan=True) ; np.isclose(v, 0)
    np.allclose(m, m) ; np.allclose(v, h) ; np.array_equal(w, h)
    np.array_equal(m, v) ; np.array_equal(f / f, f / f, True)
    np.shape(t) ; np.ndim(t) ; np.size(t) ; np.size(t, 1) ; np.result_type(m, 1.0) ; np.iscomplexobj(m) ; np.real(m)
    np.copyto(m, v) ; np.copyto(m[1], True) ; np.fill_diagonal(m, 1) ; np.fill_diagonal(n.T, v)
    np.max(m, 0, out=v) ; np.max(m, 0, v) ; np.concatenate([w[:1], h[1:]], out=v)
    np.dot(n, w, out=v) ; np.clip(m, m, v, m)
    np.add(m, v, out=m) ; np.maximum(v, 1, m) ; np.matmul(n, w, out=v)
    np.negative(v[:-1], out=v[1:]) ; np.divmod(m, 2)
    np.add.reduce(t) ; np.maximum.reduce(t, 1, keepdims=True) ; np.logical_or.reduce(m, None) ; np.add.accumulate(m)
    np.shares_memory(m[::-1], m.T[1]) ; np.shares_memory(v[::2], v[1::2]) ; np.shares_memory(m, m.copy())
    np.may_share_memory(t, t[1]) ; np.may_share_memory(v, h)
    np.degrees(m) ; np.radians(m) ; np.vecdot(m, h) ; np.imag(m)
""")
EXTENSIONS = lines("""
    np.median(m, 1) ; np.quantile(m, [0.2, 0.5], 0) ; np.percentile(m, 30, method="hazen") ; np.nanmean(m / m, 0)
    np.nanstd(m, 1, ddof=1) ; np.nanmax(m / m) ; np.average(m, 1, f) ; np.cov(m) ; np.corrcoef(v, f) ; np.convolve(v, h)
    np.bincount(abs(i), f) ; np.linalg.norm(m) ; np.linalg.norm(t, 1, (1, 2)) ; np.linalg.inv(n) ; np.linalg.solve(n, h)
    np.linalg.det(n) ; np.linalg.slogdet(n) ; np.linalg.eigvalsh(n) ; np.linalg.eigh(n) ; np.linalg.svd(m, False)
    np.linalg.qr(m) ; np.linalg.qr(m, "r") ; np.linalg.pinv(m) ; np.linalg.pinv(m, 0.5) ; np.linalg.matrix_rank(m)
    np.linalg.cholesky(n @ n.T) ; np.linalg.lstsq(m.T, v)[:2] ; np.linalg.matrix_power(n, 3) ; np.linalg.trace(t)
    np.fft.fft(m, 6, 0) ; np.fft.irfft(np.fft.rfft(v), norm="ortho") ; np.fft.fft2(t) ; np.fft.fftshift(m, 1)
""")
ON_DOWNLOADS = lines("""
    np.sum(m, where=mask) ; np.max(e, initial=1) ; np.kron(m, v) ; np.where(mask, "yes", "no")
    np.zeros_like(v, dtype=object) ; np.einsum(m, [0, 1], [1]) ; np.array_equal(v, None)
    np.sum(m, keepdims=np._NoValue) ; np.sum(a=m) ; np.clip(m, min=1) ; np.nan_to_num(f, False) ; np.max(m, 0, out=h)
    np.add(h, v, out=h) ; np.add(h, 1, out=v) ; np.add.at(v, i, 1) ; np.add(m, 1, out=m, where=mask)
    np.add(v, w, dtype=float) ; np.modf(f, out=(f, None)) ; np.subtract.outer(v, w) ; np.subtract.reduce(m)
    np.add.reduce(m, initial=2) ; np.frexp(f) ; np.linalg.qr(m, "raw") ; np.linalg.eigvals(n)
    np.linalg.eigvalsh(n, "U") ; np.linalg.matrix_rank(m, 3) ; np.nanvar(m, 0, float)
    np.copyto(v, list("1234"), "unsafe")
""")


@pytest.mark.parametrize("dtype", DTYPES)
def test_methods_and_functions_give_numpys_results_on_the_worker(session, dtype):
    refused = compare_all(session, METHODS + ON_WORKERS, dtype)
    assert dtype != "float32" or not refused


def test_the_extensions_serve_numpys_functions(session):
    assert not compare_all(session, EXTENSIONS, "float64")


def test_scipys_ufuncs_stay_on_the_worker_if_it_has_them(session):
    x = np.linspace(-1, 1, 5)
    assert_same(special.expit(session.put(x)), special.expit(x))
    np.testing.assert_array_equal(special.dawsn(session.put(x)), special.dawsn(x), strict=True)


def test_what_workers_lack_is_left_to_numpy_with_its_writes(session):
    assert not compare_all(session, ON_DOWNLOADS, "int64", stays_remote=False)


@pytest.mark.slow
def test_ufuncs_stay_on_the_worker(session):
    calls = [f"np.{ufunc.__name__}({', '.join(['m', 'abs(h)'][: ufunc.nin])})" for ufunc in UFUNCS]
    assert not set(compare_all(session, calls, "int32")) & set(compare_all(session, calls, "float64"))


def test_entries_take_their_positional_arguments_in_numpys_order():
    for function, ours in FUNCTIONS.items():
        try:
            theirs = list(inspect.signature(function).parameters)
        except ValueError:
            continue
        for position, parameter in enumerate(inspect.signature(ours).parameters.values()):
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD and parameter.name in theirs:
                assert theirs.index(parameter.name) == position, f"{function.__name__}: {parameter.name}"


def test_questions_about_a_tensor_download_nothing(session):
    x = session.put(np.ones((3, 4)))
    assert (np.shape(x), np.ndim(x), np.size(x), np.result_type(x), np.isrealobj(x)) == ((3, 4), 2, 12, "float64", True)
    assert session.stats().bytes_received == 0


@pytest.mark.parametrize(
    "view",
    [unstructured_to_structured, lambda z: z.view("uint8"), lambda z: z.real.imag, lambda z: np.einsum("ii->i", z)],
)
def test_a_write_that_could_not_reach_the_tensor_is_refused(session, view):
    with pytest.raises(ValueError, match="read-only"):
        view(session.put(np.ones((2, 2), complex)))[0] = 5


def test_out_must_fit(session):
    x = session.put(np.ones(3))
    with pytest.raises(TypeError):
        np.add(x, x, out=x.astype(int))
    with pytest.raises(ValueError, match="does not fit"):
        np.sum(x, out=x)


def test_numpys_assertions_take_tensors(session):
    x = session.put([1.0, np.nan])
    testing = np.testing
    for check in (testing.assert_allclose, testing.assert_array_equal, testing.assert_array_almost_equal):
        check(x, x.copy())
        with pytest.raises(AssertionError):
            check(x, x + 1)
    for check in (testing.assert_equal, testing.assert_almost_equal):
        check(x, x.numpy())
        check(x[0], x[0])
        with pytest.raises(AssertionError):
            check(x[0], x[0] + 1)
