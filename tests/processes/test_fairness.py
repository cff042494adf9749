"""Whatever one session does, the worker goes on serving the others."""

import contextlib
import threading

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import teletensor as tt
from teletensor.common.packed import key_of
from teletensor.errors import ResourceExhaustedError, UnavailableError
from teletensor.protos.operation_pb2 import Graph
from teletensor.protos.worker_pb2 import Item
from tests.support.wire import operation, plain_channel, put, raw_sessions

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def lone_cluster():
    """Of its own, because a kernel cannot be stopped."""
    with tt.LocalCluster(workers=1) as cluster:
        yield cluster


def assert_served(cluster):
    with tt.EagerSession(cluster) as session, plain_channel(cluster) as channel:
        for number in range(5):
            assert (session.put(np.full(2, number)) + 1).numpy(timeout=20)[0] == number + 1
            reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=20)
            assert reply.status == reply.SERVING


def assert_served_during(cluster, items):
    """A staged element tells that the work has begun, and a second one would tell that it has ended."""
    first, last = (Item(operation=operation(it, "Stage", np.int32(0), shared_name="marks")) for it in (2, 1 << 40))
    with raw_sessions(cluster) as stream, tt.EagerSession(cluster):
        marks = tt.StagingArea(["int32"], shared_name="marks")
        hog = stream({"items": [put(1, np.ones(2)), first, *items, last]})
        marks.get(timeout=60)
        assert_served(cluster)
        assert marks.size() == 0
        hog.cancel()


def test_a_flood_of_small_ops(lone_cluster):
    graph = Graph(operations=[operation(op_id, "Neg", {"output_num": 0}) for op_id in range(1, 2001)], feed_count=1)
    runs = (Item(run_graph={"base_op_id": run * 2001, "feeds": [key_of(1)]}) for run in range(1, 5000))
    assert_served_during(lone_cluster, [Item(register_graph=graph), *runs])


def test_a_flood_of_reads(lone_cluster):
    answered = threading.Event()

    def drain():
        with contextlib.suppress(grpc.RpcError):
            for _ in (reply for reply in hog if reply.answers):
                answered.set()

    with raw_sessions(lone_cluster) as stream:
        # Up to 64 GiB of answers.
        hog = stream({"items": [put(1, np.ones(1 << 17))]}, *[{"reads": [key_of(1)] * 1024}] * 64)
        reader = threading.Thread(target=drain)
        reader.start()
        assert answered.wait(60)
        assert_served(lone_cluster)
        hog.cancel()
        reader.join()


@pytest.mark.unsampled
def test_as_many_parked_ops_as_may_be(lone_cluster):
    with tt.EagerSession(lone_cluster) as session:
        (element,) = session.execute("Unstage", dtypes=["int32"], shared_name="late")
        parked = [-element for _ in range(99_999)]
        with pytest.raises(ResourceExhaustedError, match="100,000 on staging areas"):
            (-element).numpy()
        assert_served(lone_cluster)
        session.execute("Stage", [np.int32(1)], shared_name="late")
        assert parked[-1].item() == -1


def test_a_long_kernel(lone_cluster):
    view = operation(3, "BroadcastTo", np.int8(1), np.int32([1 << 15] * 2))
    maxima = (operation(op_id, "Max", 3, np.int32([0, 1])) for op_id in range(4, 100))
    assert_served_during(lone_cluster, [Item(operation=it) for it in (view, *maxima)])


def test_a_sessions_transfers_go_on_beside_its_own_kernels(no_direct):
    value = np.arange(1 << 20)
    with tt.LocalCluster(workers=1, no_direct=no_direct) as cluster:
        session = tt.EagerSession(cluster)
        ready = session.put(value)
        session.sync()
        (view,) = session.execute("BroadcastTo", np.int8(1), np.int32([1 << 15] * 2))
        maxima = [view.max() for _ in range(5000)]
        session.put(value)  # Returns once the worker has it all.
        np.testing.assert_array_equal(ready.numpy(timeout=20), value)
        with pytest.raises(TimeoutError):
            maxima[-1].numpy(timeout=0.1)
    with pytest.raises(UnavailableError):
        session.close()
