"""Worker processes on this machine."""

import atexit
import contextlib
import os
import sys
import weakref
from collections.abc import Sequence
from typing import Any, Self

from teletensor.client.clusters.worker_process import WorkerProcess, check_cluster, stop_all, token_for
from teletensor.common.sizes import DEFAULT_MEMORY_PERCENT

_running: "weakref.WeakSet[LocalCluster]" = weakref.WeakSet()


class LocalCluster:
    """Starts workers on loopback, guarded by a random token. They stop with `close()`, or when this process ends.

    Args:
        workers: How many processes.
        devices: The devices of each, as `teletensor worker --device` takes them.
        flags: Other flags of `teletensor worker`, with `_` for `-`. `data_dir`, in which `load` and `save` work, is
            the current folder unless it is given; None leaves the workers without one. `memory_limit` is for each
            worker; by default they divide what a single one would take. With `tensorflow=True` there is no token, and
            so no `data_dir` unless it is given.
    """

    def __init__(self, workers: int = 2, devices: Sequence[str] = ("cpu",), **flags: Any) -> None:
        check_cluster(workers, devices)
        self.token = token_for(flags)
        if self.token:  # Or every user of this machine could read and write the folder.
            with contextlib.suppress(FileNotFoundError):  # The current folder may have been deleted.
                flags.setdefault("data_dir", os.getcwd())
        if flags.get("memory_limit") is None:
            flags["memory_limit"] = f"{DEFAULT_MEMORY_PERCENT / workers:f}%"
        flags = {"listen": "127.0.0.1:0", "device": devices, **flags}
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        self._workers: list[WorkerProcess] = []
        self._stop = weakref.finalize(self, stop_all, self._workers)
        self._stop.atexit = False  # Finalizers would run before sessions have finished their work.
        _running.add(self)
        try:
            for _ in range(workers):
                self._workers.append(WorkerProcess(flags, self.token, threads=cores // workers))
            self.addresses = [worker.await_address("A local worker") for worker in self._workers]
        except BaseException:
            self.close()
            raise
        self.pids = [worker.process.pid for worker in self._workers]

    def close(self) -> None:
        """Stops the workers, and waits until they are gone. Safe to repeat."""
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<LocalCluster of {len(self._workers)} workers{'' if self._stop.alive else ', closed'}>"


@atexit.register  # Before the sessions' own handler is, and so it runs after that.
def _close_all() -> None:
    for cluster in list(_running):
        cluster.close()


def _disown_all() -> None:
    """A forked child must neither stop its parent's workers, nor keep them alive by holding their stdin."""
    for cluster in _running:
        cluster._stop.detach()
        for worker in cluster._workers:
            worker.close_pipes()


os.register_at_fork(after_in_child=_disown_all)
