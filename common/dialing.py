"""gRPC calls to a worker that outlive a dropped connection, for as long as the policy in `outages` allows.

gRPC tells a refused connection from a silent one only in its error texts. The fault tests check the patterns here.
An exception from a signal handler can leave gRPC's locks held, so a client makes these calls on background threads.
"""

import re
import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self, TypeVar

import grpc

from teletensor.common import heartbeats
from teletensor.common.addresses import Address
from teletensor.common.direct.route import Route
from teletensor.common.names import Lookup
from teletensor.common.outages import ONE_TRY, SIZE_LIMIT_REMEDY, CallFailed, ConnectionDropped, Outage, Stall, Symptom
from teletensor.common.transport import CALL_ID, FINAL, Metadata, open_channel
from teletensor.protos.worker_pb2 import HeartbeatRequest

T = TypeVar("T")

_Code = grpc.StatusCode
_CONNECTION_CODES = (_Code.UNAVAILABLE, _Code.CANCELLED, _Code.INTERNAL, _Code.UNKNOWN)
# gRPC gives this the code of a broken connection, but another call would only bring the same reply.
_UNREADABLE = "Exception deserializing response!"
# The last of each is Windows' wording.
_SILENCE = re.compile("timeout|timed out|deadline exceeded|did not properly respond", re.IGNORECASE)
_REFUSAL = re.compile("connection refused|actively refused", re.IGNORECASE)
_ONE_WAY = "bytes came from the worker, but none reached it"
_TOO_LARGE = re.compile(r"status: 413\b")
_TLS_FAILURE = re.compile(r"CERTIFICATE_VERIFY_FAILED|WRONG_VERSION_NUMBER|verification check failed|not in peer cert")


@dataclass(frozen=True, slots=True)
class Dialer:
    """The credentials and settings with which one side reaches workers."""

    metadata: Metadata = field(default=(), repr=False)
    tls: grpc.ChannelCredentials | None = None
    server_name: str | None = None
    wants_direct: bool = True
    may_dial: Callable[[Address], bool] = lambda _: True  # Limits where the direct connection leads.
    options: tuple[tuple[str, int], ...] = ()  # They override the gRPC options that suit a worker.

    @property
    def asks_for_direct(self) -> bool:
        """Whoever asks for TLS expects every byte to travel inside it."""
        return self.wants_direct and self.tls is None

    def new_call_metadata(self) -> Metadata:
        return (*self.metadata, (CALL_ID, secrets.token_hex(8)))


class Channel:
    """One connection to one worker. It opens on first use, and anew after a failure, which avoids gRPC's backoff.

    Attributes:
        address: A new one takes effect when the connection next opens.
        route: The direct connection to the same worker.
        witnesses: The calls, on either channel of a `pair`, that show the worker to be alive while they last.
        tries: The calls that are under way on this channel.
        one_way: The last connection that was dropped because it carried only the worker's bytes.
    """

    def __init__(self, dialer: Dialer, address: Address) -> None:
        self.dialer = dialer
        self.route = Route(dialer.may_dial)
        self.address = address
        self.witnesses: set[RetryingCall] = set()
        self.tries: set[RetryingCall] = set()
        self.one_way: grpc.Channel | None = None
        self._for_transfers: Channel | None = None
        self._lock = threading.Lock()
        self._open: grpc.Channel | None = None
        self._targets: dict[Address, str] = {}
        self._heartbeat: heartbeats.Listener | None = None
        self._heartbeat_metadata = dialer.new_call_metadata()
        self._is_closed = False

    @classmethod
    def pair(cls, dialer: Dialer, address: Address) -> tuple[Self, Self]:
        """One for a stream, and one for transfers."""
        first, second = cls(dialer, address), cls(dialer, address)
        second.witnesses, first._for_transfers = first.witnesses, second
        return first, second

    def resolve(self, lookup: Lookup, seconds: float) -> float:
        """Prepares the next connection, and returns how many of the seconds are left for opening it.

        While the resolver fails or hangs, as for a container that has gone, its last answer stands.
        """
        if self._open is not None:
            return seconds
        is_known, start = lookup.address in self._targets, time.monotonic()
        try:
            self._targets = {lookup.address: lookup.target(seconds / 4 if is_known else seconds)}
        except OSError as error:
            if not is_known:
                raise ConnectionDropped(Symptom.BROKEN, str(error)) from None
        return max(seconds - (time.monotonic() - start), seconds / 2)

    def start(self, make_call: Callable[[grpc.Channel], Any], connect_seconds: float) -> tuple[Any, grpc.Channel]:
        """Returns the call, and the gRPC channel to `discard` if the call's connection fails."""
        with self._lock:
            if self._is_closed:
                raise CallFailed("the connection was closed")
            dialer, address = self.dialer, self.address
            self._open = self._open or open_channel(
                address, connect_seconds, dialer.tls, dialer.server_name, dialer.options, self._targets.get(address)
            )
            return make_call(self._open), self._open

    def heartbeat(self, channel: grpc.Channel, request: HeartbeatRequest) -> threading.Event:
        """For `make_call`: gives the connection heartbeats, if it has none. Returns `Listener.has_begun`."""
        if self._heartbeat is None or self._heartbeat.was_cut:
            monitor = self.monitor(channel, lambda: self.tries)
            self._heartbeat = heartbeats.Listener(channel, request, self._heartbeat_metadata, monitor)
        return self._heartbeat.has_begun

    def monitor(self, channel: grpc.Channel, is_waiting: Callable[[], object]) -> heartbeats.Monitor:
        def drop() -> None:
            self.one_way = channel
            self.discard(channel)
            if self._for_transfers:  # It may have the same fault, which would cost the next transfer as long again.
                self._for_transfers.discard_if_idle()

        return heartbeats.Monitor(partial(heartbeats.probe, channel, self.dialer.metadata), is_waiting, drop)

    def discard(self, channel: grpc.Channel | None) -> None:
        with self._lock:
            if channel is None or channel is not self._open:
                return
            self._open = self._heartbeat = None
        channel.close()

    def discard_if_idle(self) -> None:
        if not self.tries:
            self.discard(self._open)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        self.discard(self._open)


