"""A `PytorchCall` validated once, so that a repeat costs little more than its kernel."""

import math
from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from teletensor.common.errors import FailedPreconditionError, InvalidArgumentError
from teletensor.common.failure import Failure
from teletensor.common.packed import FIRST_OPERAND, OUTPUT_BITS
from teletensor.common.pytorch.schemas import tensors_in
from teletensor.common.pytorch.values import NUMPY_DTYPES, Layout
from teletensor.common.specs import MAX_RANK, TensorSpec, spec_of
from teletensor.protos.operation_pb2 import Operation
from teletensor.server.devices.pytorch.faults import operator_error
from teletensor.server.execution.context import SessionContext
from teletensor.server.execution.entries import Entry, Pending
from teletensor.server.execution.pytorch.arguments import Arguments, Operand
from teletensor.server.execution.pytorch.buffers import Buffer, RandomState, set_autograd
from teletensor.server.execution.pytorch.kernels import kernel_for
from teletensor.server.execution.pytorch.results import Predictions, report_of
from teletensor.server.execution.pytorch.shortcuts import Shortcut
from teletensor.server.memory.budget import LARGE_BYTES, TENSOR_OVERHEAD
from teletensor.server.memory.meter import Demand

_ADOPT, _GROW, _UNPACK = "teletensor::adopt", "teletensor::grow", "teletensor::unpack"
_GRADIENTS = "teletensor::gradients"
_ALLOCATORS = ("aten::empty", "aten::new_empty")  # How their names begin.


