"""`Profile`: what a session's workers ran, and where its client waited, during a `with` block."""

import contextlib
import json
import os
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self, TextIO

from teletensor.client.monitoring.recordings import Recording
from teletensor.client.monitoring.timeline import Timeline
from teletensor.client.support import callsite
from teletensor.client.support.deadline import NEVER, Deadline
from teletensor.client.support.tables import Table, as_html, as_text, left_out, show_seconds
from teletensor.client.support.waits import WaitLog, waiting
from teletensor.client.transport.connection import Connection
from teletensor.common import errors

_CLEANUP_SECONDS = 2.0
_WAITS_SHOWN = 10


@dataclass(frozen=True, slots=True)
class OpTotal:
    """The runs of one op type on one device."""

    op_type: str
    device: str
    calls: int
    seconds: float


class Profile:
    """Made by `EagerSession.profile`. Its results are available once the block has ended."""

    def __init__(self, connection: Connection, path: str | os.PathLike[str] | None) -> None:
        self._connection = connection
        self._path = None if path is None else _absolute(path)
        self._log = WaitLog()
        self._recordings: list[Recording] = []
        self._gaps: list[str] = []
        self._entered = self._began = self._ended = 0

    def __enter__(self) -> Self:
        connection, issuer = self._connection, self._connection.issuer
        connection.check()
        if connection.is_tensorflow:
            raise errors.UnimplementedError("A TensorFlow server records no profile for us. Use TensorFlow's profiler.")
        if self._path is not None:
            with _writing(self._path, "a"):  # A bad path should fail now, and not after the work.
                pass
        with issuer.lock:
            if issuer.waits is not None or self._entered:
                raise errors.FailedPreconditionError("A session has one profile at a time, and each serves once.")
            issuer.waits, self._entered = self._log, time.monotonic_ns()
        try:
            connection.settle(NEVER)
            for link in connection.links:
                with self._noting_gap(link, errors.UnavailableError):
                    self._recordings.append(Recording(link, NEVER))
        except BaseException:
            self._stop()
            raise
        self._began = time.monotonic_ns()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """After an exception, the trace covers what has run so far, which helps to show why a program was stuck."""
        was_interrupted = error is not None
        try:
            if not was_interrupted:
                with waiting(self._log, "end of profile"):
                    self._connection.settle(NEVER)
        except BaseException:
            was_interrupted = True
            raise
        finally:
            self._collect(was_interrupted)

    @property
    def ops(self) -> list[OpTotal]:
        """The time in kernels, by op type and device, longest first."""
        self._check_ended()
        totals = (
            OpTotal(total.op_type, total.device, total.calls, total.nanoseconds / 1e9)
            for recording in self._recordings
            for total in recording.record.totals
        )
        return sorted(totals, key=lambda total: -total.seconds)

    def summary(self) -> str:
        """Tables of the time by op type, and of the client's longest waits by source line."""
        return as_text(self._tables())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the trace, for ui.perfetto.dev or chrome://tracing."""
        self._check_ended()
        errors_us = {it.link.task: it.clock_error / 1000 for it in self._recordings}
        about = json.dumps({"gaps": self._gaps, "clock_error_us": errors_us})
        with _writing(_absolute(path), "w") as file:
            file.write(f'{{"otherData": {about}, "traceEvents": [')
            for number, event in enumerate(Timeline(self._entered, self._log.waits, self._recordings).events()):
                file.write(f"{',' * bool(number)}\n{json.dumps(event)}")
            file.write("\n]}\n")

    def __repr__(self) -> str:
        if not self._ended:
            return f"<Profile, {'running' if self._began else 'not begun'}>"
        return f"<Profile of {sum(total.calls for total in self.ops):,} ops in {self._duration()}>"

    def _repr_html_(self) -> str | None:
        return as_html(self._tables()) if self._ended else None

    def _collect(self, was_interrupted: bool) -> None:
        self._ended = time.monotonic_ns()
        try:
            for recording in self._recordings:
                with self._noting_gap(recording.link, errors.Error):
                    recording.collect(Deadline(_CLEANUP_SECONDS) if was_interrupted else NEVER)
                if dropped := recording.record.dropped:
                    self._gaps.append(f"The trace lacks the last {dropped:,} ops of {recording.link}.")
        finally:
            self._stop()
        if dropped := sum(count for count, _ in self._log.totals.copy().values()) - len(self._log.waits):
            self._gaps.append(f"The trace lacks the client's last {dropped:,} waits.")
        if self._path is not None:
            self.save(self._path)

    def _stop(self) -> None:
        try:
            for recording in self._recordings:
                with contextlib.suppress(errors.Error):  # Then its recording ends with the session.
                    recording.stop(Deadline(_CLEANUP_SECONDS))
        finally:
            self._connection.issuer.waits = None

    @contextlib.contextmanager
    def _noting_gap(self, link: object, kind: type[errors.Error]) -> Iterator[None]:
        try:
            yield
        except kind as error:
            self._gaps.append(f"There is no record from {link}: {error}")

    def _tables(self) -> list[Table]:
        calls: Counter[str] = Counter()
        seconds: dict[str, float] = {}
        for total in self.ops:
            calls[total.op_type] += total.calls
            seconds[total.op_type] = seconds.get(total.op_type, 0) + total.seconds
        whole = sum(seconds.values()) or 1
        ops = [
            (op_type, calls[op_type], show_seconds(time), show_seconds(time / calls[op_type]), f"{time / whole:.1%}")
            for op_type, time in sorted(seconds.items(), key=lambda item: -item[1])
        ]
        longest = sorted(self._log.totals.copy().items(), key=lambda item: -item[1][1])
        waits = [
            (kind, count, show_seconds(nanoseconds / 1e9), callsite.describe(source))
            for (kind, source), (count, nanoseconds) in longest[:_WAITS_SHOWN]
        ]
        return [
            Table(
                f"Ops in {self._duration()}", ["Op", ">Calls", ">Total", ">Mean", ">Share"], ops, " ".join(self._gaps)
            ),
            Table("The client's waits", ["Wait", ">Calls", ">Total", "At"], waits, left_out(len(longest) - len(waits))),
        ]

    def _duration(self) -> str:
        return show_seconds((self._ended - self._began) / 1e9)

    def _check_ended(self) -> None:
        if not self._ended:
            raise errors.FailedPreconditionError("A profile has results after its `with` block, not before or inside.")


def _absolute(path: object) -> str:
    if not isinstance(path, str | os.PathLike):
        raise errors.InvalidTypeError(f"A trace goes to a path, such as 'trace.json', not to {path!r:.80}.")
    return os.path.abspath(os.path.expanduser(path))


@contextlib.contextmanager
def _writing(path: str, mode: str) -> Iterator[TextIO]:
    try:
        with open(path, mode, encoding="ascii") as file:
            yield file  # type: ignore[misc]
    except (OSError, ValueError) as error:
        raise errors.FileSystemError(f"Cannot write the trace: {error}.") from None
