"""Has one worker record a session's ops, and converts the record's times to the client's clock."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import grpc

from teletensor.client.support.deadline import Deadline
from teletensor.client.transport.link import Link
from teletensor.common.dialing import RetryingCall
from teletensor.common.errors import UnavailableError, UnimplementedError
from teletensor.common.outages import CallFailed
from teletensor.protos import inspection_pb2 as pb
from teletensor.protos.inspection_pb2_grpc import InspectorStub

T = TypeVar("T")

_MAX_PINGS = 12
_PING_NANOSECONDS = 20_000_000


class Offset(NamedTuple):
    """When the worker's clock showed `time`, it was ahead of the client's by between `least` and `most`."""

    time: int
    least: int
    most: int

    @property
    def estimate(self) -> int:
        """On one host both sides read the same clock, so any correction would be an error."""
        return 0 if self.least <= 0 <= self.most else (self.least + self.most) // 2

    @property
    def error(self) -> int:
        return max(abs(bound - self.estimate) for bound in (self.least, self.most))


class Recording:
    """Its methods raise an `Error` if the worker is lost. Times in `record` are the worker's."""

    def __init__(self, link: Link, deadline: Deadline) -> None:
        self.link = link
        self.record = pb.RecordingPart()
        self._stream = link.revived(deadline)
        self._first = self._last = self._run(_compare_clocks, deadline)
        self._run(partial(self._switch, begin=True), deadline)

    @property
    def clock_error(self) -> int:
        return max(self._first.error, self._last.error)

    def collect(self, deadline: Deadline) -> None:
        self._last = self._run(_compare_clocks, deadline)
        request = pb.CollectRequest(session_id=self.link.issuer.session_id)
        self.record = self._run(lambda call: call.run(_call("Collect", request, call), _merged), deadline)

    def stop(self, deadline: Deadline) -> None:
        self._run(partial(self._switch, begin=False), deadline)

    def local(self, time: int) -> int:
        """Converts a worker's time to the client's. It corrects for drift, which can be milliseconds per minute."""
        first, last = self._first, self._last
        drift = (last.estimate - first.estimate) * (time - first.time) // max(last.time - first.time, 1)
        return time - first.estimate - drift

    def _switch(self, call: RetryingCall, begin: bool) -> None:
        request = pb.RecordRequest(session_id=self.link.issuer.session_id, begin=begin)
        call.run(_call("Record", request, call), _result)

    def _run(self, work: Callable[[RetryingCall], T], deadline: Deadline) -> T:
        """Avoids the stream's own wait, which would mark a lost worker as reported, so that `sync` would not raise."""
        if failure := self._stream.failure:
            raise UnavailableError(f"{failure.message}.")
        if self._stream.opened is None:
            raise UnavailableError("It has not answered since the session opened.")
        try:
            return self._stream.call(self._stream.transport.channel, work, deadline)
        except CallFailed as failed:
            if failed.code is grpc.StatusCode.UNIMPLEMENTED:
                raise UnimplementedError(f"{self.link} is too old to record a profile. Upgrade it.") from None
            raise failed.as_error("Asking it failed") from None


def _compare_clocks(call: RetryingCall) -> Offset:
    """The worker reads its clock at some moment within a round trip, so the shortest one tells the offset best.

    The bounds of several cannot be combined, since the clocks drift between them.
    """
    began, offsets = time.monotonic_ns(), []
    for count in range(_MAX_PINGS):
        sent = time.monotonic_ns()
        if count >= 2 and sent - began > _PING_NANOSECONDS:
            break
        theirs = call.run(_call("Clock", pb.ClockRequest(), call), _result).time
        offsets.append(Offset(theirs, theirs - time.monotonic_ns(), theirs - sent))
    return min(offsets, key=lambda it: it.most - it.least)


def _call(method: str, request: object, call: RetryingCall) -> Callable[[grpc.Channel], Any]:
    def start(channel: grpc.Channel) -> Any:
        stub = getattr(InspectorStub(channel), method)
        return getattr(stub, "future", stub)(request, metadata=call.metadata)

    return start


def _result(call: Any) -> Any:
    return call.result()


def _merged(parts: Any) -> pb.RecordingPart:
    whole = pb.RecordingPart()
    for part in parts:
        whole.MergeFrom(part)
    return whole
