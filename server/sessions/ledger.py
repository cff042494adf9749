"""A worker's open sessions, and totals over all sessions since it started, for the log, status and metrics."""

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


class AnySession(Protocol):
    """A session, whatever protocol it speaks."""

    context: SessionContext
    executor: Executor

    def usage(self) -> Usage: ...

    def end(self, error: Error) -> None: ...


class SessionInfo(NamedTuple):
    number: int
    protocol: str
    client: str
    began: float


class Ledger:
    def __init__(self) -> None:
        self.began = time.monotonic()
        self._lock = threading.Lock()  # So that a session that ends is counted once, and totals never fall.
        self._numbers = itertools.count(1)
        self._open: dict[AnySession, SessionInfo] = {}
        self._ended_totals: Counter[str] = Counter()

    def add(self, session: AnySession, protocol: str, client: str = "") -> None:
        with self._lock:
            info = self._open[session] = SessionInfo(next(self._numbers), protocol, client, time.monotonic())
        task = session.context.task.task_name
        facts = {"event": "session_opened", "session": info.number, "protocol": protocol, "client": client}
        log.info("Session %d opened by %s as %s", info.number, client or protocol, task, extra=facts | {"task": task})

    def remove(self, session: AnySession, reason: object) -> None:
        with self._lock:
            info, counts = self._open.pop(session, None), _counts_of(session)
            if info is None:
                return
            self._ended_totals.update(counts)
        seconds, ops = round(time.monotonic() - info.began, 3), counts["ops"]
        facts = {"event": "session_ended", "session": info.number, "seconds": seconds, "reason": str(reason)}
        facts |= {"ops": ops, "failed_ops": counts["failed_ops"]}
        log.info("Session %d ended after %.1f s and %d ops: %s", info.number, seconds, ops, reason, extra=facts)

    def count(self, name: str) -> None:
        with self._lock:
            self._ended_totals[name] += 1

    def open_sessions(self) -> dict[AnySession, SessionInfo]:
        return self._open.copy()

    def totals(self) -> Counter[str]:
        with self._lock:
            return sum(map(_counts_of, self._open), self._ended_totals.copy())


def _counts_of(session: AnySession) -> Counter[str]:
    executor = session.executor
    return Counter(
        sessions=1,
        host_ops=sum(dict(session.context.host_ops).values()),
        ops=executor.op_count,
        failed_ops=executor.scheduler.failure_count,
        **session.context.counts.copy(),
    )
