"""A TCP relay on loopback that cuts, delays, throttles and swallows, and clusters behind such relays."""

import contextlib
import json
import math
import os
import queue
import signal
import socket
import struct
import sys
import threading
import time
from types import SimpleNamespace

from teletensor.common.addresses import parse_address
from teletensor.common.transport import credentials, open_channel
from teletensor.protos.worker_pb2 import EndRequest
from teletensor.protos.worker_pb2_grpc import WorkerStub
from tests.support.helpers import ROOT, environment, process

TOKEN = "a test's token"
# The interpreters that a cluster's workers take in turn, for mixing versions of the dependencies.
PYTHONS = os.environ.get("WORKER_PYTHONS", sys.executable).split(os.pathsep)


class Relay:
    """Forwards connections to `target`, with the faults that its attributes describe. They may be set at any time.

    Attributes:
        delay: Seconds that data takes each way.
        rate: Bytes per second each way.
        lifetime: Called for each new connection. Returns the number of bytes after which that connection is cut.
        swallows: The directions to drop: "requests", "replies". A connection that lost data keeps dropping that way.
        is_down: New connections are cut at once.
    """

    def __init__(self, target=None, listener=None):
        self.target = target
        self._listener = listener or socket.create_server(("127.0.0.1", 0))
        self.address = "{}:{}".format(*self._listener.getsockname())
        self._pairs, self._lock, self._threads = set(), threading.Lock(), []
        self.start_afresh()
        self._spawn(self._accept)

    def start_afresh(self):
        """Leaves it with no connections and no faults, and its counts at zero."""
        self.cut()
        self.delay, self.rate, self.lifetime = 0.0, math.inf, lambda: math.inf
        self.swallows, self.is_down = set(), False
        self.connections = self.carried = self.swallowed = 0

    def cut(self, tell_worker=True):
        """Resets every connection. Without `tell_worker`, the worker's end stays open, as when a route is lost."""
        with self._lock:
            for near, far in self._pairs:
                near.hides_end = not tell_worker
                for end in (near, far) if tell_worker else (near,):
                    end.reset()

    def silence(self, *directions):
        """The connections that are open now drop "requests" or "replies" from here on. New ones work."""
        with self._lock:
            for near, far in self._pairs:
                for direction in directions:
                    {"requests": near, "replies": far}[direction].is_silenced = True

    def end_half_open(self):
        """Resets the worker's end of the connections that `cut(tell_worker=False)` left open."""
        with self._lock:
            for near, far in self._pairs:
                if near.hides_end:
                    far.reset()

    def close(self):
        """Cuts every connection and stops listening."""
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._threads[0].join()
        self._listener.close()
        self.cut()
        for thread in self._threads:
            thread.join()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _spawn(self, function, *arguments):
        thread = threading.Thread(target=function, args=arguments, daemon=True)
        thread.start()
        with self._lock:
            self._threads[1:] = [other for other in self._threads[1:] if other.is_alive()]
            self._threads.append(thread)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, far = _End(fileno=self._listener.accept()[0].detach()), _End()
                host, port = self.target.split(":")
                if self.is_down or far.connect_ex((host, int(port))):
                    near.close()
                    far.close()
                    continue
                with self._lock:
                    self.connections += 1
                    self._pairs.add((near, far))
                self._spawn(self._serve, near, far)

    def _serve(self, near, far):
        budget, pumps = [self.lifetime()], []
        for source, sink, kind in (near, far, "requests"), (far, near, "replies"):
            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            in_flight = queue.Queue(256)
            pumps.append(threading.Thread(target=self._read, args=(source, in_flight, kind), daemon=True))
            pumps.append(threading.Thread(target=self._write, args=(source, sink, in_flight, budget), daemon=True))
        for pump in pumps:
            pump.start()
        for pump in pumps:
            pump.join()
        with self._lock:
            self._pairs.discard((near, far))
        near.close()
        far.close()

    def _read(self, source, in_flight, kind):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if kind in self.swallows or source.is_silenced:
                    source.is_silenced = True
                    self.swallowed += len(data)
                else:
                    self.carried += len(data)
                    in_flight.put((time.monotonic() + self.delay, data))
                    time.sleep(len(data) / self.rate)
        in_flight.put(None)

    def _write(self, source, sink, in_flight, budget):
        for due, data in iter(in_flight.get, None):
            time.sleep(max(due - time.monotonic(), 0))
            budget[0] -= len(data)
            with contextlib.suppress(OSError):
                sink.sendall(data if budget[0] > 0 else data[: max(len(data) + budget[0], 0)])
            if budget[0] <= 0:
                source.reset()
        if not source.hides_end:
            sink.reset()


