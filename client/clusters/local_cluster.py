"""Worker processes on this machine: `LocalCluster`, and the child process that Ray's actors also start."""

import atexit
import contextlib
import functools
import os
import secrets
import subprocess
import sys
import weakref
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any, Self

from teletensor.client.support.exits import BEFORE_WORKERS_STOP
from teletensor.common.errors import FailedPreconditionError, InvalidArgumentError, UnavailableError, UnimplementedError
from teletensor.common.forks import register_at_fork
from teletensor.common.sizes import BLAS_THREAD_VARIABLES, DEFAULT_MEMORY_PERCENT, MAX_THREADS, usable_cores

STOP_SECONDS = 3
NO_WORKER_ON_WINDOWS = (
    "A worker does not run on Windows. Start one on Linux or in WSL, and give its address to EagerSession or in "
    "TELETENSOR_CLUSTER."
)
_USAGE_ERROR = 2  # The exit status with which click refuses a command line.

# Each cluster's finalizer and workers.
_running: "MutableMapping[LocalCluster, tuple[Any, list[WorkerProcess]]]" = weakref.WeakKeyDictionary()


class LocalCluster:
    """Starts workers on loopback, guarded by a random token. They stop with `close()`, or when this process ends.

    Args:
        workers: How many processes.
        devices: The devices of each, as `teletensor worker --device` takes them.
        flags: Other flags of `teletensor worker`, with `_` for `-`. `data_dir`, in which `load` and `save` work,
            defaults to the current folder; None leaves the workers without one. `memory_limit` is for each worker; by
            default the workers share the default limit of one worker. With `tensorflow=True` there is no token, and so
            no `data_dir` unless it is given.
    """

    def __init__(self, workers: int = 2, devices: Sequence[str] = ("cpu",), **flags: Any) -> None:
        check_cluster(workers, devices)
        if sys.platform == "win32":
            raise UnimplementedError(NO_WORKER_ON_WINDOWS)
        self.token = token_for(flags)
        if self.token:  # Without a token, every user of this machine could read and write the folder.
            with contextlib.suppress(FileNotFoundError):  # The current folder may have been deleted.
                flags.setdefault("data_dir", os.getcwd())
        if flags.get("memory_limit") is None:
            flags["memory_limit"] = f"{DEFAULT_MEMORY_PERCENT / workers:f}%"
        flags = {"listen": "127.0.0.1:0", "device": devices, **flags}
        self._launch = functools.partial(WorkerProcess, flags, self.token, threads=usable_cores() // workers)
        self._workers: list[WorkerProcess] = []
        self._stop = weakref.finalize(self, stop_all, self._workers)
        self._stop.atexit = False  # Finalizers would run before sessions have finished their work.
        _running[self] = self._stop, self._workers
        try:
            for _ in range(workers):
                self._workers.append(self._launch())
            self.addresses = [worker.await_address("A local worker") for worker in self._workers]
        except BaseException:
            self.close()
            raise
        self.pids = [worker.process.pid for worker in self._workers]

    def restart(self, index: int) -> None:
        """Stops a worker if it still runs, and starts a new one. Sessions that were given this cluster find it."""
        if not self._stop.alive:
            raise FailedPreconditionError("The cluster is closed. Start a new one.")
        if index not in range(len(self._workers)):
            raise InvalidArgumentError(f"The workers are numbered from 0 to {len(self._workers) - 1}, not {index!r}.")
        stop_all([self._workers[index]])
        self._workers[index] = worker = self._launch()
        self.addresses[index], self.pids[index] = worker.await_address("A local worker"), worker.process.pid

    def close(self) -> None:
        """Stops the workers, and waits until they are gone. Safe to repeat."""
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<LocalCluster of {len(self._workers)} workers{'' if self._stop.alive else ', closed'}>"


def check_cluster(workers: int, devices: Sequence[str]) -> None:
    if isinstance(workers, bool) or not isinstance(workers, int) or workers < 1:
        raise InvalidArgumentError(f"A cluster has one or more workers, not {workers!r}.")
    if not devices:
        raise InvalidArgumentError("A worker has one or more devices, as in devices=['cpu'].")


def token_for(flags: Mapping[str, Any]) -> str | None:
    if "token_file" in flags:
        raise InvalidArgumentError("This cluster makes its own token. Read it from `.token`.")
    return None if flags.get("tensorflow") else secrets.token_urlsafe(32)


class WorkerProcess:
    """A worker as a child process. It stops when its stdin closes, which happens however its parent ends.

    Args:
        flags: The flags of `teletensor worker`, with `_` for `-`.
        threads: Its share of the cores, for kernels and for BLAS, unless the flags or the environment say otherwise.
    """

    def __init__(self, flags: Mapping[str, Any], token: str | None, threads: int) -> None:
        share = min(max(threads, 1), MAX_THREADS)
        if flags.get("threads") is None and "OMP_NUM_THREADS" not in os.environ:
            flags = {**flags, "threads": share}
        # -P keeps the user's files, such as a `queue.py` in the current folder, out of the worker's imports.
        command = [sys.executable, "-P", "-m", "teletensor", "worker", "--supervised", *_arguments(flags)]
        environment = os.environ | {"TELETENSOR_TOKEN": token or ""}
        if not any(name in environment for name in BLAS_THREAD_VARIABLES):
            environment |= dict.fromkeys(BLAS_THREAD_VARIABLES, str(flags["threads"]))
        # A separate process session keeps the terminal's Ctrl-C from reaching the worker.
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, env=environment, start_new_session=True
        )

    def await_address(self, name: str) -> str:
        """Reads the worker's address from its stdout, or raises why it did not start. `name` is used in the error."""
        process = self.process
        assert process.stdout is not None
        with process.stdout:
            line = process.stdout.readline().decode().strip()
        status, _, text = line.partition(" ")
        if status == "listening":
            return text
        kind = InvalidArgumentError if process.wait() == _USAGE_ERROR else UnavailableError
        raise kind(f"{name} did not start: {text or f'it exited with status {process.returncode}; see stderr'}")

    def close_pipes(self) -> None:
        for pipe in (self.process.stdin, self.process.stdout):
            assert pipe is not None
            pipe.close()


def stop_all(workers: Sequence[WorkerProcess]) -> None:
    """Stops the workers, and returns when they have exited."""
    for worker in workers:
        worker.close_pipes()
        worker.process.terminate()
    for worker in workers:
        with contextlib.suppress(subprocess.TimeoutExpired):
            worker.process.wait(STOP_SECONDS)
        worker.process.kill()
        worker.process.wait()


def _arguments(flags: Mapping[str, Any]) -> list[str]:
    arguments = []
    for name, given in flags.items():
        flag = f"--{name.replace('_', '-')}"
        for value in given if isinstance(given, list | tuple) else [given]:
            if value is not None and value is not False:
                arguments.append(flag if value is True else f"{flag}={value}")
    return arguments


@atexit.register
def _close_all() -> None:
    for finish in BEFORE_WORKERS_STOP:
        finish()
    for cluster in list(_running):
        cluster.close()


def _disown_all() -> None:
    """A forked child must neither stop its parent's workers, nor keep them alive by holding their stdin."""
    for stop, workers in _running.values():
        stop.detach()
        for worker in workers:
            worker.close_pipes()


register_at_fork(after_in_child=_disown_all)
