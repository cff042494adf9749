"""Splits a call's arguments into what repeats and what goes into each record.

What repeats is the call's signature: a hashable description of each argument. It keys the cache of plans, and is all
that a worker is told in advance. A description is a tuple whose first item gives its kind.
"""

from collections.abc import Iterable, Iterator
from itertools import repeat
from typing import Any, TypeAlias

import torch

from teletensor.client.dispatch.handles import Handle
from teletensor.client.pytorch.devices import TeleDevice, device_at, device_for
from teletensor.client.pytorch.mirrors import handle_of
from teletensor.common.errors import OperatorError
from teletensor.common.pytorch.values import INT64_RANGE, Layout, bytes_in, encode_constant, encode_list, name_of
from teletensor.protos.pytorch_pb2 import PytorchValue

Description: TypeAlias = tuple[Any, ...]

_Number, _Tensor = PytorchValue.Number, torch.Tensor
_INT, _UINT, _FLOAT, _COMPLEX = (("number", kind, None) for kind in _Number.Kind.values())
_NONE = ("constant", type(None), None)


def describe(values: Iterable[Any], are_data: Iterable[bool], keys: list[int], numbers: list[Any]) -> list[Description]:
    """Adds to `keys` and `numbers`. A number that is data cannot change the layout of a result."""
    descriptions: list[Description] = []
    for value, is_data in zip(values, are_data, strict=False):
        kind = type(value)
        if not is_data:
            descriptions.append(("constant", kind, tuple(value) if kind is list else value))
        elif isinstance(value, _Tensor):
            try:
                handle = value.untyped_storage().handle
            except (AttributeError, NotImplementedError):
                descriptions.append(_describe_local(value, numbers))
                continue
            keys.append(handle.key)
            numbers.append(value.storage_offset())
            descriptions.append(
                ("tensor", handle.type, value.dtype, value.shape, value.stride(), value.is_conj(), value.is_neg())
            )
        elif kind is float:
            numbers.append(value)
            descriptions.append(_FLOAT)
        elif kind is list or kind is tuple:
            descriptions.append(("list", *describe(value, repeat(True), keys, numbers)))
        else:
            descriptions.append(_describe_other(value, keys, numbers))
    return descriptions


def encode(description: Description) -> PytorchValue:
    match description:
        case ("tensor", _, *layout):
            return PytorchValue(tensor=Layout(*layout).to_proto())
        case ("number", kind, dtype):
            return PytorchValue(number=_Number(kind=kind, dtype=dtype and name_of(dtype)))
        case ("list", *items):
            return encode_list(list(map(encode, items)))
        case ("constant", _, tuple() as items):
            return encode_list(list(map(encode_constant, items)))
        case ("host", layout, content):
            return PytorchValue(host_tensor=PytorchValue.HostTensor(layout=layout.to_proto(), content=content))
        case ("handle", _):
            return PytorchValue(handle=True)
        case ("device", _):
            return PytorchValue(device=True)
    return encode_constant(description[-1])


def leaves_of(descriptions: Iterable[Description]) -> Iterator[Description]:
    for description in descriptions:
        yield from description[1:] if description[0] == "list" else [description]


def common_device(descriptions: Iterable[Description]) -> TeleDevice:
    devices = {
        leaf[1] if leaf[0] == "device" else device_for(leaf[1].device): None
        for leaf in leaves_of(descriptions)
        if leaf[0] in ("tensor", "handle", "device")
    }
    first, *others = devices
    if others:
        raise on_two_devices(first, f"{others[0]}{'' if others[0].session is first.session else ' of another session'}")
    return first


def on_two_devices(first: object, second: object) -> OperatorError:
    """In torch's words, which users search for."""
    return OperatorError(
        f"Expected all tensors to be on the same device, but found at least two devices, {first} and {second}!"
    )


def bytes_of(tensor: torch.Tensor) -> Any:
    """The elements of a tensor that is not on a worker, in row-major order, as a NumPy vector of bytes."""
    return bytes_in(tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()).numpy()


def _describe_local(tensor: torch.Tensor, numbers: list[Any]) -> Description:
    if tensor.layout is not torch.strided:
        raise OperatorError(f"The tele device has only dense tensors, not {tensor.layout}.")
    if not tensor.is_cpu:
        if tensor.device.type == "tele":
            handle_of(tensor)
        raise on_two_devices("tele", tensor.device)
    if tensor.ndim:
        return "host", Layout.row_major(tensor.dtype, tensor.shape), bytes_of(tensor).tobytes()
    number = tensor.item()
    return *_describe_other(int(number) if type(number) is bool else number, [], numbers)[:2], tensor.dtype


def _describe_other(value: Any, keys: list[int], numbers: list[Any]) -> Description:
    match value:
        case bool():
            return "constant", bool, value
        case int():
            numbers.append(value)
            return _INT if value in INT64_RANGE else _UINT
        case float():
            numbers.append(value)
            return _FLOAT
        case complex():
            numbers += value.real, value.imag
            return _COMPLEX
        case Handle():
            keys.append(value.key)
            return "handle", value.type
        case torch.device():
            return "device", device_at(value.index)
        case TeleDevice():
            return "device", value
        case torch._C.Generator():  # It is the op's last input instead.
            return _NONE
    return "constant", type(value), value
