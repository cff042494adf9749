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
from typing import Any, TypeVar

import grpc

from teletensor.common.addresses import Address
from teletensor.common.direct.route import Route
from teletensor.common.outages import ONE_TRY, CallFailed, ConnectionDropped, Outage, Symptom
from teletensor.common.transport import CALL_ID, FINAL, Metadata, open_channel

T = TypeVar("T")

_Code = grpc.StatusCode
_CONNECTION_CODES = (_Code.UNAVAILABLE, _Code.CANCELLED, _Code.INTERNAL, _Code.UNKNOWN)
# gRPC gives this the code of a broken connection, but another call would only bring the same reply.
_UNREADABLE = "Exception deserializing response!"
_SILENCE = re.compile("timeout|timed out|deadline exceeded", re.IGNORECASE)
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


class Channel:
    """One connection to one worker. It opens on first use, and anew after a failure, which avoids gRPC's backoff.

    Attributes:
        address: A new one takes effect when the connection next opens.
        route: The direct connection to the same worker.
    """

    def __init__(self, dialer: Dialer, address: Address) -> None:
        self.dialer = dialer
        self.route = Route(dialer.may_dial)
        self.address = address
        self._lock = threading.Lock()
        self._open: grpc.Channel | None = None
        self._is_closed = False

    def start(self, make_call: Callable[[grpc.Channel], Any], connect_seconds: float) -> tuple[Any, grpc.Channel]:
        """Returns the call, and the gRPC channel to `discard` if the call's connection fails."""
        with self._lock:
            if self._is_closed:
                raise CallFailed("the connection was closed")
            dialer = self.dialer
            self._open = self._open or open_channel(
                self.address, connect_seconds, dialer.tls, dialer.server_name, dialer.options
            )
            return make_call(self._open), self._open

    def discard(self, channel: grpc.Channel | None) -> None:
        with self._lock:
            if channel is None or channel is not self._open:
                return
            self._open = None
        channel.close()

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
        self.metadata = (*channel.dialer.metadata, (CALL_ID, secrets.token_hex(8)))
        self._outage = ONE_TRY if tries_once else Outage()
        self._is_cancelled = False
        self._current: Any = None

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
        if not self._is_cancelled:
            seconds = connect_seconds or self._outage.connect_seconds(time.monotonic())
            self._current, channel = self.channel.start(start, seconds)
            try:
                if self._is_cancelled:
                    self._current.cancel()
                return finish(self._current)
            except grpc.FutureCancelledError:
                if not self._is_cancelled:
                    raise ConnectionDropped(Symptom.BROKEN, "its channel was closed") from None
            except grpc.RpcError as error:
                if not self._is_cancelled:
                    raise self._diagnose(error.with_traceback(None), channel) from None
            finally:
                call, self._current = self._current, None
                call.cancel()
        raise CallFailed("the call was cancelled")

    def back_off(self, drop: ConnectionDropped) -> None:
        """Pauses before the next try, or raises `CallFailed` if the worker is lost."""
        self._outage = outage = self._outage.after(drop, time.monotonic())
        if outage.verdict:
            raise CallFailed(outage.verdict)
        time.sleep(outage.pause)

    def note_contact(self) -> None:
        """The worker has answered, so the next failure begins a new grace period."""
        self._outage = Outage()

    def cancel(self) -> None:
        self._is_cancelled = True
        if call := self._current:
            call.cancel()

    def _diagnose(self, error: grpc.RpcError, channel: grpc.Channel) -> CallFailed | ConnectionDropped:
        code, details = error.code(), error.details() or ""
        if code not in _CONNECTION_CODES or any(item.key == FINAL[0] for item in error.trailing_metadata() or ()):
            return CallFailed(details, code)
        if details == _UNREADABLE:
            return CallFailed("its reply is not a valid message", _Code.DATA_LOSS)
        self.channel.discard(channel)
        if _TLS_FAILURE.search(details):
            return CallFailed(f"TLS failed: {details}")
        if "connection refused" in details.lower():
            return ConnectionDropped(Symptom.REFUSED, details)
        return ConnectionDropped(Symptom.SILENT if _SILENCE.search(details) else Symptom.BROKEN, details)