class RetryingCall:
    """Makes a call, and repeats it after each dropped connection until the worker is lost. Any thread may cancel it.

    A try has two steps: `start(channel)` begins a gRPC call, and `finish(call)` waits for its result.
    """

    def __init__(self, channel: Channel, tries_once: bool = False) -> None:
        self.channel = channel
        self.metadata = channel.dialer.new_call_metadata()
        self._outage = ONE_TRY if tries_once else Outage()
        self._stall = Stall()
        self._is_cancelled = False
        self._why_cancelled = ""
        self._current: Any = None
        self._connection: grpc.Channel  # That of the latest try.

    def run(self, start: Callable[[grpc.Channel], Any], finish: Callable[[Any], T] = lambda call: call.result()) -> T:
        """Returns the result of the first try that keeps its connection, or raises `CallFailed`."""
        while True:
            try:
                return self.try_once(start, finish)
            except ConnectionDropped as drop:
                self.back_off(drop)

    def try_once(
        self, start: Callable[[grpc.Channel], Any], finish: Callable[[Any], T], connect_seconds: float | None = None
    ) -> T:
        """May also raise `ConnectionDropped`, and leaves it to the caller whether to try again."""
        seconds = connect_seconds or self._outage.connect_seconds(time.monotonic())
        self._current = Lookup(self.channel.address)
        if not self._is_cancelled:
            seconds = self.channel.resolve(self._current, seconds)
        if not self._is_cancelled:
            self._current, self._connection = self.channel.start(start, seconds)
            try:
                self.channel.tries.add(self)
                if self._is_cancelled:
                    self._current.cancel()
                return finish(self._current)
            except grpc.FutureCancelledError:
                if not self._is_cancelled:
                    raise ConnectionDropped(Symptom.BROKEN, "its channel was closed") from None
            except grpc.RpcError as error:
                if not self._is_cancelled:
                    raise self._diagnose(error.with_traceback(None), self._connection) from None
            finally:
                self.channel.tries.discard(self)
                self.channel.witnesses.discard(self)
                call, self._current = self._current, None
                call.cancel()
        raise CallFailed(self._why_cancelled)

    def back_off(self, drop: ConnectionDropped) -> None:
        """Pauses before the next try, or raises `CallFailed` if the worker is lost or the tries lead nowhere."""
        now = time.monotonic()
        if self._outage.give_up_at is None:
            self._stall = self._stall.after(str(drop), now)
        self._outage = self._outage.after(drop, now)
        if verdict := self._outage.verdict or self._stall.verdict:
            raise CallFailed(verdict)
        time.sleep(self._outage.pause or self._stall.pause)

    def note_contact(self) -> None:
        """The worker has answered, so the next failure begins a new grace period."""
        self._outage = Outage()

    def note_progress(self) -> None:
        """Some of the work is done, and a later try need not repeat it."""
        self._outage, self._stall = Outage(), Stall()

    def bear_witness(self) -> None:
        """For a try that receives steadily, and so ends soon after the worker does.

        A tunnel may queue all its connections as one. So while this try lasts, the other channel's timeouts are
        blamed on the link, and lose no worker.
        """
        self.channel.witnesses.add(self)

    def monitor(self, is_waiting: Callable[[], object]) -> heartbeats.Monitor:
        """For a try that brings heartbeats. If the monitor drops the connection, the try fails like any other."""
        return self.channel.monitor(self._connection, is_waiting)

    def cancel(self, reason: str = "the call was cancelled") -> None:
        self._why_cancelled = self._why_cancelled or reason
        self._is_cancelled = True
        if call := self._current:
            call.cancel()

    def _diagnose(self, error: grpc.RpcError, channel: grpc.Channel) -> CallFailed | ConnectionDropped:
        code, details = error.code(), error.details() or ""
        if code not in _CONNECTION_CODES or any(item.key == FINAL[0] for item in error.trailing_metadata() or ()):
            return CallFailed(details, code)
        if details == _UNREADABLE:
            return CallFailed("its reply is not a valid message", _Code.DATA_LOSS)
        if _TOO_LARGE.search(details):
            return CallFailed(f"a proxy refused it as too large ({details}). {SIZE_LIMIT_REMEDY}")
        self.channel.discard(channel)
        if _TLS_FAILURE.search(details):
            return CallFailed(f"TLS failed: {details}")
        if _REFUSAL.search(details):
            return ConnectionDropped(Symptom.REFUSED, details)
        is_alive = any(witness.channel is not self.channel for witness in self.channel.witnesses.copy())
        if _SILENCE.search(details):
            return ConnectionDropped(Symptom.SILENT, details, is_crowded_out=is_alive)
        if is_alive:
            self.note_contact()
        return ConnectionDropped(Symptom.BROKEN, _ONE_WAY if channel is self.channel.one_way else details)
