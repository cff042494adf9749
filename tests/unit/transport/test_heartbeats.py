"""When a monitor drops a connection, on a clock that the test moves, and what a worker counts for it."""

import math
import socket
import sys
from concurrent.futures import Future

import pytest

from teletensor.common.heartbeats import SECONDS, Monitor
from teletensor.common.transport import SILENCE_SECONDS
from teletensor.protos.worker_pb2 import Heartbeat
from teletensor.server.services.inflow import Connection, Inflow

AN_HOUR = int(3600 / SECONDS)


class Line:
    """One connection. No probe is answered unless the test does it."""

    def __init__(self):
        self.now, self.worker_time, self.received, self.is_waiting = 1000.0, 0.0, 300, True
        self.probes, self.dropped_at = [], []
        self.monitor = Monitor(
            self.probe, lambda: self.is_waiting, lambda: self.dropped_at.append(self.worker_time), lambda: self.now
        )

    def probe(self):
        self.probes.append(Future())
        return self.probes[-1]

    def beat(self, times=1, data=0, gap=SECONDS):
        """The worker sends at its usual pace, and the heartbeats arrive `gap` seconds apart."""
        for _ in range(times):
            self.now, self.worker_time, self.received = self.now + gap, self.worker_time + SECONDS, self.received + data
            self.monitor.note(Heartbeat(seconds=self.worker_time, bytes_received=self.received))


@pytest.fixture
def line(monkeypatch):
    monkeypatch.setattr(Monitor, "_queue_seen_at", -math.inf)
    return Line()


@pytest.mark.parametrize("pings", [0, 20], ids=["nothing", "pings on the direct connection"])
def test_a_worker_that_receives_nothing_is_noticed_as_soon_as_one_that_sends_nothing(line, pings):
    line.beat(40, data=pings)
    assert (line.dropped_at[0], len(line.probes)) == (SILENCE_SECONDS, 1)


def test_a_worker_that_reads_nothing_but_answers_probes_is_kept(line):
    for _ in range(AN_HOUR):
        line.beat()
        if line.probes:
            line.probes.pop().set_result(None)
    assert not line.dropped_at


def test_a_probe_waits_for_as_long_as_data_arrives_and_then_for_the_usual_time(line):
    line.beat(AN_HOUR, data=1400)
    line.beat(40)
    assert line.dropped_at[0] == 3600 + 6


@pytest.mark.parametrize("change", [{"is_waiting": False}, {"received": 0}], ids=["idle", "the worker cannot count"])
def test_no_probe_goes_where_it_would_show_nothing(line, change):
    vars(line).update(change)
    line.beat(AN_HOUR)
    assert not line.probes


@pytest.mark.parametrize("is_awaited", [True, False])
def test_a_probe_waits_while_another_connection_fills_the_queue(line, is_awaited):
    other = Line()
    other.is_waiting = is_awaited
    for _ in range(200):
        other.beat(data=60_000), line.beat()
    assert not line.dropped_at
    line.beat(40)
    assert line.dropped_at


def test_a_busy_connection_that_works_excuses_no_other(line):
    other = Line()
    for _ in range(40):
        other.beat(data=60_000), line.beat()
        if other.probes:
            other.probes.pop().set_result(None)
    assert line.dropped_at[0] == SILENCE_SECONDS


def test_heartbeats_that_waited_behind_a_download_prove_nothing(line):
    line.beat()
    line.beat(gap=30)
    line.beat(60)
    assert (len(line.probes), line.dropped_at) == (1, [])
    line.beat(40)
    assert line.dropped_at


def test_a_stall_at_either_end_counts_as_one_heartbeat(line):
    line.beat(5)
    line.beat(gap=60), line.beat(119, gap=0)  # This process wakes.
    line.worker_time += 60
    line.beat(gap=60 + SECONDS)  # The worker does.
    assert (len(line.probes), line.dropped_at) == (1, [])


def test_a_workers_clock_that_runs_slow_delays_no_verdict(line):
    line.is_waiting = False
    line.beat(AN_HOUR * 4, gap=SECONDS * 1.0005)
    line.is_waiting = True
    line.beat(40)
    assert line.dropped_at[0] == 4 * 3600 + SILENCE_SECONDS


@pytest.mark.skipif(sys.platform != "linux", reason="the counts come from Linux")
@pytest.mark.parametrize(
    ("bound", "host"), [("127.0.0.1", "127.0.0.1"), ("::1", "[::1]"), ("::ffff:127.0.0.1", "127.0.0.1")]
)
def test_a_worker_counts_the_bytes_that_it_has_not_read(bound, host):
    try:
        is_ipv6 = ":" in bound
        family = socket.AF_INET6 if is_ipv6 else socket.AF_INET
        server = socket.create_server((bound, 0), family=family, dualstack_ipv6=is_ipv6)
    except (OSError, ValueError):
        pytest.skip("no IPv6")
    with server, socket.create_connection((host.strip("[]"), server.getsockname()[1])) as client:
        with server.accept()[0] as served:
            connection = Connection.of_client(f"{host}:{client.getsockname()[1]}")
            client.sendall(bytes(700))
            served.recv(700, socket.MSG_PEEK | socket.MSG_WAITALL)
            assert Inflow(connection).heartbeat().bytes_received == 700
            assert Inflow(connection, {Connection.of_socket(served)}).heartbeat().bytes_received == 1400
            assert Inflow(Connection.of_client("/a/unix/socket"), {connection}).heartbeat().bytes_received == 0
        assert connection.bytes_received() == 0
