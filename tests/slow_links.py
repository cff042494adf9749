"""Moves data through a buffering tunnel at 1 Mbit/s with 200 ms each way, in real time, and prints how that went.

It fails if a job takes more than 1.2 times as long as its bytes need, or if bytes go twice. All jobs run at once, each
through a tunnel of its own. `python -m tests.slow_links [BYTES_PER_SECOND [JOB...]]`
"""

import itertools
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import teletensor as tt
from teletensor import array_api as xp
from tests.support.relay import TOKEN, RelayedCluster
from tests.support.tunnel import Tunnel

RANDOM = np.random.default_rng(0)


def puts(*sizes):
    def job(session):
        arrays = [RANDOM.integers(0, 256, size, "uint8") for size in sizes]
        totals = xp.stack([session.put(array).sum() for array in arrays])
        assert totals.numpy().tolist() == [array.sum() for array in arrays]
        return sum(sizes)

    return job


def reads(*sizes):
    def job(session):
        for size in sizes:
            assert xp.ones(size, dtype="uint8", device=session.devices[0]).numpy().all()
        return sum(sizes)

    return job


def ops(session):
    x = session.put(0)
    for _ in range(60_000):
        x = x + 1
    assert x.item() == 60_000


JOBS = {
    "upload": puts(8_000_000),
    "two-sockets": puts(9_000_000),
    "puts": puts(*[400_000] * 20),
    "tiny-puts": puts(*[4000] * 1500),
    "mixed": puts(*[1_000_000] * 4, 3_000_000),
    "download": reads(8_000_000),
    "reads": reads(*[1_000_000] * 6),
    "ops": ops,
}


def measure(cluster, rate, name, is_direct, is_one_queue, host):
    with Tunnel(rate, delay=0.2, is_one_queue=is_one_queue) as tunnel:
        if is_direct:
            direct = cluster.direct_relays[0].target
            tunnel.forward(direct, host, int(direct.split(":")[1]))
        label = f"{name:12} {'tcp' if is_direct else 'grpc':5} {'one queue' if is_one_queue else 'in turns':10}"
        try:
            with tt.EagerSession([tunnel.forward(cluster.workers[0].address, host)], token=TOKEN) as session:
                began = time.monotonic()
                payload = JOBS[name](session)
                seconds, sent = time.monotonic() - began, max(tunnel.sent.values())
        except tt.errors.Error as error:
            print(label, error)
            return False
    payload = payload or sent
    print(f"{label} {seconds:6.1f} s  {seconds * rate / payload:.2f} x ideal  {sent / payload:.3f} x bytes")
    return seconds * rate / payload < 1.2 and sent / payload < 1.05


def main(rate=125_000, *names):
    cases = list(itertools.product(names or JOBS, [False, True], [False, True]))
    # As the docs say, downloads on the direct port starve gRPC in a tunnel that has one queue for both.
    cases = [case for case in cases if case not in [("download", True, True), ("reads", True, True)]]
    with RelayedCluster(1, transports=["tcp"]) as cluster, ThreadPoolExecutor(len(cases)) as pool:
        runs = [pool.submit(measure, cluster, float(rate), *case, f"127.0.1.{n}") for n, case in enumerate(cases, 1)]
        return not all(run.result() for run in runs)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
