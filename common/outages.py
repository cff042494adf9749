"""The policy that decides when a worker that does not answer is lost. It has no I/O, and the caller supplies the time.

The op stream, transfers and peers all follow it. A worker is lost once its port has refused connections for half a
second, or at most `GRACE_SECONDS` after the last contact. One that can be reached, but never for long enough, is given
up by a `Stall`.
"""

import dataclasses
import enum
import math
from typing import Self

import grpc

from teletensor.common.errors import Error, error_class
from teletensor.common.transport import SILENCE_SECONDS

GRACE_SECONDS = 10
_REFUSAL_SECONDS = 0.5
_SHORTEST_TRY_SECONDS = 1.0
_LONGEST_PAUSE_SECONDS = 0.1
FRUITLESS_TRIES, STALL_SECONDS = 10, 10
SIZE_LIMIT_REMEDY = "nginx refuses more than 1 MiB with HTTP status 413, unless it has `client_max_body_size 0`"


class Symptom(enum.Enum):
    """How a connection failed."""

    BROKEN = enum.auto()  # It was reset or closed.
    REFUSED = enum.auto()  # Nothing listens on the port.
    SILENT = enum.auto()  # It timed out, so the last contact was up to `SILENCE_SECONDS` ago.


class ConnectionDropped(Exception):
    """A call has failed with its connection. Another connection may do better.

    Attributes:
        is_crowded_out: It timed out while the worker answers on another connection, whose data may be in the way.
    """

    def __init__(self, symptom: Symptom, details: str, is_crowded_out: bool = False) -> None:
        super().__init__(details)
        self.is_crowded_out = is_crowded_out
        self.symptom = symptom


class CallFailed(Exception):
    """A call has failed for good: the worker rejected it or is lost, or the caller cancelled it."""

    def __init__(self, reason: str, code: grpc.StatusCode = grpc.StatusCode.UNAVAILABLE) -> None:
        super().__init__(reason)
        self.code = code

    def as_error(self, context: str) -> Error:
        return error_class(self.code.value[0])(f"{context}: {self}")


@dataclasses.dataclass(frozen=True, slots=True)
class Outage:
    """The connections that have failed since the last contact. `Outage()` means that none has.

    Attributes:
        give_up_at: A failure at or after this time loses the worker.
        pause: The seconds to wait before the next try.
        details: Those of the latest failure.
        verdict: Why the worker is lost. Empty while another try is worthwhile.
    """

    give_up_at: float | None = None
    refused_since: float | None = None
    pause: float = 0.0
    details: str = ""
    verdict: str = ""

    def connect_seconds(self, now: float) -> float:
        """How long the next try may take to connect."""
        left = SILENCE_SECONDS if self.give_up_at is None else self.give_up_at - now
        return min(max(left, _SHORTEST_TRY_SECONDS), SILENCE_SECONDS)

    def after(self, drop: ConnectionDropped, now: float) -> Self:
        refused_since = None
        if drop.symptom is Symptom.REFUSED:
            refused_since = now if self.refused_since is None else self.refused_since
        if self.give_up_at is None:
            last_contact = now - SILENCE_SECONDS if drop.symptom is Symptom.SILENT else now
            # A pause and one more try must still fit into the grace period.
            return type(self)(last_contact + GRACE_SECONDS - 1.25 * _SHORTEST_TRY_SECONDS, refused_since, 0, str(drop))
        if drop.is_crowded_out and now >= self.give_up_at:
            return type(self)(details=str(drop))
        verdict = f"it is frozen or unreachable: {drop}" if now >= self.give_up_at else ""
        if refused_since is not None and (verdict or now - refused_since >= _REFUSAL_SECONDS):
            verdict = "its port refuses connections, so its process has ended"
        pause = 0 if verdict else min(2 * self.pause + 0.005, _LONGEST_PAUSE_SECONDS)
        return type(self)(self.give_up_at, refused_since, pause, str(drop), verdict)


@dataclasses.dataclass(frozen=True, slots=True)
class Stall:
    """The connections that have reached the worker since the last progress. `Stall()` means that none has.

    It takes both many tries and some time to give up, so neither a burst of drops nor one slow try does.
    """

    tries: int = 0
    since: float = 0.0
    verdict: str = ""

    @property
    def pause(self) -> float:
        """The seconds to wait before the next try, which may send megabytes again."""
        return 0 if self.tries < FRUITLESS_TRIES else 5 * _LONGEST_PAUSE_SECONDS

    def after(self, details: str, now: float) -> Self:
        """`details` say how one more fruitless connection ended."""
        tries, since, verdict = self.tries + 1, self.since if self.tries else now, ""
        if tries >= FRUITLESS_TRIES and now - since >= STALL_SECONDS:
            verdict = (
                f"{tries} connections in a row dropped before one message got through, the last with: {details}. "
                f"Check any proxy for a limit on size or time. {SIZE_LIMIT_REMEDY}"
            )
        return type(self)(tries, since, verdict)


# For a worker that is presumed gone: the first failure confirms it.
ONE_TRY = Outage(give_up_at=-math.inf)
