"""The one pool of threads that the large kernels of all sessions share.

A job is some numbered parts. The thread that brings a job works on it too, and waits only for parts that a helper has
begun. So no job waits for another, however long that takes. Jobs that run at once divide the threads evenly: between
two parts, a helper leaves a job that has more than its share, and a job that has less invites one.
"""

import contextvars
import queue
import threading
from collections import deque
from collections.abc import Callable

import numpy as np

# NumPy copies rows that are shorter than its buffer into it, which pays only for rows much shorter than its default.
BUFFER_ELEMENTS = 512

# Parts run in a context of their own, where no allocation is refused. So a write in place never stops half way.
_CONTEXT = contextvars.Context()
_CONTEXT.run(np.seterr, all="ignore")
_CONTEXT.run(np.setbufsize, BUFFER_ELEMENTS)


class _Job:
    """`threads` counts its owner and the helpers that it has invited, and `arrivals` those that came in time."""

    def __init__(self, work: Callable[[int], object], count: int) -> None:
        self.work = work
        self.numbers = iter(range(count))
        self.threads = 1
        self.arrivals = 0
        self.is_open = True
        self.departures: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.errors: list[BaseException] = []

    def drop_rest(self) -> None:
        deque(self.numbers, maxlen=0)


class Pool:
    """`size` is how many threads work on a lone job, its owner included."""

    def __init__(self) -> None:
        self.size = 1
        self._helpers: list[threading.Thread] = []
        self._invitations: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._lock = threading.Lock()  # Guards the count of jobs, and the counts in each.
        self._jobs = 0

    def resize(self, size: int) -> None:
        """Call it while no job runs."""
        for _ in self._helpers:
            self._invitations.put(None)
        for helper in self._helpers:
            helper.join()
        self._helpers = [threading.Thread(target=self._serve, name="teletensor-kernel") for _ in range(size - 1)]
        for helper in self._helpers:
            helper.daemon = True
            helper.start()
        self.size = size

    def run(self, work: Callable[[int], object], count: int, alone: bool = False) -> None:
        """Calls `work` with each number below `count`, in any order. If it raises, no part runs after this returns."""
        if alone or count == 1 or self.size == 1:
            _CONTEXT.copy().run(deque, map(work, range(count)), 0)
        else:
            _CONTEXT.copy().run(self._lead, _Job(work, count), count)

    def _lead(self, job: _Job, count: int) -> None:
        with self._lock:
            self._jobs += 1
        try:
            for number in job.numbers:
                while job.threads < min(self.size // self._jobs, count - number):
                    with self._lock:
                        job.threads += 1
                    self._invitations.put(job)
                job.work(number)
        finally:
            job.drop_rest()
            with self._lock:
                self._jobs -= 1
                job.is_open = False
            for _ in range(job.arrivals):
                job.departures.get()
            del job.work  # A helper may still hold the job, and must not seem to share its arrays.
        if job.errors:
            del job.errors[1:]
            raise job.errors.pop()

    def _serve(self) -> None:
        context = _CONTEXT.copy()
        while job := self._invitations.get():
            with self._lock:
                if not job.is_open:
                    continue
                job.arrivals += 1
            context.run(self._help, job)
            job.departures.put(None)

    def _help(self, job: _Job) -> None:
        try:
            for number in job.numbers:
                job.work(number)
                if job.threads * self._jobs > self.size and self._leave(job):
                    return
        except BaseException as error:
            job.errors.append(error)
            job.drop_rest()

    def _leave(self, job: _Job) -> bool:
        with self._lock:
            has_too_many = job.threads * self._jobs > self.size
            job.threads -= has_too_many
            return has_too_many


POOL = Pool()
