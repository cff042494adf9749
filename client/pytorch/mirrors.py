"""Makes the client's tensors and storages: plain ones on the device, with a handle in place of memory.

DLPack is the one way to make a tensor on any index of a device from Python, and also the quickest.
"""

import ctypes
import functools
from collections import deque
from types import MethodType
from typing import Any

import torch

from teletensor.client.dispatch.handles import Handle
from teletensor.client.pytorch.devices import NAME, TeleDevice, device_for
from teletensor.common.dlpack import EXTENSION_DEVICE, ManagedTensor, managed_tensor_in, new_capsule
from teletensor.common.errors import FailedPreconditionError
from teletensor.common.pytorch.values import Layout

# Libraries tell tied weights by their addresses, so each storage has a range of its own. No machine has memory up here.
_free_address = 1 << 62
_ALIGNMENT = 256
_from_dlpack = torch._C._from_dlpack
# Torch looks at a description again when it frees the tensor, so descriptions are reused and never freed.
_spare_descriptions: deque[ManagedTensor] = deque()


class Blueprint:
    """Makes tensors of one layout on one device."""

    __slots__ = ("__del__", "_address", "_description", "_nbytes", "_sizes")

    def __init__(self, layout: Layout, device: TeleDevice) -> None:
        try:
            description = _spare_descriptions.pop()
        except IndexError:
            description = ManagedTensor()
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(description))
        self.__del__ = MethodType(_spare_descriptions.append, description)  # As for `Handle`.
        rank, self._nbytes = len(layout.shape), layout.nbytes
        self._sizes = (ctypes.c_int64 * (2 * rank))(*layout.shape, *layout.strides)
        self._description, self._address = description, ctypes.addressof(description)
        description.device_type, description.device_id = EXTENSION_DEVICE, device.torch_device.index
        description.code, description.bits, description.lanes = _dlpack_dtype(layout.dtype)
        description.ndim, description.shape = rank, ctypes.addressof(self._sizes)
        description.strides = ctypes.addressof(self._sizes) + 8 * rank

    def tensor(self, handle: Handle) -> torch.Tensor:
        self._description.data = _reserve(self._nbytes)
        tensor = _from_dlpack(new_capsule(self._address, b"dltensor", None))
        tensor.untyped_storage().handle = handle
        return tensor


def new_storage(handle: Handle, device: torch.device, nbytes: int) -> torch.UntypedStorage:
    storage = torch._C._construct_storage_from_data_pointer(_reserve(nbytes), device, nbytes)
    storage.handle = handle
    return storage


def is_tele(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_cpu and value.device.type == NAME


def handle_of(tensor: torch.Tensor) -> Handle:
    handle: Handle | None = getattr(tensor.untyped_storage(), "handle", None)
    if handle is None:
        raise FailedPreconditionError(f"This tensor on {tensor.device} has no memory on a worker.")
    return handle


def device_of(tensor: torch.Tensor) -> TeleDevice:
    """That of the tensor's own session, which may not be the newest."""
    return device_for(handle_of(tensor).device)


def _reserve(nbytes: int) -> int:
    global _free_address
    address = _free_address
    _free_address = address + (nbytes | _ALIGNMENT - 1) + 1
    return address


@functools.cache
def _dlpack_dtype(dtype: torch.dtype) -> tuple[int, int, int]:
    capsule = torch._C._to_dlpack(torch.empty(0, dtype=dtype, device="cpu"))
    description = managed_tensor_in(capsule)
    return description.code, description.bits, description.lanes
