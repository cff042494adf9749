"""Turns what an operator returns into outputs: as the client has predicted them, or as a report for it."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from teletensor.common import codec, dtypes
from teletensor.common.errors import InternalError, InvalidArgumentError, UnimplementedError
from teletensor.common.pytorch.schemas import tensors_in
from teletensor.common.pytorch.values import Layout, encode_constant, encode_list
from teletensor.common.specs import TensorSpec, spec_of
from teletensor.protos.pytorch_pb2 import PytorchReport, PytorchValue
from teletensor.server.devices.device import Device
from teletensor.server.devices.pytorch.arrays import TorchArray
from teletensor.server.devices.pytorch.storage_types import STORED_AS
from teletensor.server.execution.entries import Entry
from teletensor.server.execution.pytorch.buffers import Buffer


class Report(np.ndarray[Any, Any]):
    """The bytes of a `PytorchReport`. It holds the buffers that it describes."""

    buffers: list[Buffer]


class Exact(NamedTuple):
    """An operator's one result, which was new memory and needed no change. `strides` are the kernel's own."""

    layout: Layout
    strides: tuple[int, ...]
    spec: TensorSpec


class Predictions:
    """The client has already made tensors with these layouts, so the results are made to fit them.

    Attributes:
        count: The number of outputs.
        nbytes: The size of their memory.
        exact: Set once a run has given such a result.
    """

    def __init__(self, messages: Sequence[PytorchValue], device: Device) -> None:
        self._device = device
        self._buffer_spec = spec_of(dtypes.RESOURCE, (), str(device.name))
        self._expected = [self._decode(message) for message in _leaves(messages)]
        self._is_flat = not any(message.HasField("list") for message in messages)
        self.exact: Exact | None = None
        self.count = sum(expected is not None for expected in self._expected)
        self.nbytes = sum(expected.nbytes for expected in self._expected if expected is not None)

    def outputs(self, results: Sequence[Any], arguments: Sequence[Any]) -> list[Entry]:
        results = results if self._is_flat else [leaf for result in results for leaf in _flat(result)]
        if len(results) != len(self._expected):
            raise InternalError(f"it gave {len(results)} results, where the client expected {len(self._expected)}")
        outputs: list[Entry] = []
        taken = _memory_of(arguments) if self.count else set()
        for result, expected in zip(results, self._expected, strict=True):
            if isinstance(expected, Layout):
                tensor = self._tensor(result, expected, taken)
                if tensor is result and self._is_flat and len(results) == 1:
                    self.exact = Exact(expected, result.stride(), self._buffer_spec)
                outputs.append((Buffer(tensor, expected), self._buffer_spec))
            elif expected is self._buffer_spec:
                outputs.append((result, expected))
            elif expected is not None:
                outputs.append((self._array(result, expected), expected))
        return outputs

    def _tensor(self, result: Any, layout: Layout, taken: set[int]) -> torch.Tensor:
        device = self._device.xp.device
        if result is None:  # Kernels differ in whether they make a gradient that nobody has asked for.
            return layout.empty(device).zero_()
        if (result.dtype, result.shape) != layout[:2]:
            raise InternalError(
                f"it gave {result.dtype}{list(result.shape)}, where the client expected "
                f"{layout.dtype}{list(layout.shape)}"
            )
        steps = zip(layout.shape, layout.strides, result.stride(), strict=True)
        if _claim(result, device, taken) and all(size < 2 or wanted == given for size, wanted, given in steps):
            return result
        return layout.empty(device).copy_(result)

    def _array(self, result: Any, spec: TensorSpec) -> TorchArray:
        if not isinstance(result, torch.Tensor) or (result.shape, result.itemsize) != (spec.shape, spec.dtype.itemsize):
            raise InvalidArgumentError(f"its result is not {spec}")
        return TorchArray(self._device.xp, result.view(STORED_AS[spec.dtype]), spec.dtype)

    def _decode(self, message: PytorchValue) -> Layout | TensorSpec | None:
        match message.WhichOneof("kind"):
            case None:
                return None
            case "tensor" if not (message.tensor.is_conjugated or message.tensor.is_negated):
                return Layout.from_proto(message.tensor)
            case "handle":
                return self._buffer_spec
            case "array":
                return codec.decode_header(message.array, self._buffer_spec.device)
        raise InvalidArgumentError("a result is a tensor with no lazy flags, a handle, an array or None")


def report_of(results: Sequence[Any], outs: Sequence[torch.Tensor], arguments: Sequence[Any], device: Device) -> Entry:
    buffers: list[Buffer] = []

    def encode(result: Any) -> PytorchValue:
        if isinstance(result, list | tuple):
            return encode_list(list(map(encode, result)))
        if not isinstance(result, torch.Tensor):
            return encode_constant(result)
        here = device.xp.device
        if not _claim(result, here, taken):
            result = torch.empty_like(result, device=here).copy_(result)
        buffers.append(Buffer(result))
        return PytorchValue(tensor=Layout.of(result).to_proto())

    taken = _memory_of(arguments) if tensors_in(results) else set()
    message = PytorchReport(results=map(encode, results), outs=[Layout.of(out).to_proto() for out in outs])
    report = np.frombuffer(message.SerializeToString(), np.uint8).view(Report)
    report.buffers = buffers
    return report, spec_of(dtypes.UINT8, report.shape, str(device.name))


def _claim(result: torch.Tensor, device: torch.device, taken: set[int]) -> bool:
    """Whether a result can be a buffer as it is. Some kernels return an argument, or two views of one memory."""
    if result.layout is not torch.strided or result.is_nested or result.is_quantized or result.is_meta:
        raise UnimplementedError("its result is not a dense tensor")
    memory = result.untyped_storage()._cdata
    is_new = memory not in taken
    taken.add(memory)
    is_lazy = result.is_conj() or result.is_neg() or result._is_zerotensor()
    return is_new and result.device == device and not result.storage_offset() and not is_lazy


def _memory_of(arguments: Sequence[Any]) -> set[int]:
    return {tensor.untyped_storage()._cdata for tensor in tensors_in(arguments)}


def _leaves(messages: Sequence[PytorchValue]) -> Iterator[PytorchValue]:
    for message in messages:
        yield from message.list.items if message.HasField("list") else [message]


def _flat(result: Any) -> Sequence[Any]:
    return result if isinstance(result, list | tuple) else [result]
