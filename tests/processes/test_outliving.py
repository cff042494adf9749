"""Programs go on while a worker is down, whether it was lost or has not come up yet."""

import re
import runpy
from types import SimpleNamespace

import numpy as np
import pytest

import teletensor as tt
import teletensor.array_api as xp
from teletensor.errors import InvalidArgumentError, UnavailableError
from tests.support.helpers import ROOT, assert_same, eventually
from tests.support.relay import Relay, RelayedCluster


@pytest.mark.slow
def test_training_with_a_killed_worker_ends_with_the_undisturbed_loss(capsys):
    runpy.run_path(str(ROOT / "examples" / "resume_training.py"))["main"]()
    output = capsys.readouterr().out
    undisturbed, disturbed = re.findall(r"^Loss, .*: (.*)", output, re.M)
    assert "Trying again" in output
    assert disturbed == undisturbed
    assert float(undisturbed) < 0.5


def test_generators_and_containers_while_a_worker_is_lost(cluster, connect, container):
    rng, eager = xp.random.default_rng(0), xp.random.default_rng(0)
    with Relay(cluster.addresses[0]) as relay:
        workers = SimpleNamespace(addresses=[relay.address, cluster.addresses[1]], token=cluster.token)
        session = connect(workers)
        first, second = session.devices
        draw = tt.function(lambda: rng.random(2, device=second))
        assert_same(draw(), eager.random(2).numpy())
        tt.share({"a": session.put(1, first), "b": session.put(2, second)}, container)
        (stalled,) = session.execute("Unstage", dtypes=["int64"], container=container, device=first)
        crossing = stalled.to_device(second)
        session.stats()
    eventually(lambda: first.link.stream.failure, "the worker was lost")
    with pytest.raises(UnavailableError):
        session.put(0, first)
    for traced in draw, tt.function(draw.__wrapped__):
        assert_same(traced(), eager.random(2, device=second).numpy())
    assert int(tt.attach(container, names=["b"])["b"]) == 2
    with pytest.raises(UnavailableError, match=r"task:0 .* may have variables of"):
        tt.attach(container)

    workers.addresses = cluster.addresses[:2]
    eventually(lambda: session.stats().workers[0].reachable, "the worker was back")
    assert {name: int(it) for name, it in tt.attach(container).items()} == {"a": 1, "b": 2}
    session.sync()  # The loss has been raised, so the failure of the unread copy is no news.
    with pytest.raises(UnavailableError):
        crossing.numpy()


@pytest.mark.slow
def test_a_session_opens_without_a_worker_and_uses_it_once_it_comes():
    with RelayedCluster(2, transports=["unix", "grpc"]) as cluster:
        cluster.relays[0].is_down = True
        with pytest.raises(UnavailableError, match="within connect_timeout"):
            tt.EagerSession(cluster, connect_timeout=0)
        with pytest.raises(InvalidArgumentError, match="from 1 to the 2 listed"):
            tt.EagerSession(cluster, min_workers=3)
        tt.EagerSession(cluster, min_workers=1).close()
        with tt.EagerSession(cluster, min_workers=1) as session:
            (early,) = session.devices
            with session.profile():
                x = session.put(np.arange(3)) + 1
            assert x.device is early
            assert [worker.reachable for worker in session.stats().workers] == [False, True]
            assert session.list_resources() == []
            with pytest.raises(UnavailableError, match=r"task:0 at .* since the session opened"):
                x.to_device("/task:0")
            session.sync()
            session.cancel()

            cluster.relays[0].is_down = False
            eventually(lambda: len(session.devices) == 2, "the worker joined")
            late = session.devices[1]
            assert (session.devices[0], session.put(0).device, late.parsed_name.task) == (early, early, 0)
            assert_same((x.to_device("/task:0")[1:] * 2).to_device(early), [4, 6])
            assert cluster.peer_relays[0].connections, "its peer did not use the address that it advertises"
