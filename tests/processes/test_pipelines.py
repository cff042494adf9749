"""Work across workers within a tight memory limit, with no `sync()`."""

import contextlib
import sys

import psutil
import pytest

import teletensor as tt
from teletensor.errors import UnavailableError
from tests.support import memory_shapes
from tests.support.helpers import eventually, freeze, frozen, script
from tests.support.memory_shapes import ones

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=[False, True], ids=["direct", "grpc"])
def cramped(request):
    with tt.LocalCluster(2, memory_limit="12M", threads=1, no_direct=request.param) as cluster:
        yield cluster


@pytest.fixture
def session(cramped):
    with tt.EagerSession(cramped) as session:
        yield session


@pytest.mark.parametrize(("shape", "mib"), [*((it, 2) for it in memory_shapes.PIPELINES), (memory_shapes.traced, 0.25)])
def test_a_pipeline_keeps_to_a_limit_that_its_steps_keep_to(session, shape, mib):
    shape(session, *session.devices, mib, int(16 / mib))


def test_uploads_leave_room_for_the_ops_before_them(session):
    memory_shapes.uploads(session, *session.devices, 2.5, 8)


def test_a_write_near_the_limit_waits_for_the_copy_that_shares_its_tensor(session):
    first, second = session.devices
    weights, total = ones(8, first), session.put(0.0, second)
    for _ in range(3):
        total = total + weights.to_device(second).max()
        weights *= 2
    assert (float(total), float(weights[0])) == (7, 8)


def test_a_copy_gives_up_its_room_although_the_thread_that_fetched_it_has_not_run_since(cluster):
    code = """
        import threading
        from teletensor.__main__ import main
        from teletensor.server.execution.executor import Executor

        def post_and_stall(*arguments, post=Executor.post):
            post(*arguments)
            if threading.current_thread().name.startswith("teletensor-pull"):
                print("stalled"), threading.Event().wait()

        Executor.post = post_and_stall
        main(["worker", "--supervised", "--listen=127.0.0.1:0", "--memory-limit=12M"])
    """
    with script(code, cluster) as worker:
        address = worker.stdout.readline().split()[1]
        with tt.EagerSession([cluster.addresses[0], address], token=cluster.token) as session:
            first, second = session.devices
            assert float(ones(8, first).to_device(second).max()) == 1
            assert worker.stdout.readline() == "stalled\n"
            assert float(ones(8, second).max()) == 1


def wait_for_a_loan(session):
    """Returns a tensor that has no room until the second worker has taken its copy of another."""
    first, second = session.devices
    with contextlib.suppress(UnavailableError):  # On a slow machine, a frozen worker may count as lost by now.
        ones(8, first).to_device(second)
    return ones(8, first) + 1


def test_cancelling_frees_a_producer_that_waits_for_room(cramped, session):
    with frozen(cramped.pids[1]):
        wait_for_a_loan(session)
        session.cancel()
        assert float(session.put(1.0, session.devices[0]) + 1) == 2
    with contextlib.suppress(UnavailableError):
        session.sync()


def test_losing_the_consumer_frees_a_producer_that_waits_for_room():
    with tt.LocalCluster(2, memory_limit="12M", threads=1) as cluster, tt.EagerSession(cluster) as session:
        freeze(cluster.pids[1])
        later = wait_for_a_loan(session)
        psutil.Process(cluster.pids[1]).kill()
        assert float(later[0]) == 2
        with contextlib.suppress(UnavailableError):
            session.sync()


@pytest.mark.skipif(sys.platform != "linux", reason="only glibc's heap is trimmed")
def test_freed_memory_between_live_tensors_goes_back_to_the_system():
    with tt.LocalCluster(1, memory_limit="480M", threads=1) as cluster, tt.EagerSession(cluster) as session:
        worker = psutil.Process(cluster.pids[0])
        idle = worker.memory_info().rss
        _kept = memory_shapes.fragments(session, session.devices[0], 450, 1, 50)
        assert worker.memory_info().rss - idle < (480 + 300) << 20


@pytest.mark.skipif(sys.platform != "linux", reason="only glibc's heap is trimmed")
def test_a_quiet_worker_gives_back_the_memory_that_it_kept_for_reuse():
    with tt.LocalCluster(1, memory_limit="2G", threads=1) as cluster, tt.EagerSession(cluster) as session:
        worker = psutil.Process(cluster.pids[0])
        idle = worker.memory_info().rss
        tensors = [ones(40, session.devices[0]) + 1 for _ in range(6)]
        session.sync()
        assert worker.memory_info().rss - idle > 200 << 20
        del tensors[:-1]
        session.sync()
        eventually(lambda: worker.memory_info().rss - idle < (40 + 96 + 16) << 20, "the memory went back")
