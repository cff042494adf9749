"""Profiles and status of workers that are far, full, old or lost."""

import contextlib
import os
import signal
from types import SimpleNamespace

import numpy as np
import pytest

import teletensor as tt
from teletensor import errors
from teletensor.client.monitoring import recordings
from tests.support.helpers import assert_same, frozen, script, status
from tests.support.relay import Relay
from tests.support.traces import Trace

pytestmark = pytest.mark.slow


@contextlib.contextmanager
def altered_worker(change):
    code = f"""
        import time
        from teletensor.__main__ import main
        from teletensor.server.services import inspection
        from teletensor.server.execution import profiling
        {change}
        main(["worker", "--supervised", "--listen=127.0.0.1:0"])
    """
    with script(code) as child:
        yield child.stdout.readline().split()[1]


def test_a_clock_that_is_a_day_ahead_and_runs_fast_is_set_right(tmp_path):
    change = "profiling.now = lambda: time.monotonic_ns() * 101 // 100 + 86400 * 10**9"
    with altered_worker(change) as address, tt.EagerSession([address]) as session:
        x = session.put(np.ones((300, 300)))
        with session.profile(tmp_path / "trace.json"):
            for _ in range(100):
                (x @ x).sum().numpy()
    trace = Trace(tmp_path / "trace.json")
    sums, reads = trace.named("Sum"), trace.named("read at")
    assert len(sums) == len(reads) == 100
    for before, computed, read in zip(reads, sums[1:], reads[1:], strict=False):
        trace.assert_in_order(before.end, computed.start, computed.end, read.end)


def test_the_bounds_on_a_fast_clock_hold_when_a_request_for_its_time_is_held_up(monkeypatch):
    client, delays = SimpleNamespace(now=0), iter([(10**5, 10**5), (10**9, 10**8)])
    monkeypatch.setattr(recordings, "time", SimpleNamespace(monotonic_ns=lambda: client.now))

    def ask_the_time(*_):
        there, back = next(delays)
        client.now += there + back
        return SimpleNamespace(time=(client.now - back) * 101 // 100)

    offset = recordings._compare_clocks(SimpleNamespace(run=ask_the_time))
    assert offset.least <= offset.time // 101 <= offset.most
    assert offset.most - offset.least == 2 * 10**5


def test_ops_past_the_limit_count_only_in_the_summary(tmp_path):
    with altered_worker("profiling.MAX_SPANS = 3000") as address, tt.EagerSession([address]) as session:
        x = session.put(0)
        with session.profile(tmp_path / "trace.json") as profile:
            for _ in range(5000):
                x = x + 1
    assert [total.calls for total in profile.ops] == [5000]
    assert len(Trace(tmp_path / "trace.json").named("AddV2")) == 3000
    assert "lacks the last 2,000 ops" in profile.summary()


def test_a_recording_needs_no_copies_and_gives_its_memory_back():
    with tt.LocalCluster(1, memory_limit="24M") as cluster, tt.EagerSession(cluster) as session:
        large = session.put(np.zeros(2 << 20))
        for _ in range(10):
            with session.profile() as profile:
                large[0] += 1
        assert "lacks" not in profile.summary()
        filler = session.put(np.zeros((7 << 20) + (1 << 19), "uint8"))
        with session.profile() as profile:
            large[0] += 1
        assert "lacks the last" in profile.summary()
        assert (large[0].item(), filler[0].item()) == (11, 0)


def test_an_older_worker_is_named():
    change = "inspection.INSPECTOR = 'another.Service'"
    with altered_worker(change) as address, tt.EagerSession([address]) as session:
        for _ in range(2):
            with pytest.raises(errors.UnimplementedError, match=f"{address} is too old"), session.profile():
                pass
        assert_same(session.put(1), 1)
        code, output = status(None, "--timeout=60", address)
        assert (code, "older worker" in output) == (1, True)


def test_a_worker_that_is_slow_to_list_its_state_is_not_unreachable():
    change = "quick = inspection.status_of; inspection.status_of = lambda *asked: time.sleep(4.5) or quick(*asked)"
    with altered_worker(change) as address:
        assert status(None, "--timeout=4", address)[0] == 0


def test_a_profile_outlives_a_dropped_connection(cluster):
    with (
        contextlib.closing(Relay(cluster.addresses[0])) as relay,
        tt.EagerSession([relay.address], token=cluster.token) as session,
        session.profile() as profile,
    ):
        for number in range(3):
            assert_same(session.put(number) + 1, number + 1)
            relay.cut()
    assert [total.calls for total in profile.ops] == [3]


def test_a_lost_worker_leaves_a_gap_and_its_loss_still_raises(tmp_path):
    with tt.LocalCluster(2) as cluster, tt.EagerSession(cluster) as session:
        with session.profile(tmp_path / "trace.json") as profile:
            (session.put(1, "/task:1").to_device("/task:0") + 1).numpy()
            os.kill(cluster.pids[1], signal.SIGKILL)
        assert "no record from /job:worker/task:1" in profile.summary()
        trace = Trace(tmp_path / "trace.json")
        assert len(trace.named("AddV2")) == len(trace.named("int64[] to")) == len(trace.about["gaps"]) == 1
        with session.profile() as profile:
            session.put(1) + 1
        assert [total.calls for total in profile.ops] == [1]
        with pytest.raises(errors.UnavailableError, match="task:1"):
            session.sync()


def test_ctrl_c_gives_the_trace_so_far_without_waiting_for_a_frozen_worker(cluster, tmp_path):
    with tt.EagerSession(cluster) as session:
        with contextlib.ExitStack() as stack, pytest.raises(KeyboardInterrupt), session.profile(tmp_path / "it.json"):  # noqa: PT012
            (session.put(1) + 1).numpy()
            stack.enter_context(frozen(cluster.pids[1]))
            raise KeyboardInterrupt
        trace = Trace(tmp_path / "it.json")
    assert len(trace.named("AddV2")) == 1
    assert "Timed out" in trace.about["gaps"][0]
