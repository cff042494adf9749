"""The Ray actor that holds one worker's resources, and runs the worker as its child. Neither outlives the other.

Ray restarts actors, so a dead worker is restarted by making its actor exit. The worker has a process of its own,
because it tunes the allocator and the interpreter's threads, and should share neither with Ray.
"""

import logging
import math
import os
import socket
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import ray

from teletensor.client.clusters.local_cluster import WorkerProcess, stop_all
from teletensor.common.addresses import parse_address
from teletensor.common.errors import InvalidArgumentError, UnavailableError
from teletensor.common.sizes import DEFAULT_MEMORY_PERCENT

log = logging.getLogger("teletensor")

_PAUSE_SECONDS = 0.05


@dataclass(frozen=True, slots=True)
class WorkerSpec:
    """The workers that a cluster wants. `needs` has the amounts of Ray's resources that each takes, without zeros."""

    workers: int
    needs: Mapping[str, float]
    flags: Mapping[str, Any]
    token: str | None = field(repr=False)

    def room_in(self, resources: Mapping[str, float]) -> int:
        """How many of the workers one node with these resources can hold."""
        # Without rounding, 0.3 CPUs would hold only two workers of 0.1.
        counts = [int(round(resources.get(name, 0) / amount, 6)) for name, amount in self.needs.items()]
        return min([self.workers, *counts])


class Location(NamedTuple):
    address: str
    pid: int


class WorkerActor:
    """It serves two calls at a time, since one call is always waiting in `locate`."""

    def __init__(self, spec: WorkerSpec) -> None:
        context = ray.get_runtime_context()
        node = next(node for node in ray.nodes() if node["NodeID"] == context.get_node_id())
        host = node["NodeManagerAddress"]
        flags = {**spec.flags, "listen": f"[{host}]:0" if ":" in host else f"{host}:0"}
        if flags.get("memory_limit") is None:
            share = f"{DEFAULT_MEMORY_PERCENT / max(spec.room_in(node['Resources']), 1):f}%"
            flags["memory_limit"] = int(spec.needs.get("memory", 0) * DEFAULT_MEMORY_PERCENT / 100) or share
        self._is_stopping = threading.Event()
        self._worker = WorkerProcess(flags, spec.token, threads=math.floor(spec.needs.get("CPU", 0)))
        # `locate` returns this. An error raised here would reach the cluster as text, without its type.
        self._outcome: Location | InvalidArgumentError | UnavailableError
        try:
            self._outcome = Location(self._worker.await_address(f"A worker on {host}"), self._worker.process.pid)
        except InvalidArgumentError as error:
            self._outcome = error
        except UnavailableError as error:
            if context.was_current_actor_reconstructed:  # It has started before, so the cause may be temporary.
                _exit_for_restart(str(error))
            self._outcome = error

    def locate(self, other_than: Location | None) -> Location | Exception | None:
        """Where the worker is, or why it did not start, or None once it has been stopped.

        If the worker is dead or at `other_than`, this actor never answers. Ray repeats the call on the restarted actor.
        """
        if isinstance(self._outcome, Exception):
            return self._outcome
        process = self._worker.process
        while self._outcome != other_than and process.poll() is None:
            if _is_listening(self._outcome.address):
                return self._outcome
            time.sleep(_PAUSE_SECONDS)
        status = process.wait()
        if not self._is_stopping.is_set():
            _exit_for_restart(f"The worker at {self._outcome.address} ended with status {status}")
        return None

    def stop(self) -> None:
        self._is_stopping.set()
        stop_all([self._worker])


def _is_listening(address: str) -> bool:
    """A dying process still appears to run, but only a live worker greets or closes cleanly, with or without TLS."""
    host, port = parse_address(address)
    try:
        with socket.create_connection((host.strip("[]"), port)) as connection:
            connection.shutdown(socket.SHUT_WR)
            connection.recv(1)
    except OSError:
        return False
    return True


def _exit_for_restart(reason: str) -> NoReturn:
    """Ray restarts only an actor that crashes, and not one that exits cleanly."""
    log.warning("%s. Its Ray actor exits, to be restarted.", reason.rstrip("."))
    os._exit(1)
