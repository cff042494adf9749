"""Busy, slow, distant and idle are not dead."""

import math
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

import teletensor as tt
from teletensor.client.transport import watchdog
from teletensor.common.outages import GRACE_SECONDS
from tests.support.helpers import assert_same, eventually, script
from tests.support.relay import RelayedCluster

# Unlike CDLL, PyDLL keeps the interpreter during a call.
HOG = f"import ctypes; hog = lambda: (print('hogging'), ctypes.PyDLL(None).sleep({GRACE_SECONDS + 3}))"


@pytest.mark.slow
def test_a_worker_or_client_that_holds_the_gil_and_a_session_that_idles_are_not_given_up():
    worker_code = f"""
        {HOG}
        import signal
        from teletensor.__main__ import main
        signal.signal(signal.SIGUSR1, lambda *_: hog())
        main(["worker", "--supervised", "--listen=127.0.0.1:0", "--lease=0.2"])
    """
    client_code = f"""
        {HOG}
        x = tt.EagerSession().put(1) + 1
        x.numpy(), hog(), print((x + 1).item())
    """
    with tt.LocalCluster(workers=1, lease=0.2, client_timeout=GRACE_SECONDS) as other, tt.EagerSession(other) as idle:
        kept = idle.put(7)
        with script(worker_code, other) as worker, script(client_code, other) as client:
            address = worker.stdout.readline().split()[1]
            with tt.EagerSession([address, *other.addresses], token=other.token) as session:
                x = session.put(1)
                x.to_device(session.devices[1]).numpy()
                os.kill(worker.pid, signal.SIGUSR1)
                assert worker.stdout.readline() == "hogging\n"
                assert_same((x + 1).to_device(session.devices[1]), 2)
            assert client.communicate()[0] == "hogging\n3\n"
        assert_same(kept, 7)


@pytest.mark.slow
def test_an_upload_may_crawl_and_holds_up_no_small_op(monkeypatch):
    monkeypatch.setattr(watchdog, "QUIET_TICKS", math.inf)  # Its connection would count.
    array = np.arange((GRACE_SECONDS + 3) * 10**6 // 8)
    with RelayedCluster(1) as cluster, tt.EagerSession(cluster) as session, ThreadPoolExecutor(1) as pool:
        cluster.relays[0].rate = 1e6
        upload = pool.submit(session.put, array)
        eventually(lambda: session.stats().workers[0].bytes, "the upload began")
        assert [(session.put(number) + 1).item() for number in range(50)] == list(range(1, 51))
        assert not upload.done()
        assert upload.result().sum().item() == array.sum()
        assert cluster.relays[0].connections == 2, "neither the ops' connection nor the upload's was replaced"


def test_dependent_ops_over_a_distant_link_wait_for_nothing():
    with RelayedCluster(1) as cluster, tt.EagerSession(cluster) as session:
        cluster.relays[0].delay = 0.02  # With a round trip for each, these would take 400 s.
        x = session.put(0)
        for _ in range(10_000):
            x = x + 1
        assert (x.item(), session.stats().round_trips) == (10_000, 1)


@pytest.mark.skipif(not Path("/dev/shm").is_dir(), reason="looks for /dev/shm")
def test_a_transfer_needs_no_room_in_dev_shm(session, cluster):
    moved = session.put(np.ones(1 << 22)).to_device(session.devices[1])
    assert moved.numpy().all()
    for process in map(psutil.Process, [os.getpid(), *cluster.pids]):
        paths = [entry.path for entry in (*process.memory_maps(), *process.open_files())]
        assert not [path for path in paths if path.startswith("/dev/shm/") and "/sem." not in path]
