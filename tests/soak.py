"""Long use, judged by the workers' resident memory. Usage: python -m tests.soak SECONDS

32 sessions at a time open, work and close on three workers, whose memory, threads and files must stay flat. Some
clients are killed. `soak_memory.py` has the soak test's other part.
"""

import contextlib
import itertools
import os
import statistics
import sys
import tempfile
import threading
import time
import traceback
from random import Random
from types import SimpleNamespace

import psutil

import teletensor as tt
from tests.support.helpers import describe, environment, eventually, process
from tests.support.relay import TOKEN, Worker
from tests.support.workloads import WORKLOADS

CLIENTS, SESSIONS_EACH = 8, 4
SECONDS_PER_KILL = 10
# Each measure, and by how much its median may grow from the second quarter of the run to the last.
MEASURES = {
    "MiB": (lambda worker: worker.memory_info().rss / 2**20, 1.10),
    "threads": (psutil.Process.num_threads, 1.10),
    "files": (psutil.Process.num_fds, 1.15),
}


def be_client(seed):
    """Prints a dot per session. It exits at the first error, or when its parent has gone."""

    def use_sessions(random):
        try:
            while True:
                with tt.EagerSession() as session:
                    for workload in random.choices(WORKLOADS, k=random.randint(1, 3)):
                        workload(session, random)
                print(end=".", flush=True)
        finally:
            traceback.print_exc()
            os._exit(1)

    for number in range(SESSIONS_EACH):
        threading.Thread(target=use_sessions, args=(Random(f"{seed} {number}"),), daemon=True).start()
    sys.stdin.read()
    os._exit(0)


def keep_busy(cluster, seconds, dots):
    """Yields about once a second, and kills every client in the end."""
    seeds, kills = itertools.count(), 0
    with contextlib.ExitStack() as stack:

        def start_client():
            code = f"from tests.soak import be_client; be_client({next(seeds)})"
            return stack.enter_context(process("-c", code, env=environment(cluster, OMP_NUM_THREADS="1"), stdout=dots))

        clients = [start_client() for _ in range(CLIENTS)]
        eventually(lambda: describe(cluster, 0).sessions >= (CLIENTS - 1) * SESSIONS_EACH, "clients began", timeout=120)
        start = time.monotonic()
        while (elapsed := time.monotonic() - start) < seconds:
            time.sleep(1)
            assert all(client.poll() is None for client in clients), "a client failed"
            yield
            if elapsed > (kills + 1) * SECONDS_PER_KILL:
                kills += 1
                clients.pop(0).kill()
                clients.append(start_client())
    print(f"{dots.tell():,} sessions ended cleanly, and {kills} clients with {SESSIONS_EACH} each were killed")


def soak(workers, seconds):
    cluster = SimpleNamespace(addresses=[worker.address for worker in workers], token=TOKEN)
    series, sessions = {(index, name): [] for index in range(len(workers)) for name in MEASURES}, []
    with tempfile.TemporaryFile() as dots:
        for _ in keep_busy(cluster, seconds, dots):
            sessions.append(describe(cluster, 0).sessions)
            for (index, name), samples in series.items():
                samples.append(MEASURES[name][0](psutil.Process(workers[index].pid)))
    print(f"Open at a time: {statistics.median(sessions):.0f} (median). Medians by quarter of the run:")
    grown = []
    for (index, name), samples in series.items():
        size = len(samples) // 4
        quarters = [statistics.median(samples[number * size :][:size]) for number in range(4)]
        print(f"worker {index} {name:>8}", *(f"{median:6.0f}" for median in quarters))
        if quarters[3] > quarters[1] * MEASURES[name][1]:
            grown.append(f"worker {index}'s {name}")
    assert not grown, f"not flat: {', '.join(grown)}"
    for index, worker in enumerate(workers):
        eventually(lambda: not describe(cluster, index).sessions, "the leases ran out")  # noqa: B023
        eventually(lambda: not worker.busy_threads(), "the sessions' threads ended")  # noqa: B023
    print("Flat, and no session or busy thread is left")


def main(seconds):
    workers = [Worker("--lease=2") for _ in range(3)]
    with contextlib.ExitStack() as stack:
        for worker in workers:
            stack.callback(worker.kill)
            worker.start()
        soak(workers, seconds)


if __name__ == "__main__":
    main(float(sys.argv[1]))
