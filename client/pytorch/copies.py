"""Copies to, from and between workers. They travel as the session's ordinary tensors, which hold the bytes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from teletensor.client.dispatch.handles import Handle
from teletensor.client.pytorch.calls import call_helper
from teletensor.client.pytorch.devices import NAME, TeleDevice, device_at
from teletensor.client.pytorch.mirrors import Blueprint, device_of, is_tele
from teletensor.client.pytorch.operators import Operator
from teletensor.client.pytorch.plans import Array
from teletensor.client.pytorch.scratch import building
from teletensor.client.pytorch.signatures import bytes_of
from teletensor.common import dtypes
from teletensor.common.errors import UnimplementedError
from teletensor.common.pytorch.schemas import schema_of
from teletensor.common.pytorch.values import Layout, bytes_in
from teletensor.common.transport import INLINE_BYTES

_copy_there, _convert_there, _index_there, _index_put_there = (
    Operator(schema_of(f"aten::{name}")).run for name in ("copy_", "_to_copy", "index.Tensor", "index_put_")
)


def stand_in(handle: Handle, dtype: torch.dtype, shape: Sequence[int], device: TeleDevice) -> torch.Tensor:
    """An ordinary tensor of the session as an argument for one operator, which may only read it."""
    return Blueprint(Layout.row_major(dtype, shape), device).tensor(handle)


def _readable_on(device: TeleDevice, tensor: torch.Tensor) -> torch.Tensor:
    if is_tele(tensor) and device_of(tensor) is device:
        return tensor
    return stand_in(_bytes_on(device, tensor), tensor.dtype, tensor.shape, device)


def moved_together(tensors: Sequence[torch.Tensor], devices: Sequence[TeleDevice]) -> list[torch.Tensor]:
    """Copies each tensor to another device of its session.

    A device runs its operators in order. So all tensors leave before any arrives, or the copies would take turns.
    """
    exports = {key: _exported(tensor, copy=True) for key, tensor in {id(it): it for it in tensors}.items()}
    return [
        _adopted(device.dispatcher.copy(exports[id(tensor)], device.device, explicit=True), tensor)
        for tensor, device in zip(tensors, devices, strict=True)
    ]


def _adopted(content: Handle, like: torch.Tensor) -> torch.Tensor:
    """The bytes that arrive become the buffer, so that the device needs room for them only once."""
    layout = Layout.row_major(like.dtype, like.size())  # A lazy module's weight refuses `.shape`.
    return call_helper("adopt", layout, content, layout.dtype, layout.shape)


def _bytes_on(device: TeleDevice, tensor: torch.Tensor) -> Handle:
    if is_tele(tensor) and device_of(tensor).session is device.session:
        return device.dispatcher.copy(_exported(tensor, copy=True), device.device, explicit=True)
    return device.put(bytes_of(tensor))


def _exported(tensor: torch.Tensor, copy: bool) -> Handle:
    """Without `copy`, it shows later writes to the tensor."""
    handle: Handle = call_helper("export", Array(dtypes.UINT8, (tensor.numel() * tensor.itemsize,)), tensor, True, copy)
    return handle


def _downloaded(tensor: torch.Tensor) -> torch.Tensor:
    content = torch.from_numpy(device_of(tensor).fetch(_exported(tensor, copy=False)))
    if len(content) > INLINE_BYTES:
        return content.view(tensor.dtype).view(tensor.shape).detach()
    # Unlike NumPy's memory, a copy can be resized.
    result = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    bytes_in(result).copy_(content)
    return result


def _copy(target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    if not is_tele(target):
        return target.copy_(_downloaded(source))
    is_number = source.is_cpu and not source.ndim
    return _copy_there(target, source if is_number else _readable_on(device_of(target), source))


def _to_copy(
    source: torch.Tensor,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: torch.device | None = None,
    pin_memory: bool | None = None,
    non_blocking: bool = False,
    memory_format: torch.memory_format | None = None,
) -> torch.Tensor:
    if layout not in (None, torch.strided):
        raise UnimplementedError(f"Tensor.to() keeps a dense tensor dense, and cannot make it {layout}.")
    if device is None or device == source.device:
        return _convert_there(source, dtype=dtype, memory_format=memory_format)
    if source.is_contiguous() and memory_format in (None, torch.preserve_format):
        if device.type == NAME:
            return _adopted(_bytes_on(device_at(device.index), source), source).to(dtype or source.dtype)
        if device.type == "cpu":
            return _downloaded(source).to(dtype or source.dtype)
    return torch.empty_like(source, dtype=dtype, device=device, memory_format=memory_format).copy_(source)


def _with_indices_there(tensor: torch.Tensor, indices: Sequence[Any]) -> list[Any]:
    """As on CUDA, indices may be on the CPU. A mask there becomes integers, since their count is then known."""
    moved: list[Any] = []
    axis = 0
    for index in indices:
        is_mask = index is not None and index.dtype is torch.bool
        end = axis + (index.ndim if is_mask else 1)
        if index is None or not (index.is_cpu and is_tele(tensor)):
            moved.append(index)
        else:
            parts = index.nonzero(as_tuple=True) if is_mask and index.shape == tensor.shape[axis:end] else [index]
            moved += [_readable_on(device_of(tensor), part) for part in parts]
        axis = end
    return moved


def _index(tensor: torch.Tensor, indices: Sequence[torch.Tensor | None]) -> torch.Tensor:
    return _index_there(tensor, _with_indices_there(tensor, indices))


def _index_put(
    tensor: torch.Tensor, indices: Sequence[Any], values: torch.Tensor, accumulate: bool = False, unsafe: bool = False
) -> torch.Tensor:
    return _index_put_there(tensor, _with_indices_there(tensor, indices), values, accumulate)


KERNELS: dict[str, Callable[..., Any]] = {
    "copy_": _copy,
    "_to_copy": _to_copy,
    "index.Tensor": _index,
    "index_put": lambda tensor, *rest: building(lambda: _index_put(tensor.clone(), *rest)),
    "index_put_": _index_put,
    "_index_put_impl_": _index_put,
}
