"""Finding workers, and the lifetime of local ones."""

import json
import os
import socket
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import teletensor as tt
from teletensor.client.clusters.ray import cluster as ray_cluster
from tests.support.helpers import assert_same, eventually, failing, is_gone, script
from tests.support.relay import RelayedCluster


def test_a_session_without_a_cluster_owns_one(monkeypatch):
    for name in ("TELETENSOR_CLUSTER", "TF_CONFIG"):
        monkeypatch.delenv(name, raising=False)
    with tt.EagerSession() as session:
        assert len(session.devices) == 2
        assert_same(session.put(1, "/task:1"), 1)


def test_the_environment_names_the_cluster(cluster, monkeypatch):
    first, second, third = cluster.addresses
    monkeypatch.delenv("TELETENSOR_CLUSTER", raising=False)
    monkeypatch.setenv("TELETENSOR_TOKEN", cluster.token)
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": {"ps": [third]}, "task": {"type": "ps", "index": 0}}))
    with tt.EagerSession() as session:
        assert list(map(str, session.devices)) == ["/job:ps/replica:0/task:0/device:CPU:0"]
    monkeypatch.setenv("TELETENSOR_CLUSTER", f" grpc://{first}, {second},")
    with tt.EagerSession() as session:
        assert [worker.address for worker in session.stats().workers] == [first, second]


def test_a_job_may_leave_task_indices_out(cluster, connect):
    first, second, third = cluster.addresses
    session = connect({"chief": [first], "worker": {"7": third, "2": second}}, token=cluster.token)
    assert [(worker.task, worker.address) for worker in session.stats().workers] == [
        ("/job:chief/task:0", first),
        ("/job:worker/task:2", second),
        ("/job:worker/task:7", third),
    ]
    assert_same(session.put(1, "/task:7").to_device("/task:2").to_device("/job:chief"), 1)


@pytest.mark.slow
def test_a_session_follows_a_worker_that_its_cluster_has_moved():
    large = np.arange(1 << 18)
    with RelayedCluster(3) as all_three:
        stays, leaves, arrives = all_three.unrelayed.addresses
        cluster = SimpleNamespace(addresses=[stays, leaves], token=all_three.token)
        with tt.EagerSession(cluster) as session:
            old = session.put(large, "/task:1")
            assert_same(old.to_device("/task:0"), large)
            all_three.workers[1].kill()
            with pytest.raises(tt.errors.UnavailableError, match=leaves):
                old.numpy()
            for cluster.addresses in ([stays], [stays, stays]):
                with pytest.raises(tt.errors.UnavailableError, match=leaves):
                    session.put(1, "/task:1")

            cluster.addresses = [stays, arrives]
            new = session.put(large, "/task:1") + 1
            assert_same(new, large + 1)
            assert_same(new.to_device("/task:0"), large + 1)
            assert session.stats().workers[1].address == arrives
            with pytest.raises(tt.errors.InvalidArgumentError, match=f"task:1/device:CPU:0 at {arrives}"):
                failing(session, "/task:1").numpy()
            with pytest.raises(tt.errors.UnavailableError, match=f"Lost .* at {leaves}"):
                old.numpy()


def test_a_session_that_opens_follows_a_worker_that_is_on_its_way(cluster, connect):
    class Moving:
        token = cluster.token

        @property
        def addresses(self):
            return answers.pop() if answers else cluster.addresses

    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        answers = [[f"127.0.0.1:{unused.getsockname()[1]}"]]
        assert [worker.address for worker in connect(Moving()).stats().workers] == cluster.addresses[:1]


def test_nobody_listening_names_the_address_and_the_remedy(cluster):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(tt.errors.UnavailableError, match=f"task:1 at {address}.*teletensor worker"):
            tt.EagerSession([cluster.addresses[0], address], token=cluster.token, connect_timeout=6)


