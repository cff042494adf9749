"""NumPy's functions about creation, shape, order, selection and sets."""

import copy
import itertools
import warnings

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided, sliding_window_view

import teletensor as tt
from teletensor.client.ndarray.functions import grids
from teletensor.client.ndarray.table import FUNCTIONS
from tests.support import finite_differences
from tests.support.comparing import assert_alike, compare_all, lines, samples
from tests.support.helpers import assert_same

pytestmark = pytest.mark.one_worker

CREATING = lines("""
    np.zeros(3, like=m) ; np.ones((2, 3), dtype, "F", like=m) ; np.full((2, 4), h, None, "F", like=m)
    np.tri(3, like=m) ; np.full((2, 4), [s, 1, 0, s], like=m) ; np.arange(1, 7, 2, dtype=float, like=m)
    np.arange(stop=3, like=m) ; np.eye(2, 3, 1, dtype, "F", like=m) ; np.identity(2, like=m)
    np.tri(2, 4, -1, dtype, like=m) ; np.array([v, h, [s, 1, 0, 1]], ndmin=3, like=m)
    np.asarray([[1, 2]], dtype, like=m) ; np.require(h, like=m) ; np.asfortranarray(t, like=m)
    np.ascontiguousarray(s, like=m) ; np.asanyarray(v, complex, like=m)
    np.fromfunction(lambda i, j, k: i * k + j, (2, 3), k=2, like=m) ; np.fromiter(range(3), dtype, like=m)
    np.frombuffer(b"ab", "uint8", like=m) ; np.loadtxt(["1 2", "3 4"], like=m) ; np.copy(t.T) ; np.astype(m.T, complex)
    np.zeros_like(m, shape=(2, 5), order="F") ; np.ones_like(t.mT, bool, "A") ; np.full_like(m.T, v[:3])
    np.linspace(v, w, 3, axis=-1) ; np.linspace(s, 3, 4, False, True) ; np.logspace(f, 2, 3, base=2, axis=1)
    np.logspace(0, f[:, None], 3, base=[2, 3]) ; np.geomspace(-f[2:], -8, 4) ; np.geomspace(f[3], 2j, 3, False)
    np.meshgrid(v, f, h, sparse=True) ; np.meshgrid(v, m, indexing="ij", copy=False) ; np.ix_(i, mask, [], [1])
    np.tril_indices_from(m, 1) ; np.triu_indices_from(m.T, -1) ; np.diag_indices_from(n) ; np.diagflat(m, -1)
    np.resize(m, (5, 5)) ; np.resize(m, 2) ; np.resize(e, 3) ; np.tril(m=m, k=1)
""")
REARRANGING = lines("""
    np.block([[m, m.T[:3]], [h, s, 1, s]]) ; np.block([v, 2]) ; np.block(m) ; np.block([[[s]], [[s]]])
    np.dstack([m, m]) ; np.dstack([v, h]) ; np.hsplit(m, 2) ; np.hsplit(v, [1]) ; np.vsplit(t, 2) ; np.dsplit(t, i[:1])
    np.atleast_1d(s, v) ; np.atleast_3d(s, v, m, t) ; np.hstack([v, h], dtype=complex) ; np.vstack([m, [s, s, s, s]])
    np.concatenate([f, f], dtype=int, casting="unsafe") ; np.stack([v, v, w], out=m) ; np.broadcast_arrays(m, h, 1)
    np.rot90(m) ; np.rot90(t, 2, (2, 0)) ; np.rot90(t, -1, (1, 2)) ; np.rot90(m, 4) ; np.rollaxis(t, 2)
    np.rollaxis(t, 0, 3) ; np.rollaxis(t, 0, -1) ; np.roll(t, (1, -5), (0, 2)) ; np.roll(m, i[0]) ; np.roll(m, 1.0)
    np.insert(m, 1, 1) ; np.insert(m, -1, v[:3], 1) ; np.insert(m, [1], n, 0) ; np.insert(v, [3, 0, 3, -1], w)
    np.insert(m, i, s, 1) ; np.insert(m, i[0], v, 0) ; np.insert(v, slice(1, None, 2), 1) ; np.insert(v, mask, h[:2])
    np.insert(v, [], 1) ; np.insert(h, 4, v) ; np.insert(v, i[:1], h) ; np.delete(m, 1) ; np.delete(m, [0, -1, 0], 1)
    np.delete(t, slice(None, None, -2), 2) ; np.delete(m, slice(1, 2), 0) ; np.delete(m, mask, 1) ; np.delete(v, i)
    np.delete(v, i[1]) ; np.delete(v, []) ; np.delete(v, h == 0) ; np.trim_zeros(np.pad(v, 2))
    np.trim_zeros(np.pad(v, 2), "B") ; np.trim_zeros(v != v) ; np.trim_zeros(e[:, 0])
    np.lib.stride_tricks.sliding_window_view(t, (2, 2), (1, 2)) ; np.lib.stride_tricks.sliding_window_view(m.T, (2, 3))
    np.lib.stride_tricks.sliding_window_view(v[::-1], (2, 2), (0, 0)).sum(0) ; np.array_equiv(v, [v, v])
    np.array_equiv(v, m.T) ; np.apply_along_axis(np.sort, 1, t) ; np.apply_along_axis(lambda x: np.outer(x, x), 0, m)
    np.apply_along_axis(lambda x, k: k, 1, m, 2) ; np.apply_over_axes(np.max, t, (0, -1)) ; np.diff(v, 10**3)
""")
SELECTING = lines("""
    np.take(v, [9, -7], mode="wrap") ; np.take(m, i * 3, 1, mode="clip") ; np.take(s, [0]) ; m.take(13, mode="wrap")
    np.compress(mask, m, 1) ; np.compress([0, 1], m) ; np.compress(mask, h) ; np.extract(m, m) ; m.compress([1], 0)
    np.choose(mask, [w, h]) ; np.choose(abs(i), [m, 1, v]) ; np.choose(i, m, mode="wrap") ; np.choose(mask, [w, h], v)
    i.choose([1, 2], mode="clip") ; np.select([mask, m != 0], [v, m], True) ; np.select([mask], [1.5])
    np.piecewise(v, [mask, ~mask], [1, lambda x: x * x]) ; np.piecewise(f, f > 0, [np.sqrt, np.negative])
    np.piecewise(f, [f > 9, f < 0], [np.max, -1]) ; np.piecewise(s, True, [1]) ; np.put(m, [0, 5, -1], h[:2])
    np.put(m.T, i, v) ; np.put(m, 99, 1, "clip") ; m.put(i * 9, [1], "wrap") ; np.putmask(m, m != 0, h[:3])
    np.putmask(v, mask, 1) ; np.place(m.T, m != 0, v[:3]) ; np.place(v, mask, [1])
    np.put_along_axis(m, abs(i)[None], 1, 0) ; np.put_along_axis(m, i[:3], v[:3], None) ; np.copyto(m, v, where=mask)
    np.copyto(v, f, "unsafe", [1, 0, 0, 1]) ; np.fill_diagonal(n, [1, 0]) ; np.fill_diagonal(t[:, :2, :2], v)
    np.fill_diagonal(t.reshape(8, 3), v, True) ; np.fill_diagonal(m.T[:, :2], 1, True) ; np.fill_diagonal(e, 1)
    np.partition(m, 2)[:, 2] ; np.partition(t, [0, -1], None)[[0, -1]] ; np.partition(m, abs(i), 0)
    m.partition(range(4)) ; np.take_along_axis(m, m.argpartition(1, 0), 0)[1] ; np.lexsort((v, w, h)) ; np.lexsort(t, 0)
    np.sort_complex(m) ; np.searchsorted(h, v, "right", np.argsort(h)) ; np.unique(m, True, True, True, 1)
    np.unique(t != 0, axis=-1) ; np.unique(np.vstack([f / f, f, f / f, f]), True, True, True, 0) ; np.unique(e, axis=1)
    np.unique(v, axis=0) ; np.isin(v, w, True, True) ; np.union1d(m, h) ; np.intersect1d(m, f)
    np.intersect1d(m, v, False, True) ; np.setdiff1d(m, h) ; np.setdiff1d(f[::-1], v, True) ; np.setxor1d(v, m)
    np.setxor1d(f / f, f / f) ; np.ravel_multi_index((abs(i), [[0], [1]]), (3, 2))
    np.ravel_multi_index((i, i), (2, 2), ("wrap", "clip"), "F") ; np.unravel_index(abs(i) * 5, (2, 3, 2))
    np.unravel_index(m.argmax(), m.shape, "F") ; np.flatnonzero(s) ; np.packbits(t != 0)
    np.packbits(i[None], 0, "little") ; np.unpackbits(i.astype("uint8")[None], 1, -3)
    np.unpackbits(i.astype("uint8"), count=40, bitorder="little")
""")
MEMBERS = lines("""
    t.T.flat[5] ; t.T.flat[-1] ; m.flat[::5] ; m.T.flat[i] ; m.flat[[[0], [3]]] ; list(m.T.flat) ; m.flat == 0
    np.sum(m.flat) ; np.add(v.flat, w) ; len(t.flat) ; m.flat.__setitem__(slice(None, None, 5), h[:2])
    m.T.flat.__setitem__(slice(1, 9), v) ; m.T.flat.__setitem__(-2, 1) ; m.flat.__setitem__(m.ravel() != 0, 1)
    setattr(m.T, "flat", v) ; setattr(m, "real", w.real) ; t.T[::-1].strides ; t.item(5) ; t.T.item(1, 2, 0)
    t.item((0, 0, 1)) ; m.tobytes() ; m.T.tobytes("A") ; m.view() ; m.view("uint8") ; m.view("uint8").view(dtype)
    m[::2].view("uint16") ; m.byteswap().view("uint8") ; m.byteswap(True).byteswap(True)
    m.astype(complex, "F", "safe").strides ; t.mT.astype(bool).strides ; m.T.astype(dtype, "C", copy=False).strides
    t.copy("F").strides ; repr(m.flags) ; repr(m.T.flags) ; repr(t[:, 1].flags) ; m.T[1:].base is m ; m.base
    setattr(m, "shape", (2, -1)) ; m.resize(2, 6) ; m.resize((5, 3), refcheck=False)
""")
REFUSED = lines("""
    np.block([[m], m]) ; np.block([(m, m)]) ; np.block([m, []]) ; np.split(v, 10**9) ; np.vsplit(v, 2)
    np.rot90(m, 1, (0, 0)) ; np.rollaxis(m, 0, 3) ; np.insert(v, 5, 1) ; np.insert(v, i * 3, 1) ; np.delete(v, i * 2)
    np.delete(v, [1.0]) ; np.delete(m, mask, 0) ; np.choose(i, m) ; np.choose(i[:3] * 0, m) ; np.select([i], [v])
    np.compress(mask, m, 0) ; np.put(v, 4, 1) ; np.put(m.T, i * 6, 1) ; np.putmask(i, mask, f) ; np.place(v, mask, [])
    np.copyto(v, m, where=mask) ; np.partition(v, 4) ; np.partition(v, i * 2) ; np.partition(v, 1.0)
    np.lexsort((v, m)) ; np.packbits(f) ; np.ravel_multi_index((i, i), (3, 3)) ; np.unravel_index(i, (2, 2))[0]
    np.geomspace(f, 1) ; np.fill_diagonal(t, 1) ; np.pad(v, -1) ; np.pad(v, 1.0) ; np.pad(e, 1, "edge")
    np.pad(v, 1, "edge", end_values=1) ; np.pad(v, 1, "mirror") ; np.pad(i, 1, constant_values=np.nan)
    np.pad(v, 1, "maximum", stat_length=0) ; np.pad(m, [1, 2, 3]) ; np.lib.stride_tricks.sliding_window_view(v, 5)
    np.lib.stride_tricks.sliding_window_view(v, 2).fill(0) ; np.concatenate([f, f], dtype=int)
    m.astype(int, casting="safe") ; m.reshape(-1, order="K") ; m.ravel("X") ; m.flat[12] ; m.item(1, 2, 3)
    m.T.view("uint8") ; setattr(m, "imag", 1) ; np.take(v, i, mode="reflect") ; np.zeros(3, order="K", like=m)
    np.asarray(m.T, order="C", copy=False, like=m) ; np.resize(v, -1)
""")
DIFFERENTIABLE = lines("""
    np.pad(x, 5, "reflect", reflect_type="odd") ; np.pad(x, (1, 2), "linear_ramp", end_values=x[0, 0])
    np.pad(x, 4, "wrap") ; np.pad(x, 1, "mean", stat_length=2) ; np.pad(x, 1, constant_values=x[0, :2])
    np.block([[x, x], [x[0], x[1]]]) ; windows(x, (2, 2)) ; windows(x.T[::-1], 2, 0)[1:] ; np.partition(x, 1)
    np.unique(x, axis=0) ; np.resize(x, 20) ; np.insert(x, [0, 2], x[:, :2], 1) ; np.delete(x, [0, 2], 1)
    np.choose([0, 2, 1, 0], x) ; np.ravel(x.T, "F") ; np.piecewise(x, [x > 0.5], [np.log, np.sin])
    np.geomspace(x[0], x[1], 3) ; np.apply_along_axis(np.cumsum, 0, x) ; written(x, np.fill_diagonal, x[0])
    written(x * 1j, lambda z: setattr(z, "real", z.imag**2)).real ; written(x, np.place, x > 0.5, x[0])
    written(x, np.put, [1, 1, 5], x[0])
""")
PAD_MODES = [
    *((mode, {}) for mode in ("edge", "wrap", "reflect", "symmetric", "maximum", "median", "linear_ramp")),
    *((mode, {"reflect_type": "odd"}) for mode in ("reflect", "symmetric")),
    *((mode, {"stat_length": ((1, 2), (9, 3))}) for mode in ("minimum", "mean")),
    ("constant", {"constant_values": ((1, 2), (3.5, 4))}),
    ("linear_ramp", {"end_values": (7, -2)}),
    (lambda line, widths, axis, options: line[: widths[0]].fill(axis + options["by"]), {"by": 3}),
]


