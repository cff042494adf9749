"""Moves values to, from and between a session's devices. Only `fetch` and the waits take a round trip."""

import contextlib
import time
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from teletensor.client.dispatch.handles import Device, Handle, TensorType
from teletensor.client.dispatch.loans import as_loan, copy_weight, loan_bytes
from teletensor.client.dispatch.placer import Placer
from teletensor.client.dispatch.plans import LITERAL_BYTES
from teletensor.client.support import callsite
from teletensor.client.support.deadline import NEVER, Deadline
from teletensor.client.support.interrupts import uninterrupted
from teletensor.client.support.waits import waiting
from teletensor.client.transport.connection import Connection
from teletensor.client.transport.templates import Template, own_template, template_of
from teletensor.common import dtypes
from teletensor.common.dtypes import HostArray
from teletensor.common.errors import Error, InvalidArgumentError
from teletensor.common.ops import OPS
from teletensor.common.packed import key_of
from teletensor.common.placement import DevicePlacementPolicy
from teletensor.common.recovery import COMMIT
from teletensor.common.specs import Shape, spec_of

# Programs read small tables of integers one element at a time, for slice bounds and `if`. The client keeps the
# latest few.
_TABLE_BYTES, _MAX_TABLES = 32 << 10, 64


@contextlib.contextmanager
def naming(op_type: str) -> Iterator[None]:
    """Puts the op's name in front of the message of an error."""
    try:
        yield
    except Error as error:
        raise named(error, op_type) from None


def named(error: Error, op_type: str) -> Error:
    return type(error)(f"{op_type}: {str(error).rstrip('.')}.")


@dataclass(slots=True)
class _Output:
    handle: Handle


