"""`RayCluster` on a real Ray, whose nodes are on this machine. Its GPUs are only numbers that Ray hands out."""

import contextlib
import logging
import os
import queue
import re
import runpy
import signal
import subprocess
import tempfile
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from logging.handlers import QueueHandler

import numpy as np
import psutil
import pytest

import teletensor as tt
from tests.support.docs import code_of
from tests.support.helpers import ROOT, assert_same, environment, eventually, is_gone, script

pytestmark = [
    pytest.mark.ray,
    # Ray leaves its log files and processes to the garbage collector.
    pytest.mark.filterwarnings("ignore::ResourceWarning"),
]

LARGE = np.arange(1 << 18)


@pytest.fixture(scope="module", autouse=True)
def private_folders():
    """Ray writes a token in the home folder. Its sockets need shorter paths than pytest's."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, pytest.MonkeyPatch.context() as patch:
        for name in ("HOME", "RAY_TMPDIR"):
            patch.setenv(name, folder)
        for name in [name for name in os.environ if name.endswith(("_THREADS", "_VISIBLE_DEVICES"))]:
            patch.delenv(name)
        yield


@pytest.fixture(scope="module")
def nodes(private_folders):
    """A Ray that this process has joined, with one node so far."""
    import ray
    from ray.cluster_utils import Cluster

    from tests.support import ray_agents

    ray_agents.never_await(first_port=20000)
    nodes = Cluster()
    spared = {"include_dashboard": False, "include_log_monitor": False, "no_monitor": True}
    nodes.add_node(num_cpus=4, num_gpus=2, node_ip_address="127.0.0.1", **spared)
    ray.init(nodes.address, log_to_driver=False)
    yield nodes
    ray.shutdown()
    nodes.shutdown()


@pytest.fixture
def ray(nodes):
    """Fails a test that does not give every resource back."""
    import ray

    yield ray
    eventually(lambda: ray.available_resources().get("CPU") == 4, "Ray has its CPUs back")


@pytest.fixture
def await_log(caplog):
    """Waits for the next message of the client's log that matches a pattern."""
    records, log = queue.SimpleQueue(), logging.getLogger("teletensor")
    caplog.set_level(logging.INFO, log.name)
    log.addHandler(handler := QueueHandler(records))

    def wait(pattern):
        while not re.search(pattern, records.get().getMessage()):
            pass

    yield wait
    log.removeHandler(handler)


def ray_script(code, **options):
    """Only what the script itself prints reaches its stdout. Ray may print a notice to `sys.stdout` at any time."""
    prologue = "import functools, sys; print = functools.partial(print, file=sys.stdout); sys.stdout = sys.stderr\n"
    return script(prologue + textwrap.dedent(code), **options)


def flag_of(pid, name):
    (value,) = [word.partition("=")[2] for word in psutil.Process(pid).cmdline() if word.startswith(f"{name}=")]
    return value


def await_loss(tensor, address):
    with pytest.raises(tt.errors.UnavailableError, match=f"Lost .* at {address}"):
        tensor.numpy()


@pytest.fixture
def late_last_answers(monkeypatch):
    """An actor's open call then ends well after the call that stops its worker."""
    from teletensor.client.clusters.ray import workers

    class LateActor(workers.WorkerActor):
        def locate(self, other_than):
            return super().locate(other_than) or time.sleep(0.5)

    monkeypatch.setattr(workers, "WorkerActor", LateActor)


def test_workers_get_what_was_asked_for_and_give_it_back(ray, capsys, late_last_answers):
    with tt.RayCluster(2, ["cpu"], cpus_per_worker=2, gpus_per_worker=1, no_direct=True) as cluster:
        eventually(lambda: not {"CPU", "GPU"} & ray.available_resources().keys(), "Ray counts them as taken")
        variables = [psutil.Process(pid).environ() for pid in cluster.pids]
        assert {(it["CUDA_VISIBLE_DEVICES"], it["OMP_NUM_THREADS"]) for it in variables} == {("0", "2"), ("1", "2")}
        assert flag_of(cluster.pids[0], "--memory-limit") == "40.000000%"
        with tt.EagerSession(cluster) as session:
            assert_same(session.put(LARGE).to_device("/task:1") + 1, LARGE + 1)
            assert session.stats().workers[1].peer_bytes_received == LARGE.nbytes
        runpy.run_path(str(ROOT / "examples/data_parallel.py"))["main"](cluster)
        assert capsys.readouterr().out.count(": True\n") == 2
        runpy.run_path(str(ROOT / "examples/larger_than_memory.py"))["main"](cluster, rows=40_000)
        assert "on 2 devices.\nIts first 3 components explain 9" in capsys.readouterr().out
        with pytest.raises(tt.errors.UnauthenticatedError):
            tt.EagerSession(cluster.addresses, token="another")
        with pytest.raises(tt.errors.DeadlineExceededError, match=r"runs 0 of 1\. .* CPU=1, and Ray has CPU=0 free"):
            tt.RayCluster(1, timeout=0.1)
        open_calls = list(cluster._workers._open_calls)
    assert all(map(is_gone, cluster.pids))
    assert [call.result() for call in open_calls] == [None, None], "an actor was killed in the middle of a call"
    assert repr(cluster) == "<RayCluster of 2 workers, closed>"
    assert ray.is_initialized()
    cluster.close()
    with pytest.raises(tt.errors.FailedPreconditionError, match="closed"):
        cluster.wait()


