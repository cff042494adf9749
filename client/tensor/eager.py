"""The one way in which a session's ops are issued, traced or taped.

`Eager.apply` looks up the call's plan. If the plan is direct and nothing is recording, the op goes straight to
`Storage.write`. Every other call takes `Eager.interpret`, which prepares the inputs and ends in the same place.
"""

import contextlib
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, Self, TypeVar

import numpy as np

from teletensor.client.dispatch.dispatcher import Dispatcher, named, naming
from teletensor.client.dispatch.handles import Device, ResourceSpec, resource_made_by
from teletensor.client.dispatch.placer import SCOPES, DeviceLike
from teletensor.client.dispatch.plans import (
    COPY,
    Call,
    Plan,
    PlanKey,
    call_of,
)
from teletensor.client.support import callsite
from teletensor.client.tensor import foreign, scalars, tape
from teletensor.client.tensor.implicit import ImplicitDownloads
from teletensor.client.tensor.inputs import constant_value, flatten_inputs
from teletensor.client.tensor.interpreter import RECORDERS, TRACE, Untraceable, adopted, is_tracing
from teletensor.client.tensor.operand import (
    Operand,
    as_operand,
    cast,
    evaluator_of,
    lower_and_run,
    run_op,
    suits_operators,
)
from teletensor.client.tensor.planner import Planner, host_key, lowered
from teletensor.client.tensor.projections import Projection
from teletensor.client.tensor.storage import Input, Region, Storage, View
from teletensor.client.tensor.values import SCALAR_TYPES, WEAK_TYPES, host_array
from teletensor.client.tensor.views import PendingView
from teletensor.common import dtypes
from teletensor.common.dtypes import DType
from teletensor.common.errors import Error, InvalidArgumentError
from teletensor.common.ops import OPS
from teletensor.common.ops.attrs import Attrs
from teletensor.common.ops.binding import convert_attrs
from teletensor.common.ops.registry import Op
from teletensor.common.ops.rules import broadcast
from teletensor.common.placement import PlacementWarning, judge
from teletensor.common.specs import Shape, TensorSpec

T = TypeVar("T", bound="Remote")

_SHARE = Call(OPS["ArrayCopy"], {"may_share": True})
# A small part of a tensor is copied when it needs a handle. Then whatever keeps that handle (a tape, a transfer, a
# variable) does not make the next write copy the whole tensor.
_SMALL_PART_BYTES = 256 << 10
_SMALL_PART_SHARE = 8


class Remote(Operand):
    """The state of a tensor: the region of a worker's memory that it stands for."""

    __slots__ = ("__weakref__", "evaluator", "region")
    evaluator: "Eager[Self]"

    def __init__(self, region: Region | PendingView, evaluator: "Eager[Any]") -> None:
        self.region = region
        self.evaluator = evaluator

    @property
    def dtype(self) -> DType:
        return self.region.type.dtype

    @property
    def shape(self) -> Shape:
        """Known at once, unless it depends on data. Then the first use waits for the op."""
        shape = self.region.shape
        return self.evaluator.learn_shape(self.resolved()) if shape is None else shape

    @property
    def ndim(self) -> int:
        return len(self.region.shape or self.shape)

    @property
    def known_shape(self) -> Shape | None:
        shape = self.region.shape
        return self.resolved().shape if shape is None else shape

    @property
    def resource(self) -> ResourceSpec | None:
        return self.region.handle.resource if type(self.region) is Storage else None

    @property
    def root(self) -> Storage:
        """The storage that this tensor is, or may be a view of."""
        return self.region.root if isinstance(self.region, PendingView) else self.region.storage

    def resolved(self, settle: bool = False) -> Region:
        """The region to read. For a view that stays pending, that is a private copy of its value.

        With `settle` it is the tensor's own region and has a layout, which may take a wait.
        """
        region = self.region
        if region.shape is not None:
            return region
        if type(region) is Projection:
            return region.current(settle)
        if isinstance(region, PendingView):
            # A trace cannot leave a real view pending, since its replays would miss later writes.
            if settle or region.is_due or (is_tracing() and region.root.is_real):
                region = self.region = region.settled(self.evaluator.learn_shape)
            else:
                region = region.value
        if region.shape is None and region.storage.refresh() is None and settle:
            self.evaluator.learn_shape(region)
        return region

    def settled_as_scalar(self) -> bool:
        """Whether NumPy would have a scalar here. If that depends on data, this waits for the shape."""
        if type(self.region) is Projection:
            return bool(self.region.source.settled_as_scalar())
        region = self.resolved()
        if (answer := scalars.is_scalar(region)) is not None:
            return answer
        if is_tracing() and not region.storage.is_real:
            raise Untraceable("it updates in place a result that may be a scalar or an array, depending on data")
        return not self.shape

    def snapshot(self) -> Storage:
        """The value now, which later writes do not reach."""
        return self.evaluator.read(self.resolved())


