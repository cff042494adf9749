"""NumPy's ufuncs, reductions, statistics and linear algebra: on the worker, with NumPy's results and errors."""

import warnings

import numpy as np
import pytest

import teletensor as tt
from teletensor.client.ndarray.table import FUNCTIONS
from teletensor.client.tensor.ufuncs import FUNCTIONS as UFUNCS
from tests.support.comparing import REFUSALS, compare_all, lines, samples, tensors_in
from tests.support.finite_differences import check
from tests.support.helpers import assert_same
from tests.support.sweeps import sweep

pytestmark = pytest.mark.one_worker

REDUCTIONS = lines("""
    np.sum(m, where=mask) ; m.sum(0, None, None, True, 2, m != 0) ; np.prod(t, (0, 2), initial=2, where=mask)
    np.max(e, initial=1) ; m.min(1, initial=1, where=mask) ; v[v != v].max(initial=0) ; np.sum(m, initial=s)
    np.any(m, 1, where=mask) ; m.all(where=[True, False, False, False]) ; np.sum(m, keepdims=np._NoValue) ; np.sum(a=m)
    np.mean(m, 1, where=mask) ; m.mean(where=m != 0, keepdims=True) ; np.mean(m, 0, complex, where=True) ; s.sum(0)
    np.var(m, 1, where=mask) ; m.std(0, ddof=1, where=mask[:3, None]) ; np.var(m, correction=1) ; m.var(1, ddof=9)
    np.std(m, 1, mean=m.mean(1, keepdims=True)) ; np.var(m, dtype=complex) ; np.ptp(m, 0, v)
    np.sum(m, 0, out=f) ; np.prod(m, 0, out=i) ; np.mean(m, 0, out=f) ; np.std(m, 0, out=f) ; m.max(0, f)
    m.any(0, out=f) ; np.add.reduceat(m, indices=[0, 2], axis=1) ; np.maximum.accumulate(v, None)
    np.cumsum(v, out=f) ; v.cumprod(out=i) ; np.cumulative_sum(v[1:], out=f, include_initial=True)
    np.nansum(m / m, 1, initial=1, where=mask) ; np.nanprod(m / m * 2, 0) ; np.nancumsum(m / m)
    np.nancumprod(m / m, 1)
    np.nanmax(m / m, 0, initial=0) ; np.nanmin(m / m, 1, where=mask, initial=3) ; np.nanmax(m, 1, keepdims=True)
    np.nanmin(m / m * m, 0) ; np.nanargmax(m / m * m, 1) ; np.nanargmin(m, keepdims=True)
    np.nanmean(m / m * m, axis=0, dtype=None) ; np.nanmean(m / m, 1, where=mask) ; np.nanmean(m, 0, complex)
    np.nanvar(m / m * m, 0, ddof=2) ; np.nanstd(m / m * m, axis=(0, 1), ddof=1, dtype=complex) ; np.nanvar(m, 1)
    np.nanstd(m, 1, keepdims=True, where=mask, correction=1)
""")
STATISTICS = lines("""
    np.median(+m, 0, None, True) ; np.quantile(t, [[0.1, 0.5], [0.7, 1]], (0, 2), keepdims=True)
    np.nanquantile(m / m * f, [0.3], axis=[1], method="linear") ; np.percentile(m, 30, 0, f) ; np.quantile(m, 1)
    np.quantile(m, [0, 0.4, 1], 1, method="inverted_cdf", weights=[0, 1, 2, 1])
    np.nanpercentile(m / m * f, 50, method="inverted_cdf", weights=np.arange(12).reshape(3, 4), keepdims=True)
    np.average(m, 1, returned=True) ; np.average(m, 1, f, True, keepdims=True) ; np.average(h, weights=f)
    np.cov(m, fweights=abs(i)) ; np.cov(m, v, aweights=abs(f), ddof=0) ; np.cov(m.T, None, False, fweights=[1, 2, 1, 3])
    np.cov(m, fweights=[1, 2, 1, 3], aweights=abs(f)) ; np.corrcoef(m, dtype=complex)
    np.histogram(t) ; np.histogram(t, 3, (-1, 2)) ; np.histogram(m, f) ; np.histogram(v, [-1, 0, 3], density=True)
    np.histogram(v, 4, weights=f) ; np.histogram(h, 2, weights=i) ; np.histogram(v, 5, (0, 3), True, f + 2)
    np.histogram(e, 2) ; np.histogram(s, 2) ; np.histogram(v, 2, (f.min(), f.max())) ; np.histogram(f, f, weights=v)
    list(map(np.histogram_bin_edges, [t * 9] * 7, "auto doane fd rice scott sqrt sturges".split()))
    np.histogram(t, "auto", (0, 2)) ; np.histogram2d(v, f, 3) ; np.histogram2d(v, h, [f, 2], weights=i, density=True)
    np.histogram2d(v, w, f) ; np.histogramdd(m.T, (2, 3, 2), [(0, 2), None, None]) ; np.histogramdd(v, 2, density=True)
    np.digitize(m, f) ; np.digitize(m, f[::-1], True) ; np.digitize(v, [0, 1], right=True) ; np.digitize(s, f[:0])
""")
CALCULUS = lines("""
    np.gradient(v) ; np.gradient(m, 2) ; np.gradient(t, 0.5, f ** 3, axis=(1, -1)) ; np.gradient(m, edge_order=2)
    np.gradient(m, [0, 1, 3], axis=0, edge_order=2) ; np.gradient(h, f, edge_order=2) ; np.gradient(v / v, f)
    np.trapezoid(m) ; np.trapezoid(m, f) ; np.trapezoid(t, dx=0.5, axis=1) ; np.trapezoid(m, m, axis=0)
    np.ediff1d(m) ; np.ediff1d(v, w, s) ; np.unwrap(m * 3) ; np.unwrap(m, axis=0, period=2) ; np.unwrap(v, 2, period=3)
    np.interp(m, f, v) ; np.interp(f * 2, f, h, -1, 9) ; np.interp(0.3, f, v) ; np.interp(f * 3, i + f, v, period=2.5)
    np.interp(f / f, [0, 1], [2, 3]) ; np.convolve(v, w[:2], "same") ; np.correlate(v, w) ; np.correlate(v, h[:3], 2)
    np.correlate(v[:2], w, "same") ; np.correlate(v[:3], w, "full")
    np.vander(v) ; np.vander(v, 3, True) ; np.vander(v, 0) ; np.polyval(v, m) ; np.polyval([1, 2], m)
    np.polyval(v, 2.0) ; np.polyadd(v, [1, 2]) ; np.polysub(s, v) ; np.polymul(v, [0, 1, 2]) ; np.polymul(v * 0, w)
    np.polydiv(v, [2, 1]) ; np.polyder(v) ; np.polyder(v, 9) ; np.polyint(v) ; np.polyint(v, 2, [1, 2]) ; np.poly(v)
    np.polyfit(f, v, 2) ; np.polyfit(f, m.T, 1, w=f + 2, cov=True) ; np.polyfit(f, v, 1, full=True)[:4]
    np.polyfit(f, h, 1, cov="unscaled") ; np.sort(abs(np.roots(f))) ; np.roots(i[2:]) ; np.roots(i[1:3])
""")
ELEMENTWISE = lines("""
    np.clip(m, min=1) ; np.clip(m, max=v, min=None) ; np.clip(m, 0, 1, dtype=complex)
    np.clip(w, s, None, v, where=mask)
    np.angle(m) ; np.angle(m, True) ; np.sinc(m) ; np.i0(m) ; np.fix(m) ; np.isposinf(m / 0) ; np.isneginf(v / 0, mask)
    np.common_type(m, i) ; np.min_scalar_type(m) ; np.min_scalar_type(i[1])
    np.isreal(m) ; np.iscomplex(m) ; np.real_if_close(m) ; np.real_if_close(m.real + 1e-30j)
    np.nan_to_num(m / 0) ; np.nan_to_num(m, False) ; np.nan_to_num(v / 0, True, f, 1, 2) ; np.array_equiv(v, [w, v])
    np.array_equiv(v, [v, v]) ; np.array_equiv(v, m.T) ; np.array_equal(w, h.tolist())
    np.emath.sqrt(m) ; np.emath.sqrt(abs(m)) ; np.emath.log(m) ; np.emath.log2(m) ; np.emath.log10(m)
    np.emath.logn(2, abs(m) + 1) ; np.emath.power(abs(v) + 1, -1) ; np.emath.power(f, 0.5) ; np.emath.arctanh(f / 4)
    np.emath.arccos(m).real ; np.emath.arcsin(m).real
    np.ldexp(m, i) ; np.ldexp(m, 3) ; np.ldexp(1.5, i) ; np.frexp(m) ; np.modf(m) ; np.modf(f / 0) ; np.spacing(m)
    np.signbit(np.modf(f)[0]) ; np.bitwise_count(i) ; np.bitwise_count(m > 0) ; np.divmod.outer(v, [2, 3])
    np.add(m, 1, out=m, where=mask) ; np.add(v, w, dtype=complex) ; np.add(h, 1, out=v) ; np.modf(f, out=(f, None))
    np.multiply(v, 1.5, i, casting="unsafe") ; np.add(f, 1.5, dtype=int, casting="unsafe") ; np.less(v, w, out=f)
    np.divide(1, v, out=np.zeros_like(v / 1), where=v != 0) ; np.power(i, i, out=i, where=i >= 0) ; np.negative(s, v)
    np.divmod(f, 2, out=(f, f.copy()), where=mask) ; np.add(f, f, signature="ff->f") ; np.sqrt(f + 1, order="F")
    np.add(v, w, where=mask, out=None)[mask] ; np.subtract.outer(v, w, dtype=complex) ; np.multiply.outer(v, w, out=n)
    np.subtract.reduce(m, 1, initial=9, where=mask) ; np.hypot.reduce(t, (0, 2), keepdims=True) ; np.add.reduce(e)
    np.logaddexp.reduce(e) ; np.bitwise_and.reduce(i, where=mask) ; np.fmax.reduce(m, 0, out=f)
    np.add.at(v, i, w) ; np.subtract.at(m, (slice(None), i), s) ; np.add.at(m, ([0, 0], [1, 1]), h[:2])
    np.add.at(v, mask, 1) ; np.maximum.at(m, [0, 0, 2], n[:3]) ; np.multiply.at(m.T, (i, 1), w) ; np.square.at(v, i)
    np.add.at(v, 1, s) ; np.add.at(f, i, i) ; np.add.reduceat(m, [0, 3, 1], 1) ; np.add.reduceat(v, abs(i), out=f)
""")
PRODUCTS = lines("""
    np.kron(m, v) ; np.kron(h, t) ; np.kron(s, 2) ; np.kron(e, m) ; np.cross(m.T, v[:3]) ; np.cross(m, m[::-1], axis=0)
    np.cross(v[:2], w[:2]) ; np.cross(m[:, :2], h[:3], axisc=0) ; np.einsum(m, [0, 1], n, [1, 30])
    np.einsum(t, [..., 0], [0, ...]) ; np.einsum("ij,j", m, v, dtype=complex, optimize="greedy")
    np.einsum("ij->j", m, out=f, casting="unsafe") ; np.einsum_path("ij,jk,k", m, n, v)[0]
    np.vecdot(m, m, axis=0, keepdims=True) ; np.matmul(t, t, axes=[(1, 2), (2, 1), (0, 1)]) ; np.vecdot(n, h, out=v)
    np.linalg.multi_dot([m, n, n, v]) ; np.linalg.multi_dot([v, n, h]) ; np.linalg.multi_dot([m, n], out=m)
""") + (lines("np.matvec(t, v) ; np.vecmat(m, n) ; np.vecmat(h, n, out=v)") if hasattr(np, "matvec") else [])
LINALG = lines("""
    np.sort(abs(np.linalg.eigvals(n))) ; np.sort(np.linalg.eigvals(n @ n.T.conj()).real) ; np.linalg.eigvalsh(n, "U")
    abs(np.linalg.eig(np.diag(v)).eigenvectors) ; np.linalg.eigvals(np.diag(f)) ; np.linalg.eigh(n, UPLO="u")[0]
    np.linalg.matrix_rank(m, 3) ; np.linalg.matrix_rank(n, hermitian=True) ; np.linalg.pinv(n, hermitian=True)
    np.linalg.pinv(m, rtol=0.5) ; np.linalg.svd(n, compute_uv=False, hermitian=True) ; np.linalg.cond(m)
    np.linalg.cond(n, -2) ; np.linalg.cond(n, "fro") ; np.linalg.cond(np.stack([n * 0, n]), 1) ; np.linalg.cond(n * 0)
    np.linalg.tensorinv(n.reshape(2, 2, 4)) ; np.linalg.tensorsolve(n.reshape(2, 4, 2), v, (0, 2))
    np.fft.fft(v, out=v + 0j) ; np.poly(np.diag(f))
""")
REFUSED = lines("""
    np.max(m, where=mask) ; np.sum(v, where=m > 0) ; np.sum(v, where=i) ; np.var(v, ddof=1, correction=1) ; e.max()
    np.nanargmax(v * np.nan) ; np.nanmean(v, dtype=int) ; np.subtract.reduce(m, None) ; np.lcm.reduce(i[:0])
    np.add(v, w, out=i) ; np.add(v, 1, dtype=int) ; np.add(i, v, casting="no") ; np.add.reduceat(v, i)
    np.add.reduceat(v, [4]) ; np.maximum.at(v, i + 9, 1) ; np.add.at(v, [4], 1) ; np.ldexp(v, v) ; np.bitwise_count(v)
    np.histogram(v / 0) ; np.histogram(v, i) ; np.histogram(v, 0) ; np.histogram(v, 2, (1, 0)) ; np.histogram(v, "many")
    np.histogram(v, weights=m) ; np.histogramdd(m, (2, 2)) ; np.digitize(v, i) ; np.interp(v, f, m) ; np.gradient(v[:1])
    np.gradient(m, f, f) ; np.cov(m, aweights=f) ; np.quantile(v, 0.5, weights=f + 2) ; np.clip(v, 1) ; np.cross(v, w)
    np.quantile(v, 0.5, method="inverted_cdf", weights=f) ; np.polyfit(f, m, 1) ; np.vander(m) ; np.ediff1d(i, 0.5)
    np.linalg.inv(m) ; np.linalg.eigvals(n / 0) ; np.linalg.multi_dot([v]) ; np.linalg.tensorsolve(m, v)
""")
DIFFERENTIABLE = lines("""
    np.mean(m, 1, where=mask) ; np.std(m, where=mask) ; m.max(0, initial=0.1, where=mask) ; np.nanvar(m + gaps, 1)
    np.nanmax(m + gaps, 1) ; np.nanprod(m + gaps) ; np.cov(m, aweights=v**2) ; np.gradient(m, v.cumsum(), axis=1)
    np.trapezoid(m, v) ; np.interp(m, np.sort(v), v**2, left=v[0]) ; np.unwrap(m * 9)
    np.correlate(v[:2], m[0], "same")
    np.histogram(f, 3, weights=v)[0] ; np.histogram2d(f, f, 2, weights=v)[0] ; np.polyfit(v, m.T, 2)
    np.polyval(v, m) ; np.polydiv(v, m[0, :2] + 2)[0] ; np.poly(v) ; np.kron(m, v) ; np.cross(m.T, v[1:])
    np.sinc(m) ; np.i0(m) ; np.modf(m)[0]
    np.angle(m + 1j * v) ; np.linalg.cond(m[:, 1:], 1) ; np.ldexp(m, 2) ; np.logaddexp.reduce(m, 1)
    np.maximum.accumulate(m, 1) ; np.add.reduceat(m, [0, 2, 1], 1) ; np.multiply(m, v, out=m * 2, where=mask)
    updated(np.add, m, [0, 0], v) ; updated(np.minimum, v, [1, 1, 2], m[:, 0])
""")

