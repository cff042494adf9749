"""Measures peak memory as Linux reports it, in a fresh client and fresh workers."""

import json
import textwrap

from tests.support.helpers import environment, script

HARNESS = """
import json, os, re, signal, zlib
del os.environ["MALLOC_ARENA_MAX"]  # Workers set up their own allocator.
cluster = tt.LocalCluster(**flags)
session = tt.EagerSession(cluster)
first, second = session.devices[0], session.devices[-1]

def peaks():
    session.sync()
    statuses = (open(f"/proc/{pid}/status").read() for pid in (os.getpid(), *cluster.pids))
    return np.array([int(re.search(r"VmHWM:\\s*(\\d+)", status)[1]) for status in statuses])
"""


def growth(warm_up, work, **flags):
    """Returns how many MiB the peak memory of the client and of each worker rises during `work`."""
    report = "print(json.dumps(((peaks() - before) / 1024).tolist()))"
    parts = [f"flags = {flags}", HARNESS, warm_up, "before = peaks()", work, report]
    # By default glibc keeps a few freed chunks for each of gRPC's threads, which adds a random 25 to 45 MiB.
    with script("\n".join(map(textwrap.dedent, parts)), env=environment(MALLOC_ARENA_MAX="1")) as child:
        output = child.communicate()[0]
    assert child.returncode == 0
    return json.loads(output)
