"""Issues ops: places them, infers their outputs, brings their inputs over, and never waits for a result.

All that depends only on an op, its attrs and its inputs' specs is worked out once, as a `Plan`.
"""

import contextlib
import functools
import time
import weakref
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from teletensor.client.dispatch.handles import Device, Handle
from teletensor.client.dispatch.placer import Placer
from teletensor.client.support import callsite
from teletensor.client.support.deadline import NEVER, Deadline
from teletensor.client.support.waits import waiting
from teletensor.client.transport.bulk import MAX_VALUE_WEIGHT
from teletensor.client.transport.connection import Connection
from teletensor.client.transport.templates import Template, template_of
from teletensor.common import dtypes
from teletensor.common.dtypes import HostArray
from teletensor.common.errors import Error, InvalidArgumentError
from teletensor.common.ops import OPS
from teletensor.common.ops.attrs import Attrs
from teletensor.common.ops.binding import BoundOp, bind_flat, flat_args
from teletensor.common.ops.registry import Op
from teletensor.common.packed import OUTPUT_BITS, key_of
from teletensor.common.placement import DevicePlacementPolicy, PlacementWarning, judge
from teletensor.common.specs import TensorSpec, spec_of

Input: TypeAlias = Handle | HostArray

# Host values up to this size travel inside their op's record, and a tensor this small is remembered for inference.
LITERAL_BYTES = 256
MAX_PLANS = 8192


@dataclass(frozen=True, slots=True)
class Plan:
    """If an op without outputs keeps its completion, `outputs` is that. `consuming` is for one that overwrites.

    A direct plan has one output, which is data, and inputs that are all on its device or travel with it.
    """

    bound: BoundOp
    device: Device
    template: Template
    consuming: Template | None
    outputs: Sequence[TensorSpec]
    warnings: Sequence[str]
    is_direct: bool


class Issued(NamedTuple):
    """`done` succeeds or fails with the op. An op without outputs has one only if it was asked to keep it."""

    outputs: list[Handle]
    done: Handle | None


_NOTHING = Issued([], None)


@contextlib.contextmanager
def naming(op_type: str) -> Iterator[None]:
    """Puts the op's name in front of a complaint."""
    try:
        yield
    except Error as error:
        raise named(error, op_type) from None


