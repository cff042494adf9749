"""Dask arrays of tensors, against the same programs on Dask arrays of NumPy's."""

import copy
import gc
import pickle
from concurrent.futures import ThreadPoolExecutor
from threading import current_thread

import numpy as np
import pytest

import teletensor as tt
import teletensor.numpy as tnp
from tests.support.helpers import assert_same, tensor_counts

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")
ttd = pytest.importorskip("teletensor.dask")

pytestmark = pytest.mark.current_workers

VALUES = np.random.default_rng(0).normal(size=(30, 6))
INPUTS = {
    "rows": (VALUES, (5, 6)),
    "tiles": (VALUES, (10, 3)),
    "gaps": (np.where((VALUES > 1) | (np.arange(30)[:, None] < 10), np.nan, VALUES), (10, 3)),
    "ties": (np.abs(VALUES).astype(int), (10, 3)),
}


def smooth(block):
    return block + np.roll(block, 1, 0) - np.roll(block, -1, 1)


def assigned(x):
    x = x.copy()
    x[3:20, 2] = 7
    x[x > 1] = 0
    return x


CORE = [
    "np.exp(rows) * tiles + VALUES",
    "(rows - rows.mean(0)) / tiles.std(0)",
    "tiles.var() + tiles.max() + rows.sum()",
    "tiles.argmax()",
    "ties.argmin(0)",
    "rows[3:25:2, ::-1]",
    "rows[rows[:, 0] > 0]",
    "rows.T @ rows",
    "da.tensordot(rows, tiles, (0, 0))",
    "da.einsum('ij,ik->jk', rows, tiles)",
    "rows.rechunk((30, 2))",
    "tiles.map_overlap(smooth, depth=1, boundary=0)",
    "tiles.cumsum(0)",
    "da.dot(*da.linalg.qr(rows))",
    "da.linalg.svd(rows)[1]",
]
WIDE = [
    "rows[rows > 2].max()",
    "tiles[[1, 20, 3]]",
    "rows[ties[:, 0]]",
    "assigned(tiles)",
    "da.nanstd(gaps, 0)",
    "da.nanargmax(gaps, 0)",
    "da.reduction(rows.rechunk((7, 4)), lambda block, **_: block**2, np.sum, dtype=float)",
    "da.moment(tiles, 3)",
    "tiles @ tiles.T",
    "tiles.map_overlap(smooth, depth=1, boundary='periodic')",
    "da.pad(rows, 2, 'edge')",
    "da.cov(rows.T)",
    "da.histogram(rows, bins=5, range=(-2, 2))[0]",
    "da.topk(rows, 3, 0)",
    "da.argwhere(ties > 1)",
    "da.full_like(tiles, 3)",
    "rows + da.ones((30, 6), chunks=10)",
    "da.nanvar(gaps, 0, split_every=2)",
    "da.nanstd(gaps.rechunk((5, 6)))",
    "da.nanquantile(gaps, [0.2, 0.5], 1)",
    "da.digitize(rows, np.arange(2))",
    "da.searchsorted(ties[:3, 0].cumsum(0), ties)",
    "da.unique(ties)",
    "da.concatenate(da.unique(ties[:, 0], True, True, True), allow_unknown_chunksizes=True)",
    "da.histogramdd(rows[:, :2], 3, [(-1, 1)] * 2)[0]",
    "da.diag(tiles[:, 0], -2)",
    "da.diag(tiles[:, 0])[:10, 20:]",
    "da.linalg.lstsq(rows, rows[:, 0] ** 2)[0]",
    "da.linalg.solve(tiles.T @ tiles, tiles[0], assume_a='pos')",
    "labelled(gaps).idxmax('place')",
    "labelled(gaps).polyfit('place', 2).polyfit_coefficients",
    "labelled(gaps).polyfit('place', 3, full=True).polyfit_residuals",
    "labelled(gaps).groupby('phase') - labelled(gaps).groupby('phase').mean()",
    "labelled(gaps).rolling(time=3).mean()",
    "labelled(gaps).weighted(labelled(rows) ** 2).mean('place')",
]


def labelled(x):
    coordinates = {"phase": ("time", np.arange(30) % 3), "place": np.arange(6.0)}
    return pytest.importorskip("xarray").DataArray(x, coordinates, ("time", "place"))


@pytest.fixture
def session(connect):
    return connect(implicit_downloads="error")


def homes(x):
    """The number of each chunk's device, in row-major order."""
    chunks = dask.compute(*x.to_delayed().ravel())
    return [chunk.device.session.devices.index(chunk.device) for chunk in chunks]


def sent_by(session, work):
    before = session.stats().workers
    work()
    return [new.peer_bytes_sent - old.peer_bytes_sent for old, new in zip(before, session.stats().workers, strict=True)]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Of NumPy's side, for chunks that have only NaN.
