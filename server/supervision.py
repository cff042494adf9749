"""Ends a worker's process when it can no longer serve, so that its clients hear of it and it can be restarted.

A fault that concerns one request is caught where it happens. Any other leaves a thread dead, whether ours or gRPC's,
and whoever depends on that thread would wait for ever.
"""

import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import NoReturn

log = logging.getLogger("teletensor.worker")

_LONGEST_STOP_SECONDS = 30


def exit_if_a_thread_dies() -> None:
    report_unraisable = sys.unraisablehook

    def on_unraisable(event: "sys.UnraisableHookArgs") -> None:
        # A thread that fails before its first line is reported here, and the caller of its `start` never returns.
        if "in thread started by" in (event.err_msg or ""):
            _exit_for("a new thread", event.exc_value)
        report_unraisable(event)

    threading.excepthook = lambda event: _exit_for(f"thread {getattr(event.thread, 'name', '?')}", event.exc_value)
    sys.unraisablehook = on_unraisable


def run_then_exit(serve: Callable[[], int], stop: Callable[[], None]) -> NoReturn:
    """Exits with the status that `serve` returns. If `stop` hangs, SIGALRM ends the process."""
    try:
        status = serve()
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_LONGEST_STOP_SECONDS)
        stop()
        log.info("Stopped", extra={"event": "stopped"})
    except BaseException as error:
        _exit_for("the main thread", error)
    # A kernel cannot be interrupted, and finalizing the interpreter or BLAS under one can hang or crash.
    os._exit(status)


def _exit_for(thread: str, error: BaseException | None) -> NoReturn:
    """It does not stop the server first, which needs threads and memory."""
    try:
        facts = {"event": "thread_died"}
        log.error("Exiting, to be restarted: %s died of %r", thread, error, exc_info=error, extra=facts)
    except MemoryError:
        os.write(2, b"Exiting, to be restarted: a thread died, and there is no memory left\n")
    finally:
        os._exit(1)
