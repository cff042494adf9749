"""SciPy's own code, given tensors, has the results that it has for NumPy arrays."""

import numpy as np
import pytest
from scipy import fft, special, stats

from tests.support.libraries import cases, downloaded_by

RANDOM = np.random.default_rng(0)
ARRAYS = RANDOM.uniform(0.05, 0.95, (3, 600)), RANDOM.beta(2, 2, (3, 600))


def parts(result):
    return (result.statistic, result.pvalue) if hasattr(result, "pvalue") else result


def each(module, names, samples=1, *arguments, **options):
    def workload_of(function):
        return lambda *arrays: parts(function(*arrays[:samples], *arguments, **options))

    return {f"{module.__name__}.{name}": workload_of(getattr(module, name)) for name in names.split()}


CORE = {**each(stats, "ttest_ind", 2, axis=-1), **each(fft, "rfft"), **each(special, "erf")}
WIDE = {
    **each(stats, "describe skew zscore entropy normaltest", axis=-1),
    **each(stats, "pearsonr", 2, axis=-1),
    **each(fft, "fft irfft fftn fftshift"),
    **each(special, "expit gammaln ndtri logsumexp softmax"),
    **each(
        stats,
        """circmean circstd circvar combine_pvalues differential_entropy false_discovery_control gmean gstd gzscore
        hmean iqr jarque_bera kstat kstatvar kurtosis kurtosistest lmoment median_abs_deviation mode moment rankdata sem
        skewtest tmax tmean tmin tsem tstd tvar variation""",
        axis=-1,
    ),
    **each(stats, "pmean quantile trim_mean ttest_1samp", 1, 0.25, axis=-1),
    **each(
        stats,
        """alexandergovern ansari bartlett brunnermunzel chatterjeexi cramervonmises_2samp epps_singleton_2samp f_oneway
        fligner kruskal levene mannwhitneyu mood spearmanrho ttest_rel wilcoxon zmap""",
        2,
        axis=-1,
    ),
    **each(stats, "chisquare power_divergence", axis=-1),
    **each(stats, "cramervonmises ks_1samp", 1, special.ndtr, axis=-1),
    "scipy.stats.sigmaclip": lambda x, y: stats.sigmaclip(y, 2, 2),
    "scipy.stats.boxcox_llf": lambda x, y: stats.boxcox_llf(0.5, x, axis=-1),
    "scipy.stats.yeojohnson_llf": lambda x, y: stats.yeojohnson_llf(0.5, x, axis=-1),
    "scipy.stats.friedmanchisquare": lambda x, y: parts(stats.friedmanchisquare(*x)),
    "scipy.stats.directional_stats": lambda x, y: stats.directional_stats(x.T).mean_direction,
    "scipy.stats.bootstrap": lambda x, y: (
        stats.bootstrap((x,), stats.gmean, axis=-1, n_resamples=50, rng=0).standard_error
    ),
    **each(fft, "ifft fft2 ifft2 ifftn rfft2 irfft2 rfftn irfftn hfft ihfft ifftshift"),
    **each(fft, "hfftn ihfftn"),
    **each(fft, "fht ifht", 1, 0.1, 0.5),
    **each(special, "digamma erfinv log_ndtr log_softmax logit sinc zeta"),
    **each(special, "betaln chdtrc gammainc rel_entr stdtr xlogy", 2),
}
ALL = CORE | WIDE

SCALARS = 200
DOWNLOADS = {"scipy.stats.cramervonmises": 3_000}  # The series for its p-value needs Bessel functions, from the client.


@pytest.mark.parametrize("name", cases(CORE, WIDE))
def test_it_has_numpys_results_and_leaves_the_data_on_its_worker(session, name):
    with session.device(session.devices[1]):  # SciPy's ranking makes temporaries without naming a device.
        downloaded = downloaded_by(session, ALL[name], ARRAYS)
    assert downloaded <= SCALARS + DOWNLOADS.get(name, 0) < ARRAYS[0].nbytes
    assert not any(worker.peer_bytes_sent for worker in session.stats().workers)


def test_a_transform_that_scipy_does_not_pass_on_downloads(session):
    assert downloaded_by(session, lambda x, y: fft.dct(x), ARRAYS) == ARRAYS[0].nbytes
