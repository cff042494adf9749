"""The same Dask programs on our workers and on `dask.distributed`. Their input is persisted before the clock starts."""

import contextlib
import functools
import logging
import time

import numpy as np

import teletensor as tt

MEBIBYTES, CHUNK_MEBIBYTES = 1024, 32
COLUMNS, TILE = 64, 2048  # A square tile of float64 is one chunk.
WAVELENGTH = 16
CHUNKS_PER_WORKER, SMALL_TILE = 32, 64  # For the rows that count the client's time and the bytes.
PERIOD = np.random.default_rng(0).random((SMALL_TILE, COLUMNS))
# The table repeats `PERIOD`, and the grid is a wave that the stencil only scales. So the right results take no time.
GRAM_CORNER = np.corrcoef(PERIOD.T)[0, :4]
STENCIL_FACTOR = np.cos(2 * np.pi / WAVELENGTH)


def table(da, chunks, rows):
    periods = da.zeros((chunks * rows // len(PERIOD), 1, 1), chunks=(rows // len(PERIOD), 1, 1)) + PERIOD
    return periods.reshape(chunks * rows, COLUMNS)


def grid(da, tiles, side):
    down, across = (da.cos(da.arange(count * side, chunks=side) * (2 * np.pi / WAVELENGTH)) for count in tiles)
    return down[:, None] * across


def gram(x):
    z = (x - x.mean(0)) / x.std(0)
    return z.T @ z / len(z)


def stencil(x):
    def neighbours(u):
        return 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])

    return x.map_overlap(neighbours, depth=1, boundary="periodic", trim=False, chunks=x.chunks, dtype=x.dtype)


class _Programs:
    """A subclass supplies `_using`, a block in which Dask makes and computes arrays on so many workers."""

    def dask_gram(self, clock, _, workers, mebibytes=MEBIBYTES):
        with self._using(workers) as da:
            x = self._persist(table(da, mebibytes // CHUNK_MEBIBYTES, (CHUNK_MEBIBYTES << 17) // COLUMNS))
            with clock:
                return np.asarray(gram(x).compute())[0, :4]

    def dask_stencil(self, clock, _, workers, mebibytes=MEBIBYTES):
        with self._using(workers) as da:
            x = self._persist(grid(da, (mebibytes // CHUNK_MEBIBYTES // 4, 4), TILE))
            with clock:
                y = self._persist(stencil(x))
            return float(((x * y).sum() / (x * x).sum()).compute())


class OnWorkers(_Programs):
    def __init__(self, cleanup):
        import teletensor.dask  # noqa: F401

        start = functools.partial(tt.LocalCluster, threads=1)
        self._session = functools.cache(
            lambda workers: cleanup.enter_context(tt.EagerSession(cleanup.enter_context(start(workers))))
        )

    def dask_client(self, clock, _, workers):
        """The clock gets the client's processor time for each chunk, from building the graph to the result."""
        with self._using(workers) as da:
            x = table(da, workers * CHUNKS_PER_WORKER, SMALL_TILE).persist()
            start = time.process_time()
            result = gram(x).compute()
            clock.seconds = (time.process_time() - start) / x.npartitions
            return result.numpy()[0, :4]

    def dask_bytes(self, clock, _, workers, program):
        """The clock gets the most that a worker sends, as a share of the data that it holds."""
        session = self._session(workers)
        with self._using(workers) as da:
            if program == "gram":
                x = table(da, workers * CHUNKS_PER_WORKER, SMALL_TILE).persist()
            else:
                x = grid(da, (workers * CHUNKS_PER_WORKER // 4, 4), SMALL_TILE).persist()
            before = [worker.peer_bytes_sent for worker in session.stats().workers]
            y = (gram if program == "gram" else stencil)(x).persist()
            sent = np.subtract([worker.peer_bytes_sent for worker in session.stats().workers], before)
            clock.seconds = float(sent.max()) / (x.nbytes / workers)
            return np.asarray((y[0, :4] if program == "gram" else (x * y).sum() / (x * x).sum()).compute())

    @contextlib.contextmanager
    def _using(self, workers):
        import dask.array

        session = self._session(workers)
        with session.device(None), dask.config.set({"array.backend": "teletensor"}):
            yield dask.array

    def _persist(self, x):
        return x.persist()


class Distributed(_Programs):
    def __init__(self, cleanup):
        from distributed import Client, LocalCluster

        options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": logging.ERROR}
        cluster = cleanup.enter_context(LocalCluster(n_workers=2, threads_per_worker=1, **options))
        cleanup.enter_context(Client(cluster))

    @contextlib.contextmanager
    def _using(self, workers):
        import dask.array

        yield dask.array

    def _persist(self, x):
        from distributed import wait

        wait(x := x.persist())
        return x
