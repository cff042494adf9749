"""A Dask program on a table that is spread over all workers. Only the backend's name differs from one for NumPy.

It finds the principal components of noisy readings of three hidden signals. No worker ever holds the table: each makes
its own chunks, reduces them, and lets them go. So more rows, given as the argument, need more time and no more memory.
"""

import sys

import dask
import dask.array as da
import numpy as np

import teletensor as tt
import teletensor.dask  # It makes the backend known to Dask.

SENSORS, SIGNALS, CHUNK_ROWS = 32, 3, 16_384


def readings(rows):
    random, chunks = da.random.default_rng(0), (CHUNK_ROWS, -1)
    mixing = np.random.default_rng(0).normal(size=(SIGNALS, SENSORS))
    signals = random.normal(size=(rows, SIGNALS), chunks=chunks)
    return signals @ mixing + random.normal(20, 0.3, size=(rows, SENSORS), chunks=chunks)


def main(cluster=None, rows=12 * CHUNK_ROWS):
    with tt.EagerSession(cluster, implicit_downloads="error") as session:
        with dask.config.set({"array.backend": "teletensor"}):
            x = readings(rows)
        z = (x - x.mean(axis=0)) / x.std(axis=0)
        correlations = (z.T @ z / rows).compute()  # A tensor, on one of the workers.
        shares = np.linalg.eigvalsh(correlations)[::-1] / SENSORS

        print(f"The table has {x.nbytes:,} bytes, in {x.npartitions} chunks on {len(session.devices)} devices.")
        print(f"Its first {SIGNALS} components explain {shares[:SIGNALS].sum().item():.0%} of the variance.")
        stats = session.stats()
        between = sum(worker.peer_bytes_sent for worker in stats.workers)
        print(f"Bytes between workers: {between:,}. Bytes downloaded: {stats.bytes_received}.")


if __name__ == "__main__":
    main(None, *map(int, sys.argv[1:]))
