"""What a client leaves behind when it dies, and what it keeps when it is merely slow."""

import time
from functools import partial

import numpy as np
import psutil
import pytest

import teletensor as tt
from teletensor.common.addresses import parse_address
from teletensor.common.transport import credentials, open_channel
from teletensor.protos.inspection_pb2 import StatusRequest
from teletensor.protos.inspection_pb2_grpc import InspectorStub
from tests.support.helpers import assert_same, describe, eventually, frozen, script
from tests.support.relay import RelayedCluster


def test_a_killed_clients_memory_and_threads_go_and_its_named_resources_stay():
    code = """
        session = tt.EagerSession()
        x, named = tt.array_api.ones(1 << 25), tt.Variable(7, shared_name="named")
        session.sync(), print(), input()
    """
    with tt.LocalCluster(workers=1, lease=0.2) as cluster:
        worker = psutil.Process(cluster.pids[0])
        with script(code, cluster) as client:
            client.stdout.readline()
            assert describe(cluster, 0).total.bytes >= 256 << 20
            memory, threads = worker.memory_info().rss, worker.num_threads()
        eventually(lambda: worker.memory_info().rss < memory - (200 << 20), "the memory went")
        eventually(lambda: worker.num_threads() < threads, "the session's threads ended")
        with tt.EagerSession(cluster):
            assert tt.Variable(0, shared_name="named").item() == 7


def test_the_gets_of_a_client_that_is_away_stand_aside():
    attrs = {"dtypes": ["int64"], "shared_name": "area"}
    with RelayedCluster(1) as cluster, tt.EagerSession(cluster) as away, tt.EagerSession(cluster.unrelayed) as present:
        area, relay = tt.StagingArea(["int64"], shared_name="area"), cluster.relays[0]
        (waiting,) = away.execute("Unstage", **attrs)
        away.stats()
        relay.is_down = True
        relay.cut()
        eventually(lambda: describe(cluster.unrelayed, 0).sessions_away == 1, "the worker noticed")
        for number in range(3):
            area.put([number])
        assert area.get()[0].item() == 0
        relay.is_down = False
        assert (waiting.item(), present.execute("Unstage", **attrs)[0].item()) == (1, 2)


@pytest.mark.slow
def test_a_client_that_stops_answering_loses_its_session():
    code = """
        session = tt.EagerSession()
        x = session.put(1)
        session.sync(), print(), input()
        try:
            x.numpy()
        except tt.errors.UnavailableError as error:
            print("lease" in str(error), session.put(2).item())
    """
    with tt.LocalCluster(workers=1, lease=0.2, client_timeout=5) as cluster, script(code, cluster) as client:
        client.stdout.readline()
        with frozen(client.pid):
            eventually(lambda: not describe(cluster, 0).sessions, "the lease ran out")
        assert client.communicate("\n")[0] == "True 2\n"


@pytest.mark.slow
def test_a_worker_that_was_stalled_expires_nobody_on_waking():
    with RelayedCluster(1, "--lease=4") as cluster, tt.EagerSession(cluster) as session:
        x, relay = session.put(np.ones(3)), cluster.relays[0]
        session.sync()
        relay.is_down = True
        relay.cut()
        eventually(lambda: describe(cluster.unrelayed, 0).sessions_away, "the lease began to run")
        with frozen(cluster.workers[0].pid):
            time.sleep(4.5)  # The stall itself: longer than the lease, and about half of the grace period.
        assert describe(cluster.unrelayed, 0).sessions == 1
        relay.is_down = False
        assert_same(x, np.ones(3))


@pytest.mark.slow
def test_the_element_of_a_suspended_consumer_goes_to_another_and_to_nobody_else():
    code = """
        session = tt.EagerSession()
        print([int(value) for (value,) in tt.StagingArea(["int64"], shared_name="area")])
    """
    with tt.LocalCluster(workers=1) as cluster, tt.EagerSession(cluster) as session, script(code, cluster) as consumer:
        area = tt.StagingArea(["int64"], shared_name="area", device=session.devices[0])
        with open_channel(parse_address(cluster.addresses[0])) as channel:
            ask = partial(InspectorStub(channel).Status, StatusRequest(limit=1), metadata=credentials(cluster.token))
            eventually(lambda: ask().parked_ops, "the consumer waits", timeout=60)
            with frozen(consumer.pid):
                area.put([0])
                (listed,) = ask().staging_areas
                assert listed.reserved + listed.size == 1
                assert int(area.get()[0]) == 0
                area.put([1])
                area.close()
        assert consumer.communicate()[0] == "[1]\n"