@pytest.fixture
def session(connect):
    """A function that only writes has no result that would show where it ran."""
    return connect(implicit_downloads="error")


@pytest.mark.parametrize(
    "dtype",
    ["float64", *(pytest.param(it, marks=pytest.mark.slow) for it in ("bool", "uint8", "float16", "complex64"))],
)
def test_functions_and_members_give_numpys_results_on_the_worker(session, dtype):
    refused = compare_all(session, CREATING + REARRANGING + SELECTING + MEMBERS, dtype)
    assert dtype != "float64" or not refused


def test_what_numpy_refuses_is_refused_with_the_same_error(connect):
    session, arrays = connect(), samples("float64")
    tensors = {name: session.put(array) for name, array in arrays.items()}
    for expression in REFUSED:
        with pytest.raises((TypeError, ValueError, IndexError)) as refusal:
            eval(expression, {"np": np, **arrays})
        with pytest.raises(next(kind for kind in (TypeError, ValueError, IndexError) if refusal.errisinstance(kind))):
            eval(expression, {"np": np, **tensors}).numpy()
    assert_alike(list(tensors.values()), list(arrays.values()), True, 0)


@pytest.mark.parametrize("dtype", ["float32", "int16"])
def test_every_mode_of_pad(session, dtype):
    for array in np.random.default_rng(0).uniform(-50, 50, (3, 4)).astype(dtype), np.array([[5, 8]], dtype):
        x = session.put(array)
        for (mode, options), widths in itertools.product(PAD_MODES, (((1, 0), (2, 1)), ((7, 12), (0, 9)))):
            assert_alike(np.pad(x, widths, mode, **options), np.pad(array, widths, mode, **options), True, 1e-5)


