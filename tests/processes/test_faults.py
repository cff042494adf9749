"""Workers and clients that die, freeze or are interrupted. Every wait must end."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import teletensor as tt
from teletensor.errors import DeadlineExceededError, UnavailableError
from tests.support.helpers import assert_same, describe, eventually, freeze, frozen, script

# Makes a script's large tensors go in chunks from then on.
CHUNKS_ONLY = "chunks_only = lambda: session.devices[0].link.stream.transport.bulk_channel.route.rest()"


@pytest.fixture
def doomed(request):
    with tt.LocalCluster(workers=2, no_direct=getattr(request, "param", False)) as local:
        yield local


@pytest.mark.parametrize("doomed", [False, True], ids=["direct", "chunks"], indirect=True)
def test_a_killed_worker_fails_every_waiter_by_name_and_the_rest_carries_on(doomed):
    with tt.EagerSession(doomed) as session, ThreadPoolExecutor(4) as pool:
        victim, survivor = session.devices
        safe = session.put(1, victim).to_device(survivor)
        session.sync()
        freeze(doomed.pids[0])
        lost = session.put(1, victim) + 1
        dependent = lost.to_device(survivor) + safe
        waits = [pool.submit(lost.numpy), pool.submit(dependent.numpy), pool.submit(session.put, np.ones(1 << 22))]
        os.kill(doomed.pids[0], signal.SIGKILL)
        for wait in [*(wait.result for wait in waits), lambda: lost + 1]:
            with pytest.raises(UnavailableError, match=f"/job:worker/task:0 at {doomed.addresses[0]}"):
                wait()
        assert_same(safe + 1, 2)
        assert [worker.reachable for worker in session.stats().workers] == [False, True]
        session.sync()


@pytest.mark.slow
def test_a_frozen_worker_is_given_up_after_a_quiet_spell_and_while_connecting(doomed):
    with tt.EagerSession(doomed) as session, ThreadPoolExecutor(1) as pool:
        x = session.put(1)
        session.sync()
        time.sleep(14)  # The quiet spell: long enough for gRPC to have stopped pinging, were it not told otherwise.
        with frozen(doomed.pids[0]):
            connecting = pool.submit(tt.EagerSession, doomed, connect_timeout=5)
            dependent = (x + 1).to_device("/task:1")
            for wait in session.sync, dependent.numpy, connecting.result:
                with pytest.raises(UnavailableError, match="task:0"):
                    wait()
            session.close()


@pytest.mark.parametrize("has_work", [False, True])
@pytest.mark.slow
def test_close_mentions_a_lost_worker_only_if_work_was_lost(doomed, has_work):
    session = tt.EagerSession(doomed)
    session.sync()
    freeze(doomed.pids[0])
    if has_work:
        session.put(1)
    os.kill(doomed.pids[0], signal.SIGKILL)
    if has_work:
        with pytest.raises(UnavailableError, match=r"outcome .* unknown"):
            session.close()
    session.close()
    assert describe(doomed, 1).total.tensors == 0


def test_a_timeout_ends_a_wait_and_the_session_survives(session, cluster):
    with frozen(cluster.pids[0]):
        x = session.put(1) + 1
        for wait in (x.numpy, session.sync, session.stats):
            with pytest.raises(DeadlineExceededError, match="task:0"):
                wait(timeout=0.02)
    assert_same(x, 2)


def test_closing_wakes_other_threads(cluster):
    with ThreadPoolExecutor(1) as pool, tt.EagerSession(cluster) as session:
        x = session.put(1)

        def read_for_ever():
            while True:
                x.numpy()

        reading = pool.submit(read_for_ever)
        session.close()
        with pytest.raises(tt.errors.FailedPreconditionError, match="closed"):
            reading.result()


def test_ctrl_c_ends_a_wait_and_spares_the_session_and_its_workers():
    waits = [
        "(x + 1).numpy()",
        "session.sync()",
        "while True: x = x + 0",  # Fills the window.
        "area.get()",
        "tt.function(lambda x: sum([x] * 1000))(x).numpy()",
        "session.put(np.ones(1 << 24))",
        "chunks_only(); session.put(np.ones(1 << 24))",
    ]
    code = f"""
        import os, signal
        {CHUNKS_ONLY}
        cluster = tt.LocalCluster(workers=1)
        session = tt.EagerSession(cluster)
        x, area = session.put(1), tt.StagingArea(["int64"])
        for wait in {waits}:
            os.kill(cluster.pids[0], signal.SIGSTOP)
            os.waitpid(cluster.pids[0], os.WUNTRACED)
            try:
                print("waiting")
                exec(wait)
            except KeyboardInterrupt:
                os.kill(cluster.pids[0], signal.SIGCONT)
                print((x + 1).item(), session.stats().workers[0].bytes < 100)
    """
    with script(code, start_new_session=True) as child:
        for wait in waits:
            assert child.stdout.readline() == "waiting\n", wait
            eventually(lambda: psutil.Process(child.pid).cpu_percent(0.05) == 0, "the client is blocked")
            os.killpg(child.pid, signal.SIGINT)  # As a terminal does.
            assert child.stdout.readline() == "2 True\n", wait
        assert child.communicate()[0] == ""


def test_a_put_times_out_on_a_value_that_is_slow_to_come(session, cluster):
    area = tt.StagingArea(["int64"], device="/task:1")
    with frozen(cluster.pids[0]), pytest.raises(DeadlineExceededError):
        area.put([session.put(1) + 1], timeout=0)
    session.sync()
    assert area.size() == 0


@pytest.mark.parametrize(
    ("step", "check"),
    [
        ("x + 1", "True"),
        ("session.put(np.ones(1 << 19)).numpy()", "True"),
        ("chunks_only(); session.put(np.ones(1 << 19)).numpy()", "True"),
        ("session.run(graph, [y])", "int(session.run(graph, [y])[0]) == 3"),
        ("wide[1:][0] += 1", "int(wide[1]) > 40 and int(wide[0]) == 0"),
        ("got.append(area.get(timeout=0)[0])", "len(got) + area.size() == 5000"),
    ],
    ids=["ops", "transfers", "transfers in chunks", "graph runs", "writes", "gets"],
)
@pytest.mark.slow
def test_ctrl_c_at_any_moment_is_raised_and_breaks_nothing(cluster, step, check):
    code = f"""
        import os, random, signal, threading
        {CHUNKS_ONLY}
        session, graph, moments, got = tt.EagerSession(), tt.Graph(), random.Random(0), []
        x, wide, area = session.put(1), session.put(np.zeros(100)), tt.StagingArea(["int64"])
        y = graph.execute("Identity", graph.execute("Identity", x)[0] + 1, device="/task:1")[0] + 1
        for _ in range(5000):
            session.execute("Stage", [x], **area._attrs)
        session.sync()
        for _ in range(40):
            timer = threading.Timer(moments.uniform(0, 0.004), os.kill, [os.getpid(), signal.SIGINT])
            armed = threading.Lock()
            armed.acquire()
            threading.Thread(target=lambda: armed.acquire() and timer.run()).start()
            try:
                armed.release()
                while True:
                    {step}
            except KeyboardInterrupt:
                session.sync(timeout=30)
        print({check})
    """
    with script(code, cluster) as child:
        assert child.communicate()[0] == "True\n"
