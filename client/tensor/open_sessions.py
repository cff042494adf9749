"""The process's open sessions: which one a call without a session means, and what exit and fork do to them."""

import atexit
import logging
import os
import sys
from typing import Any

from teletensor.client.dispatch.handles import Device
from teletensor.client.dispatch.placer import DeviceLike, session_in_scope
from teletensor.common.errors import FailedPreconditionError

log = logging.getLogger("teletensor")

OPEN_SESSIONS: dict[Any, None] = {}  # Each is an `EagerSession`. Oldest first.
_process_with_grpc: int | None = None


def claim_grpc() -> None:
    """Call it before a session first uses gRPC, which does not survive a fork.

    Its handlers try to revive it in the child, and now and then abort or hang one that would never have used it.
    """
    global _process_with_grpc
    _process_with_grpc = _process_with_grpc or os.getpid()
    if _process_with_grpc != os.getpid():
        raise FailedPreconditionError(
            "This process was forked from one that had opened a session, and gRPC does not survive a fork. Start it "
            'with multiprocessing.get_context("spawn"), or fork before the first session.'
        )
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")


def session_for(device: DeviceLike | None) -> Any:
    """The device's own session, else that of the innermost device scope, else the newest open one."""
    if isinstance(device, Device):
        return device.session
    if scoped := session_in_scope():
        return scoped
    if not (sessions := list(OPEN_SESSIONS)):
        raise FailedPreconditionError("No session is open. Open an EagerSession first.")
    return sessions[-1]


@atexit.register
def close_all_sessions() -> None:
    was_interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    for session in list(OPEN_SESSIONS):
        if failure := session._close(finish_work=not was_interrupted):
            log.error("Closing the session at exit brought a failure to light: %s", failure)


def _disown_all() -> None:
    for session in OPEN_SESSIONS:
        session._disown()
    OPEN_SESSIONS.clear()


os.register_at_fork(after_in_child=_disown_all)
