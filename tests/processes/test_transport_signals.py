"""Wherever a signal finds a caller in the transport, its handler may raise or use the session."""

import contextlib
import io
import itertools
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import teletensor as tt
from teletensor.errors import UnavailableError
from tests.support.helpers import ROOT, assert_same, describe, eventually, failing, script
from tests.support.relay import RelayedCluster
from tests.support.short_limits import lift_limits
from tests.support.signal_points import Interrupt, at_every_point, interrupt

LARGE = np.arange(140_000.0)  # Just too large for the op stream.


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Actions:
    """What a caller may be doing when the signal comes."""

    def __init__(self, session):
        self.session, self.large, self.failed = session, session.put(LARGE), failing(session)
        self.numbers = itertools.count()
        self.failed_read()

    def small_put_and_read(self):
        self.session.put(np.ones(3)).numpy()

    def op(self):
        (self.large.sum() + next(self.numbers)).numpy()

    def large_put(self):
        self.session.put(LARGE)

    def large_put_with_a_progress_bar(self):
        with contextlib.redirect_stderr(Terminal()):
            self.large_put()

    def large_read(self):
        self.large.numpy()

    def failed_read(self):
        with pytest.raises(ValueError, match="division by zero"):
            self.failed.numpy()

    def sync(self):
        self.session.sync()

    def stats(self):
        self.session.stats()


ACTIONS = [name for name in vars(Actions) if not name.startswith("_")]


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    with tt.LocalCluster(1, data_dir=tmp_path_factory.mktemp("data")) as cluster:
        yield cluster


def is_free(lock):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(lambda: lock.acquire(blocking=False) and lock.release() is None).result()


def link_threads():
    return [thread for thread in threading.enumerate() if thread.name == "teletensor-link"]


@pytest.mark.parametrize("action", ACTIONS)
def test_a_handler_that_raises_at_any_point_leaks_nothing(worker, action):
    with tt.EagerSession(worker) as session:
        actions, (link,) = Actions(session), session._connection.links
        for where, has_raised in at_every_point(getattr(actions, action), interrupt):
            assert has_raised, f"the interrupt was swallowed at {where}"
            session.sync(timeout=30)
            assert not link.stream._boxes, where
            assert is_free(link.issuer.lock), where
            eventually(lambda: session.stats().workers[0].bytes == LARGE.nbytes, f"all was freed after {where}")
        assert_same(actions.large, LARGE)


@pytest.mark.parametrize("action", ACTIONS)
@pytest.mark.slow
def test_a_handler_may_use_the_session_at_any_point(worker, action):
    totals = []

    def handler():
        session.sync(timeout=30)
        tt.save({"large": actions.large}, "from-handler")
        totals.append(float((session.put(LARGE) + actions.large).sum().numpy(timeout=30)))

    with tt.EagerSession(worker) as session:
        actions = Actions(session)
        points = list(at_every_point(getattr(actions, action), handler))
        assert totals == [2 * LARGE.sum()] * len(points)
        assert session.stats().workers[0].bytes == LARGE.nbytes


def test_closing_that_is_interrupted_at_any_point_ends_the_threads(worker):
    sessions, others = [tt.EagerSession(worker)], link_threads()
    for where, has_raised in at_every_point(lambda: sessions[-1].close(), interrupt):
        assert has_raised, where
        sessions[-1].close()
        eventually(lambda: len(link_threads()) < len(others), f"the threads ended after {where}")
        sessions.append(tt.EagerSession(worker))
    eventually(lambda: not describe(worker, 0).sessions, "the worker freed every session")


def test_a_signal_that_lands_on_another_thread_still_ends_a_wait(worker):
    with tt.EagerSession(worker) as session, ThreadPoolExecutor(1) as pool:
        (awaited,) = session.execute("Unstage", dtypes=["int64"])
        main = threading.get_ident()

        def signal_this_thread():
            eventually(lambda: sys._current_frames()[main].f_code.co_name == "get_within", "the wait began")
            signal.pthread_kill(threading.get_ident(), signal.SIGUSR1)

        previous = signal.signal(signal.SIGUSR1, lambda *_: interrupt())
        try:
            pool.submit(signal_this_thread)
            with pytest.raises(Interrupt):
                awaited.numpy()
        finally:
            signal.signal(signal.SIGUSR1, previous)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets `kill` prefer one thread")