def test_creators_upload_nothing_of_their_size(session):
    calls = [(np.indices, (90, 80)), (np.tril_indices, 120), (np.triu_indices, 100, 3, 140), (np.tri, 300)]
    calls += [(np.geomspace, 1, 9, 9000), (np.resize, [1, 2], 9000), (np.diag_indices, 9000), (np.tile, [1], 9000)]
    calls += [(np.mask_indices, 200, np.triu), (np.tril_indices, 3, 9, 0), (np.triu_indices, 5, -9), (np.indices, ())]
    for function, *arguments in calls:
        assert_alike(FUNCTIONS[function](*arguments), function(*arguments), True, 1e-12)
    x = FUNCTIONS[np.ones]((2, 50_000))
    np.insert(x, [5, 9], 0, 1), np.delete(x, [5, 9], 1), np.pad(x, 9, constant_values=(1, 2)), np.put(x.T, 7, 0)
    np.putmask(x, x > 0, [1, 2]), np.fill_diagonal(x.T, [1, 2, 3], wrap=True), np.delete(x, np.s_[::2])
    session.sync()
    assert session.stats().bytes_sent < 40_000


def test_grids_and_concatenators(session):
    for expression in lines("""
        mgrid[:3] ; mgrid[0:1:5j] ; mgrid[1:4, -1:1:3j] ; mgrid[:2, 5:0:-2] ; ogrid[0:1:0.3, :2, 4:5:1j] ; ogrid[2:9:3,]
        r_[v, 0, 1.5, 1:4] ; r_[0:1:3j, [s, s]] ; r_["1", m, m] ; r_["0,2", v, m] ; r_["1,2,0", v, v]
        r_["0,3,-2", v, v] ; c_[v, v] ; c_[m, 0:3] ; c_[1, s] ; c_["0", v, v]
    """):
        arrays = {name: samples("float32")[name] for name in "svm"}
        tensors = {name: session.put(array) for name, array in arrays.items()}
        assert_alike(eval(expression, vars(grids) | tensors), eval(expression, vars(np) | arrays), True, 1e-12)


