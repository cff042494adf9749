"""Stock servers that die, freeze, or are cut off."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import teletensor as tt
from teletensor.client.tensorflow import copies, server, transport
from tests.support.helpers import environment, eventually, frozen, script
from tests.support.relay import Relay

pytestmark = pytest.mark.tensorflow


@pytest.fixture
def victim(start_stock):
    doomed = start_stock()
    yield doomed
    doomed.kill()


def takes_work(session, task):
    try:
        return float(session.put(1.0, task) + 1) == 2
    except tt.errors.UnavailableError:
        return False


def test_sessions_that_open_together_do_not_crash_an_idle_server(victim):
    together = threading.Barrier(8, timeout=30)

    def work(number):
        together.wait()
        with tt.EagerSession([victim.address]) as session:
            together.wait()
            return int((session.put(number) + 1).numpy(timeout=30))

    with ThreadPoolExecutor(8) as pool:
        for _ in range(10):
            assert list(pool.map(work, range(8))) == list(range(1, 9))


def test_a_killed_server_fails_its_own_work_and_takes_more_once_it_is_back(stock, victim, start_stock, container):
    with tt.EagerSession([stock[0], victim.address]) as session:
        kept, lost = session.put(1.0, "/task:0"), session.put(2.0, "/task:1")
        (awaited,) = session.execute("Unstage", dtypes=["float64"], container=container, device="/task:1")
        dependent = awaited.to_device("/task:0") + kept
        session.stats()
        victim.kill()
        for tensor in dependent, lost:
            with pytest.raises(tt.errors.UnavailableError, match=f"Lost /job:worker/task:1 at {victim.address}"):
                tensor.numpy()
        assert float(kept + 1) == 2
        assert [it.reachable for it in session.stats().workers] == [True, False]
        victim.pid = start_stock(victim.port).pid
        eventually(lambda: takes_work(session, "/task:1"), "the return")
        assert float((kept.to_device("/task:1") + 1).to_device("/task:0")) == 2
        with pytest.raises(tt.errors.UnavailableError, match="before a loss"):
            lost.numpy()


def test_a_frozen_server_is_given_up_and_holds_up_no_other(stock, victim):
    with tt.EagerSession([stock[0], victim.address]) as session:
        x = session.put(2.0, "/task:1")
        session.sync()
        with frozen(victim.pid):
            copy, square = x.to_device("/task:0"), x * x
            assert float(session.put(1.0, "/task:0") + 1) == 2
            with pytest.raises(tt.errors.DeadlineExceededError):
                square.numpy(timeout=0.01)
            with pytest.raises(tt.errors.UnavailableError, match=r"frozen.*outcome .* is unknown"):
                square.numpy()
            with pytest.raises(tt.errors.UnavailableError, match="task:1"):
                copy.numpy()
        eventually(lambda: takes_work(session, "/task:1"), "the return")
        assert float(session.put(3.0, "/task:1").to_device("/task:0")) == 3


def test_ctrl_c_ends_a_wait_for_a_frozen_server(victim):
    code = """
        try:
            with tt.EagerSession() as session:
                print("ready")
                print(input())
                session.put(1.0).numpy()
        except KeyboardInterrupt:
            print("out")
    """
    with script(code, env=environment(TELETENSOR_CLUSTER=victim.address)) as child:
        assert child.stdout.readline() == "ready\n"
        with frozen(victim.pid):
            print("go", file=child.stdin, flush=True)
            assert child.stdout.readline() == "go\n"
            child.send_signal(signal.SIGINT)
            assert (child.stdout.read(), child.wait()) == ("out\n", 0)


def test_a_request_whose_reply_is_lost_is_not_repeated(victim, container, monkeypatch):
    def lose_the_updates_reply(connection, request, enqueue=server.Server.enqueue):
        """Any sooner, and a request with releases could lose its reply, and keep the update from being sent."""
        if any(item.operation.name == "AssignAddVariableOp" for item in request.queue):
            relay.swallows.add("replies")
        return enqueue(connection, request)

    monkeypatch.setattr(server.Server, "enqueue", lose_the_updates_reply)
    names = {"container": container, "shared_name": "count"}
    with Relay(f"127.0.0.1:{victim.port}") as relay, tt.EagerSession([victim.address]) as observer:
        seen = tt.Variable(0, **names)
        with tt.EagerSession([f"tensorflow://{relay.address}"]) as session:
            count = tt.Variable(0, **names)
            count += 1
            eventually(lambda: int(seen) == 1 and relay.swallowed, "the update")
            relay.swallows.clear()
            relay.cut()
            with pytest.raises(tt.errors.UnavailableError, match="unknown"):
                session.sync()
            eventually(lambda: takes_work(session, "/task:0"), "the return")
        assert (int(seen), observer.stats().workers[0].reachable) == (1, True)


def test_a_copy_that_never_arrives_fails_alone_and_is_made_again(on_stock, monkeypatch):
    functions = copies._functions

    def misdirected(x, incarnation, device):
        return functions(x, incarnation, str(on_stock.devices[1]))[0], functions(x, incarnation, device)[1]

    x = on_stock.put(np.ones(2), "/task:1")
    with monkeypatch.context() as patch:
        patch.setattr(copies, "GRACE_SECONDS", 0.2)
        patch.setattr(copies, "_functions", misdirected)
        with pytest.raises(tt.errors.UnavailableError, match="did not arrive"):
            on_stock.execute("Neg", x, device="/task:0")[0].numpy()
    assert on_stock.execute("Neg", x, device="/task:0")[0].numpy().tolist() == [-1, -1]


def test_an_idle_session_renews_its_lease_and_an_expired_one_is_a_loss(stock, monkeypatch):
    monkeypatch.setattr(server, "LEASE_SECONDS", 10)
    monkeypatch.setattr(transport, "_PING_SECONDS", 0.25)
    with tt.EagerSession(stock[:1]) as renewing, tt.EagerSession(stock[:1]) as lapsing:
        kept, lost = renewing.put(1.0), lapsing.put(1.0)
        renewing.sync(), lapsing.sync()
        lapsing._connection.links[0].stream.transport._renewed_at = float("inf")
        renewals, renewer = set(), renewing._connection.links[0].stream.transport
        # A server looks for lapsed leases once a second. Asking it whether it has found one would renew that.
        eventually(lambda: renewals.add(renewer._renewed_at) or len(renewals) > 8, "two leases")
        with pytest.raises(tt.errors.UnavailableError, match="dropped the session"):
            lost.numpy()
        assert float(kept) == 1
