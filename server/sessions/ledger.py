"""Who uses a worker, and what all its sessions have done since it started. The log, status and metrics read it."""

import itertools
import logging
import threading
import time
from collections import Counter
from typing import NamedTuple, Protocol

from teletensor.common.errors import Error
from teletensor.protos.worker_pb2 import Usage
from teletensor.server.execution.context import SessionContext
from teletensor.server.execution.executor import Executor

log = logging.getLogger("teletensor.worker")


class Tenant(Protocol):
    """A session, whatever protocol it speaks."""

    context: SessionContext
    executor: Executor

    def usage(self) -> Usage: ...

    def end(self, error: Error) -> None: ...


class Visit(NamedTuple):
    number: int
    protocol: str
    client: str
    began: float


class Ledger:
    def __init__(self) -> None:
        self.began = time.monotonic()
        self._lock = threading.Lock()  # So that a session that ends is counted once, and totals never fall.
        self._numbers = itertools.count(1)
        self._visits: dict[Tenant, Visit] = {}
        self._past: Counter[str] = Counter()

    def enter(self, tenant: Tenant, protocol: str, client: str = "") -> None:
        with self._lock:
            visit = self._visits[tenant] = Visit(next(self._numbers), protocol, client, time.monotonic())
        task = tenant.context.task.task_name
        facts = {"event": "session_opened", "session": visit.number, "protocol": protocol, "client": client}
        log.info("Session %d opened by %s as %s", visit.number, client or protocol, task, extra=facts | {"task": task})

    def leave(self, tenant: Tenant, reason: object) -> None:
        with self._lock:
            visit, counts = self._visits.pop(tenant, None), _counts_of(tenant)
            if visit is None:
                return
            self._past.update(counts)
        seconds, ops = round(time.monotonic() - visit.began, 3), counts["ops"]
        facts = {"event": "session_ended", "session": visit.number, "seconds": seconds, "reason": str(reason)}
        facts |= {"ops": ops, "failed_ops": counts["failed_ops"]}
        log.info("Session %d ended after %.1f s and %d ops: %s", visit.number, seconds, ops, reason, extra=facts)

    def count(self, name: str) -> None:
        with self._lock:
            self._past[name] += 1

    def visits(self) -> dict[Tenant, Visit]:
        return self._visits.copy()

    def totals(self) -> Counter[str]:
        with self._lock:
            return sum(map(_counts_of, self._visits), self._past.copy())


def _counts_of(tenant: Tenant) -> Counter[str]:
    executor = tenant.executor
    return Counter(
        sessions=1,
        host_ops=sum(dict(tenant.context.host_ops).values()),
        ops=executor.op_count,
        failed_ops=executor.scheduler.failure_count,
        **tenant.context.counts.copy(),
    )
