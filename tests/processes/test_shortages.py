"""A worker that runs out of threads or memory, or loses a thread, serves on or exits."""

import contextlib
import re
import subprocess

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import teletensor as tt
from tests.support.helpers import assert_same, process

# A worker that runs each line of its stdin as Python, and then prints an empty line.
WORKER = """
import socket, sys, threading
from teletensor.__main__ import main
from teletensor.server.services.listener import Listener
from teletensor.server.worker import Worker
import grpc._server

def raising(error):
    def fail(*_, **__):
        raise error
    return fail

def obey():
    for line in sys.stdin:
        exec(line, globals())
        print(flush=True)

NO_PROXY = [("grpc.enable_http_proxy", 0)]
start_thread = threading.Thread.start
threading.Thread(target=obey, daemon=True).start()
main()
"""
NO_THREADS = """threading.Thread.start = raising(RuntimeError("can't start new thread"))"""


@contextlib.contextmanager
def faulty_worker(*flags):
    with process("-c", WORKER, "worker", "--listen=127.0.0.1:0", *flags, stderr=subprocess.PIPE) as child:
        line = child.stderr.readline()
        child.address, child.direct_port = re.search(r"Listening on (\S+)", line)[1], line.split()[-1]
        yield child


def tell(worker, line):
    print(line, file=worker.stdin, flush=True)
    worker.stdout.readline()


def is_healthy(worker):
    with grpc.insecure_channel(worker.address, [("grpc.enable_http_proxy", 0)]) as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=60)
    return reply.status == reply.SERVING


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--no-direct"]], ids=["direct", "grpc"])
def test_a_request_for_which_no_thread_can_start_fails_alone(flags):
    large = np.ones(2 << 20)
    with faulty_worker(*flags) as worker, tt.EagerSession([worker.address]) as session:
        x = session.put([1]) + 1
        session.sync()
        tell(worker, NO_THREADS)
        with pytest.raises(tt.errors.Error, match="cannot start a thread"):
            tt.EagerSession([worker.address])
        try:  # An idle thread may be left from an earlier call.
            assert session.put(large).sum() == large.size
        except tt.errors.ResourceExhaustedError as error:
            assert "cannot start a thread" in str(error)  # noqa: PT017
        assert is_healthy(worker)
        assert_same(x + 1, [3])
        tell(worker, "threading.Thread.start = start_thread")
        assert session.put(large).sum() == large.size
        session.close()
        tell(worker, NO_THREADS)
        worker.terminate()
        assert worker.wait() == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "use"),
    [
        ("grpc._server._handle_call", "grpc.insecure_channel('{0}', NO_PROXY).unary_unary('/a/b')(b'')"),
        ("Listener._accept", "socket.create_connection(('127.0.0.1', {1}))"),
        ("Worker.tick", "pass"),
        ("threading.Thread._bootstrap_inner", "threading.Thread().start()"),
    ],
)
def test_a_worker_whose_thread_dies_says_so_and_exits(function, use):
    with faulty_worker() as worker:
        tell(worker, f"{function} = raising(MemoryError('no room')); {use.format(worker.address, worker.direct_port)}")
        assert worker.wait() == 1
        assert re.search(r"Exiting, to be restarted: .*thread.* died of MemoryError\('no room'\)", worker.stderr.read())