# Each restart starts two interpreters in turn, which can take over 30 s on a busy machine.
def test_ray_restarts_a_killed_worker_and_the_session_follows_it(ray, await_log, tmp_path):
    cluster = tt.RayCluster(2, ray_options={"max_restarts": 2}, data_dir=tmp_path)
    with cluster, tt.EagerSession(cluster) as session:
        kept = session.put(LARGE, "/task:0")
        for victim_of in (lambda pid: pid, lambda pid: psutil.Process(pid).ppid()):  # The worker, then its actor.
            pid, address, lost = cluster.pids[1], cluster.addresses[1], session.put(1, "/task:1")
            session.sync()
            os.kill(victim_of(pid), signal.SIGKILL)
            eventually(lambda: is_gone(pid), "the worker went with its actor")  # noqa: B023
            await_loss(lost, address)
            await_log("Ray has restarted worker 1")
            assert cluster.pids[1] != pid
            eventually(lambda: session.stats().workers[1].reachable, "the session has found the worker")
            assert_same((kept.to_device("/task:1") + 1).to_device("/task:0"), LARGE + 1)

        os.kill(cluster.pids[1], signal.SIGKILL)
        with pytest.raises(tt.errors.UnavailableError, match="Ray cannot run worker 1"):
            cluster.wait()
        await_log("Worker 1 will not come back")
        assert_same(kept, LARGE)

        tmp_path.rmdir()
        os.kill(cluster.pids[0], signal.SIGKILL)
        await_log("Worker 0 will not come back.*--data-dir")


def test_a_worker_waits_for_a_node_and_moves_when_that_is_lost(ray, nodes, monkeypatch):
    def add_node(host):
        return nodes.add_node(num_cpus=0, resources={"ssd": 1}, node_ip_address=host)

    options = {"cpus_per_worker": 0, "ray_options": {"resources": {"ssd": 1}, "memory": 10**9}, "wait_for_nodes": True}
    with ThreadPoolExecutor() as pool, contextlib.ExitStack() as stack:
        starting = pool.submit(tt.RayCluster, 1, **options)
        first = add_node("127.0.0.2")
        cluster = stack.enter_context(starting.result())
        session = stack.enter_context(tt.EagerSession(cluster))
        assert flag_of(cluster.pids[0], "--memory-limit") == "800000000"
        lost = session.put(LARGE)
        session.sync()

        nodes.remove_node(first)
        eventually(lambda: is_gone(cluster.pids[0]), "the worker went with its node")
        await_loss(lost, "127.0.0.2")
        second = add_node("127.0.0.3")
        cluster.wait()
        assert_same(session.put(LARGE), LARGE)
        assert session.stats().workers[0].address.startswith("127.0.0.3:")

        session.close()
        nodes.remove_node(second)
        eventually(lambda: is_gone(cluster.pids[0]), "the worker went with its node")
        waiting = pool.submit(cluster.wait)
        with pytest.raises(tt.errors.DeadlineExceededError, match="runs 0 of 1"):
            cluster.wait(0.1)
        monkeypatch.setattr("teletensor.client.clusters.ray.workers._ANSWER_SECONDS", 0)
        cluster.close()
        with pytest.raises(tt.errors.FailedPreconditionError, match="closed"):
            waiting.result()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"workers": 5}, "room for 4 of 5 workers. Each needs CPU=1 on one node, and all nodes together have CPU=4"),
        ({"workers": 41, "cpus_per_worker": 0.1}, "room for 40 of 41"),
        ({"workers": 2, "cpus_per_worker": 3}, "room for 1 of 2"),
        ({"workers": 1, "gpus_per_worker": 3}, "needs CPU=1, GPU=3 .* have CPU=4, GPU=2"),
        ({"ray_options": {"resources": {"tape": 1}}}, "tape=0"),
        ({"ray_options": {"accelerator_type": "H100"}}, "accelerator_type:H100=0"),
        ({"ray_options": {"memory": 10**15}}, "room for 0 of 2"),
    ],
)
def test_what_ray_can_never_supply_is_refused(ray, options, cause):
    with pytest.raises(tt.errors.ResourceExhaustedError, match=f"{cause}.*wait_for_nodes"):
        tt.RayCluster(timeout=None, **options)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"colour": "red"}, "A worker on 127.0.0.1 did not start: .*--colour"),
        ({"ray_options": {"colour": "red"}}, "Ray refuses .*colour"),
        ({"gpus_per_worker": 1.5}, "Ray refuses .*whole numbers"),
    ],
)
def test_what_a_worker_or_ray_refuses_is_named(ray, options, cause):
    with pytest.raises(tt.errors.InvalidArgumentError, match=cause):
        tt.RayCluster(1, **options)


