"""A worker as a child process, which stops when its stdin closes, and so when its parent ends in any way."""

import contextlib
import os
import secrets
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from teletensor.common.errors import InvalidArgumentError, UnavailableError

STOP_SECONDS = 3
_BLAS_THREADS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
_USAGE_ERROR = 2  # The exit status with which click refuses a command line.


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
    """Starts at once.

    Args:
        flags: Those of `teletensor worker`, with `_` for `-`.
        threads: For BLAS, unless the environment says how many.
    """

    def __init__(self, flags: Mapping[str, Any], token: str | None, threads: int) -> None:
        # -P keeps the user's files, such as a `queue.py` in the current folder, out of the worker's imports.
        command = [sys.executable, "-P", "-m", "teletensor", "worker", "--supervised", *_arguments(flags)]
        environment = os.environ | {"TELETENSOR_TOKEN": token or ""}
        if not any(name in environment for name in _BLAS_THREADS):
            environment |= dict.fromkeys(_BLAS_THREADS, str(max(threads, 1)))
        # A session of its own keeps the terminal's Ctrl-C from reaching the worker.
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, env=environment, start_new_session=True
        )

    def await_address(self, name: str) -> str:
        """The worker's stdout carries its address, or why it did not start. `name` is for the error."""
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
    """Returns when they are gone."""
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