FOR_ALL_NUMBERS = REDUCTIONS + CALCULUS + ELEMENTWISE + PRODUCTS + LINALG


@pytest.fixture
def session(connect):
    return connect(implicit_downloads="error")


@pytest.fixture
def lenient_session(cluster):
    """Lets NumPy explain a refusal. It is not checked for leaks: if a ufunc's method raises, NumPy keeps its inputs."""
    with tt.EagerSession(cluster, implicit_downloads="allow") as session:
        yield session


def test_results_are_numpys_and_nothing_is_downloaded(session):
    assert not compare_all(session, FOR_ALL_NUMBERS + STATISTICS, "float64")


@pytest.mark.parametrize("dtype", sweep(["int32", "complex128", "float32"], ()))
def test_other_dtypes_stay_on_the_worker_too(lenient_session, dtype):
    compare_all(lenient_session, FOR_ALL_NUMBERS + STATISTICS * (dtype != "complex128"), dtype)


@pytest.mark.parametrize("dtype", sweep(["int8", "float32", "bool"], ()))
def test_every_ufunc_has_its_methods(lenient_session, dtype):
    calls = ("reduce(m, 1)", "accumulate(m, 1)", "reduceat(v, [2, 0, 1])", "at(v, i, w)")
    names = [ufunc.__name__ for ufunc in UFUNCS if ufunc.nin == 2 and not ufunc.signature]
    refused = compare_all(lenient_session, [f"np.{name}.{call}" for name in names for call in calls], dtype)
    assert len(refused) < 2 * len(names)