class Issued(NamedTuple):
    """`done` succeeds or fails with the op. An op without outputs has one only if its call keeps the completion."""

    outputs: list[Storage]
    done: Storage | None


class Eager(Generic[T]):
    """The evaluator of one session. Its results are of the class `tensor_class`."""

    defers = False

    def __init__(self, dispatcher: Dispatcher, tensor_class: type[T], downloads: ImplicitDownloads) -> None:
        self.dispatcher = dispatcher
        self.implicit_downloads = downloads
        self.placer = dispatcher.placer
        self._tensor_class = tensor_class
        self._planner = Planner(dispatcher)
        self._plans = self._planner.plans

    def apply(self, call: Call, operands: Sequence[Any], device: Device | None = None) -> Any:
        """The hot path. Returns the one output of a call without list inputs, or for an update, its first operand.

        Returns NotImplemented if an operator does not take an operand, or if the worker cannot do an update in one op.
        """
        tensor_class, where = self._tensor_class, device or SCOPES.get().names.get(self.placer)
        key: PlanKey
        inputs: list[Any]
        shape = None
        if len(operands) == 2 and type(operands[0]) is type(operands[1]) is tensor_class:  # The loop, unrolled.
            left, right = inputs = [operands[0].region, operands[1].region]
            key = (call, where, left.type, right.type)
            if left.shape == right.shape:
                shape = left.shape
        else:
            parts: list[object] = [call, where]
            inputs = []
            for operand in operands:
                if type(operand) is tensor_class:
                    inputs.append(region := operand.region)
                    parts.append(region.type)
                else:
                    inputs.append(operand)
                    parts.append(host_key(operand) if type(operand) is np.ndarray else type(operand))
            key = tuple(parts)
        plan = self._plans.get(key)
        if plan is None or not plan.is_direct or RECORDERS:
            return self._apply_indirectly(call, operands, device)
        if shape is None or plan.rule is not broadcast:  # Equal shapes broadcast to themselves.
            try:
                for position, convert in plan.conversions:
                    inputs[position] = convert(inputs[position])
                shape = plan.rule(*inputs)
            except (Error, OverflowError):
                return self._apply_indirectly(call, operands, device)  # It explains the mistake.
        if call.updates:
            target = inputs[0]
            if shape != target.shape:
                return NotImplemented
            if not (storage := target.storage).is_written:  # Spares the later writes a call.
                storage.note_write()
            with storage.lock:
                storage.write(plan, inputs)
            return operands[0]
        storage = Storage(
            plan.outputs[0][None if shape is None else len(shape)], shape, shape == () and plan.gives_scalars
        )
        storage.write(plan, inputs)
        return tensor_class(storage, self)

    def run(self, op: Op, inputs: Sequence[Any], attrs: Attrs, device: DeviceLike | None = None) -> list[T]:
        call, operands = self.checked(op, inputs, attrs)
        target = None if device is None else self.placer.requested(device)
        if op.has_bare_output:
            return [self.apply(call, operands, target)]
        return list(map(self.tensor, self.interpret(call, self.inputs_of(operands), target).outputs))

    def start(self, op: Op, inputs: Sequence[Any], attrs: Attrs, device: Device | None = None) -> Issued:
        """Issues an op that keeps its completion, and does not wait for it even in a synchronous session."""
        call, operands = self.checked(op, inputs, attrs, keeps_completion=True)
        return self.interpret(call, self.inputs_of(operands), device, may_wait=False)

    def checked(
        self, op: Op, inputs: Sequence[Any], attrs: Attrs, controls: int = 0, keeps_completion: bool = False
    ) -> tuple[Call, Sequence[Any]]:
        """An op's call, and its inputs as a flat list of tensors and NumPy values."""
        try:
            if op.name == "Const" and not inputs:  # As an attr, the value would have to fit one message.
                op, inputs, attrs = OPS["Identity"], [constant_value(op, attrs)], {}
            try:
                call = call_of(op, controls, keeps_completion, **attrs)
            except TypeError:  # An attr is a list, say.
                call = call_of(op, controls, keeps_completion, **convert_attrs(op, attrs))
            if op.has_plain_inputs and len(inputs) == len(op.inputs):
                flat = _flattened(op, inputs) if op.has_list_inputs else inputs
                if flat is not None and self._need_no_conversion(flat):
                    return call, flat
            completed = dict(call.attrs)
            inputs = flatten_inputs(self, op, inputs, completed)
        except Error as error:
            raise named(error, op.name) from None
        for item in inputs:
            if type(item) is not self._tensor_class and isinstance(item, Operand):
                raise InvalidArgumentError(f"{item!r} has no value here. Fetch it with session.run().")
        if len(completed) > len(call.attrs):
            call = call_of(op, controls, keeps_completion, **completed)
        return call, inputs

    def interpret(
        self,
        call: Call,
        inputs: list[Any],
        device: Device | None = None,
        controls: Sequence[Storage] = (),
        writes: bool = False,
        may_wait: bool = True,
    ) -> Issued:
        """Issues or traces a call, and shows it to the open tapes. With `writes`, the first input gets the result."""
        trace, is_taped = TRACE.get(), False
        if RECORDERS:
            inputs = [adopted(given) if isinstance(given, Region) else given for given in inputs]
            is_taped = any(tape.is_marked(given.storage) for given in inputs if isinstance(given, Region))
        first: Any = inputs[0] if inputs else None
        if call in (COPY, _SHARE) and (trace or is_taped or not first.device.link.takes_views):
            shape, strides, offset = first.layout
            call = call_of(OPS["ArrayView"], shape=shape, strides=strides, copy=call is COPY)
            inputs = [first.storage, np.int64(offset)]
        if trace or is_taped:  # Both work on values, and need each view to be an op.
            inputs[writes:] = [self.read(it) if isinstance(it, Region) else it for it in inputs[writes:]]
        if trace:
            assert isinstance(call.function, Op)
            bound, device, outputs = trace.record(
                call.function, inputs, call.attrs, device, controls, self.placer.first
            )
            results = outputs if bound.output_dtypes else []
            _classify(results, bound.op, inputs)
            tape.record(bound, device, inputs, results)
            if writes:
                first.rebind(outputs[0])
            return Issued(results, outputs[0])
        plan = self._planner.plan(call, inputs, device)
        if not plan.is_ready:
            inputs = self._prepared(plan, inputs)
        if controls:
            inputs = inputs + [Storage.of(self.dispatcher.completion_on(it.handle, plan.device)) for it in controls]
        if writes:
            with first.storage.lock, plan.device.link.issuer.lock if is_taped else _NO_LOCK:
                issued = self._issue(plan, inputs, first.storage, is_taped)
        else:
            issued = self._issue(plan, inputs, None, is_taped)
        if may_wait and not self.dispatcher.asynchronous and issued.done:
            self.dispatcher.wait_for_op(issued.done.handle)
        return issued

    def read(self, region: Region) -> Storage:
        """A region's value now, with a handle of its own. A view keeps that until its storage is written to."""
        region = adopted(region)
        if isinstance(region, Storage):  # A resource never changes, and tapes follow its variable by this storage.
            return region if region.type.dtype is dtypes.RESOURCE else region.read()
        if taken := region.current_value():
            return taken.read()
        whole = region.storage.read()
        if region.layout == whole.layout:
            return whole
        is_small = (
            region.size * region.dtype.itemsize <= _SMALL_PART_BYTES and region.size * _SMALL_PART_SHARE <= whole.size
        )
        part = self._tensor_class(View(whole, *region.layout), self)
        value: Storage = self.apply(COPY if is_small else _SHARE, (part,), region.device).region
        region.storage.add_reader(region, whole.handle, value)
        return value.read()

    def tensor(self, storage: Storage) -> T:
        """Wraps a storage that is new."""
        if RECORDERS and not is_tracing():
            adopted(storage, is_new=True)
        return self._tensor_class(storage, self)

    def inputs_of(self, operands: Sequence[Any]) -> list[Any]:
        return [item.resolved() if isinstance(item, Remote) else item for item in operands]

    def put(self, value: Any, device: DeviceLike | None = None) -> T:
        self.dispatcher.connection.check()
        target = self.placer.requested(device)
        if isinstance(value, Operand):
            (tensor,) = self.checked(OPS["Identity"], [value], {})[1]
            self.placer.check_own(tensor.root)
            result: T = tensor.copy() if target in (None, tensor.root.device) else self.move(tensor, target)
            return scalars.scalar_if(False, result)
        with naming("put"):
            array = host_array(value)
        if is_tracing():
            return self.run(OPS["Identity"], [array], {}, target)[0]
        storage = Storage.of(self.dispatcher.put(array, target or self.placer.first))
        storage.has_known_order = array.flags.c_contiguous
        return self._arrived(storage)

    def move(self, tensor: Any, device: Device | None, explicit: bool = True) -> Any:
        """The tensor's value on `device`. No placement policy applies."""
        if device is None or device is tensor.region.type.device:
            return tensor
        if is_tracing():
            return self.run(OPS["Identity"], [tensor], {}, device)[0]
        source = tensor.snapshot()
        copy = Storage.of(self.dispatcher.copy(source.handle, device, explicit=explicit))
        if RECORDERS:
            tape.record_copy(source, copy)
        return self._arrived(copy)

    def colocate(self, op_type: str, operands: list[Any], device: Device | None) -> list[Any]:
        regions = [item.resolved() for item in operands if isinstance(item, Remote)]
        device = self.placer.requested(device)
        if is_tracing() or all(region.device is (device or regions[0].device) for region in regions):
            return operands
        with naming(op_type):
            device = self._planner.place(regions, device)
            for name, region in zip("xy" if len(regions) < 3 else map(str, range(len(regions))), regions, strict=False):
                if text := judge(self.dispatcher.policy, op_type, name, region.dtype, region.device.name, device.name):
                    callsite.warn(PlacementWarning(text))
        return [self.move(item, device, explicit=False) if isinstance(item, Remote) else item for item in operands]

    def known_number(self, region: Region | PendingView) -> Any:
        """An integer that the client has computed itself, and so need not wait for. None if there is none."""
        if type(region) is not Storage or RECORDERS or (number := region.number) is None:
            return None
        return number.item() if region.type.device.link.stream.failure is None else None

    def learn_shape(self, region: Region) -> Shape:
        """Waits for a shape that depends on data."""
        while (shape := region.shape if region.shape is not None else region.storage.refresh()) is None:
            self.dispatcher.wait(region.storage.read().handle)
        return shape

    def _arrived(self, storage: Storage) -> T:
        if not self.dispatcher.asynchronous:
            self.dispatcher.wait(storage.handle)
        return self.tensor(storage)

    def _apply_indirectly(self, call: Call, operands: Sequence[Any], device: Device | None) -> Any:
        ufunc = call.function if isinstance(call.function, np.ufunc) else None
        if isinstance(call.function, Op) and not self._need_no_conversion(operands):
            operands = self.checked(call.function, operands, call.attrs)[1]
        if ufunc in foreign.OPERATORS and any(map(self._needs_arrays, operands)):
            return NotImplemented if call.updates else foreign.operate(ufunc, operands)
        if ufunc and not self._need_no_conversion(operands, WEAK_TYPES):
            if ufunc in (np.equal, np.not_equal) and isinstance(operands[1], str | bytes):
                return self._filled_like(operands[0], np.bool_(ufunc is np.not_equal))  # No number equals a string.
            evaluator = evaluator_of(operands) or self
            if not all(map(suits_operators, operands)) or (call.updates and evaluator.defers):
                return NotImplemented
            if _repeats_sequence(ufunc, operands):
                return NotImplemented
            return evaluator.apply(call, [as_operand(item, evaluator) for item in operands], device)
        inputs = self.inputs_of(operands)
        if call.updates and not self._can_update(call, inputs):
            return NotImplemented
        try:
            if ufunc is None or not is_tracing():
                (output,) = self.interpret(call, inputs, device, writes=call.updates).outputs
                return operands[0] if call.updates else self.tensor(output)
        except OverflowError:  # A Python integer does not fit the other operand's dtype.
            if ufunc is None:
                raise
        is_recent = all(each.is_current for each in self.placer.devices)
        return NotImplemented if call.updates else lower_and_run(ufunc, operands, self, device, is_recent)

    def _filled_like(self, x: Operand, value: np.bool_) -> Any:
        if x.known_shape == ():
            return value
        shape = run_op(self, "Shape", x, out_type=dtypes.INT64) if x.known_shape is None else np.int64(x.shape)
        return run_op(self, "Fill", shape, value, device=getattr(x, "device", None))

    def _needs_arrays(self, operand: Any) -> bool:
        return type(operand) is not self._tensor_class and foreign.needs_arrays(operand)

    def _need_no_conversion(self, operands: Sequence[Any], also: frozenset[type] = frozenset()) -> bool:
        for operand in operands:
            kind = type(operand)
            if kind is np.ndarray:
                if RECORDERS or operand.dtype not in _DTYPES:
                    host_array(operand)  # Refuses a dtype that tensors lack, and tells a trace of the array.
            elif not (kind is self._tensor_class or kind in SCALAR_TYPES or kind in also):
                return False
        return True

    def _can_update(self, call: Call, inputs: list[Any]) -> bool:
        """Whether one op can both compute the result and write it. If not, the caller takes two."""
        target, regions = inputs[0], [given for given in inputs if isinstance(given, Region)]
        if is_tracing() or not (target.device.link.takes_views and self.dispatcher.asynchronous):
            return False
        if any(region.shape is None or tape.is_marked(region.storage) for region in regions):
            return False
        if isinstance(call.function, Op):
            return True
        op, _, input_dtypes, output_dtype = lowered(call, inputs)
        keeps_dtype = target.dtype == input_dtypes[0] == output_dtype
        return op.is_elementwise and keeps_dtype and _fits_within(getattr(inputs[1], "shape", ()), target.shape)

    def _prepared(self, plan: Plan, inputs: list[Any]) -> list[Any]:
        """The inputs as the plan takes them: converted, uploaded, copied to its device and cast."""
        inputs, device = inputs.copy(), plan.device
        for position, convert in plan.conversions:
            inputs[position] = convert(inputs[position])
        for warning in plan.warnings:
            callsite.warn(PlacementWarning(warning))
        for position, wanted in enumerate(plan.inputs):
            given = inputs[position]
            if isinstance(wanted, TensorSpec) or (isinstance(given, Region) and given.type is wanted):
                continue
            if not isinstance(given, Region):
                given = Storage.of(self.dispatcher.put(np.asarray(given), device))
            elif given.type.device is not device:
                source = given if type(given) is Storage and not given.tracked else self.read(given)
                copy = source.handle.kept_copy_on(device) or self.dispatcher.copy(self.read(source).handle, device)
                given = Storage.of(copy, source.tracked)
            if given.type.dtype != wanted.dtype:
                given = cast(self._tensor_class(given, self), wanted.dtype, self, device).region
            inputs[position] = self.read(given) if isinstance(given, View) else given
        return inputs

    def _issue(self, plan: Plan, inputs_and_controls: list[Any], target: Storage | None, is_taped: bool) -> Issued:
        bound, inputs = plan.bound, inputs_and_controls[: len(plan.inputs)]
        operands: list[Input | None] = [None if given.shape is None else given for given in inputs]
        for position in bound.const_positions:
            if isinstance(given := inputs[position], Storage):
                operands[position] = given.handle.constant
        try:
            shapes = bound.shapes(operands) or [()]
        except Error as error:
            raise named(error, bound.op.name) from None
        if target:
            outputs = [target]
            target.note_write()
        else:
            outputs = [Storage(types.of(shape), shape) for types, shape in zip(plan.outputs, shapes, strict=False)]
            _classify(outputs, bound.op, inputs)
        first = outputs[0] if outputs else Storage(plan.device.types(dtypes.BOOL)[0], ())
        first.write(plan, inputs_and_controls, outputs[1:])
        if not target:  # The op may be one that overwrites an input.
            first.seal()
        if first.type.dtype is dtypes.RESOURCE:
            given = inputs[0] if inputs else None
            declared = given.handle.resource if isinstance(given, Storage) else None
            first.handle.resource = resource_made_by(bound.op, bound.attrs, declared)
        results = outputs if bound.output_dtypes else []
        if is_taped:
            tape.record(bound, plan.device, inputs, results)
        return Issued(results, first if outputs else None)


_DTYPES = frozenset(dtypes.ALL)
_NO_LOCK = contextlib.nullcontext()


def _classify(outputs: list[Storage], op: Op, inputs: Sequence[Any]) -> None:
    for output in outputs:
        output.is_scalar = scalars.predict(op, inputs) if output.shape is None else op.gives_scalars


def _repeats_sequence(ufunc: np.ufunc, operands: Sequence[Any]) -> bool:
    """`[0] * n` is a list if `n` is one of NumPy's integers."""
    if ufunc is not np.multiply or not any(isinstance(item, list | tuple) for item in operands):
        return False
    return any(isinstance(it, Remote) and it.dtype.kind in "iu" and it.settled_as_scalar() for it in operands)


def _flattened(op: Op, inputs: Sequence[Any]) -> list[Any] | None:
    """None if a list stands where one tensor should, or the reverse."""
    flat: list[Any] = []
    for arg, given in zip(op.inputs, inputs, strict=False):
        if arg.is_list != (type(given) is list):
            return None
        flat += given if arg.is_list else (given,)
    return flat


def _fits_within(shape: Shape, target: Shape) -> bool:
    return len(shape) <= len(target) and all(a in (1, b) for a, b in zip(shape[::-1], target[::-1], strict=False))