def test_two_addresses_of_one_worker_are_refused(cluster):
    address = cluster.addresses[0]
    with pytest.raises(tt.errors.AlreadyExistsError, match="two addresses lead to one worker"):
        tt.EagerSession([address, address.replace("127.0.0.1", "localhost")], token=cluster.token)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"workers": 0}, "one or more"), ({"workers": 1, "devices": ["tpu"]}, "tpu"), ({"colour": "red"}, "--colour")],
)
def test_a_local_cluster_names_its_bad_argument(options, cause):
    with pytest.raises(tt.errors.InvalidArgumentError, match=cause):
        tt.LocalCluster(**options)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"workers": 0}, "one or more workers"),
        ({"devices": []}, "one or more devices"),
        ({"devices": ["cuda:0"]}, "more GPUs than `gpus_per_worker`"),
        ({"cpus_per_worker": -1}, "amount of CPU"),
        ({"gpus_per_worker": "1"}, "amount of GPU"),
        ({"gpus_per_worker": float("nan")}, "amount of GPU"),
        ({"ray_options": {"memory": "4G"}}, "amount of memory"),
        ({"ray_options": {"resources": ["ssd"]}}, "is a dict like"),
        ({"ray_options": {"lifetime": "detached"}}, "Leave 'lifetime' out"),
        ({"num_gpus": 1}, "gpus_per_worker"),
        ({"listen": "0.0.0.0:7470"}, "Leave out `listen`"),
        ({"token_file": "token"}, "its own token"),
        ({"timeout": -1}, "timeout"),
    ],
)
def test_a_ray_cluster_names_its_bad_argument_before_it_needs_ray(options, cause, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(tt.errors.InvalidArgumentError, match=cause):
        tt.RayCluster(**options)


def test_a_ray_workers_gpus_come_before_its_cpu_so_that_ops_run_there():
    assert (ray_cluster._devices(None, 0), ray_cluster._devices(None, 2)) == (["cpu"], ["cuda:0", "cuda:1", "cpu"])


def test_a_ray_cluster_names_the_extra_that_it_lacks(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(tt.errors.FailedPreconditionError, match="pip install ray"):
        tt.RayCluster()


def test_a_local_cluster_dies_with_its_parent():
    with script("cluster = tt.LocalCluster(workers=1); print(*cluster.pids); input()") as parent:
        pid = int(parent.stdout.readline())
        parent.kill()
    eventually(lambda: is_gone(pid), "the orphan stopped")


def test_a_script_that_never_closes_still_finishes_and_hears_of_failures():
    code = "session = tt.EagerSession(); session.execute('Assert', False, [42])"
    with script(code, stderr=-1) as child:
        assert "assertion failed: [42]" in child.communicate()[1]


def test_a_forked_child_gets_an_error_and_frees_nothing():
    code = """
        import os, sys
        session = tt.EagerSession()
        kept, dropped = session.put(1), session.put(2)
        _ = (kept + kept).item()
        if os.fork() == 0:
            del dropped
            for use in (lambda: kept + kept, kept.numpy, session.sync, tt.EagerSession):
                try:
                    use()
                except tt.errors.FailedPreconditionError as error:
                    print("forked" in str(error))
            session.close()
            os._exit(0)
        os.wait()
        print((kept + dropped).to_device("/task:1").item())
    """
    with script(code) as child:
        assert child.communicate()[0].split() == ["True", "True", "True", "True", "3"]


@pytest.mark.slow
def test_children_that_need_no_session_are_unharmed_by_one(cluster):
    """With gRPC's fork handlers, about one child in fifty aborted, and each fork wrote to stderr."""
    code = """
        import os
        if os.fork() == 0:
            with tt.EagerSession() as session:
                print(session.put(7).item())
            os._exit(0)
        os.wait()
        one, statuses = tt.EagerSession().put(1), set()
        for _ in range(100):
            (one + one).item()
            if os.fork() == 0:
                os._exit(0)
            statuses.add(os.wait()[1])
        print(statuses)
    """
    with script(code, cluster, stderr=subprocess.PIPE) as child:
        assert child.communicate() == ("7\n{0}\n", "")


def test_importing_the_client_loads_nothing_of_the_worker():
    heavy = ("teletensor.server", "scipy", "click", "rich", "safetensors", "ray")
    code = f"import sys; print([name for name in sys.modules if name.startswith({heavy})])"
    with script(code) as child:
        assert child.communicate()[0] == "[]\n"


@pytest.mark.slow
def test_local_workers_divide_the_cores_among_their_blas_threads_unless_told_otherwise(monkeypatch):
    def thread_settings(workers):
        with tt.LocalCluster(workers) as cluster:
            variables = psutil.Process(cluster.pids[0]).environ()
        return {name: value for name, value in variables.items() if name.endswith("_THREADS")}

    for name in [name for name in os.environ if name.endswith("_THREADS")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(7))
    settings = thread_settings(workers=2)
    assert (settings["OPENBLAS_NUM_THREADS"], set(settings.values())) == ("3", {"3"})
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    assert thread_settings(workers=1) == {"OMP_NUM_THREADS": "5"}