def test_what_numpy_refuses_fails_with_the_same_class(lenient_session):
    def evaluate(expression, convert):
        code = compile(expression, expression, "eval")
        names = {name: convert(array) for name, array in samples("float64").items() if name in code.co_names}
        with warnings.catch_warnings(action="ignore"):
            return [tensor.numpy() for tensor in tensors_in(eval(code, {"np": np, **names}))]

    for expression in REFUSED:
        with pytest.raises(REFUSALS) as expected:
            evaluate(expression, np.asarray)
        with pytest.raises(next(it for it in expected.type.__mro__ if it in (*REFUSALS, np.linalg.LinAlgError))):
            evaluate(expression, lenient_session.put)


def updated(ufunc, x, indices, values):
    ufunc.at(x := x.copy(), indices, values)
    return x


@pytest.mark.parametrize("expression", sweep(DIFFERENTIABLE, DIFFERENTIABLE[::4]))
def test_gradients_agree_with_finite_differences(session, expression):
    random, arrays = np.random.default_rng(0), samples("float64")
    fixed = {"np": np, "updated": updated, "mask": arrays["mask"], "f": arrays["f"], "gaps": [0, np.nan, 0, 0]}

    def loss(xs):
        return np.sin(eval(expression, {**fixed, "m": xs[0], "v": xs[1]}) + 1).sum()

    assert check(session, loss, [random.normal(size=(3, 4)), random.normal(size=4)], random)


