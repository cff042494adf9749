import contextlib
import gc
import importlib.util
import os
import secrets
import signal
import socket
import threading
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings

import teletensor as tt
from teletensor.client.transforms.tracing import Trace
from tests.support.helpers import child_pids, describe, eventually, tensor_counts
from tests.support.ops import harness
from tests.support.sweeps import unsampled

os.environ["SCIPY_ARRAY_API"] = "1"  # SciPy reads this when it is first imported.
# A background job inherits Ctrl-C as ignored, and would pass that on to the processes that it starts.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "quick", max_examples=15, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=500)
settings.register_profile("sampled", settings.get_profile("quick"), max_examples=5)
settings.load_profile("quick")

# These run only when they are named: importing them changes torch's devices and flags, and Hypothesis's profile.
collect_ignore = ["tele"]


def pytest_addoption(parser):
    parser.addoption("--chaos-seeds", default="20", metavar="[FIRST:]END", help="the seeds of the chaos test")
    parser.addoption("--device", default="cpu", help="what the op tests and the shared workers use, such as cuda:0")
    parser.addoption("--sample", action="store_true", help="run a part of the examples, and of wide sweeps")


def pytest_configure(config):
    harness.FLAG = config.getoption("--device")
    # Hypothesis times each garbage collection for its deadlines, which are off. A KeyboardInterrupt that a test raises
    # would be lost if it landed in that callback.
    with contextlib.suppress(ImportError):
        importlib.import_module("hypothesis.internal.conjecture.junkdrawer")._gc_initialized = True
    if config.getoption("--sample"):
        settings.load_profile("sampled")
        # Hypothesis also draws the constants of the project's modules that are loaded. So any edit, and which tests a
        # process has run before, would change the examples of a derandomized test. It has no setting for that.
        with contextlib.suppress(ImportError):
            importlib.import_module("hypothesis.internal.conjecture.providers").is_local_module_file = lambda _: False


def pytest_collection_modifyitems(config, items):
    if config.getoption("--sample"):
        left_out = unsampled(items)
        config.hook.pytest_deselected(items=[item for item in items if item in left_out])
        items[:] = [item for item in items if item not in left_out]


def pytest_collection_finish():
    gc.freeze()  # Keeps the hundreds of later garbage collections from scanning every imported module.


def pytest_runtest_setup(item):
    if item.get_closest_marker("torch") and importlib.util.find_spec("torch") is None:
        pytest.skip("PyTorch is not installed")
    if item.get_closest_marker("ray"):
        if importlib.util.find_spec("ray") is None:
            pytest.skip("Ray is not installed")
        if [name for _, name in socket.if_nameindex()] != ["lo"]:
            pytest.skip("Ray listens on every interface: use `make test-clusters`, which has loopback only")
        os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ADDRESS": "local"}  # Never join a Ray that is in use.


@pytest.fixture
def numpy_only():
    """Skips the test on other devices. For tests of how the NumPy back end works inside."""
    if not harness.is_numpy():
        pytest.skip("it is about NumPy's back end")


@pytest.fixture(scope="session")
def flag():
    """The device to test: `--device` if it is one of torch's, and otherwise torch:cpu."""
    return "torch:cpu" if harness.is_numpy() else harness.FLAG


@pytest.fixture(scope="session")
def cluster():
    """Three workers with one device each: those that `TELETENSOR_CLUSTER` names, or else local processes."""
    if addresses := os.environ.get("TELETENSOR_CLUSTER"):
        yield SimpleNamespace(addresses=addresses.split(","), token=os.environ["TELETENSOR_TOKEN"])
    else:
        with tt.LocalCluster(workers=3, devices=[harness.FLAG], lease=2) as local:
            yield local


@pytest.fixture(scope="session")
def two_device_cluster():
    with tt.LocalCluster(workers=2, devices=["cpu", harness.FLAG]) as local:
        yield local


@pytest.fixture(scope="session")
def chunked_cluster():
    with tt.LocalCluster(workers=3, devices=[harness.FLAG], lease=2, no_direct=True) as local:
        yield local


@pytest.fixture(params=[False, True], ids=["direct", "chunks"])
def no_direct(request):
    """Runs a test once on the direct connection, and once on gRPC alone."""
    return request.param


@pytest.fixture(autouse=True)
def no_leaks(request):
    """Fails a test that leaves a thread or a process behind, or a session on the shared workers."""
    threads, children = set(threading.enumerate()), child_pids()
    cluster = request.getfixturevalue("cluster") if "cluster" in request.fixturenames else None
    yield
    for thread in set(threading.enumerate()) - threads:
        # `join` would raise for a thread that is still starting.
        eventually(lambda thread=thread: thread not in threading.enumerate(), f"{thread} ended")
    assert child_pids() <= children, "leaked a process"
    if cluster is not None:
        used = range(1 if request.node.get_closest_marker("one_worker") else 3)
        eventually(lambda: not any(describe(cluster, index).sessions for index in used), "all sessions ended")


@pytest.fixture
def container():
    """A unique container name for the test's named resources. `connect` deletes them afterwards."""
    return f"test-{secrets.token_hex(4)}"


@pytest.fixture
def connect(request, cluster):
    """Opens sessions on the shared workers, and fails a test whose tensors outlive it."""
    sessions, default = [], cluster
    container = request.getfixturevalue("container") if "container" in request.fixturenames else None
    if request.node.get_closest_marker("one_worker"):
        default = SimpleNamespace(addresses=cluster.addresses[:1], token=cluster.token)

    def open_session(workers=default, **options):
        sessions.append(stack.enter_context(tt.EagerSession(workers, **options)))
        return sessions[-1]

    with contextlib.ExitStack() as stack:
        yield open_session
        for session in sessions:
            for resource in session.list_resources() if container else ():
                if resource.container == container:
                    session.delete_resource(resource)
            if any(tensor_counts(session)):
                gc.collect()  # A caught exception's traceback holds the test's variables in a cycle.
                assert not any(tensor_counts(session)), "leaked tensors"


@pytest.fixture
def session(connect):
    return connect()


@pytest.fixture
def either_session(connect, cluster, chunked_cluster, no_direct):
    return connect(chunked_cluster if no_direct else cluster)


@pytest.fixture
def traces(monkeypatch):
    """A list that gets an item for each trace."""
    made, call = [], Trace.call
    monkeypatch.setattr(Trace, "call", lambda *arguments: made.append(None) or call(*arguments))
    return made