class _End(socket.socket):
    hides_end = is_silenced = False

    def reset(self):
        with contextlib.suppress(OSError):
            self.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.shutdown(socket.SHUT_RDWR)


class Worker:
    """A worker process that can be killed, and started again on its port."""

    def __init__(self, *flags, python=sys.executable, is_remote=False):
        self.flags, self.python, self.is_remote, self.address = flags, python, is_remote, "127.0.0.1:0"
        self._stack = contextlib.ExitStack()

    def launch(self):
        command = [
            "-P",
            ROOT / "tests/support/inspected_worker.py",
            "worker",
            "--supervised",
            f"--listen={self.address}",
        ]
        variables = environment(TELETENSOR_TOKEN=TOKEN, OMP_NUM_THREADS="1", WORKER_IS_REMOTE="1" * self.is_remote)
        self.process = self._stack.enter_context(process(*command, *self.flags, env=variables, python=self.python))
        self.pid = self.process.pid
        return self

    def await_ready(self):
        status, self.address = self.process.stdout.readline().split(maxsplit=1)
        assert status == "listening", self.address
        self.address = self.address.strip()

    def start(self):
        self.launch().await_ready()

    def kill(self):
        self._stack.close()

    def busy_threads(self):
        """Returns the stacks of the worker's busy threads. A worker without sessions has none."""
        self.process.send_signal(signal.SIGUSR1)
        return json.loads(self.process.stdout.readline())


class RelayedCluster:
    """The client reaches worker `i` through `relays[i]`, and its peers reach it through `peer_relays[i]`.

    `transports` says for each worker what its direct connection uses, and "grpc" that it has none. "unix" bypasses the
    relays. "tcp" goes through two more, `direct_relays[i]` and `direct_peer_relays[i]`. Those listen on the worker's
    direct port, and so each pair has a loopback address of its own. `unrelayed` is the cluster as the workers listen.
    """

    token = TOKEN

    def __init__(self, count, *flags, transports=None):
        self.relays, self.peer_relays, self.workers = [], [], []
        self.direct_relays, self.direct_peer_relays = {}, {}
        with contextlib.ExitStack() as stack:
            self._stack = stack
            for index, transport in enumerate(transports or ["grpc"] * count):
                hosts = ("127.0.0.2", "127.0.0.3") if transport == "tcp" else ("127.0.0.1",) * 2
                port = self._keep_a_port()
                own_flags = ["--no-direct" if transport == "grpc" else f"--direct-port={port}"]
                if transport == "tcp":
                    self.direct_relays[index], self.direct_peer_relays[index] = (
                        stack.enter_context(Relay(f"127.0.0.1:{port}", socket.create_server((host, port))))
                        for host in hosts
                    )
                for relays, host in zip((self.relays, self.peer_relays), hosts, strict=True):
                    relays.append(stack.enter_context(Relay(listener=socket.create_server((host, 0)))))
                own_flags.append(f"--advertise={self.peer_relays[-1].address}")
                python = PYTHONS[index % len(PYTHONS)]
                self.workers.append(Worker(*flags, *own_flags, python=python, is_remote=transport == "tcp"))
                self.workers[-1].address = f"127.0.0.1:{self._keep_a_port()}"
            for worker in self.workers:
                stack.callback(worker.launch().kill)
            for worker, *relays in zip(self.workers, self.relays, self.peer_relays, strict=True):
                worker.await_ready()
                for relay in relays:
                    relay.target = worker.address
            self._stack = stack.pop_all()
        self.addresses = [relay.address for relay in self.relays]
        self.unrelayed = SimpleNamespace(addresses=[worker.address for worker in self.workers], token=TOKEN)

    @property
    def all_relays(self):
        return [*self.relays, *self.peer_relays, *self.direct_relays.values(), *self.direct_peer_relays.values()]

    def expire(self, session, index):
        """What the end of a lease does, without the wait."""
        request = EndRequest(session_id=session._connection.issuer.session_id, task=f"/job:worker/task:{index}")
        with open_channel(parse_address(self.unrelayed.addresses[index])) as channel:
            WorkerStub(channel).End(request, 20, credentials(self.token))

    def _keep_a_port(self):
        """A socket that does not listen keeps the port for a worker, also across restarts."""
        keeper = self._stack.enter_context(socket.socket())
        keeper.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        keeper.bind(("127.0.0.1", 0))
        return keeper.getsockname()[1]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stack.close()
