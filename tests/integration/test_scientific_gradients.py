"""Gradients through `linalg`, `fft`, `special`, `random` and the statistics, against finite differences."""

import numpy as np
import pytest

import teletensor as tt
import teletensor.array_api as xp
from teletensor.array_api import fft, linalg, special
from teletensor.common.ops.families.special import FUNCTIONS, KNOWN_PARTIALS, TAKE_COMPLEX
from tests.support.helpers import assert_same

pytestmark = [pytest.mark.slow, pytest.mark.one_worker]


def check(session, f, x, label=""):
    """Compares the slope of a random projection of `f`'s results, in a random direction."""
    random = np.random.default_rng(0)

    def like(array):
        values = random.normal(size=array.shape)
        return values + 1j * random.normal(size=array.shape) if array.dtype.kind == "c" else values

    def results(x):
        return result if isinstance(result := f(x), tuple) else (result,)

    def loss(x):
        return sum(xp.sum(xp.real(result * weight)) for result, weight in zip(results(x), weights, strict=True))

    weights, direction, step = list(map(like, results(session.put(x)))), like(x), 1e-6
    ahead, behind = (float(loss(session.put(x + sign * step * direction))) for sign in (1, -1))
    slope = np.vdot(tt.grad(loss)(session.put(x)).numpy(), direction).real
    assert slope == pytest.approx((ahead - behind) / (2 * step), rel=1e-5, abs=1e-7), label


def matrices(rows, columns, kind):
    real, imaginary = np.random.default_rng(1).normal(size=(2, 2, rows, columns)) / 2
    return (real + 1j * imaginary if kind is complex else real) + 3 * np.eye(rows, columns)


def projectors(vectors):
    """Each column's outer product with itself, which does not depend on its phase."""
    return vectors[..., :, None, :] * xp.conj(vectors)[..., None, :, :]


def svd_invariants(x, full_matrices):
    u, s, vh = linalg.svd(x, full_matrices=full_matrices)
    rank = s.shape[-1]
    rest = [xp.sum(projectors(basis[..., rank:]), axis=-1) for basis in (u, vh.mT)]
    return s, u[..., :, None, :rank] * vh.mT[..., None, :, :rank], projectors(u[..., :rank]), *rest


def complete_qr_invariants(x):
    q, r = linalg.qr(x, mode="complete")
    return r, q[..., : x.shape[-1]], xp.sum(projectors(q[..., x.shape[-1] :]), axis=-1)


OF_SQUARES = {
    **{name: getattr(linalg, name) for name in ("cholesky", "det", "eigvals", "eigvalsh", "inv", "slogdet")},
    "upper cholesky": lambda x: linalg.cholesky(x, upper=True),
    "solve": lambda x: (linalg.solve(x, x[0, 0]), linalg.solve(x[0], x * x)),
    "eigh": lambda x: (linalg.eigh(x)[0], projectors(linalg.eigh(x)[1])),
    "eig": lambda x: (linalg.eig(x)[0], projectors(linalg.eig(x)[1])),
    "matrix_power": lambda x: linalg.matrix_power(x, -3),
    "cross and trace": lambda x: (linalg.cross(x, x[::-1]), linalg.trace(x)),
}
OF_ANY_MATRICES = {
    **{name: getattr(linalg, name) for name in ("qr", "pinv", "svdvals", "matrix_norm")},
    "complete qr": complete_qr_invariants,
    "reduced svd": lambda x: svd_invariants(x, False),
    "full svd": lambda x: svd_invariants(x, True),
    "lstsq": lambda x: linalg.lstsq(x[0], x[1])[0],
    "norms": lambda x: (linalg.vector_norm(x, ord=3, axis=1), linalg.matrix_norm(x, ord="nuc")),
}


