"""A plan is all that calls with one signature share: the op's template, and how to make its results."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from teletensor.client.dispatch.handles import Handle
from teletensor.client.pytorch.devices import TeleDevice
from teletensor.client.pytorch.mirrors import Blueprint
from teletensor.client.transport.templates import OP_WEIGHT, Template
from teletensor.common import codec
from teletensor.common.dtypes import DType
from teletensor.common.packed import pytorch_record_layout
from teletensor.common.pytorch.values import Layout, encode_list
from teletensor.protos.operation_pb2 import Operation
from teletensor.protos.pytorch_pb2 import PytorchCall, PytorchValue

HANDLE = "handle"


class Array(NamedTuple):
    """A result that is an ordinary tensor of the session."""

    dtype: DType
    shape: tuple[int, ...]


# What an op will return: a `Layout`, an `Array`, `HANDLE`, None, or a plain tuple of those for a list.
Result: TypeAlias = Any


class Prediction(NamedTuple):
    """What the client knows of a call before it runs.

    Attributes:
        results: None if only the worker can tell.
        resized: The `out` tensors that need another layout first, by their number.
        default_dtype: As in `PytorchCall`.
    """

    results: tuple[Result, ...] | None
    resized: tuple[tuple[int, Layout], ...] = ()
    default_dtype: str = ""


class Plan:
    """`only` is the blueprint of the op's result, if that is one new tensor."""

    __slots__ = ("_makers", "count", "device", "is_report", "only", "resized", "template")

    def __init__(self, name: str, call: PytorchCall, inputs: int, device: TeleDevice, prediction: Prediction) -> None:
        results = prediction.results
        self.device, self.resized, self.is_report = device, prediction.resized, results is None
        message = Operation(name=name, device=device.device.name, op_inputs=[Operation.Input()] * inputs, pytorch=call)
        message.pytorch.reports, message.pytorch.default_dtype = self.is_report, prediction.default_dtype
        message.pytorch.results.extend(map(_encode, results or ()))
        layout = pytorch_record_layout(message)
        self.template = Template(message, layout.pack, OP_WEIGHT + layout.size, 1, 0, False)
        self._makers = [_maker_of(result, device) for result in results or ()]
        self.count = 1 if results is None else _count(self._makers)
        self.only = self._makers[0] if len(self._makers) == 1 and type(self._makers[0]) is Blueprint else None

    def results(self, handles: Sequence[Handle]) -> list[Any]:
        outputs = iter(handles)
        return [_make(maker, outputs) for maker in self._makers]


def as_array(handle: Handle, dtype: DType, shape: tuple[int, ...] | None) -> Handle:
    """Declares that an output is an ordinary tensor."""
    handle.type, handle.shape = handle.device.types(dtype).of(shape), shape
    return handle


def layouts_of(value: Any) -> Result:
    """Describes results that exist, such as those on the meta device."""
    if isinstance(value, torch.Tensor):
        return Layout(value.dtype, tuple(value.shape), value.stride())
    return None if value is None else tuple(map(layouts_of, value))


def _encode(result: Result) -> PytorchValue:
    match result:
        case Layout():
            return PytorchValue(tensor=result.to_proto())
        case Array():
            message = PytorchValue()
            codec.write_header(message.array, *result)
            return message
        case tuple():
            return encode_list(list(map(_encode, result)))
    return PytorchValue(handle=result and True)


def _maker_of(result: Result, device: TeleDevice) -> Any:
    if type(result) is tuple:
        return [_maker_of(item, device) for item in result]
    return Blueprint(result, device) if type(result) is Layout else result


def _count(maker: Any) -> int:
    return sum(map(_count, maker)) if type(maker) is list else maker is not None


def _make(maker: Any, outputs: Iterator[Handle]) -> Any:
    match maker:
        case Blueprint():
            return maker.tensor(next(outputs))
        case list():
            return [_make(item, outputs) for item in maker]
        case Array():
            return as_array(next(outputs), *maker)
    return maker and next(outputs)