def test_like_gives_a_tensor_on_that_device(connect, cluster):
    session = connect(cluster, implicit_downloads="error")
    here, there = (session.put([1.0], device) for device in session.devices[:2])
    for made in np.zeros(3, like=there), np.array([1], like=there), np.asarray(here, like=there), np.eye(2, like=there):
        assert made.device is there.device


def test_orders_follow_memory_as_in_numpy(session):
    array = np.arange(24.0).reshape(2, 3, 4)
    views = lines("""
        x ; x.T ; x.transpose(1, 0, 2)[::-1] ; x.T[::2] ; x[0, 0, ::2] ; np.broadcast_to(x[0].T[:, None], (4, 2, 3))
    """)
    uses = lines("""
        y.ravel(order) ; y.flatten(order) ; np.copy(y, order).ravel("K") ; y.astype(int, order).strides
        np.ones_like(y, order=order).strides ; copy.copy(y).strides ; y.reshape(2, -1, order=order.replace("K", "A"))
        np.shares_memory(np.ravel(y, order), y) ; y.astype(float, order, copy=False) is y
    """)
    for view, order, use in itertools.product(views, "CFAK", uses):
        names = {"np": np, "copy": copy, "order": order}
        actual, expected = (
            eval(use, {**names, "y": eval(view, {**names, "x": x})}) for x in (session.put(array), array)
        )
        assert np.array_equal(actual.numpy() if isinstance(actual, tt.Tensor) else actual, expected), (view, order, use)


