"""xarray and einops compute on tensors with no download, and Matplotlib and pandas take them in a few round trips."""

import warnings

import numpy as np
import pytest

import teletensor as tt
from tests.support.comparing import lines

pytestmark = pytest.mark.slow

XARRAY = lines("""
    a.mean() ; a.mean("time") ; a.sum("x", min_count=6) ; a.std("time", ddof=1) ; a.var() ; a.min("y") ; a.max()
    a.median("time") ; a.prod("y") ; a.count("time") ; a.cumsum("time") ; a.argmax("time") ; np.any(a > 0, 0)
    a.groupby("time.month").mean() ; a.groupby("time.season").std() ; a.groupby("time.month").quantile(0.5)
    a.groupby("time.month") - a.groupby("time.month").mean() ; a.groupby_bins("x", 2).sum()
    a.resample(time="MS").mean() ; a.resample(time="MS").max() ; a.resample(time="2D").ffill()
    a.rolling(time=3).mean() ; a.rolling(time=5, center=True, min_periods=1).std() ; a.rolling(x=2, y=2).sum()
    a.rolling(time=3).median() ; a.coarsen(time=4).mean() ; a.coarsen(time=5, boundary="pad").max()
    a.shift(time=2) ; a.shift(x=-1, fill_value=0) ; a.roll(x=2) ; a.diff("time") ; a.pad(x=1, mode="edge")
    a.quantile(0.3) ; a.quantile([0.1, 0.9], "time") ; a.differentiate("y") ; a.differentiate("x", edge_order=2)
    a.integrate("y") ; a.cumulative_integrate("y") ; xr.corr(a, b, "time") ; xr.cov(a, b) ; xr.dot(a, b, dim="x")
    a.weighted(abs(b)).mean("time") ; a.where(b > 0) ; a.fillna(0) ; np.sin(a) + b ; a.sel(time="2020-03")
    a.stack(z=("x", "y")).unstack() ; xr.concat([a, b], "k") ; a.reindex(x=[0, 9]) ; a.to_dataset(name="a").mean().a
""")
EINOPS = lines("""
    einops.rearrange(t, "(a b) c d -> b (c a) d", a=2) ; einops.reduce(t, "(a b) c d -> a d", "mean", b=2)
    einops.repeat(t, "a b c -> a k b c", k=2) ; einops.einsum(t, t, "a b c, a b d -> c d")
    einops.rearrange([t, t], "k a b c -> a (k b) c") ; einops.pack([t, t[..., 0]], "a b *")[0]
""")
PLOTS = lines("""
    axes.hist(v) ; axes.hist(m) ; axes.plot(v, v) ; axes.plot(m) ; axes.scatter(v, v, c=v) ; axes.imshow(m)
    axes.contourf(m) ; axes.boxplot(v) ; axes.violinplot(m) ; axes.errorbar(v, v, abs(v)) ; axes.axhline(v.mean())
    pd.Series(v) ; pd.DataFrame(m) ; pd.DataFrame({"a": v, "b": v}) ; pd.cut(v, 3)
""")
FOREIGN = lines("""
    np.maximum(v, series) ; np.maximum(series, v[0]) ; v * series ; np.maximum(v, labelled) ; matrix * v[:, None]
    v * matrix ; np.multiply(v, matrix) ; v[0] * csr ; csr / v[0] ; v @ csr ; np.datetime64("2020-01-01") + v
    v * np.timedelta64(1, "D") ; v < series ; (v * 1.0).__iadd__(series)
""")
RANDOM = np.random.default_rng(0)
FIRST, SECOND = RANDOM.normal(size=(2, 24, 4, 6))
FIRST[3, 1, 2] = np.nan


def test_xarray_and_einops_stay_on_the_worker(connect):
    xr, pd, einops = map(pytest.importorskip, ["xarray", "pandas", "einops"])
    coordinates = {"time": pd.date_range("2020-01-01", periods=24, freq="5D"), "y": [0.0, 1, 3, 4], "x": range(6)}

    def names(put):
        a, b = (xr.DataArray(put(values), coordinates, list(coordinates)) for values in (FIRST, SECOND))
        return {"a": a, "b": b, "t": b.data, "np": np, "xr": xr, "einops": einops}

    local, remote = names(np.copy), names(connect(implicit_downloads="error").put)
    for expression in XARRAY + EINOPS:
        with warnings.catch_warnings(action="ignore"):  # NumPy warns of windows that are all NaN.
            expected = np.asarray(eval(expression, local))
        actual = eval(expression, remote)
        actual = actual.data if isinstance(actual, xr.DataArray) else actual
        assert isinstance(actual, tt.Tensor), expression
        np.testing.assert_allclose(actual.numpy(), expected, 1e-9, 1e-12, err_msg=expression, strict=True)


def test_matplotlib_and_pandas_take_a_few_round_trips(session):
    figure, pd = map(pytest.importorskip, ["matplotlib.figure", "pandas"])
    names = {"v": session.put(RANDOM.normal(size=1000)), "m": session.put(RANDOM.normal(size=(100, 3))), "pd": pd}
    for expression in PLOTS:
        before = session.stats().round_trips
        eval(expression, names | {"axes": figure.Figure().subplots()})
        assert session.stats().round_trips - before <= 10, expression


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_labels_dates_and_matrices_keep_their_meaning(session):
    xr, pd, sparse = map(pytest.importorskip, ["xarray", "pandas", "scipy.sparse"])
    names = {"np": np, "series": pd.Series([1.0, 2], [1, 0]), "labelled": xr.DataArray([1.0, 2], {"k": [1, 0]})}
    names |= {"matrix": np.matrix([[1.0, 2], [3, 4]]), "csr": sparse.csr_matrix(np.eye(2))}
    for expression in FOREIGN:
        expected, actual = (eval(expression, names | {"v": put(np.array([3, 0]))}) for put in (np.copy, session.put))
        assert type(actual) is type(expected), expression
        assert np.array_equal(*(it.toarray() if sparse.issparse(it) else np.array(it) for it in (actual, expected)))
