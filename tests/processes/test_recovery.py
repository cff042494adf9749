"""`tt.recover` after real faults, on workers with no room for a second copy of the weights."""

import os
import signal

import numpy as np
import pytest

import teletensor as tt
from teletensor import array_api as xp
from teletensor.errors import ResourceExhaustedError, UnavailableError
from tests.support.helpers import freeze


@pytest.mark.slow
def test_weights_outlive_a_full_worker_and_the_death_of_their_gradients():
    @tt.function
    def step(gradient):
        weights[0] += 1
        bias[...] -= gradient

    with tt.LocalCluster(workers=2, memory_limit="64M") as cluster, tt.EagerSession(cluster) as session:
        survivor, victim = session.devices
        weights, bias, eager = xp.ones((5000, 1000)), xp.ones(2), xp.ones(2)
        gradient = session.put(np.ones(2), victim)
        weights *= 2
        step(gradient)
        weights -= weights[::-1]  # The overlap needs a copy.
        with pytest.raises(ResourceExhaustedError, match=r"tt\.recover"):
            weights.sum().item()
        assert len(tt.recover([weights, bias])) == 1

        freeze(cluster.pids[1])
        gradient = gradient + 1
        for _ in range(3):
            step(gradient)
            eager -= gradient
        os.kill(cluster.pids[1], signal.SIGKILL)
        with pytest.raises(UnavailableError, match=r"task:1.*tt\.recover"):
            bias.numpy()
        assert [it.device for it in tt.recover([gradient, weights, bias, eager])] == [survivor] * 3
        assert (weights[:2, 0].tolist(), bias.tolist(), eager.tolist()) == ([3, 2], [0, 0], [1, 1])
        with pytest.raises(UnavailableError):
            gradient.numpy()