def test_an_order_that_numpy_would_take_from_the_inputs_is_not_silent(session):
    array = np.arange(6).reshape(2, 3)
    x = session.put(array)
    for result in x.T + 1, np.copy(x.T + 1), x[:, [0, 1]], session.put(array.T), (x.T * 2).astype(float).T:
        for use in lambda y: y.ravel("K"), lambda y: y.reshape(-1, order="A"):
            with pytest.warns(RuntimeWarning, match="row-major"):
                use(result)
    with warnings.catch_warnings(action="error"):
        assert_same((x.T + 1).copy().ravel("K"), (array.T + 1).ravel())
        assert_same((x[0] + 1).ravel("K"), array[0] + 1)


def test_windows_are_views_within_their_base(session):
    x = session.put(np.arange(6.0))
    windows, pairs = sliding_window_view(x, 3), FUNCTIONS[as_strided](x[1:], (2, 2), (24, 8))
    pairs += 10
    assert_same(windows, sliding_window_view(np.array([0.0, 11, 12, 3, 14, 15]), 3))
    assert not FUNCTIONS[as_strided](x, (2, 2), (8, 8)).flags.writeable
    for shape, strides in ((7,), (8,)), ((2,), (-8,)), ((2,), (4,)), ((2, 2), (8,)):
        with pytest.raises(tt.errors.InvalidArgumentError):
            FUNCTIONS[as_strided](x, shape, strides)