@pytest.mark.parametrize("text", [*CORE, *(pytest.param(text, marks=pytest.mark.slow) for text in WIDE)])
def test_an_expression_matches_numpy_and_downloads_nothing(session, text):
    def evaluate(module):
        result = eval(text, globals() | {name: module.from_array(*given) for name, given in INPUTS.items()}).compute()
        return result.data if hasattr(result, "dims") else result

    actual = evaluate(ttd)
    assert session.stats().bytes_received < 8  # Checks for slices of only NaN, and for NaN in weights, read flags.
    with dask.config.set(scheduler="sync"):  # Dask's threads would outlive the test.
        assert_same(actual, evaluate(da), rtol=1e-9, atol=1e-12)


def test_of_equal_extremes_the_first_wins_across_chunks(session):
    values = np.zeros((4, 4))
    values[1, 0] = values[0, 3] = 1
    assert ttd.from_array(values, 2).argmax().compute().item() == values.argmax()


@pytest.mark.parametrize("name", ["std", "max", "nanmin", "argmax"])
def test_empty_chunks_do_not_change_a_reduction(session, name):
    x = ttd.from_array(VALUES, ((0, 0, 7, 0, 23, 0), 6))
    for axis, split_every in (None, None), (0, 2), (1, None):
        actual = getattr(da, name)(x, axis, split_every=split_every).compute()
        assert_same(actual, getattr(np, name)(VALUES, axis), rtol=1e-9)


def test_percentiles_are_merged_from_a_few_numbers_of_each_chunk(session):
    expected = da.percentile(da.from_array(VALUES.ravel(), 90), [10, 50]).compute(scheduler="sync")
    np.testing.assert_allclose(da.percentile(ttd.from_array(VALUES.ravel(), 90), [10, 50]).compute(), expected)
    assert session.stats().bytes_received < VALUES.nbytes / 10


def test_a_nan_still_spoils_a_variance(session):
    assert np.isnan(ttd.from_array([np.nan, 1, 2, 3, 4, 5], 1).var().compute().item())


def test_a_workers_error_names_the_line_that_computes(session):
    factor = da.linalg.cholesky(-ttd.from_array(np.eye(2), 2))
    with pytest.raises(np.linalg.LinAlgError, match=r"issued at \S*test_dask.py:"):
        factor.compute()


def test_chunks_lie_in_runs_and_stay_spread(session):
    x = ttd.from_array(VALUES, (5, 6))
    assert homes(x) == homes(x.persist() - x.mean(0)) == homes(da.ones_like(x)) == [0, 0, 1, 1, 2, 2]
    assert homes(x.rechunk((30, 2))) == homes(ttd.from_array(VALUES)) == [0, 1, 2]
    some = ttd.from_array(session.put(VALUES), 10, ["/task:2", session.devices[1]])
    assert homes(some) == homes(some + da.zeros_like(some)) == [2, 1, 1]


def test_only_one_partial_result_of_each_worker_and_the_halos_move(session):
    x = ttd.from_array(VALUES, (2, 6)).persist()
    row = VALUES[0].nbytes
    assert sorted(sent_by(session, (x.T @ x).compute)) == [0, 6 * row, 6 * row]
    assert sorted(sent_by(session, x.mean(0).compute)) == [0, row, row]
    assert sent_by(session, x.map_overlap(smooth, depth={0: 1}, boundary="none").persist) == [row, 2 * row, row]


@pytest.mark.parametrize(
    "text",
    [
        "da.full((6, 4), 2, chunks=2) + da.zeros((6, 4), chunks=2)",
        "da.arange(3, 30, chunks=9)",
        "da.random.default_rng(1).normal(3, size=(3, 9000), chunks=(1, -1))",
        "da.random.RandomState(1).randint(9, size=(3, 9000), chunks=(1, -1))",
        "da.random.default_rng(1).choice(9, size=6, chunks=2)",
        "da.random.default_rng(1).choice(2, size=6, p=[0.3, 0.7], chunks=2)",
        "da.random.default_rng(1).normal(da.from_array(VALUES[0], 2), chunks=2)",
    ],
)
def test_dasks_own_functions_make_chunks_on_the_workers(session, text):
    with dask.config.set(scheduler="sync"):
        expected = eval(text).compute()
        with dask.config.set({"array.backend": "teletensor"}):
            ours = eval(text)
    assert set(homes(ours)) == {0, 1, 2}
    assert session.stats().bytes_received == 0
    assert session.stats().bytes_sent < 20_000
    np.testing.assert_array_equal(ours.to_backend("numpy").compute(), expected, strict=True)


