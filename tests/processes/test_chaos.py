"""Random programs on two threads and three workers, in bad weather.

One worker's direct connection uses Unix sockets, one's uses TCP, and one has none. So every seed runs on each
transport, and moves between them.

Every value that is read equals NumPy's. Cuts and delays cause no error at all, and the loss of a worker none but
`UnavailableError`. Nothing hangs, and nothing is left. A seed fixes the programs and the faults, but not how they
interleave, so a failure may take several runs to show again: `--chaos-seeds 7:8` runs seed 7.
"""

import contextlib
import gc
import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from random import Random

import psutil
import pytest

import teletensor as tt
from teletensor.common.direct import bulk, frames, route
from teletensor.errors import UnavailableError
from tests.support.helpers import describe, direct_sockets_of, eventually, frozen, tensor_counts
from tests.support.relay import RelayedCluster
from tests.support.workloads import WORKLOADS

pytestmark = [pytest.mark.slow, pytest.mark.every_case]

# No lease or keepalive runs out within a test, so neither can clean up what a session has left behind.
FLAGS = ("--lease=600",)


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(*map(int, metafunc.config.getoption("--chaos-seeds").split(":"))))


class Weather:
    """Faults of the network, each of which passes well within the grace period."""

    def __init__(self, cluster, random):
        self.cluster, self.random, self.count = cluster, random, 0
        self.relays = cluster.all_relays
        self._is_over = threading.Event()

    @contextlib.contextmanager
    def raging(self):
        with ThreadPoolExecutor(1) as pool:
            raging = pool.submit(self._rage)
            try:
                yield
            finally:
                self._is_over.set()
                raging.result()
                for relay in self.relays:
                    relay.delay, relay.lifetime = 0, lambda: math.inf

    def cut(self, relay):
        relay.cut(tell_worker=self.random.random() < 0.5)

    def cut_in_mid_message(self, relay):
        lifetimes = [int(2 ** self.random.uniform(5, 22)) for _ in range(3)]
        relay.lifetime = lambda: lifetimes.pop() if lifetimes else math.inf
        self.cut(relay)

    def swallow(self, relay):
        relay.swallows = set(self.random.sample(["requests", "replies"], self.random.randint(1, 2)))
        self._pause()
        relay.swallows = set()
        self.cut(relay)

    def stay_down(self, relay):
        relay.is_down = True
        self.cut(relay)
        self._pause()
        relay.is_down = False

    def delay(self, relay):
        relay.delay = self.random.choice([0, 0.001, 0.005])

    def _rage(self):
        faults = (self.cut, self.cut_in_mid_message, self.swallow, self.stay_down, self.delay)
        while not self._is_over.is_set():
            self.random.choice(faults)(self.random.choice(self.relays))
            self.count += 1
            self._pause()

    def _pause(self):
        # The faults thin out, so that the work ends however slow the machine is.
        self._is_over.wait(self.random.uniform(0, 0.02) * (1 + self.count / 50))


def restart(cluster, session, index):
    cluster.workers[index].kill()
    cluster.workers[index].start()


def expire(cluster, session, index):
    cluster.expire(session, index)


def stall(cluster, session, index):
    with frozen(cluster.workers[index].pid):
        time.sleep(0.1)


def mishaps_of(seed):
    """Half of the seeds lose no worker, and one in five has a kill."""
    return [stall] if seed % 2 == 0 else [expire, restart, expire] if seed % 10 in (1, 5) else [expire] * 6


def work(session, random, is_over, tolerated):
    while True:
        for workload in random.sample(WORKLOADS, len(WORKLOADS)):
            try:
                workload(session, random)
            except tolerated as error:
                assert "/job:worker/task:" in str(error)  # noqa: PT017
            if is_over():
                return


def recover(session):
    """Hears of every loss, after which all workers serve the session again."""

    def is_whole():
        with contextlib.suppress(UnavailableError):
            session.sync()
            return all(worker.reachable for worker in session.stats().workers) and session.sync() is None

    eventually(is_whole, "the session recovered")


@pytest.fixture(scope="module")
def relayed():
    with RelayedCluster(3, *FLAGS, transports=["unix", "tcp", "grpc"]) as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def no_leaks(relayed):
    """In place of the usual one, since workers are replaced. Connections that are half open stay so at first."""
    client = psutil.Process()
    threads, children, sockets = set(threading.enumerate()), len(client.children()), connections_of(client.pid)
    yield
    try:
        assert [describe(relayed.unrelayed, index).sessions for index in range(3)] == [0, 0, 0]
        for worker in relayed.workers:
            comes_to([], partial(threads_of_sessions, worker))
    finally:
        for relay in relayed.all_relays:
            relay.end_half_open()
    comes_to(set(), lambda: set(threading.enumerate()) - threads)
    comes_to(set(), lambda: connections_of(client.pid) - sockets)
    for worker in relayed.workers:
        comes_to([], worker.busy_threads)
        comes_to(set(), lambda: connections_of(worker.pid))  # noqa: B023
        comes_to([], lambda: direct_sockets_of(worker.pid))  # noqa: B023
    assert len(client.children()) == children


def threads_of_sessions(worker):
    """A call whose first message was lost has named no session, so only the end of its connection can end it."""
    return [stack for stack in worker.busy_threads() if "first = next(requests" not in stack]


def connections_of(pid):
    return {(it.laddr, it.raddr) for it in psutil.Process(pid).net_connections() if it.status != psutil.CONN_LISTEN}


def comes_to(expected, observe):
    with contextlib.suppress(AssertionError):
        eventually(lambda: observe() == expected, "")
        return
    left = observe()
    assert left == expected, "\n".join(map(str, left))


def test_chaos(relayed, seed, monkeypatch):
    monkeypatch.setattr(route, "REST_SECONDS", 0.01)  # Or a few faults would leave the client on gRPC for good.
    monkeypatch.setattr(route, "CHUNKED_BYTES_PER_SECOND", 1)
    send_or_receive, send, breaks = bulk.BulkSockets._move, frames.FramedSocket._write, Random(f"sockets {seed}")

    def move_or_break(sockets, mover, meter):
        return send_or_receive(sockets, mover, lambda done: sockets.cut() if breaks.random() < 0.1 else meter(done))

    def send_or_break(stream, data):
        """No relay reaches a Unix socket. This cuts one in the middle of a frame."""
        if breaks.random() < 0.01:
            send(stream, data[: breaks.randrange(len(data))])
            stream.socket.cut()
        return send(stream, data)

    monkeypatch.setattr(bulk.BulkSockets, "_move", move_or_break)
    monkeypatch.setattr(frames.FramedSocket, "_write", send_or_break)
    random, weather, mishaps = Random(seed), Weather(relayed, Random(f"weather {seed}")), mishaps_of(seed)
    tolerated = () if mishaps == [stall] else UnavailableError
    with weather.raging(), tt.EagerSession(relayed) as session, ThreadPoolExecutor(2) as pool:
        is_over = threading.Event()
        threads = [pool.submit(work, session, Random(random.random()), is_over.is_set, tolerated) for _ in range(2)]
        try:
            for mishap in mishaps:
                time.sleep(random.uniform(0.2, 0.8) / len(mishaps))
                mishap(relayed, session, random.randrange(3))
        finally:
            is_over.set()
        for thread in threads:
            thread.result()
        if tolerated:
            recover(session)
        for workload in WORKLOADS:
            workload(session, random)
        session.sync()
        gc.collect()
        assert tensor_counts(session) == [0, 0, 0]
