"""This process as Ray's driver. Unless the program has started Ray, the first cluster does, and the last stops it."""

import atexit
import logging
import threading
from concurrent.futures import Future
from typing import Protocol

import ray

from teletensor.client.support.deadline import Deadline
from teletensor.client.support.exits import BEFORE_WORKERS_STOP
from teletensor.common.errors import UnavailableError
from teletensor.common.forks import register_at_fork

_LOCAL_START_SECONDS = 10


class Cluster(Protocol):
    def close(self) -> None: ...


class _RayRuntime:
    """The time from one `ray.init()` to its `ray.shutdown()`.

    If we make those calls, a dedicated thread makes them and lives in between. There are two reasons: on Linux a local
    Ray dies with the thread that started it, and `ray.init()` retries a dead address for many minutes and leaves Ray
    half started after Ctrl-C.
    """

    def __init__(self) -> None:
        self._driver_id: Future[str | None] = Future()
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._join_and_leave, name="teletensor-ray-driver", daemon=True)
        if ray.is_initialized():
            self._driver_id.set_result(_driver_id())
        else:
            self._thread.start()

    @property
    def is_pending(self) -> bool:
        return not self._driver_id.done()

    @property
    def is_current(self) -> bool:
        """Becomes false if the program shuts Ray down. Any call to Ray would then silently start a new one."""
        return not (self.is_pending or self._driver_id.exception()) and self._driver_id.result() == _driver_id()

    def await_start(self, deadline: Deadline) -> None:
        try:
            error = self._driver_id.exception(deadline.remaining())
        except TimeoutError:
            raise deadline.exceeded("Ray to start or answer. Check RAY_ADDRESS and `ray status`") from None
        if error:
            raise UnavailableError(f"Cannot start or reach Ray: {error}") from error

    def end(self) -> None:
        self._is_over.set()
        if self._thread.is_alive():
            self._thread.join(_LOCAL_START_SECONDS if self.is_pending else None)

    def _join_and_leave(self) -> None:
        try:
            # At a lower level, Ray warns that it cannot take over SIGTERM from this thread.
            ray.init(include_dashboard=False, logging_level=logging.ERROR)
        except Exception as error:
            self._driver_id.set_exception(error)
            return
        self._driver_id.set_result(_driver_id())
        self._is_over.wait()
        if self.is_current:
            ray.shutdown(wait_for_processes=True)


class Driver:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._clusters: dict[Cluster, _RayRuntime] = {}
        register_at_fork(after_in_child=self._forget)  # A child must not end its parent's workers.
        # Ray's exit handler, registered at its import, would stop the workers before sessions finish their last ops.
        # Exit handlers run newest first, so this one precedes it.
        atexit.register(self._close_all)

    def register(self, cluster: Cluster, deadline: Deadline) -> None:
        """Starts or joins Ray if necessary. Call `unregister` afterwards, even if this raises."""
        with self._lock:
            usable = (it for it in self._clusters.values() if it.is_pending or it.is_current)
            self._clusters[cluster] = runtime = next(usable, None) or _RayRuntime()
        runtime.await_start(deadline)

    def is_running(self, cluster: Cluster) -> bool:
        runtime = self._clusters.get(cluster)
        return runtime is not None and runtime.is_current

    def unregister(self, cluster: Cluster) -> None:
        with self._lock:
            runtime = self._clusters.pop(cluster, None)
            if runtime is not None and runtime not in self._clusters.values():
                runtime.end()

    def _forget(self) -> None:
        self._lock = threading.Lock()
        self._clusters.clear()

    def _close_all(self) -> None:
        for finish in BEFORE_WORKERS_STOP if self._clusters else ():
            finish()
        for cluster in list(self._clusters):
            cluster.close()


def _driver_id() -> str | None:
    """New after each `ray.init()`."""
    return ray.get_runtime_context().get_worker_id() if ray.is_initialized() else None


DRIVER = Driver()