def named(error: Error, op_type: str) -> Error:
    return type(error)(f"{op_type}: {str(error).rstrip('.')}.")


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
        # Plans for repeats of a call, under keys that cost less to build than checking the call again.
        self.shortcuts: dict[Hashable, Any] = {}
        self._plans: dict[Hashable, Plan] = {}

    def issue(self, plan: Plan, inputs: Sequence[Input], controls: Sequence[Handle] = ()) -> Issued:
        device, source = plan.device, callsite.caller(3)
        local = self.bring(plan, inputs)  # These live until the op is queued, so that no release can come before it.
        if controls:
            local += [self.signal(done, device) for done in controls]
        operands = [given.key if isinstance(given, Handle) else given for given in local]
        key = device._link.issue(plan.template, source, operands) << OUTPUT_BITS
        if not plan.outputs:
            return _NOTHING
        handles = [Handle(device, key + number, spec) for number, spec in enumerate(plan.outputs)]
        return Issued([] if plan.template.message.keep_completion else handles, handles[0])

    def bring(self, plan: Plan, inputs: Sequence[Input]) -> list[Handle | bytes]:
        """Each input on the op's device, or as the bytes that travel with the op."""
        device = plan.device
        for warning in plan.warnings:
            callsite.warn(PlacementWarning(warning))
        return [
            given if type(given) is Handle and given.device is device else self._bring(given, device)
            for given in inputs
        ]

    def overwrite(self, plan: Plan, box: list[Handle], consume: bool, others: Sequence[Handle | bytes]) -> None:
        """Issues an op on the handle in `box`, and puts its output there. Make room first, and hold the lock."""
        device, (spec,) = plan.device, plan.outputs
        operands = [box[0].key, *[given.key if isinstance(given, Handle) else given for given in others]]
        template = plan.consuming if consume and plan.consuming else plan.template
        device._link.issue_in_place(
            template, callsite.caller(3), operands, box, lambda op_id: Handle(device, op_id << OUTPUT_BITS, spec)
        )

    def remember(self, key: Hashable, shortcut: Any) -> None:
        if len(self.shortcuts) >= MAX_PLANS:
            self.shortcuts.clear()
        self.shortcuts[key] = shortcut

    def plan(
        self,
        op: Op,
        inputs: Sequence[Input],
        attrs: Attrs,
        requested: Device | None,
        controls: int = 0,
        keep_completion: bool = False,
    ) -> Plan:
        specs = tuple([self.spec(given) for given in inputs])
        values = _const_values(op, inputs)
        fingerprint = tuple([(position, value.dtype, value.tobytes()) for position, value in values.items()])
        key = (op, tuple(attrs.items()), specs, fingerprint, requested, controls, keep_completion)
        plan = self._plans.get(key)
        if plan is None:
            if len(self._plans) >= MAX_PLANS:
                self._plans.clear()
            with naming(op.name):
                device = self.placer.choose([given for given in inputs if isinstance(given, Handle)], requested)
                plan = self._plans[key] = self._new_plan(op, specs, values, attrs, device, controls, keep_completion)
        return plan

    def spec(self, given: Input) -> TensorSpec:
        """A host value's spec has no device."""
        if not isinstance(given, Handle):
            return spec_of(given.dtype if given.dtype.isnative else dtypes.as_dtype(given.dtype), given.shape, "")
        if given.device.session is not self.placer.first.session:
            raise InvalidArgumentError(
                f"A {given.spec} tensor on {given.device} belongs to another session. Move it over with "
                "session.put(tensor.numpy())."
            )
        return given.spec

    def put(self, array: HostArray, device: Device) -> Handle:
        spec = spec_of(dtypes.as_dtype(array.dtype), array.shape, device.name)
        waits, source = self.connection.issuer.waits, callsite.caller()
        start = time.monotonic_ns() if waits else 0
        handle = self.connection.bulk[device._link].put(array, spec, source, lambda n: Handle(device, key_of(n), spec))
        if waits:
            waits.add("put", source, start, handle.key, spec)
        if spec.nbytes <= LITERAL_BYTES:
            handle.constant = array.astype(spec.dtype)
        return handle

    def fetch(self, handle: Handle, deadline: Deadline) -> HostArray:
        with waiting(self.connection.issuer.waits, "read", handle.key, handle.spec):
            array = self.connection.bulk[handle.device._link].fetch(handle.key, handle.spec, deadline)
        handle.device._link.expect_idle()
        with self.connection.issuer.lock:
            self.round_trips += 1
            self.bytes_received += array.nbytes
        if handle.spec.shape is None:
            handle.spec = spec_of(handle.spec.dtype, array.shape, handle.spec.device)
        return array

    def wait(self, *handles: Handle, deadline: Deadline = NEVER) -> None:
        """Waits until values on one worker exist, learns their shapes, and raises if one has failed."""
        self.count_round_trip()
        with waiting(self.connection.issuer.waits, "wait", handles[0].key, handles[0].spec):
            answers = handles[0].device._link.stream.read_all([-handle.key for handle in handles], deadline)
        for handle, answer in zip(handles, answers, strict=True):
            handle.spec = spec_of(handle.spec.dtype, tuple(answer.shape), handle.spec.device)

    def wait_for_op(self, done: Handle) -> None:
        """As `wait`, but an op that is interrupted on a staging area does not stay behind to take an element."""
        try:
            self.wait(done)
        except KeyboardInterrupt:
            done.device._link.stop_waiting(done.key)
            raise

    def count_round_trip(self) -> None:
        with self.connection.issuer.lock:
            self.round_trips += 1

    def copy(self, handle: Handle, device: Device, *, explicit: bool = False) -> Handle:
        """The value on `device`. It crosses only if no copy is there yet."""
        if handle.device is device:
            return handle
        cached = handle.copies and handle.copies.get(device)
        if isinstance(cached, Handle) and cached.is_trusted:
            return cached
        if handle.spec.dtype is dtypes.RESOURCE:
            raise InvalidArgumentError(f"A resource stays on its device, {handle.device}. Copy its value instead.")
        device._link.make_room()
        with self.connection.issuer.lock:
            copy = handle.copy_on(device) or self._issue_copy(handle, device, explicit)
            handle.copies = handle.copies or {}
            if handle.copies.get(device) is not copy:
                handle.copies[device] = weakref.ref(copy) if explicit else copy
        return copy

    def signal(self, handle: Handle, device: Device) -> Handle:
        """A handle on `device`'s worker that succeeds or fails as `handle` does, without moving its value."""
        self.spec(handle)
        if handle.device._link is device._link:
            return handle
        home = handle.device
        template = template_of(OPS["NoOp"], (), home.name, (), controls=1, keep_completion=True, counts_as=0)
        op_id = home._link.issue(template, callsite.caller(), [handle.key])
        return self.copy(Handle(home, key_of(op_id), spec_of(dtypes.BOOL, (), home.name)), device)

    def colocate(self, op_type: str, inputs: Sequence[Handle]) -> list[Handle]:
        """Brings inputs to where one op on all of them would run, so that casts on the way do not sway placement."""
        specs = list(map(self.spec, inputs))
        with naming(op_type):
            device = self.placer.choose(inputs, self.placer.requested(None))
            warnings = self._judge(
                op_type, "xy" if len(specs) < 3 else list(map(str, range(len(specs)))), specs, device
            )
        for warning in warnings:
            callsite.warn(PlacementWarning(warning))
        return [self.copy(handle, device) for handle in inputs]

    def _new_plan(
        self,
        op: Op,
        specs: Sequence[TensorSpec],
        values: dict[int, HostArray],
        attrs: Attrs,
        device: Device,
        controls: int,
        keep_completion: bool,
    ) -> Plan:
        bound = bind_flat(op, [spec.dtype for spec in specs], attrs)
        warnings = self._judge(op.name, [bound.input_name(position) for position in range(len(specs))], specs, device)
        outputs = bound.infer(specs, values, device.name)
        keep_completion &= not outputs
        slots = tuple(spec if not spec.device and spec.nbytes <= LITERAL_BYTES else "" for spec in specs)
        payload = sum(
            slot.nbytes
            for slot, arg in zip(slots, bound.input_args, strict=True)
            if isinstance(slot, TensorSpec) and slot.shape and not arg.is_const
        )
        template = functools.partial(
            template_of,
            op,
            tuple(attrs.items()),
            device.name,
            slots,
            controls=controls,
            keep_completion=keep_completion,
            payload=payload,
        )
        outputs = [spec_of(dtypes.BOOL, (), device.name)] if keep_completion else outputs
        consuming = template(consumes=True) if op.overwrites else None
        is_direct = (
            bound.has_bare_output
            and outputs[0].dtype is not dtypes.RESOURCE
            and all(slot or spec.device == device.name for slot, spec in zip(slots, specs, strict=True))
        )
        return Plan(bound, device, template(), consuming, outputs, warnings, is_direct)

    def _judge(self, op_type: str, names: Sequence[str], specs: Sequence[TensorSpec], device: Device) -> list[str]:
        verdicts = (
            judge(self.policy, op_type, name, spec.dtype, spec.device, device.name)
            for name, spec in zip(names, specs, strict=False)
            if spec.device
        )
        return [warning for warning in verdicts if warning]

    def _bring(self, given: Input, device: Device) -> Handle | bytes:
        if isinstance(given, Handle):
            return self.copy(given, device)
        return self.put(given, device) if given.nbytes > LITERAL_BYTES else given.tobytes()

    def _issue_copy(self, handle: Handle, device: Device, explicit: bool) -> Handle:
        link = device._link
        origin = handle
        for other in handle.copies or ():
            if other._link is link:
                origin = handle.copy_on(other) or origin
        is_remote = origin.device._link is not link
        if is_remote:
            origin.device._link.stream.check()
        slots = (origin.device.name if is_remote else "",)
        template = template_of(OPS["Identity"], (), device.name, slots, counts_as=int(explicit))
        # The weight bounds how far producers can run ahead of a slow consumer, and so the memory between them.
        weight = min(handle.spec.nbytes // 16, MAX_VALUE_WEIGHT)
        op_id = link.issue_copy(template, callsite.caller(), origin.key, origin if is_remote else None, weight)
        copy = Handle(device, key_of(op_id), spec_of(handle.spec.dtype, handle.spec.shape, device.name))
        copy.constant = handle.constant
        return copy


def _const_values(op: Op, inputs: Sequence[Input]) -> dict[int, HostArray]:
    if not op.has_const_inputs:
        return {}
    values = (
        (position, given.constant if isinstance(given, Handle) else given)
        for position, (arg, given) in enumerate(zip(flat_args(op, len(inputs)), inputs, strict=True))
        if arg.is_const
    )
    return {position: value for position, value in values if value is not None}