def through_other_dtypes(z):
    part, row, bits, octets = z.real, z.imag[1], z.real.view("int64"), z.view("uint8")[:, 8:]
    first, raveled, windows = part[0, 0], part.ravel(), sliding_window_view(part, 2, 1)
    z *= 2
    row += 1
    z.imag[z.real > 4] = -1
    z.real[0, ::2] = z.imag[0, :2]
    z.T.imag *= [1, 3]
    bits[1, 1] ^= 1 << 52
    np.fill_diagonal(z.imag, 7)
    return z, part, row, bits, octets, first, raveled, windows


@pytest.mark.parametrize("f", [through_other_dtypes, tt.function(through_other_dtypes)], ids=["eager", "traced"])
def test_views_in_another_dtype_follow_their_base_both_ways(session, f):
    array = np.arange(6).reshape(2, 3) * (1 + 2j)
    assert_alike(f(session.put(array)), through_other_dtypes(array), True, 0)


def test_a_traced_function_follows_a_part_that_it_captured(session):
    z = session.put([1 + 2j])
    part = z.imag
    doubled = tt.function(lambda: part * 2)
    for expected in 4.0, 12.0:
        assert_same(doubled(), [expected])
        z *= 3


def test_setflags_locks_a_tensor_but_unlocks_no_broadcast(session):
    x = session.put(np.zeros(3))
    x.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        x[1:] += 1
    x.setflags(write=True)
    x += 1
    assert x.base is None
    assert_same(x, np.ones(3))
    with pytest.raises(ValueError, match="writable"):
        np.broadcast_to(x, (2, 3)).setflags(write=True)


def test_a_dtype_that_tensors_lack_gives_numpys_array(connect):
    array = np.arange(3)
    x = connect().put(array)
    for dtype in str, ">f4", "datetime64[D]":
        np.testing.assert_array_equal(x.astype(dtype), array.astype(dtype), strict=True)


def test_vast_counts_get_a_quick_answer(session):
    x = session.put(np.ones(10))
    assert np.diff(x, n=10**12).shape == (0,)
    with pytest.raises(tt.errors.ResourceExhaustedError):
        np.array_split(x, 10**12)


def written(x, write, *arguments):
    write(y := x.copy(), *arguments)
    return y


def function_of(expression):
    return eval(f"lambda x: {expression}", {"np": np, "windows": sliding_window_view, "written": written})


def test_gradients_agree_with_finite_differences(session):
    random = np.random.default_rng(0)
    point = random.uniform(0.1, 1, (3, 4))
    for expression in DIFFERENTIABLE:
        f = function_of(expression)
        weights = random.normal(size=f(point).shape)
        assert finite_differences.check(session, lambda xs, f=f, w=weights: (f(xs[0]) ** 2 * w).sum(), [point], random)


def test_they_can_be_traced(session):
    arrays = np.random.default_rng(0).uniform(0.1, 1, (2, 3, 4))
    functions = list(map(function_of, DIFFERENTIABLE))
    traced = tt.function(lambda x: [f(x) for f in functions])
    for array in arrays:
        assert_alike(traced(session.put(array)), [f(array) for f in functions], True, 1e-12)
