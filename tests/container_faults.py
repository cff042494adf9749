"""Faults of a worker's container in the middle of work. It runs in the `tests` container of the compose cluster.

`.ci/compose` inflicts them: it reads each fault's name from this stdout, and answers with a line when it is done.
"""

import contextlib
import faulthandler
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from random import Random

import numpy as np
import pytest

import teletensor as tt
from teletensor.errors import UnavailableError
from tests.support.helpers import assert_same, await_transports, eventually
from tests.support.workloads import WORKLOADS

VICTIM = "/job:worker/task:1 at worker1:7470"
REMEDIES = {"pause": "unpause", "disconnect": "connect", "kill": "start"}
SHORT_SECONDS = 2
# The promise is 10 s. The rest is for a busy machine.
REPORT_SECONDS = 20


@contextlib.contextmanager
def suffering(fault):
    input(f"{fault}\n")
    yield
    input(f"{REMEDIES[fault]}\n")


@contextlib.contextmanager
def working(session, pool):
    """Runs workloads in the background until the block ends or one fails. Yields their future."""
    has_begun, is_over = threading.Event(), threading.Event()

    def work(random):
        while not is_over.is_set():
            for workload in WORKLOADS:
                workload(session, random)
                has_begun.set()

    future = pool.submit(work, Random(0))
    try:
        assert has_begun.wait(60), future.exception(0)
        yield future
    finally:
        is_over.set()


def heals(session, pool, fault):
    kept = session.put(np.arange(5), session.devices[1])
    with working(session, pool) as work, suffering(fault):
        time.sleep(SHORT_SECONDS)
    work.result()
    session.sync()
    assert_same(kept, np.arange(5))
    return f"healed after {SHORT_SECONDS} s"


def is_reported(session, pool, fault):
    first, victim, last = session.devices
    safe, lost = session.put(1, first), session.put(2, victim)
    (stalled,) = session.execute("Unstage", dtypes=["int64"], device=victim)
    waits = [pool.submit(tensor.numpy) for tensor in (stalled, stalled.to_device(last))]
    with working(session, pool) as work, suffering(fault):
        start = time.monotonic()
        for wait in (*waits, work):
            with pytest.raises(UnavailableError, match=VICTIM):
                wait.result(start + REPORT_SECONDS - time.monotonic())
        seconds = time.monotonic() - start
        assert_same(safe.to_device(last) + 1, 2)
    eventually(lambda: session.stats().workers[1].reachable, "the worker was back")
    with pytest.raises(UnavailableError, match=f"before a loss. Lost {VICTIM}"):
        lost.numpy()
    with contextlib.suppress(UnavailableError):
        session.sync()
    for workload in WORKLOADS:
        workload(session, Random(0))
    assert_same(safe.to_device(victim).to_device(last), 1)
    session.sync()
    return f"reported in {seconds:.1f} s, and the worker then served the session again"


def main():
    faulthandler.dump_traceback_later(400, exit=True)
    checks = [(heals, "pause"), (heals, "disconnect"), *((is_reported, fault) for fault in REMEDIES)]
    with ThreadPoolExecutor(3) as pool, tt.EagerSession() as session:
        await_transports(session, "tcp", "tcp", "tcp")
        for check, fault in checks:
            print(f"{fault}: {check(session, pool, fault)}", file=sys.stderr)


if __name__ == "__main__":
    main()
