"""Progress bars for long transfers, if stderr is a terminal.

The caller only counts bytes. A thread per transfer does all the drawing, so Ctrl-C never lands in the middle of it.
"""

import contextlib
import functools
import queue
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from teletensor.client.support.interrupts import uninterrupted
from teletensor.common.queues import Inbox, get_within

if TYPE_CHECKING:
    from rich.progress import Progress

T = TypeVar("T")

DELAY_SECONDS = 0.5
_FRAME_SECONDS = 0.1
_ERASE_SECONDS = 1
_LABEL_CHARS = 40
_rows_lock = threading.Lock()  # Only the drawing threads take it.


@dataclass(slots=True)
class Transfer:
    label: str
    total: int
    done: int = 0

    def reach(self, done: int) -> None:
        self.done = done


def show(label: str, total: int, work: Callable[[Transfer], T]) -> T:
    """Returns `work(transfer)` once the bar is gone, so that what is printed next starts on a clean line.

    It is no context manager, since Ctrl-C could come before `__exit__` has done anything, and leave the bar running.
    """
    transfer = Transfer(label, total)
    if not _stderr_is_terminal():
        return work(transfer)
    ended: queue.SimpleQueue[None] = queue.SimpleQueue()
    erased: Inbox[None] = Inbox()

    def watch() -> None:
        try:
            with contextlib.suppress(OSError, ValueError):  # The terminal has gone, or stderr was closed.
                _draw_until(ended, transfer)
        finally:
            erased.put(None)

    try:
        with uninterrupted():
            threading.Thread(target=watch, name="teletensor-progress", daemon=True).start()
        return work(transfer)
    finally:
        ended.put(None)
        with contextlib.suppress(queue.Empty):
            erased.get_within(_ERASE_SECONDS)


def _draw_until(ended: "queue.SimpleQueue[None]", transfer: Transfer) -> None:
    if _arrives(ended, DELAY_SECONDS) or _program_has_display():
        return
    with _rows_lock:
        bars = _shared_bars()
        row = bars.add_task(_printable(transfer.label), total=transfer.total, completed=transfer.done)
    try:
        while not _arrives(ended, _FRAME_SECONDS) and not _program_has_display():
            bars.update(row, completed=min(transfer.done, transfer.total), refresh=True)
    finally:
        with _rows_lock:
            if len(bars.tasks) > 1:
                bars.remove_task(row)
            else:
                _shared_bars.cache_clear()
                bars.stop()


@functools.cache
def _shared_bars() -> "Progress":
    """Starts the display in which the bars of all threads are drawn as one block."""
    from rich import progress
    from rich.console import Console

    console = Console(file=sys.stderr)
    console.quiet = not console.is_interactive  # A dumb terminal cannot erase.
    bars = progress.Progress(
        progress.SpinnerColumn("line"),
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    bars.start()
    console.show_cursor()  # Otherwise a kill would leave the shell without a cursor.
    return bars


def _stderr_is_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):
        return False


def _program_has_display() -> bool:
    """Two live displays overwrite each other's lines, so ours gives way to one that the program shows with rich.

    Never call this on a caller's thread: `threading.enumerate` holds the lock that starting any thread needs.
    """
    # Such a display replaces the standard streams, or refreshes from a thread, or both.
    signs = (sys.stdout, sys.stderr, *threading.enumerate())
    return any(type(sign).__module__.startswith("rich.") for sign in signs)


def _printable(label: str) -> str:
    text = "".join(char if char.isprintable() else repr(char)[1:-1] for char in label)
    return text if len(text) <= _LABEL_CHARS else f"{text[: _LABEL_CHARS - 3]}..."


def _arrives(box: "queue.SimpleQueue[None]", seconds: float) -> bool:
    try:
        get_within(box, seconds)
    except queue.Empty:
        return False
    return True
