"""The process's open sessions: which one a call without a session means, and what exit and fork do to them."""

import atexit
import logging
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from teletensor.client.dispatch.handles import Device
from teletensor.client.dispatch.placer import SCOPES, DeviceLike
from teletensor.client.support.exits import BEFORE_WORKERS_STOP
from teletensor.client.tensor.eager import Eager
from teletensor.common.errors import Error, FailedPreconditionError
from teletensor.common.forks import register_at_fork

log = logging.getLogger("teletensor")


class OpenSession(NamedTuple):
    """`close` takes whether to finish the queued work, and returns a failure that nobody has seen."""

    evaluator: Eager[Any]
    close: Callable[[bool], Error | None]
    disown: Callable[[], None]


OPEN_SESSIONS: dict[object, OpenSession] = {}  # By `EagerSession`, oldest first.
AFTER_CLOSE: list[Callable[[], None]] = []  # For caches to let go of a session, which keeps its cluster alive.
_process_with_grpc: int | None = None


def claim_grpc() -> None:
    """Call this before a session first uses gRPC, which does not survive a fork.

    gRPC's fork handlers try to revive it in the child, and now and then abort or hang a child that would never use it.
    """
    global _process_with_grpc
    _process_with_grpc = _process_with_grpc or os.getpid()
    if is_forked_from_session():
        raise FailedPreconditionError(
            "This process was forked from one that had opened a session, and gRPC does not survive a fork. Start it "
            'with multiprocessing.get_context("spawn"), or fork before the first session.'
        )
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")


def is_forked_from_session() -> bool:
    return _process_with_grpc not in (None, os.getpid())


def evaluator_for(device: DeviceLike | None) -> Eager[Any]:
    """The evaluator of the device's session, else of the innermost device scope, else of the newest open session."""
    session = device.session if isinstance(device, Device) else SCOPES.get().session
    if session is None and (sessions := list(OPEN_SESSIONS.values())):
        return sessions[-1].evaluator
    if found := OPEN_SESSIONS.get(session):
        return found.evaluator
    if isinstance(device, Device):
        device.link.stream.check()  # Says whether the session was closed, or left behind by a fork.
    raise FailedPreconditionError(
        f"{'No session is open' if session is None else 'The session is closed'}. Open an EagerSession first."
    )


@atexit.register
def close_all_sessions() -> None:
    was_interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    for session in list(OPEN_SESSIONS.values()):
        if failure := session.close(not was_interrupted):
            log.error("Closing the session at exit brought a failure to light: %s", failure)


def _disown_all() -> None:
    for session in OPEN_SESSIONS.values():
        session.disown()
    OPEN_SESSIONS.clear()
    for forget in AFTER_CLOSE:
        forget()


BEFORE_WORKERS_STOP.append(close_all_sessions)
register_at_fork(after_in_child=_disown_all)