def test_sigterm_that_lands_on_another_thread_still_stops_a_worker():
    with RelayedCluster(1) as cluster:
        (worker,) = cluster.workers
        describe(cluster.unrelayed, 0)
        eventually(lambda: psutil.Process(worker.pid).status() == psutil.STATUS_SLEEPING, "its main thread waits")
        os.kill(min({it.id for it in psutil.Process(worker.pid).threads()} - {worker.pid}), signal.SIGTERM)
        assert worker.process.wait(30) == 0


def test_a_worker_may_die_and_return_while_a_handler_waits_under_the_issuers_lock(monkeypatch):
    """The test's own thread plays the handler, since that is the thread on which one runs."""
    lift_limits(monkeypatch)
    with RelayedCluster(2) as cluster, tt.EagerSession(cluster.unrelayed) as session, ThreadPoolExecutor(1) as pool:
        first, second = session.devices
        issuer, worker = session._connection.issuer, cluster.workers[0]
        (awaited,) = session.execute("Unstage", dtypes=["int64"], device=first)
        crossing = awaited.to_device(second)
        session.stats()
        with issuer.lock:
            kill = pool.submit(lambda: eventually(lambda: first.link.stream._boxes, "the read began") or worker.kill())
            for tensor in awaited, crossing:
                with pytest.raises(UnavailableError, match="task:0"):
                    tensor.numpy(timeout=30)
            kill.result()
            worker.start()
            taken = issuer.last_id
            assert [it.reachable for it in session.stats(timeout=30).workers] == [True, True]
            assert issuer.last_id > taken, "an op that the handler has interrupted must start over"
            assert_same(session.put(LARGE, first).to_device(second), LARGE)


@pytest.mark.parametrize("raises", [False, True], ids=["uses the session", "raises"])
@pytest.mark.slow
def test_a_signal_at_any_point_of_reopening(raises, monkeypatch):
    lift_limits(monkeypatch)
    with RelayedCluster(1, "--lease=600") as cluster, tt.EagerSession(cluster) as session:

        def lose_the_worker():
            session._connection.links[0].stream.transport.interrupt("a test gave it up")
            eventually(lambda: session._connection.links[0].stream.failure, "the worker was lost")
            with pytest.raises(UnavailableError, match="Lost"):
                session.sync()

        def use():
            assert session.put(2).numpy(timeout=30) == 2

        lose_the_worker()
        for where, has_raised in at_every_point(use, interrupt if raises else use):
            assert has_raised == raises, where
            use()
            lose_the_worker()
        assert describe(cluster.unrelayed, 0).sessions == 1


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.slow
def test_timers_that_fire_at_random_while_a_worker_dies(tmp_path, seed):
    code = f"""
        import contextlib, os, random, signal, sys, threading
        from tests.support.helpers import freeze
        moments, large, uses, losses = random.Random({seed}), np.arange(140_000.0), 0, 0
        session, victim = tt.EagerSession(), int(input())
        safe, doomed = session.devices
        kept, awaited = session.put(large, safe), session.put(1, doomed)

        def handler(*_):
            global uses, losses
            if uses == 30:
                freeze(victim)
                killer = threading.Timer(moments.uniform(0, 0.02), os.kill, [victim, signal.SIGKILL])
                killer.daemon = True  # Starting any other thread takes a lock that an interrupted `join` may hold.
                killer.start()
            try:
                awaited.numpy()
            except tt.errors.UnavailableError:
                losses += 1
            assert (session.put(large, safe) + kept).sum().item() == 2 * large.sum()
            tt.save(dict(kept=kept), "saved", safe)
            session.sync()
            uses += 1
            if uses < 60:
                signal.setitimer(signal.ITIMER_REAL, moments.uniform(0.001, 0.01))

        def start_a_thread():
            (thread := threading.Thread()).start()
            thread.join()

        steps = [lambda: session.put(large, safe), lambda: (session.put(1, safe) + 1).item(), kept.numpy]
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 0.001)
        while uses < 60:
            moments.choice([*steps, session.sync, start_a_thread])()
        print(losses, session.stats().workers[0].tensors)
    """
    with tt.LocalCluster(2, data_dir=tmp_path) as cluster, script(code, cluster, cwd=ROOT) as child:
        assert child.communicate(f"{cluster.pids[1]}\n")[0] == "30 1\n"
