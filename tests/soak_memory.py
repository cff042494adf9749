"""The soak test's first part: each shape of work on fresh workers, whose peak resident memory is the verdict.

Usage: python -m tests.soak_memory [PATTERN OF NAMES]
"""

import contextlib
import importlib.util
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

import teletensor as tt
from teletensor.errors import ResourceExhaustedError
from tests.support import memory_shapes as shapes

BEYOND_LIMIT_MIB = 300
FLAT_MIB = 300  # Without a limit, for work that makes over 1 GiB in tensors of 2 MiB.


def in_sessions(count, work, cluster):
    """They all stay open, and keep what the work returned, until the last has ended."""
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(count) as pool:
        sessions = [stack.enter_context(tt.EagerSession(cluster)) for _ in range(count)]
        list(pool.map(work, sessions))


def on_two(shape, mib, steps, sessions=1):
    return partial(in_sessions, sessions, lambda session: shape(session, *session.devices, mib, steps))


def fragments(mib, sessions):
    return partial(in_sessions, sessions, lambda it: shapes.fragments(it, it.devices[0], mib / sessions, 1, 50))


def gaps_within_pages(session):
    with contextlib.suppress(ResourceExhaustedError):
        shapes.fragments(session, session.devices[0], 950, 3 / 1024, 2)


def waits_without_end(session):
    waits = [session.execute("Unstage", dtypes=["int64"], shared_name="empty") for _ in range(90_000)]
    with pytest.raises(ResourceExhaustedError, match="--memory-limit"):
        waits[-1][0].numpy(timeout=300)
    session.cancel()
    with contextlib.suppress(ResourceExhaustedError):
        session.sync()


def tele_pipeline(mib, steps, cluster):
    import torch

    import teletensor.torch  # noqa: F401

    with tt.EagerSession(cluster):
        x, total = torch.ones(mib << 18, device="tele:0"), torch.zeros((), device="tele:1")
        for step in range(steps):
            total += (x + step).to("tele:1").sin().exp().max() * 0 + 1
        assert total.item() == steps


def cases():
    """Yields a name, the workers' device, their limit in MiB, and a function of the cluster."""
    has_torch = importlib.util.find_spec("torch") is not None
    for device in ["cpu", "torch:cpu"][: 1 + has_torch]:
        for shape in shapes.PIPELINES:
            yield f"{shape.__name__}, small", device, None, on_two(shape, 2, 600)
            yield f"{shape.__name__}, large", device, 256, on_two(shape, 40, 12)
        yield "slow_consumer, 8 sessions", device, 256, on_two(shapes.slow_consumer, 2, 80, sessions=8)
        yield "uploads, large", device, 256, on_two(shapes.uploads, 50, 10)
        yield "uploads, 24 sessions", device, 256, on_two(shapes.uploads, 1, 50, sessions=24)
        yield "new_scalars", device, None, on_two(shapes.new_scalars, 2, 1200)
        yield "fragments", device, 1024, fragments(900, 1)
        yield "fragments, 2 sessions", device, 1024, fragments(900, 2)
    yield "gaps_within_pages", "cpu", 1024, partial(in_sessions, 1, gaps_within_pages)
    yield "waits_without_end", "cpu", 64, partial(in_sessions, 2, waits_without_end)
    if has_torch:
        yield "tele, small", "torch:cpu", None, partial(tele_pipeline, 2, 600)
        yield "tele, large", "torch:cpu", 256, partial(tele_pipeline, 50, 12)


def resident_mib(cluster, field):
    statuses = (Path(f"/proc/{pid}/status").read_text() for pid in cluster.pids)
    return [int(re.search(rf"{field}:\s*(\d+)", status)[1]) >> 10 for status in statuses]


def main(wanted=""):
    exceeded = []
    for name, device, limit, work in cases():
        if not re.search(wanted, label := f"{name} on {device}, limit {limit}"):
            continue
        flags = {"memory_limit": limit << 20} if limit else {}
        with tt.LocalCluster(2, devices=[device], pytorch=name.startswith("tele"), threads=1, **flags) as cluster:
            idle, started = resident_mib(cluster, "VmRSS"), time.monotonic()
            work(cluster)
            rises = [peak - before for peak, before in zip(resident_mib(cluster, "VmHWM"), idle, strict=True)]
        print(f"{label:<56} {rises} MiB above idle, in {time.monotonic() - started:.0f} s", flush=True)
        if max(rises) > (limit + BEYOND_LIMIT_MIB if limit else FLAT_MIB):
            exceeded.append(label)
    assert not exceeded, f"too much resident memory: {'; '.join(exceeded)}"


if __name__ == "__main__":
    main(*sys.argv[1:])
