"""Stock `tf.distribute.Server`s. One process imports TensorFlow, which takes seconds, and forks each of them."""

import contextlib
import os
import signal
import socket
import subprocess
from dataclasses import dataclass

import psutil

from tests.support.helpers import environment, eventually, process

_PARENT = """
import os, signal, sys
import tensorflow as tf

signal.signal(signal.SIGCHLD, signal.SIG_IGN)
for port in sys.stdin:
    if not os.fork():
        config = tf.compat.v1.ConfigProto(device_count={"CPU": 2})
        server = tf.distribute.Server({"its_own_name": [f"localhost:{port.strip()}"]}, config=config)
        print(os.getpid(), flush=True)
        server.join()
os.killpg(0, signal.SIGKILL)  # The tests have died.
"""


@dataclass
class StockServer:
    port: int
    pid: int

    @property
    def address(self):
        return f"tensorflow://127.0.0.1:{self.port}"

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGKILL)
        eventually(lambda: not psutil.pid_exists(self.pid), "the server ended")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def starting():
    """Gives a function that starts a server. All end with the block."""
    options = {"env": environment(TF_CPP_MIN_LOG_LEVEL="3"), "stderr": subprocess.DEVNULL, "start_new_session": True}
    with process("-c", _PARENT, **options) as parent:

        def start(port=None):
            port = port or free_port()
            print(port, file=parent.stdin, flush=True)
            return StockServer(port, int(parent.stdout.readline()))

        try:
            yield start
        finally:
            os.killpg(parent.pid, signal.SIGKILL)