class Dispatcher:
    def __init__(
        self, connection: Connection, placer: Placer, policy: DevicePlacementPolicy, asynchronous: bool
    ) -> None:
        self.connection = connection
        self.placer = placer
        self.policy = policy
        self.asynchronous = asynchronous
        self.round_trips = 0
        self.bytes_received = 0
        self._issuer = connection.issuer
        self._tables: deque[weakref.ref[Handle]] = deque()

    def put(self, array: HostArray, device: Device) -> Handle:
        spec = spec_of(dtypes.as_dtype(array.dtype), array.shape, device.name)
        waits, source, kind = self._issuer.waits, callsite.caller(), device.types(spec.dtype)[array.ndim]
        start = time.monotonic_ns() if waits else 0
        bulk = self.connection.bulk[device.link]
        handle = bulk.put(array, spec, source, lambda op_id: Handle(key_of(op_id), kind, array.shape))
        if waits:
            waits.add("put", source, start, handle.key, spec)
        if spec.nbytes <= (_TABLE_BYTES if spec.dtype.kind in "biu" else LITERAL_BYTES):
            handle.constant = array.astype(spec.dtype, order="C")
            if spec.nbytes > LITERAL_BYTES:
                self._tables.append(weakref.ref(handle))
                if len(self._tables) > _MAX_TABLES and (oldest := self._tables.popleft()()):
                    oldest.constant = None
        return handle

    def fetch(self, handle: Handle, deadline: Deadline = NEVER) -> HostArray:
        link, spec = handle.type.device.link, handle.spec
        with waiting(self._issuer.waits, "read", handle.key, spec):
            array = self.connection.bulk[link].fetch(handle.key, spec, deadline)
        link.expect_idle()
        self.count_round_trip(array.nbytes)
        handle.shape = array.shape
        return array

    def wait(self, *handles: Handle, deadline: Deadline = NEVER) -> None:
        """Waits until values on one worker exist, learns their shapes, and raises if one has failed."""
        self.count_round_trip()
        with waiting(self._issuer.waits, "wait", handles[0].key, handles[0].spec):
            answers = handles[0].device.link.stream.read_all([-handle.key for handle in handles], deadline)
        for handle, answer in zip(handles, answers, strict=True):
            handle.shape = tuple(answer.shape)

    def wait_for_flag(self, flag: Handle, *handles: Handle, deadline: Deadline = NEVER) -> bool:
        """As `wait`, and reads a boolean scalar in the same round trip."""
        self.count_round_trip()
        with waiting(self._issuer.waits, "wait", flag.key, flag.spec):
            first, *answers = flag.device.link.stream.read_all([flag.key, *(-it.key for it in handles)], deadline)
        for handle, answer in zip(handles, answers, strict=True):
            handle.shape = tuple(answer.shape)
        return any(first.content)

    def wait_for_op(self, done: Handle) -> None:
        """As `wait`, but an op that is interrupted on a staging area does not stay behind to take an element."""
        try:
            self.wait(done)
        except KeyboardInterrupt:
            done.device.link.stop_waiting(done.key)
            raise

    def count_round_trip(self, bytes_received: int = 0) -> None:
        with self._issuer.lock:
            self.round_trips += 1
            self.bytes_received += bytes_received

    def copy(self, handle: Handle, device: Device, *, explicit: bool = False) -> Handle:
        """The value on `device`. It crosses only if no copy is there yet."""
        if handle.type.device is device:
            return handle
        if handle.type.dtype is dtypes.RESOURCE:
            raise InvalidArgumentError(f"A resource stays on its device, {handle.device}. Copy its value instead.")
        copy = handle.copy_on(device) or self._issue_copy(handle, device, explicit)
        if copy.shape is None:  # The source's may have been learned since.
            copy.shape = handle.shape
        handle.copies = handle.copies or {}
        if handle.copies.get(device) is not copy:
            handle.copies[device] = weakref.ref(copy) if explicit else copy
        return copy

    def completion_on(self, handle: Handle, device: Device) -> Handle:
        """A handle on `device`'s worker that succeeds or fails as `handle` does, without moving its value."""
        self.placer.check_own(handle)
        home = handle.device
        if home.link is device.link:
            return handle
        template = template_of(OPS["NoOp"], (), home.name, (), controls=1, keep_completion=True, counts_as=0)
        return self.copy(self._issue(template, handle, home, is_completion=True), device)

    def commit(self, old: Handle, new: Handle) -> Handle:
        """A handle with the value of `new`. If that fails, `old` stays on the worker as its last good value."""
        shape = old.shape if new.shape is None else new.shape
        (committed,) = self.issue_own(COMMIT, [old, new], [(new.type.wholes.of(shape), shape)])
        committed.constant = new.known_value
        return committed

    def issue_own(
        self, name: str, inputs: Sequence[Handle], outputs: Sequence[tuple[TensorType, Shape | None]], *integers: int
    ) -> list[Handle]:
        """Issues one of the worker's ops "teletensor::...", on the device of its inputs."""
        device = inputs[0].device
        template = own_template(name, device.name, len(inputs), len(integers))
        literals = [dtypes.INT64.type(it).tobytes() for it in integers]
        return self._issue_record(template, device, inputs, outputs, literals)

    def _issue_copy(self, handle: Handle, device: Device, explicit: bool) -> Handle:
        nearby = (handle.copy_on(other) for other in list(handle.copies or ()) if other.link is device.link)
        origin = next(filter(None, nearby), handle)
        is_remote = origin.device.link is not device.link
        if is_remote:
            origin.device.link.stream.check()
        size = loan_bytes(origin.spec, origin.device, device) if is_remote else 0
        inputs = (origin.device.name if is_remote else "",)
        template = template_of(OPS["Identity"], (), device.name, inputs, counts_as=int(explicit), loan_bytes=size)
        if size:
            origin.device.link.make_room()
            device.link.make_room()
            with self._issuer.lock, uninterrupted():  # No op that waits for the loan may come before its copy.
                copy = self._issue_through_loan(template, origin, device)
        else:
            copy = self._issue(template, origin, device)
        with self._issuer.lock:
            device.link.outgoing.issued += copy_weight(handle.spec)
        copy.shape, copy.constant = handle.shape, handle.known_value
        return copy

    def _issue_through_loan(self, template: Template, origin: Handle, device: Device) -> Handle:
        home, size = origin.device, template.message.loan_bytes
        lending = template_of(OPS["Identity"], (), home.name, ("",), counts_as=0, loan_bytes=size)
        loan = as_loan(self._issue(lending, origin, home))
        try:
            return self._issue(template, loan, device)
        except BaseException:
            loan.release()
            raise

    def _issue(self, template: Template, given: Handle, device: Device, is_completion: bool = False) -> Handle:
        """Issues a copy of `given`, or an op that only waits for it."""
        dtype, shape = (dtypes.BOOL, ()) if is_completion else (given.type.dtype, given.shape)
        (handle,) = self._issue_record(template, device, [given], [(device.types(dtype).of(shape), shape)])
        return handle

    def _issue_record(
        self,
        template: Template,
        device: Device,
        inputs: Sequence[Handle],
        outputs: Sequence[tuple[TensorType, Shape | None]],
        literals: Sequence[bytes] = (),
    ) -> list[Handle]:
        """Only the first input may lie on another worker."""
        link, first, source, keys = device.link, inputs[0], callsite.caller(), [handle.key for handle in inputs]
        unused, pin = _Output(first), None if first.device.link is link else first
        while True:
            with self._issuer.lock:
                op_id = self._issuer.take_ids()
                handles = [Handle(key_of(op_id, number), *output) for number, output in enumerate(outputs)]
                if link.try_issue(template, (op_id, source, *keys, *literals), unused, handles[0], pin):
                    return handles
            link.make_room()