def test_permutations_and_choices_from_a_list_are_those_of_numpys_chunks(session):
    def draws():
        rng = da.random.default_rng(0)
        orders = [rng.permutation(da.arange(6, chunks=3)) for _ in range(2)]
        return [it.to_backend("numpy") for it in (*orders, rng.choice([3, 5, 7], 6, chunks=3))]

    with dask.config.set({"array.backend": "teletensor"}):
        ours = draws()
    for actual, expected in zip(dask.compute(*ours), dask.compute(*draws(), scheduler="sync"), strict=True):
        assert type(actual) is np.ndarray
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_an_array_of_the_back_end_can_be_copied_but_not_sent_to_a_dask_cluster(session):
    with dask.config.set({"array.backend": "teletensor"}):
        x = da.ones(6, chunks=2)
    assert homes(copy.deepcopy(x)) == [0, 1, 2]
    with pytest.raises(TypeError, match=r"scheduler=teletensor\.dask\.get"):
        pickle.dumps(x + 1)


@pytest.mark.parametrize("shape", [(11, 12), (5, 6, 7)])
def test_large_pieces_are_assembled_in_one_copy(session, monkeypatch, shape):
    monkeypatch.setattr("teletensor.client.dask.substitutes._BYTES_PER_OP", 0)
    values, chunks = np.arange(np.prod(shape)).reshape(shape), shape[0] // 2 + 1
    x, local = ttd.from_array(values, chunks).persist(), da.from_array(values, chunks)
    for program in lambda it: da.overlap.overlap(it, 1, "periodic"), lambda it: it.rechunk(chunks + 1):
        assert_same(program(x).compute(), program(local).compute(scheduler="sync"))
    assert homes(da.overlap.overlap(x, 1, "none")) == homes(x)
    assert_same(x.compute(), values)


def test_an_array_is_taken_as_it_is_and_freed_when_it_is_dropped(session):
    values = VALUES.copy()
    x = ttd.from_array(values, 10)
    values[...] = 0
    kept = x.persist()
    assert tensor_counts(session) == [1, 1, 1]
    assert_same(kept.compute(), VALUES)
    del kept
    gc.collect()
    assert tensor_counts(session) == [0, 0, 0]


def test_other_graphs_and_schedulers_work_as_before(session):
    x, plain = ttd.from_array(VALUES, 10), da.from_array(VALUES, 10)
    with ThreadPoolExecutor() as pool:
        names = plain.map_blocks(lambda _: np.array([[current_thread().name]]), dtype=str).compute(pool=pool)
    assert current_thread().name not in names
    ours, theirs, length = dask.compute(x + 1, plain + 1, dask.delayed(len)(x))
    assert_same(ours, theirs)
    assert length == 30
    assert_same((x + da.ones_like(x)).compute(scheduler="sync"), theirs)


def test_mistakes_are_named(session):
    x = ttd.from_array(np.arange(6), 2)
    for error, cause, mistake in [
        (tt.errors.InvalidArgumentError, "empty", lambda: ttd.from_array(VALUES, devices=[])),
        (TypeError, "list of devices", lambda: ttd.from_array(VALUES, devices=2)),
        (TypeError, "no mask", lambda: ttd.from_array(np.ma.masked_less(VALUES, 0))),
        (TypeError, "a Dask array and then a path", lambda: ttd.save("folder", x)),
        (TypeError, "scheduler=teletensor.dask.get", lambda: pickle.dumps(x)),
        (tt.errors.InvalidArgumentError, "All-NaN", lambda: da.nanargmax(x * np.nan).compute()),
        (ZeroDivisionError, "division", lambda: x.map_blocks(lambda _: 1 / 0, dtype=int).compute()),
    ]:
        with pytest.raises(error, match=cause):
            mistake()


@pytest.mark.parametrize("text", ["da.full((6,), 2, 'int8', chunks=2)", "da.ones(6, 'int8', chunks=2)"])
def test_a_dtype_by_position_gives_what_it_does_with_numpys_chunks_and_a_warning(session, text):
    with dask.config.set({"array.backend": "teletensor"}), pytest.warns(RuntimeWarning, match="Pass dtype="):
        ours = eval(text)
    assert_same(ours.compute(), eval(text).compute(scheduler="sync"))


@pytest.mark.parametrize("number", ["b.max()", "float(b[0])", "round(b[0])", "1 if b[0] > 0 else 2", "b[b.argmax()]"])
def test_the_dtype_is_inferred_for_a_task_that_takes_a_number_from_its_block(session, number):
    theirs = da.from_array(VALUES[:, 0], 10).map_blocks(eval(f"lambda b: np.array([{number}])"), chunks=(1,))
    for module in np, tnp:
        task = eval(f"lambda b: np.array([{number}])", {"np": module})
        ours = ttd.from_array(VALUES[:, 0], 10).map_blocks(task, chunks=(1,))
        assert (ours.dtype, ours.compute().tolist()) == (theirs.dtype, theirs.compute(scheduler="sync").tolist())