@pytest.mark.parametrize("kind", [float, complex])
@pytest.mark.parametrize("name", OF_SQUARES | OF_ANY_MATRICES)
def test_linear_algebra(session, name, kind):
    for shape in [(3, 3)] if name in OF_SQUARES else [(3, 3), (4, 2), (2, 4)]:
        check(session, (OF_SQUARES | OF_ANY_MATRICES)[name], matrices(*shape, kind), shape)


@pytest.mark.parametrize("name", ["cholesky", "det", "eigvalsh", "solve", "pinv", "qr", "svdvals"])
def test_linear_algebra_to_second_order(session, name):
    def loss(x):
        result = (OF_SQUARES | OF_ANY_MATRICES)[name](x)
        return xp.sum(xp.sin(result[-1]))

    check(session, tt.grad(loss), matrices(3, 3, float))


def test_repeated_eigenvalues_and_singular_values_give_no_nan(session):
    for values in lambda x: linalg.eigh(x).eigenvalues, lambda x: linalg.svd(x).S:
        assert_same(tt.grad(lambda x, values=values: xp.sum(values(x)))(session.put(np.eye(3))), np.eye(3))


@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"])
def test_transforms(session, name):
    x = matrices(5, 3, float if name in ("rfft", "ihfft") else complex)
    for n, norm in (None, "backward"), (3, "ortho"), (4, "forward"), (11, None):
        check(session, lambda x, n=n, norm=norm: getattr(fft, name)(x, n=n, axis=1, norm=norm), x, n)


def test_special_functions(session):
    x = np.array([0.2, 0.7])
    for name, partials in KNOWN_PARTIALS.items():
        count = max(count for count, names in FUNCTIONS.items() if name in names)
        others = [2.0 if name in ("polygamma", "zeta") else 0.4, 0.6, 0.3][:count]
        for place in map("xyz".index, partials):

            def f(x, name=name, others=others, place=place):
                return getattr(special, name)(*others[:place], x, *others[place + 1 :])

            check(session, f, x, name)
            if name in TAKE_COMPLEX and name not in ("psi",):
                check(session, f, x + 0.3j, name)
    for f in special.softmax, special.log_softmax, special.logsumexp, lambda x, axis: special.logsumexp(x, axis, x * x):
        check(session, lambda x, f=f: f(x, 1), matrices(2, 3, float))
    assert_same(tt.grad(special.logsumexp)(session.put([3.0, 3.0])), [0.5, 0.5])


def test_a_special_function_without_a_gradient_says_so(session):
    with pytest.raises(NotImplementedError, match="gammainc has no gradient with respect to its argument 1"):
        tt.grad(lambda a: special.gammainc(a, 1.0))(session.put(2.0))


def with_gaps(x):
    return xp.where(np.arange(x.size).reshape(x.shape) % 7 == 0, np.nan, x)


STATISTICS = {
    "median": lambda x: (xp.median(x), xp.median(x, axis=1), xp.median(x, axis=(0, 2), keepdims=True)),
    "quantile": lambda x: (xp.quantile(x, [0.1, 0.8], axis=1), xp.quantile(x, 0.4, axis=0, method="higher")),
    "skipping NaN": lambda x: tuple(f(with_gaps(x), axis=-1) for f in (xp.nanmedian, xp.nanmean, xp.nanstd, xp.nanmax)),
    "joint": lambda x: (xp.corrcoef(x[0]), xp.average(x, weights=x * x)),
    "bincount": lambda x: xp.bincount([0, 3, 0, 1], weights=x[0, 0]),
    "convolve": lambda x: tuple(
        xp.convolve(x[0, 0, :n], x[1, :, 0], mode) for n in (2, 4) for mode in ("same", "valid")
    ),
    "random": lambda x: (xp.random.default_rng(0).normal(x, x * x), xp.random.default_rng(0).permutation(x, axis=1)),
}


@pytest.mark.parametrize("name", STATISTICS)
def test_statistics(session, name):
    check(session, STATISTICS[name], matrices(3, 4, float))
