"""A worker that is lost is reported by name and with the cause, and serves the session again once it is back."""

import contextlib
import gc
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import teletensor as tt
from teletensor.errors import UnavailableError
from tests.support.helpers import assert_same, describe, eventually, frozen, tensor_counts
from tests.support.relay import RelayedCluster
from tests.support.short_limits import lift_limits, shorten_limits


@pytest.fixture
def relayed(request):
    with RelayedCluster(2, transports=[getattr(request, "param", "grpc")] * 2) as cluster:
        yield cluster


@pytest.fixture
def lone():
    with RelayedCluster(1, "--lease=0.5") as cluster:
        yield cluster


@contextlib.contextmanager
def ticking():
    """Yields a growing list of the seconds that have passed. A stall of this process counts as one tick."""
    ticks, has_ended = [], threading.Event()

    def tick():
        while not has_ended.wait(0.1):
            ticks.append(0.1)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(tick)
        try:
            yield ticks
        finally:
            has_ended.set()


def waits_on_first_worker(session):
    """One of each kind. They are issued before the fault, or while it lasts."""
    first, second = session.devices
    area, large = tt.StagingArea(["int64"], device=first), session.put(np.ones(1 << 22), first)
    (stalled,) = session.execute("Unstage", dtypes=["int64"], device=first)
    crossing = stalled.to_device(second)
    session.stats()
    return [
        *(area.get, stalled.numpy, crossing.numpy, large.numpy),
        lambda: (large + 1).numpy(),
        lambda: large.to_device(second).numpy(),
        lambda: session.put(np.ones(1 << 22), first),
    ]


@pytest.mark.parametrize(
    ("fault", "relayed", "is_real_time"),
    [
        pytest.param("kill", "unix", True, id="kill-unix"),
        pytest.param("kill", "grpc", True, id="kill-grpc"),
        pytest.param("freeze", "unix", True, id="freeze-unix", marks=pytest.mark.slow),
        pytest.param("freeze", "grpc", False, id="freeze-grpc", marks=pytest.mark.slow),
        pytest.param("cut off", "tcp", False, id="cut off-tcp", marks=pytest.mark.slow),
        pytest.param("cut off", "grpc", True, id="cut off-grpc", marks=pytest.mark.slow),
        pytest.param("silence", "tcp", False, id="silence-tcp", marks=pytest.mark.slow),
        pytest.param("silence", "grpc", True, id="silence-grpc", marks=pytest.mark.slow),
    ],
    indirect=["relayed"],
)
def test_every_waiter_hears_of_it(relayed, fault, is_real_time, monkeypatch):
    if not is_real_time:
        shorten_limits(monkeypatch, relayed.addresses[0])
    cause, limit = ("refuses connections", 1) if fault == "kill" else ("frozen or unreachable", 10)
    cluster = relayed.unrelayed if fault == "kill" else relayed
    with tt.EagerSession(cluster) as session, ThreadPoolExecutor(8) as pool, contextlib.ExitStack() as stack:
        safe, waits = session.put(1, session.devices[1]), waits_on_first_worker(session)
        ticks = stack.enter_context(ticking())
        if fault in ("kill", "freeze"):
            stack.enter_context(frozen(relayed.workers[0].pid))
        paths = relayed.relays, relayed.peer_relays, relayed.direct_relays, relayed.direct_peer_relays
        for relay in [path[0] for path in paths if path] if fault in ("cut off", "silence") else ():
            relay.is_down, relay.swallows = fault == "cut off", {"requests", "replies"}
            if relay.is_down:
                relay.cut()
        futures = list(map(pool.submit, waits))
        if fault == "kill":
            os.kill(relayed.workers[0].pid, signal.SIGKILL)
        messages = []
        for future in futures:
            with pytest.raises(UnavailableError, match=r"/job:worker/task:0 at 127\.0\.0\.") as raised:
                future.result()
            messages.append(str(raised.value))
        # The unit tests have the exact limits. This shows that no longer timeout in gRPC is what ended the waits.
        assert sum(ticks) < limit + 5
        assert cause in messages[0]
        assert_same(safe + 1, 2)


