"""A `PytorchCall` validated once, so that a repeat costs little more than its kernel."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch

from teletensor.common.errors import FailedPreconditionError, InvalidArgumentError, PermissionDeniedError
from teletensor.common.failure import Failure
from teletensor.common.packed import FIRST_OPERAND, OUTPUT_BITS
from teletensor.common.pytorch.schemas import Schema, schema_of, tensors_in
from teletensor.common.pytorch.values import NUMPY_DTYPES, Layout, dtype_named
from teletensor.common.specs import MAX_RANK, TensorSpec, spec_of
from teletensor.protos.operation_pb2 import Operation
from teletensor.protos.pytorch_pb2 import PytorchCall
from teletensor.server.devices.pytorch.faults import operator_error
from teletensor.server.execution.context import SessionContext
from teletensor.server.execution.entries import Entry, Pending
from teletensor.server.execution.pytorch.arguments import Arguments, Operand, Record
from teletensor.server.execution.pytorch.buffers import Buffer, Graph, RandomState, set_autograd, with_autograd
from teletensor.server.execution.pytorch.helpers import HELPERS, HELPERS_WITH_CONTEXT
from teletensor.server.execution.pytorch.results import Predictions, report_of
from teletensor.server.execution.shortcuts import Shortcuts
from teletensor.server.memory.budget import LARGE_BYTES, TENSOR_OVERHEAD
from teletensor.server.memory.meter import Demand

# They set every element of their first argument, whatever it held.
_OVERWRITING = frozenset({"copy_", "zero_", "fill_"})


class PreparedOperator:
    """It has the members of `Prepared` that the executor uses. Its last input is its record, for the numbers in it."""

    is_direct = is_ordered = True
    reads_peers = consumes_input = is_elementwise = False

    def __init__(self, message: Operation, context: SessionContext) -> None:
        self.op_type = message.name[:80]
        self.device_name = message.device[:200]
        self.failure: Failure | None = None
        self.output_count = 1
        self.layouts_start = FIRST_OPERAND + len(message.op_inputs)
        self.shortcuts = Shortcuts(context.allowance, [])
        self._context = context
        self._operands: list[Operand] = []
        self._written: list[Operand] = []
        self._overwrites = False
        self._cost: int | None = None  # What a run pays in place of being metered, once it has shown itself small.
        try:
            self._validate(message, message.pytorch)
        except Exception as error:
            self.failure = Failure.of(error)

    def run(self, inputs: list[Entry]) -> list[Entry] | None:
        """Returns None if the op or one of its inputs has failed, or an input is still to come."""
        for value, spec in inputs:
            if spec is None or (type(value) is Buffer and value.failure):
                if not self._recovers(inputs):
                    return None
                break
        if self.failure is not None:
            self._spoil(inputs, self.failure)
            return None
        try:
            if self._cost is not None and self._context.allowance.spend(self._cost):
                return self._call(inputs)
            return self._metered(inputs)
        except Exception as error:
            typed = operator_error(error, self._device.xp.device)
            self._spoil(inputs, Failure.of(typed))
            raise typed from None

    def strands(self, inputs: Sequence[Entry]) -> set[Hashable]:
        return {(self.device_name, "pytorch")}

    def input_specs(self, inputs: Sequence[Entry]) -> list[TensorSpec | None]:
        """For a profile."""
        layouts = [operand.layout for operand in self._operands]
        shown = [it for it in layouts if it.dtype in NUMPY_DTYPES and len(it.shape) <= MAX_RANK]
        return [spec_of(NUMPY_DTYPES[layout.dtype], layout.shape, self.device_name) for layout in shown]

    def synchronize(self) -> None:
        if self.failure is None:
            self._device.synchronize()

    def _call(self, inputs: Sequence[Entry]) -> list[Entry]:
        record = inputs[-1][0]
        for operand in self._written:
            if type(inputs[operand.input][0]) is not Buffer:
                raise InvalidArgumentError("only a buffer can be written to")
        values = self._arguments.build(inputs, record)
        if self._is_plain:
            returned = self._function(*values)
        elif self._draws:
            if not isinstance(generator := inputs[-2][0], RandomState):
                raise InvalidArgumentError("its last input is not a random generator")
            returned = generator.draw(self._device.xp.device, partial(self._invoke, values))
        else:
            returned = self._invoke(values)
        results = (returned,) if self._has_one_result else self._results_in(returned)
        outs = self._settle_outs(inputs, record, values) if self._outs else ()
        if self._predictions is None:
            return [report_of(results, outs, values, self._device)]
        return self._predictions.outputs(results, values)

    def _metered(self, inputs: Sequence[Entry]) -> list[Entry]:
        """Every op takes this way first."""
        set_autograd(False)
        demand = Demand(entries=self.output_count, unasked=self._host_bytes, is_numpy=False)
        outputs = self._context.meter.run(lambda: self._call(inputs), (), demand)
        if self._may_grow:
            for buffer, _ in inputs[:-1]:
                self._context.memory.admit(buffer)
        elif self._host_bytes < LARGE_BYTES and self._context.meter.allocated < LARGE_BYTES and self._predictions:
            self._cost = self._host_bytes + TENSOR_OVERHEAD * self.output_count
        return outputs

    def _invoke(self, values: list[Any]) -> Any:
        if self._default_dtype is not None and "dtype" not in self._extra_keywords:
            values = [value.to(self._default_dtype) if isinstance(value, torch.Tensor) else value for value in values]
        if not self._needs_gradient:
            return self._apply(values)
        leaves: list[torch.Tensor] = []
        with with_autograd():
            results = tensors_in(self._apply(_with_leaves(values, iter(self._needs_gradient), leaves)))
            return [*(result.detach() for result in results), Graph(leaves, results)]

    def _apply(self, values: list[Any]) -> Any:
        count = len(values) - len(self._keywords)
        keywords = dict(zip(self._keywords, values[count:], strict=True)) | self._extra_keywords
        returned = self._function(*values[:count], **keywords)
        if self._is_uninitialized:  # It could show what another session has left in memory.
            returned.untyped_storage().fill_(0)
        return returned

    def _settle_outs(self, inputs: Sequence[Entry], record: Record, values: list[Any]) -> list[torch.Tensor]:
        """An operator may give its `out` arguments other layouts, which only a report can pass on."""
        outs = tensors_in([values[position] for position in self._outs])
        for out, operand in zip(outs, (it for it in self._written if it.argument in self._outs), strict=True):
            buffer = inputs[operand.input][0]
            if Layout.of(out) != operand.layout:
                buffer.layout = None
                if self._predictions is not None:
                    buffer.viewed(operand.layout, record[operand.offset]).copy_(out.clone())
        return outs

    def _recovers(self, inputs: list[Entry]) -> bool:
        """Deals with inputs that are pending or have failed. True if the only failed one is about to be replaced."""
        if any(type(value) is Pending for value, _ in inputs):
            return False
        healed = None
        if self._overwrites and self._written and type(target := inputs[0][0]) is Buffer:
            layout = self._written[0].layout
            if layout.nbytes == target.nbytes == torch.Size(layout.shape).numel() * layout.dtype.itemsize:
                healed = target
        for position, (value, _) in enumerate(inputs):
            if type(value) is Buffer and value.failure and (position or value is not healed):
                self._spoil(inputs, value.failure)
                inputs[position] = value.failure, None
        if causes := [value for value, spec in inputs if spec is None]:
            self._spoil(inputs, min(causes, key=lambda failure: failure.op_id))
        elif healed is not None:
            healed.failure = None
        return not causes

    def _spoil(self, inputs: Sequence[Entry], failure: Failure) -> None:
        _, op_id, source = inputs[-1][0][:FIRST_OPERAND]
        failure = failure if failure.op_id else failure.blaming(op_id, self.op_type, self.device_name, source)
        positions = [0] if self.op_type == "teletensor::grow" else [operand.input for operand in self._written]
        for position in positions:
            if type(buffer := inputs[position][0]) is Buffer:
                buffer.failure = buffer.failure or failure

    def _validate(self, message: Operation, call: PytorchCall) -> None:
        self._device = device = self._context.device(message.device)
        self.device_name = str(device.name)
        if not device.accelerator:
            raise FailedPreconditionError("PyTorch's operators need a device such as cuda:0 or torch:cpu")
        self._context.launched_on.add(device.accelerator)
        if message.control_op_ids or any(given.ByteSize() > 2 for given in message.op_inputs):
            raise InvalidArgumentError("its inputs must be whole handles on this worker")
        self._arguments = Arguments(call.arguments, device, len(message.op_inputs))
        if self._arguments.input_count + call.draws != len(message.op_inputs):
            raise InvalidArgumentError("its arguments do not match its inputs")
        self._operands = self._arguments.operands
        self._keywords, self._draws, self._needs_gradient = call.keywords[:], call.draws, call.needs_gradient[:]
        self._default_dtype = dtype_named(call.default_dtype) if call.default_dtype else None
        self._extra_keywords: dict[str, Any] = {}
        self._outs: list[int] = []
        self._is_uninitialized, self._has_one_result = False, not self._needs_gradient
        self._results_in: Callable[[Any], Sequence[Any]] = list
        self._predictions = None if call.reports else Predictions(call.results, device)
        if message.name in HELPERS_WITH_CONTEXT:
            self._function: Callable[..., Any] = partial(HELPERS_WITH_CONTEXT[message.name], self._context)
        elif message.name in HELPERS:
            self._function = HELPERS[message.name]
        else:
            self._adopt(schema_of_client(message.name, call), call)
        if self._predictions and self._predictions.count >= 1 << OUTPUT_BITS:
            raise InvalidArgumentError(f"an op has fewer than {1 << OUTPUT_BITS:,} outputs")
        self.output_count = self._predictions.count if self._predictions else 1
        is_special = self._default_dtype is not None or self._needs_gradient or self._is_uninitialized
        self._is_plain = not (self._keywords or self._draws or is_special)
        self._may_grow = message.name in ("teletensor::grow", "teletensor::unpack") or bool(call.reports and self._outs)
        is_on_host = self._predictions and device.xp.device.type == "cpu"
        self._host_bytes = self._predictions.nbytes if self._predictions and is_on_host else 0

    def _adopt(self, schema: Schema, call: PytorchCall) -> None:
        self._function = schema.overload._op
        count = len(call.arguments) - len(self._keywords)
        positions = [*range(count), *(schema.positions.get(name, -1) for name in self._keywords)]
        self._written = [operand for operand in self._operands if positions[operand.argument] in schema.written]
        self._outs = [argument for argument, position in enumerate(positions) if position in schema.outs]
        self._overwrites = schema.base_name in _OVERWRITING
        self._is_uninitialized = "empty" in schema.base_name and schema.sources == [None]
        if not self._needs_gradient:
            self._has_one_result, self._results_in = schema.sources == [None], schema.new_results
        if self._default_dtype is not None and "dtype" in schema.positions:
            self._extra_keywords = {"dtype": self._default_dtype}
        confined = {"device": self._device.xp.device, "pin_memory": None}
        self._extra_keywords |= {name: value for name, value in confined.items() if name in self._keywords}


def schema_of_client(name: str, call: PytorchCall) -> Schema:
    """Raises unless the worker may run the operator, and the client means the same by it."""
    versions = f"The client has torch {call.torch_version:.40}, and the worker has torch {torch.__version__}"
    try:
        schema = schema_of(name)
    except LookupError:
        raise FailedPreconditionError(f"the worker has no such aten operator. {versions}") from None
    if not schema.runs_on_workers:
        raise PermissionDeniedError("a worker runs only operators that compute on dense tensors and plain values")
    if schema.text != call.schema:
        raise FailedPreconditionError(
            f"its schema differs. {versions}. Install the same on both. "
            f"The client's is {call.schema:.1000}, and the worker's is {schema.text}"
        )
    return schema


def _with_leaves(value: Any, needs_gradient: Any, leaves: list[torch.Tensor]) -> Any:
    if isinstance(value, list):
        return [_with_leaves(item, needs_gradient, leaves) for item in value]
    if isinstance(value, torch.Tensor) and next(needs_gradient, False):
        leaves.append(value := value.detach().requires_grad_())
    return value
