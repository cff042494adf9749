"""Turns a call's arguments, once, into a function of an op's inputs and record."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from teletensor.common.errors import InvalidArgumentError
from teletensor.common.packed import FIRST_OPERAND
from teletensor.common.pytorch.values import Layout, decode_constant, dtype_named
from teletensor.protos.pytorch_pb2 import PytorchValue
from teletensor.server.devices.device import Device
from teletensor.server.execution.entries import Entry
from teletensor.server.execution.pytorch.buffers import Buffer

Record: TypeAlias = Sequence[Any]
_Builder: TypeAlias = Callable[[Sequence[Entry], Record], Any]


class Operand(NamedTuple):
    """A tensor among the arguments: the positions of its argument, its input and, in the record, its offset."""

    argument: int
    input: int
    offset: int
    layout: Layout


class Arguments:
    """`operands` are the tensors among them, and `input_count` is how many of the op's inputs they take."""

    def __init__(self, messages: Sequence[PytorchValue], device: Device, op_input_count: int) -> None:
        self.operands: list[Operand] = []
        self.input_count = 0
        self._device = device
        self._next_number = FIRST_OPERAND + op_input_count
        self._constants = [self._compile(message, position) for position, message in enumerate(messages)]
        self._tensors = [it for it in self.operands if messages[it.argument].HasField("tensor")]
        self._builders = [
            (position, compiled)
            for position, compiled in enumerate(self._constants)
            if callable(compiled) and not messages[position].HasField("tensor")
        ]

    def build(self, inputs: Sequence[Entry], record: Record) -> list[Any]:
        values = self._constants.copy()
        for argument, position, at, layout in self._tensors:  # Most ops have only these, so they take no builder.
            buffer = inputs[position][0]
            if type(buffer) is not Buffer:
                values[argument] = values[argument](inputs, record)
            elif buffer.layout == layout and buffer.offset == record[at]:
                values[argument] = buffer.view
            else:
                values[argument] = buffer.viewed(layout, record[at])
        for argument, build in self._builders:
            values[argument] = build(inputs, record)
        return values

    def _compile(self, message: PytorchValue, argument: int) -> Any:
        """Returns a constant, or a builder."""
        match message.WhichOneof("kind"):
            case "tensor":
                operand = Operand(argument, self._take_input(), self._take_numbers(), Layout.from_proto(message.tensor))
                self.operands.append(operand)
                return _tensor_builder(operand, self._device)
            case "handle":
                position = self._take_input()
                return lambda inputs, _: inputs[position][0]
            case "number":
                return self._number_builder(message.number)
            case "list":
                items = [self._compile(item, argument) for item in message.list.items]
                if not any(map(callable, items)):
                    return items
                return lambda inputs, record: [item(inputs, record) if callable(item) else item for item in items]
            case "device":
                return self._device.xp.device
            case "host_tensor":
                layout, content = Layout.from_proto(message.host_tensor.layout), message.host_tensor.content
                host = Buffer(torch.tensor(bytearray(content), dtype=torch.uint8))
                return lambda *_: host.viewed(layout, 0).clone()
        return decode_constant(message)

    def _number_builder(self, message: PytorchValue.Number) -> _Builder:
        is_complex = message.kind == PytorchValue.Number.COMPLEX128
        at = self._take_numbers(1 + is_complex)
        number: _Builder = (lambda _, record: complex(*record[at : at + 2])) if is_complex else lambda _, it: it[at]
        if not message.dtype:
            return number
        dtype = dtype_named(message.dtype)
        return lambda inputs, record: torch.scalar_tensor(number(inputs, record), dtype=dtype)

    def _take_input(self) -> int:
        self.input_count += 1
        return self.input_count - 1

    def _take_numbers(self, count: int = 1) -> int:
        self._next_number += count
        return self._next_number - count


def _tensor_builder(operand: Operand, device: Device) -> _Builder:
    _, position, at, layout = operand

    def build(inputs: Sequence[Entry], record: Record) -> torch.Tensor:
        buffer, spec = inputs[position]
        if not isinstance(buffer, Buffer):
            buffer = _read_only(buffer, spec, device)
        if buffer.offset == record[at] and buffer.layout == layout:
            return buffer.view
        return buffer.viewed(layout, record[at])

    return build


def _read_only(value: Any, spec: Any, device: Device) -> Buffer:
    """An ordinary tensor's elements in row-major order, and nothing else of the memory that it may be a view of."""
    if spec.shape is None or not hasattr(value, "dtype"):
        raise InvalidArgumentError("a resource is not a tensor")
    tensor = device.take(value).tensor
    is_whole = tensor.is_contiguous() and tensor.untyped_storage().nbytes() == spec.nbytes
    return Buffer(tensor if is_whole else tensor.clone(memory_format=torch.contiguous_format))