def test_a_restarted_worker_serves_the_session_again_and_what_it_lost_says_so(relayed, monkeypatch):
    lift_limits(monkeypatch)
    with tt.EagerSession(relayed.unrelayed) as session:
        first, second = session.devices
        old, kept = session.put(1, first), session.put(np.ones(100), second)
        variable, area = tt.Variable(1, device=first), tt.StagingArea(["int64"], device=first)
        traced = tt.function(lambda x: (x.to_device(first) + np.ones(100)).to_device(second))
        for _ in range(2):
            assert_same(traced(kept), np.full(100, 2.0))
            with session.device(first):
                assert (kept + 1).sum().item() == 200  # It needs a new copy of `kept`.
            relayed.workers[0].kill()
            with pytest.raises(UnavailableError, match=f"task:0 at {relayed.workers[0].address}"):
                session.sync()
            with pytest.raises(UnavailableError, match="process has ended"):
                session.put(2, first)
            relayed.workers[0].start()
            assert_same(session.put(2, first).to_device(second), 2)
            for use in old.numpy, (old + 1).numpy, old.to_device(second).numpy, variable.numpy, area.get:
                with pytest.raises(UnavailableError, match=r"before a loss. Lost /job:worker/task:0"):
                    use()
        session.sync()
        assert tensor_counts(session) == [0, 1]


@pytest.mark.slow
def test_a_restart_and_a_lease_that_ran_out_have_their_own_messages(lone, monkeypatch):
    lift_limits(monkeypatch)  # The relay refuses no connection, so the restart has to fit into the grace period.
    relay = lone.relays[0]
    with tt.EagerSession(lone):
        named = tt.Variable(5, shared_name="named")
        relay.is_down = True
        relay.cut()
        eventually(lambda: not describe(lone.unrelayed, 0).sessions, "the lease ran out")
        relay.is_down = False
        with pytest.raises(UnavailableError, match=r"lease there ran out, 0\.5 s after"):
            named.numpy()
        named = tt.Variable(0, shared_name="named")
        assert named.item() == 5

        lone.workers[0].kill()
        lone.workers[0].start()
        with pytest.raises(UnavailableError, match="it has restarted"):
            named.numpy()


@pytest.mark.slow
def test_a_worker_that_thaws_after_it_was_given_up_starts_afresh(monkeypatch):
    with RelayedCluster(1, "--lease=600") as cluster:
        shorten_limits(monkeypatch, cluster.workers[0].address)
        with tt.EagerSession(cluster.unrelayed) as session:
            old = session.put(np.ones(1000))
            session.sync()
            with frozen(cluster.workers[0].pid), pytest.raises(UnavailableError, match="unknown"):
                (old + 1).numpy()
            monkeypatch.undo()
            lift_limits(monkeypatch)
            assert_same(session.put(1) + 1, 2)
            assert (describe(cluster.unrelayed, 0).sessions, session.stats().workers[0].bytes) == (1, 0)


@pytest.mark.slow
def test_a_copy_that_failed_for_a_broken_peer_path_is_made_again(relayed):
    with tt.EagerSession(relayed) as session:
        x = session.put([1, 2])
        path = relayed.peer_relays[0]
        path.target = relayed.workers[1].address
        with session.device(session.devices[1]):
            with pytest.raises(UnavailableError, match="task:1 cannot get an input from /job:worker/task:0"):
                (x + 1).numpy()
            path.target = relayed.workers[0].address
            assert_same(x + 1, [2, 3])


@pytest.mark.slow
def test_sigterm_wakes_waiters_with_its_reason(lone):
    with tt.EagerSession(lone) as session, ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(tt.StagingArea(["int64"]).get)
        eventually(lambda: session.stats().ops == 2, "the get was issued")
        lone.workers[0].process.terminate()
        with pytest.raises(UnavailableError, match="shutting down"):
            waiting.result()
        assert lone.workers[0].process.wait() == 0


@pytest.mark.slow
def test_work_that_is_issued_while_a_worker_comes_back_is_lost_with_it(relayed, monkeypatch):
    """A thread may have found the worker there, and queue a graph run only after another thread began to reopen it."""
    lift_limits(monkeypatch)
    with tt.EagerSession(relayed.unrelayed) as session, ThreadPoolExecutor(1) as pool:
        first, second = session.devices
        link, graph = first.link, tt.Graph()
        (negated,) = graph.execute("Neg", np.int64(1), device=second)
        copy = graph.execute("Identity", negated, device=first)
        relayed.workers[0].kill()
        with pytest.raises(UnavailableError):
            session.sync()
        relayed.workers[0].start()
        with frozen(relayed.workers[0].pid):
            reopening = pool.submit(session.stats)
            eventually(lambda: link.newest is not link.stream, "the reopening began")
            link.make_room = lambda: None
            (late,) = session.run(graph, copy)
            del link.make_room
        assert reopening.result().workers[0].reachable
        with pytest.raises(UnavailableError, match="before a loss"):
            late.to_device(second).numpy()
        gc.collect()
        assert tensor_counts(session) == [0, 0]
