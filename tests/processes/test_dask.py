"""Dask arrays on workers that have files, little memory, or an early death."""

import os
import signal

import numpy as np
import pytest

import teletensor as tt
from tests.support.helpers import assert_same

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")
ttd = pytest.importorskip("teletensor.dask")

pytestmark = pytest.mark.slow

VALUES = np.random.default_rng(0).normal(size=(40, 6))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("data")


@pytest.fixture(scope="module")
def workers(folder):
    with tt.LocalCluster(2, data_dir=folder, memory_limit="32M") as cluster:
        yield cluster


@pytest.fixture
def session(workers):
    with tt.EagerSession(workers, implicit_downloads="error") as session:
        yield session


def test_each_worker_reads_only_its_own_chunks(session, folder):
    np.save(folder / "one.npy", np.asfortranarray(VALUES))
    np.savez(folder / "two.npz", first=VALUES[0], second=VALUES)
    for x in ttd.load("one.npy", (10, 4)), ttd.load("two.npz", name="second"):
        kept = x.persist()
        stats = session.stats()
        assert [worker.bytes for worker in stats.workers] == [VALUES.nbytes // 2] * 2
        assert stats.bytes_sent == 0
        assert_same(kept.compute(), VALUES)
        del kept
    with pytest.raises(tt.errors.InvalidArgumentError, match="`name` must be one of the 2 tensors"):
        ttd.load("two.npz")
    with pytest.raises(tt.errors.FileMissingError):
        ttd.load("none.npy")


def test_saved_parts_load_again_and_outlast_a_save_that_fails(session):
    x = ttd.from_array(VALUES, (10, 4))
    ttd.save(x[x[:, 0] > 0], "saved")
    expected = VALUES[VALUES[:, 0] > 0]
    first = ttd.load("saved")
    ttd.save(first * 1j, "saved")
    assert sum(worker.peer_bytes_sent for worker in session.stats().workers) == 0

    def fail_at_the_end(block, block_id):
        return block if block_id < (3, 1) else 1 / 0

    with pytest.raises(ZeroDivisionError):
        ttd.save(x.map_blocks(fail_at_the_end, dtype=float), "saved")
    assert_same(ttd.load("saved", 7, session.devices[1]).compute(), expected * 1j)
    ttd.save(x[x[:, 0] > 0] + 1, "saved")
    with pytest.raises(tt.errors.InvalidArgumentError, match="it has no tensor"):
        first.compute()  # Its files have been used again.


def test_data_larger_than_all_workers_streams_through_two_passes(session, folder):
    period = np.random.default_rng(0).random((1024, 16), "float32")
    np.save(folder / "large.npy", np.tile(period, (1600, 1)))  # 100 MiB
    x = 2 * ttd.load("large.npy")
    z = (x - x.mean(0)) / x.std(0)
    assert_same((z.T @ z / len(z)).compute(), np.corrcoef(period.T).astype("float32"), atol=1e-3)
    assert_same(x.cumsum(0).max(0).compute(), 3200 * period.sum(0), rtol=1e-3)


def test_a_function_of_the_user_runs_once_however_short_memory_is(session):
    calls = []

    def counted(block):
        calls.append(block.shape)
        return block + len(calls)

    with dask.config.set({"array.backend": "teletensor"}):
        x = da.zeros(32 << 17, chunks=1 << 17).map_blocks(counted, meta=np.zeros(0))
    assert (x - x.mean()).sum().compute().item() == 0
    assert len(calls) == 32


def test_after_a_death_sources_are_computed_on_the_rest_and_persisted_chunks_say_so(tmp_path):
    def kill(block):
        while victims:
            os.kill(victims.pop(), signal.SIGKILL)
        return block

    np.save(tmp_path / "values.npy", VALUES)
    with tt.LocalCluster(2, data_dir=tmp_path) as cluster, tt.EagerSession(cluster):
        with dask.config.set({"array.backend": "teletensor"}):
            noise = da.random.default_rng(0).random(VALUES.shape, chunks=(10, 6))
        x = ttd.load("values.npy", (10, 6)) + noise
        kept, victims = x.persist(), cluster.pids[:1]
        expected = kept.compute().numpy()
        assert_same(x.map_blocks(kill, meta=np.zeros((0, 0))).compute(), expected)
        assert_same(x.cumsum(0).compute(), expected.cumsum(0), rtol=1e-9)
        with pytest.raises(tt.errors.UnavailableError, match=r"persisted on \S*task:0.*lost with its worker"):
            kept.sum().compute()