def test_workers_on_a_shared_ray_die_with_their_owner(ray, nodes):
    code = "cluster = tt.RayCluster(1); print(*cluster.pids); input()"
    with ray_script(code, env=environment(RAY_ADDRESS=nodes.address)) as owner:
        pid = int(owner.stdout.readline())
        owner.kill()
    eventually(lambda: is_gone(pid), "the orphan stopped")


def test_a_cluster_ends_with_a_ray_that_the_program_shuts_down(ray, nodes):
    code = """
        import ray
        with tt.RayCluster(1) as cluster:
            ray.shutdown()
            print(*cluster.pids)
            input()
            try:
                cluster.wait()
            except tt.errors.FailedPreconditionError as error:
                print(error)
        print(ray.is_initialized())
    """
    with ray_script(code, env=environment(RAY_ADDRESS=nodes.address)) as owner:
        pid = int(owner.stdout.readline())
        eventually(lambda: is_gone(pid), "the worker stopped")
        assert owner.communicate("\n")[0] == "The cluster is closed, or Ray has been shut down.\nFalse\n"


def test_the_page_in_the_docs_runs_and_closing_disconnects_from_ray(ray, nodes):
    code = code_of("docs/clusters.md") + "import ray; print(ray.is_initialized())"
    with ray_script(code, env=environment(RAY_ADDRESS=nodes.address)) as child:
        assert child.communicate()[0] == "False\n"


def test_a_ray_that_is_not_there_is_an_error():
    code = """
        import os, socket, teletensor.client.clusters.ray.driver as driver
        driver._LOCAL_START_SECONDS = 0
        unused = socket.socket()
        unused.bind(("127.0.0.1", 0))
        for address, timeout in ("nonsense://", None), (f"127.0.0.1:{unused.getsockname()[1]}", 0.5):
            os.environ["RAY_ADDRESS"] = address
            try:
                tt.RayCluster(timeout=timeout)
            except tt.errors.Error as error:
                print(type(error).__name__, error)
    """
    with ray_script(code) as child:
        refused, unanswered = child.communicate()[0].splitlines()
    assert refused.startswith("UnavailableError Cannot start or reach Ray")
    assert unanswered.startswith("DeadlineExceededError Timed out after 0.5 s, waiting for Ray to start or answer")
    assert child.returncode == 0


def test_a_script_that_never_closes_finishes_its_work_and_leaves_no_ray_behind():
    code = """
        import atexit, concurrent.futures, os, psutil
        from tests.support import ray_agents
        ray_agents.never_await(first_port=21000)
        # This runs after the clusters have closed, and before Ray's own handler.
        atexit.register(lambda: print("Left:", psutil.Process().children(recursive=True)))
        with concurrent.futures.ThreadPoolExecutor() as passing_threads:
            first, second = passing_threads.map(lambda _: tt.RayCluster(1, cpus_per_worker=0), range(2))
        first.close()
        if os.fork() == 0:
            second.close()
            os._exit(0)
        os.wait()
        print(*(child.pid for child in psutil.Process().children(recursive=True)))
        session = tt.EagerSession(second)
        x = session.put(np.ones((1000, 1000)))
        for _ in range(20):
            x = x @ x / 1000
        session.execute("Assert", x.max() < 0, [42])
    """
    with ray_script(code, stderr=subprocess.PIPE, cwd=ROOT) as child:
        output, complaints = child.communicate()
    assert "assertion failed: [42]" in complaints
    pids, left = output.splitlines()
    assert len(pids.split()) > 3
    assert left == "Left: []"
    # Ray kills a raylet that takes over a second to stop, and its agents then stay for a minute.
    eventually(lambda: all(is_gone(int(pid)) for pid in pids.split()), "Ray's processes ended", timeout=120)
