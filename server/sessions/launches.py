"""Reports ops to the client as finished only once their kernels have finished, so `sync()` also waits for GPUs.

The executor does not wait for that. It treats an op as finished once it is launched, since later work on the device
queues behind it.
"""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from teletensor.server.devices.device import Accelerator


class Launches:
    def __init__(
        self, used: set[Accelerator], report: Callable[[int, int], None], fail: Callable[[Exception], None]
    ) -> None:
        """`used` grows with the devices that the session works on. `fail` is called if one of them fails."""
        self._used = used
        self._report = report
        self._fail = fail
        self._lock = threading.Lock()
        self._settled = self._launched = self._finished = 0
        self._is_wait_due = False
        self._waiter = ThreadPoolExecutor(1, thread_name_prefix="teletensor-launches")

    def progress(self, settled: int, finished: int) -> None:
        with self._lock:
            self._settled, self._launched = settled, finished
            if all(accelerator.is_idle() for accelerator in self._used):  # As after a read. It saves a second reply.
                self._finished = finished
            self._report(settled, self._finished)
            if finished <= self._finished or self._is_wait_due:
                return
            self._is_wait_due = True
        try:
            self._waiter.submit(self._await_kernels)
        except RuntimeError:  # Out of threads, so the executor does the waiting.
            self._await_kernels()

    def close(self) -> None:
        """Returns once all progress has been reported."""
        self._waiter.shutdown()

    def _await_kernels(self) -> None:
        with self._lock:
            launched, self._is_wait_due = self._launched, False
        try:
            for accelerator in self._used.copy():
                accelerator.synchronize()
        except Exception as error:
            self._fail(error)
            return
        with self._lock:
            self._finished = max(self._finished, launched)
            self._report(self._settled, self._finished)
