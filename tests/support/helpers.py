"""General helpers: waiting for a condition, inspecting workers, checking tensors and starting child processes."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import psutil

from teletensor.common.addresses import parse_address
from teletensor.common.transport import credentials, open_channel
from teletensor.protos.inspection_pb2 import StatusRequest
from teletensor.protos.inspection_pb2_grpc import InspectorStub
from teletensor.protos.worker_pb2 import DescribeRequest
from teletensor.protos.worker_pb2_grpc import WorkerStub

ROOT = Path(__file__).parents[2]


def eventually(condition, what, timeout=60):
    """Polls until `condition()` is true. Use it only where there is no event to wait on."""
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"never happened: {what}"
        time.sleep(0.005)


def describe(cluster, index):
    """Asks a worker what it holds. This uses no session, so it flushes no pending ops."""
    with open_channel(parse_address(cluster.addresses[index])) as channel:
        return WorkerStub(channel).Describe(DescribeRequest(), timeout=20, metadata=credentials(cluster.token))


def memory_used(cluster, index):
    """Unlike what `describe` gives, it includes the sessions that have ended and are not freed yet."""
    with open_channel(parse_address(cluster.addresses[index])) as channel:
        return InspectorStub(channel).Status(StatusRequest(), 20, credentials(cluster.token)).memory_used


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def child_pids():
    """This process's children. psutil reads about every process of the machine for that, which takes milliseconds."""
    if not Path("/proc/thread-self/children").exists():
        return {child.pid for child in psutil.Process().children()}
    pids = set()
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # The thread has ended.
            pids.update(map(int, Path(f"/proc/self/task/{thread}/children").read_bytes().split()))
    return pids


def direct_sockets_of(pid):
    """The Unix sockets of the direct connection that a worker has accepted and not closed."""
    named = [it for it in psutil.Process(pid).net_connections("unix") if "teletensor-direct" in it.laddr]
    return named[1:]  # One of them listens.


def transports_of(session):
    return [link.stream.carrier for link in session._connection.links]


def await_transports(session, *expected):
    eventually(lambda: transports_of(session) == list(expected), f"the session moved to {expected}")


def tensor_counts(session):
    return [worker.tensors for worker in session.stats().workers]


def assert_same(tensor, expected, **tolerances):
    """Checks the tensor's value, and the dtype and shape that the client inferred for it."""
    expected = np.asarray(expected)
    assert (tensor.dtype, tensor.shape) == (expected.dtype, expected.shape)
    actual = tensor.numpy()
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype.name == "bfloat16":
        actual, expected = actual.astype("float32"), expected.astype("float32")
    if tolerances:
        np.testing.assert_allclose(actual, expected, **tolerances)
    else:
        np.testing.assert_array_equal(actual, expected)


def failing(session, device=None):
    """A tensor whose op fails on the worker, for a reason that the client cannot see."""
    return session.execute("FloorDiv", np.int32([1, 2]), np.int32([1, 0]), device=device)[0]


def freeze(pid):
    """Returns once every thread has stopped. On a busy machine they go on working for a while after the signal."""

    def is_running(thread):
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(thread.id).status() != psutil.STATUS_STOPPED

    os.kill(pid, signal.SIGSTOP)
    eventually(lambda: not any(map(is_running, psutil.Process(pid).threads())), "the process stopped")


@contextlib.contextmanager
def frozen(pid):
    freeze(pid)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def environment(cluster=None, **extra):
    """Environment variables for a child process, whose default cluster is then `cluster`, or none."""
    withheld = ("TELETENSOR_", "TF_CONFIG", "SCIPY_ARRAY_API", "GRPC_ENABLE_FORK_SUPPORT")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(withheld)}
    if cluster is not None:
        inherited |= {"TELETENSOR_CLUSTER": ",".join(cluster.addresses), "TELETENSOR_TOKEN": cluster.token}
    return inherited | extra


@contextlib.contextmanager
def process(*arguments, env=None, python=sys.executable, **options):
    """Starts a Python process, and kills it when the block ends."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([python, *arguments], env=env or environment(), **pipes | options) as child:
        try:
            yield child
        finally:
            child.kill()


def status(cluster, *arguments, **variables):
    """The exit status and the output of `teletensor status`."""
    env = environment(cluster, **variables)
    stderr = None if "--json" in arguments else subprocess.STDOUT  # A line that gRPC logs would spoil the JSON.
    with process("-m", "teletensor", "status", *arguments, env=env, stderr=stderr) as child:
        output = child.communicate()[0]
    return child.returncode, output


def script(code, cluster=None, **options):
    prologue = "import numpy as np, teletensor as tt\n"
    return process("-uc", prologue + textwrap.dedent(code), **{"env": environment(cluster)} | options)
