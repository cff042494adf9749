"""When a session's lease runs out, on a clock that the tests supply."""

import queue
import threading

import pytest

from teletensor.server.sessions.lease import Lease
from teletensor.server.sessions.settings import DEFAULT_LEASE_SECONDS


class Tenancy:
    """A lease whose clock moves only while the lease waits. A new stream comes at `returns_at`."""

    def __init__(self, returns_at=None, stall=0):
        self.now, self.held, self.expiries = 0, [], []
        self._returns_at, self._stall, self._threads = returns_at, stall, queue.SimpleQueue()
        self.lease = Lease(DEFAULT_LEASE_SECONDS, self.held.append, lambda: self.expiries.append(self.now), self._wait)

    def lose_stream(self):
        self.lease.take()()
        self._threads.get().join()

    def _wait(self, event, seconds):
        self._threads.put(threading.current_thread())
        self.now, self._stall = self.now + seconds + self._stall, 0
        if self._returns_at is not None and self.now >= self._returns_at:
            self.lease.take()
        return event.is_set()


def test_it_runs_out_12_seconds_after_the_stream_has_ended():
    tenancy = Tenancy()
    tenancy.lose_stream()
    assert (tenancy.held, tenancy.expiries) == ([True, False], [pytest.approx(12)])


def test_a_lease_does_not_run_while_it_is_paused():
    tenancy = Tenancy(returns_at=100)
    with tenancy.lease.paused():
        tenancy.lose_stream()
    assert (tenancy.now, tenancy.expiries) == (pytest.approx(100, abs=0.2), [])
    tenancy = Tenancy()
    with tenancy.lease.paused():
        pass
    tenancy.lose_stream()
    assert tenancy.expiries == [pytest.approx(12)]


def test_a_stream_at_the_last_moment_keeps_the_session():
    tenancy = Tenancy(returns_at=11.99)
    tenancy.lose_stream()
    assert (tenancy.held, tenancy.expiries) == ([True, False, True], [])


def test_time_for_which_the_worker_was_stalled_does_not_count():
    tenancy = Tenancy(stall=1000)
    tenancy.lose_stream()
    assert tenancy.expiries == [pytest.approx(1012)]


def test_the_end_of_a_stream_that_was_replaced_changes_nothing():
    tenancy = Tenancy()
    let_go = tenancy.lease.take()
    tenancy.lease.take()
    let_go()
    assert (tenancy.held, tenancy.now) == ([True, True], 0)


def test_a_stream_that_comes_after_the_end_starts_no_timer():
    tenancy = Tenancy()
    tenancy.lease.stop()
    tenancy.lease.take()()
    assert (tenancy.held, tenancy.now) == ([True], 0)
