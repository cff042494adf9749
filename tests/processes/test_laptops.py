"""The client on simulated Windows and macOS, and host names that only the system's resolver knows."""

import socket
import subprocess
import threading
from types import SimpleNamespace

import pytest

import teletensor as tt
from teletensor.common import dialing
from teletensor.common.addresses import Address
from teletensor.common.names import Lookup
from tests.support.helpers import ROOT, environment, process

PROGRAM = """
import sys, time
from tests.support.laptop import become
become(sys.argv[1], {"gpu.vpn.test": ["::1", "127.0.0.1"]})

import numpy, teletensor as tt, teletensor.numpy as np
from teletensor.__main__ import main
from teletensor.common.direct.bulk import BulkSockets

dial, dialed = BulkSockets.dial, []
BulkSockets.dial = lambda *arguments: dialed.append(dial(*arguments))
with tt.EagerSession() as session:
    while {worker.transport for worker in session.stats().workers} != {"tcp"}:
        time.sleep(0.01)
    session.devices[0].link.stream.transport.bulk_channel.route._round_trip = 0  # However busy this machine is.
    for size in 3, 100_000, 1_200_000:
        values = numpy.arange(size)
        assert (session.put(values).numpy() == values).all()
    assert dialed
    x = np.asarray([1.0, 2.0])
    with session.profile():
        print(tt.grad(tt.function(lambda x: np.sum(x * x)))(x).tolist())
try:
    main(["status", "--timeout=60"])
except SystemExit as exit:
    print("status:", int(exit.code))
if sys.platform == "win32":
    try:
        tt.LocalCluster()
    except tt.errors.UnimplementedError as error:
        print(error)
    main(["worker", "--listen", "127.0.0.1:0"])
"""


def on_a_laptop(cluster, platform, code):
    named = cluster.addresses[0].replace("127.0.0.1", "gpu.vpn.test")
    variables = environment(cluster, TELETENSOR_CLUSTER=named)
    with process("-c", code, platform, env=variables, cwd=ROOT, stderr=subprocess.STDOUT) as child:
        return child.communicate()[0]


@pytest.mark.slow
@pytest.mark.every_case
@pytest.mark.parametrize("platform", ["win32", "darwin"])
def test_a_laptop_reaches_workers_by_a_name_that_only_its_system_knows(cluster, platform):
    output = on_a_laptop(cluster, platform, PROGRAM)
    assert "[2.0, 4.0]" in output.splitlines(), output
    assert "gpu.vpn.test" in output, output
    assert "status: 0\n" in output, output
    assert output.count("A worker does not run on Windows") == (2 if platform == "win32" else 0), output


def test_a_name_that_does_not_resolve_is_named(monkeypatch):
    def refuse(*_, **__):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    with pytest.raises(OSError, match=r"cannot resolve gpu.vpn.test: Name or service not known"):
        Lookup(Address("gpu.vpn.test", 7470)).target(60)
    with pytest.raises(tt.errors.UnavailableError, match=r"No worker answered .* at gpu.vpn.test:7470"):
        tt.EagerSession("gpu.vpn.test:7470", connect_timeout=0.1)


def test_a_lookup_takes_its_time_from_the_try_and_little_of_it_for_a_known_host(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(dialing, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def hang(seconds):
        clock.now += seconds
        raise OSError("no answer came in time")

    channel = dialing.Channel(dialing.Dialer(), address := Address("gpu.vpn.test", 7470))
    assert channel.resolve(SimpleNamespace(address=address, target=lambda _: "ipv4:127.0.0.1:7470"), 8) == 8
    assert (channel.resolve(SimpleNamespace(address=address, target=hang), 8), clock.now) == (6, 2)


def test_a_resolver_that_hangs_holds_nothing_up(monkeypatch):
    has_given_up = threading.Event()

    def hang(*_, **__):
        has_given_up.wait()
        raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")

    monkeypatch.setattr(socket, "getaddrinfo", hang)
    try:
        with pytest.raises(tt.errors.UnavailableError, match="connect_timeout"):
            tt.EagerSession("gpu.vpn.test:7470", connect_timeout=0.1)
    finally:
        has_given_up.set()