@pytest.mark.parametrize(
    "reduce",
    [
        lambda x, out: np.sum(x, 1, out=out),
        lambda x, out: np.nansum(x, 1, out=out),
        lambda x, out: np.add.reduceat(x[0], [0], out=out),
        lambda x, out: np.einsum("ij->i", x, out=out),
        lambda x, out: np.cumsum(x, out=out.repeat(2))[1:],
        lambda x, out: np.trace(x.repeat(2, 0)[None], 0, 1, 2, out=out),
    ],
)
def test_a_wider_out_widens_the_sum(session, reduce):
    assert_same(reduce(session.put(np.float16([[6e4, 6e4]])), session.put(np.float32([0]))), np.float32([120_000]))


def test_an_exponent_may_be_any_integer(session):
    assert_same(np.ldexp(session.put([1.0, 0.0]), 2**70), [np.inf, 0.0])
    assert_same(np.ldexp(session.put([1e-300]), session.put([2000])), np.ldexp([1e-300], 2000))


def test_bins_have_numpys_edges_and_counts(session):
    random = np.random.default_rng(0)
    for x in (np.arange(1001) / 10, random.normal(size=5000).astype("float32"), random.integers(-99, 99, 5000)):
        for bins in (7, 1000, "stone", np.sort(x[:40]) + 0.0):
            for ours, theirs in zip(np.histogram(session.put(x), bins), np.histogram(x, bins), strict=True):
                assert_same(ours, theirs)
        weighted = np.histogram(session.put(x), 1000, weights=np.ones(x.size))[0]
        assert_same(weighted, np.histogram(x, 1000)[0].astype(float))


