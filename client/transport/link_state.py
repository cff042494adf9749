"""The life of a link, as a pure function of its events. It has no I/O, threads or clock; `Stream` acts on it.

| Phase        | Opened   | ConnectionDropped               | CallFailed | Intent.WORK |
|--------------|----------|---------------------------------|------------|-------------|
| OPENING      | OPEN     | (the worker may not be up yet)  | LOST       |             |
| OPEN         |          | RECONNECTING                    | LOST       |             |
| RECONNECTING | OPEN     | LOST, if `Outage` has a verdict | LOST       |             |
| LOST         |          |                                 |            | REOPENING   |
| REOPENING    | OPEN     | LOST                            | LOST       |             |

Resuming also leads to LOST once a `Stall` has a verdict: connections open, but the worker gets no further batch.
An event that the table omits keeps the phase. `Intent.CLOSE` leads from every phase to CLOSED, which is final.
"""

import enum
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from teletensor.common.outages import ONE_TRY, CallFailed, ConnectionDropped, Outage, Stall
from teletensor.protos.worker_pb2 import Opened


class Phase(enum.Enum):
    OPENING = enum.auto()
    OPEN = enum.auto()
    RECONNECTING = enum.auto()  # The worker keeps the session, and no caller sees an error.
    LOST = enum.auto()  # The session's tensors on the worker are gone.
    REOPENING = enum.auto()  # One quick try to start afresh on a lost worker.
    CLOSED = enum.auto()


class Intent(enum.Enum):
    WORK = enum.auto()  # A caller has an op for the worker.
    CLOSE = enum.auto()  # The session was closed, or belongs to the parent of this forked process.


Event: TypeAlias = Opened | ConnectionDropped | CallFailed | Intent


@dataclass(frozen=True, slots=True)
class LinkState:
    """Never changes, so any thread may read it.

    Attributes:
        epoch: Counts the fresh starts. A higher epoch makes the worker drop what is left of a lower one.
        incarnation: The worker process on which to resume, or 0 until one has accepted this epoch.
        outage: Says how long to pause before the next connection, and how long that may take to open.
        cause: Why the worker is lost.
        received: The last batch that the worker had at the latest opening. Every connection has a new one to send.
    """

    phase: Phase = Phase.OPENING
    epoch: int = 0
    incarnation: int = 0
    outage: Outage = field(default_factory=Outage)
    cause: CallFailed | None = None
    received: int = 0
    stall: Stall = field(default_factory=Stall)

    @property
    def wants_connection(self) -> bool:
        return self.phase not in (Phase.LOST, Phase.CLOSED)

    @property
    def may_have_moved(self) -> bool:
        """Whether to look up the address again, in case the worker was restarted elsewhere."""
        return self.phase is Phase.REOPENING or (self.phase is Phase.OPENING and bool(self.outage.details))

    def after(self, event: Event, now: float) -> "LinkState":
        match event:
            case Intent.CLOSE:
                return LinkState(Phase.CLOSED, self.epoch)
            case Intent.WORK if self.phase is Phase.LOST:
                return LinkState(Phase.REOPENING, self.epoch + 1, outage=ONE_TRY)
            case Opened() if self.wants_connection:
                is_stuck = self.phase is Phase.RECONNECTING and event.received == self.received
                stall = self.stall.after(self.outage.details, now) if is_stuck else Stall()
                if stall.verdict:
                    return self.after(CallFailed(stall.verdict), now)
                return LinkState(Phase.OPEN, self.epoch, event.incarnation, received=event.received, stall=stall)
            case CallFailed() if self.wants_connection:
                return LinkState(Phase.LOST, self.epoch, cause=event)
            case ConnectionDropped() if self.wants_connection:
                outage = self.outage.after(event, now)
                if self.phase is Phase.OPENING:  # It never gets a verdict: `connect_timeout` limits this phase.
                    return replace(self, outage=replace(outage, give_up_at=float("inf"), refused_since=None))
                if outage.verdict:
                    return self.after(CallFailed(outage.verdict), now)
                return replace(self, phase=Phase.RECONNECTING, outage=outage)
        return self