class PreparedOperator:
    """It has the members of `Prepared` that the executor uses. Its last input is its record, for the numbers in it.

    Buffers change, so all such ops on a device share a strand: while one waits for a peer, the later ones wait too.
    """

    is_direct = is_ordered = True
    reads_peers = consumes_input = is_elementwise = is_view = updates = may_chain = lends = False
    indirect = ()

    def __init__(self, message: Operation, context: SessionContext, strands: Collection[Hashable]) -> None:
        self.op_type = message.name[:80]
        self.device_name = message.device[:200]
        self.failure: Failure | None = None
        self.output_count = 1
        # The client relies on the other helpers for its generators and layouts, and they take no time.
        self.is_cancellable = bool(message.pytorch.schema) or message.name == _GRADIENTS
        self.layouts_start = FIRST_OPERAND + len(message.op_inputs)
        self.shortcuts = Shortcut(context.allowance, strands, len(message.op_inputs))
        self._context = context
        self._only_allocates = message.name.startswith(_ALLOCATORS) or message.name == _GROW
        self._operands: list[Operand] = []
        self._targets: list[int] = []  # The positions of the inputs that it writes to.
        self._overwritten_bytes: dict[int, int] = {}  # For the inputs of which it sets all that their layout spans.
        self._has_begun = False  # Whether the latest run got as far as its kernel.
        self._cost: int | None = None  # What a run pays in place of being metered, once it has shown itself small.
        try:
            self._validate(message)
        except Exception as error:
            self.failure = Failure.of(error)

    def run(self, inputs: list[Entry]) -> list[Entry] | None:
        """Returns None if the op or one of its inputs has failed, or an input is still to come."""
        for value, spec in inputs:
            if spec is None or (type(value) is Buffer and value.failure):
                if not self._may_run(inputs):
                    return None
                break
        if self.failure is not None:
            return None
        self._has_begun = False
        try:
            if self._cost is not None and self._context.allowance.spend(self._cost):
                return self._call(inputs)
            return self._call_metered(inputs)
        except Exception as error:
            for buffer in self._written(inputs) if self._has_begun else ():  # Torch checks some values as it goes.
                buffer.is_half_written = True
            raise operator_error(error, self._device.xp.device) from None

    def failed(self, failure: Failure, inputs: Sequence[Entry], op_id: int) -> list[Entry]:
        """Also fails the buffers that the op should have written to."""
        for buffer in self._written(inputs):
            if buffer.failure is None:
                buffer.failure = failure if buffer.is_blank else replace(failure, spoils=True)
                buffer.spoilt_by = 0 if buffer.is_blank else op_id
        return [(failure, None)] * self.output_count

    def strands(self, inputs: Sequence[Entry]) -> set[Hashable]:
        return {(self.device_name, "pytorch")}

    def expected_bytes(self, inputs: Sequence[Entry]) -> int:
        if self.failure is not None or self._device.xp.device.type != "cpu":
            return 0
        return self._predictions.nbytes if self._predictions else sum(it.layout.nbytes for it in self._operands)

    def input_specs(self, inputs: Sequence[Entry]) -> list[TensorSpec | None]:
        """For a profile."""
        layouts = [operand.layout for operand in self._operands]
        shown = [it for it in layouts if it.dtype in NUMPY_DTYPES and len(it.shape) <= MAX_RANK]
        return [spec_of(NUMPY_DTYPES[layout.dtype], layout.shape, self.device_name) for layout in shown]

    def synchronize(self) -> None:
        if self.failure is None:
            self._device.synchronize()

    def _call(self, inputs: Sequence[Entry]) -> list[Entry]:
        for position in self._targets:
            if type(inputs[position][0]) is not Buffer:
                raise InvalidArgumentError("only a buffer can be written to")
        kernel, values = self._kernel, self._arguments.build(inputs, inputs[-1][0])
        self._has_begun = True
        if not self._draws:
            returned = kernel.function(*values)
        elif isinstance(generator := inputs[-2][0], RandomState):
            returned = generator.draw(self._device.xp.device, partial(kernel.function, *values))
        else:
            raise InvalidArgumentError("its last input is not a random generator")
        results = (returned,) if kernel.results_in is None else kernel.results_in(returned)
        outs = self._settle_outs(inputs, values) if kernel.outs else ()
        for position in () if self._only_allocates else self._targets:
            inputs[position][0].is_blank = False
        if self._predictions is None:
            return [report_of(results, outs, values, self._device)]
        outputs = self._predictions.outputs(results, values)
        for buffer, _ in outputs if self._only_allocates else ():
            if type(buffer) is Buffer:
                buffer.is_blank = True
        return outputs

    def _call_metered(self, inputs: Sequence[Entry]) -> list[Entry]:
        """Every op takes this way first."""
        set_autograd(False)
        context, predictions = self._context, self._predictions
        host_bytes = predictions.nbytes if predictions and self._device.xp.device.type == "cpu" else 0
        demand = Demand(entries=self.output_count, unasked=0 if self.op_type == _ADOPT else host_bytes, is_numpy=False)
        outputs = context.meter.run(partial(self._call, inputs), (), demand)
        if self._gives_number:
            self._cost = TENSOR_OVERHEAD
        elif predictions is None or self.op_type == _GROW:
            for position in self._targets:  # It may have grown.
                context.memory.admit(inputs[position][0])
        elif self.op_type != _UNPACK and max(host_bytes, context.meter.allocated) < LARGE_BYTES:
            self._cost = host_bytes + TENSOR_OVERHEAD * self.output_count
            is_plain = not (self._targets or self._draws or self._kernel.results_in or self._only_allocates)
            if predictions.exact and is_plain:
                self.shortcuts.open(self._kernel.function, self._arguments, predictions.exact, self._cost)
        return outputs

    def _settle_outs(self, inputs: Sequence[Entry], values: list[Any]) -> list[torch.Tensor]:
        """An operator may give its `out` arguments other layouts, which only a report can pass on."""
        outs = tensors_in([values[argument] for argument in self._kernel.outs])
        operands = [operand for operand in self._operands if operand.argument in self._kernel.outs]
        for out, operand in zip(outs, operands, strict=True):
            if Layout.of(out) != operand.layout:
                (buffer := inputs[operand.input][0]).layout = None
                if self._predictions is not None:
                    buffer.viewed(operand.layout, inputs[-1][0][operand.offset]).copy_(out.clone())
        return outs

    def _may_run(self, inputs: list[Entry]) -> bool:
        """Deals with inputs that are pending or have failed. True if the failed ones are about to be overwritten."""
        if any(type(value) is Pending for value, _ in inputs):
            return False
        failed = {at: value for at, (value, spec) in enumerate(inputs) if spec is None}
        spoiled = {at: value for at, (value, _) in enumerate(inputs) if type(value) is Buffer and value.failure}
        failed |= {at: it.failure for at, it in spoiled.items() if it.nbytes != self._overwritten_bytes.get(at)}
        if not failed and self.failure is None:
            for buffer in spoiled.values():
                buffer.failure, buffer.is_half_written = None, False
            return True
        for position, failure in failed.items():  # So that the scheduler passes it on to the outputs.
            inputs[position] = failure, None
        return False

    def _written(self, inputs: Sequence[Entry]) -> list[Buffer]:
        return [inputs[position][0] for position in self._targets if type(inputs[position][0]) is Buffer]

    def _validate(self, message: Operation) -> None:
        call, input_count = message.pytorch, len(message.op_inputs)
        self._device = device = self._context.device(message.device)
        self.device_name, self._draws = str(device.name), call.draws
        if not device.accelerator:
            raise FailedPreconditionError("PyTorch's operators need a device such as cuda:0 or torch:cpu")
        self._context.launched_on.add(device.accelerator)
        self._arguments = Arguments(call.arguments, device, input_count)
        if self._arguments.input_count + call.draws != input_count:
            raise InvalidArgumentError("its arguments do not match its inputs")
        self._predictions = None if call.reports else Predictions(call.results, device)
        self._gives_number = message.name == "aten::_local_scalar_dense"
        if (count := self._predictions.count if self._predictions else 1) >= 1 << OUTPUT_BITS:
            raise InvalidArgumentError(f"an op has fewer than {1 << OUTPUT_BITS:,} outputs")
        self.output_count, self._operands = count, self._arguments.operands
        self._targets = [] if "!" not in call.schema else list(range(input_count))  # In case the schema is refused.
        self._kernel = kernel_for(message.name, call, device.xp.device, self._context)
        written = [operand for operand in self._operands if operand.argument in self._kernel.written]
        self._targets = [0] if message.name == _GROW else [operand.input for operand in written]
        for _, position, _, layout in written if self._kernel.overwrites else ():
            if layout.nbytes == math.prod(layout.shape) * layout.dtype.itemsize and all(layout.strides):
                self._overwritten_bytes[position] = layout.nbytes