def test_windows_and_frequencies_are_made_on_the_worker(session):
    for function in (np.bartlett, np.blackman, np.hamming, np.hanning, np.kaiser):
        for arguments in ((size, 6.5)[: 1 + (function is np.kaiser)] for size in (-1, 1, 2, 9)):
            assert_same(FUNCTIONS[function](*arguments), function(*arguments), atol=1e-14)
    assert_same(FUNCTIONS[np.fft.fftfreq](5, 0.1), np.fft.fftfreq(5, 0.1))
    assert_same(FUNCTIONS[np.kron]([1, 2], [3, 4]), [3, 4, 6, 8])


def test_only_a_shape_or_a_dtype_is_waited_for(session):
    x = session.put(np.linspace(0, 1, 9))

    def work(x):
        positive = x[x > 0]
        fit = np.polyfit(x, np.gradient(x**2, x), 1), np.linalg.inv(np.vander(x[:3])), np.digitize(x, x)
        return np.histogram(x), np.interp(positive, x, x), positive.max(initial=0), np.nanargmax(x), fit

    before = session.stats().round_trips
    results = work(x)
    assert session.stats().round_trips == before
    for traced, eager in zip(tensors_in(tt.function(work)(x)), tensors_in(results), strict=True):
        assert_same(traced, eager.numpy())


def test_numpy_steps_in_for_a_worker_that_lacks_an_op(connect, monkeypatch):
    session = connect()
    x = session.put([0.0, 2.0])
    monkeypatch.setattr(x.device.link, "takes_views", False)  # As after connecting to the first release.
    np.testing.assert_array_equal(np.interp([0.5], x, x * 2), [1.0], strict=True)
    assert isinstance(np.maximum.accumulate(x), np.ndarray)


def by_name(test, a):
    try:
        test(a)
    except np.linalg.LinAlgError:
        return False
    return True


def by_base_class(test, a):
    try:
        test(a)
    except ValueError:
        return False
    return True


def by_bare_handler(test, a):
    try:
        test(a)
    except:  # noqa: E722
        return False
    return True


@pytest.mark.parametrize("succeeds", [by_name, by_base_class, by_bare_handler])
@pytest.mark.parametrize("test", [np.linalg.cholesky, np.linalg.inv, lambda a: np.linalg.solve(a, [1, 2])])
def test_a_handler_around_a_factorisation_sees_its_failure(session, succeeds, test):
    assert succeeds(test, session.put(np.eye(2)))
    assert not succeeds(test, session.put(np.zeros((2, 2))))
    session.sync()
