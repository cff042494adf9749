"""Collectives when a worker is lost."""

import os
import signal

import numpy as np
import pytest

import teletensor as tt
from tests.support.helpers import assert_same


@pytest.mark.slow
def test_a_lost_worker_fails_the_results_by_name_and_the_others_go_on():
    with tt.LocalCluster(3) as cluster, tt.EagerSession(cluster) as session:
        *kept, lost = parts = [session.put(np.arange(6), device) for device in session.devices]
        # The last part never comes, so the collectives are under way when its worker dies.
        (never,) = session.execute("Unstage", dtypes=["int64"], device=lost.device)
        parts[2] = lost + never.sum()
        results = [*tt.all_reduce(parts), *tt.all_gather(parts), *tt.reduce_scatter(parts)]
        results += tt.broadcast(parts[2], session.devices)
        session.stats()
        os.kill(cluster.pids[2], signal.SIGKILL)
        for result in results:
            with pytest.raises(tt.errors.UnavailableError, match=f"task:2 at {cluster.addresses[2]}"):
                result.numpy()
        for result in tt.all_reduce(kept):
            assert_same(result, 2 * np.arange(6))
