"""A torch tensor with as much of a NumPy array's interface as kernels use."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from teletensor.common import dtypes
from teletensor.common.device_arrays import Allocation, DeviceArray
from teletensor.common.dtypes import DType, HostArray
from teletensor.common.ops.registry import Namespace
from teletensor.common.references import count_references
from teletensor.server.devices.pytorch.faults import typed
from teletensor.server.devices.pytorch.storage_types import DTYPE_OF, STORED_AS

MAX_MIRRORED_BYTES = 16 << 10


def owner_of_storage(storage: torch.UntypedStorage) -> Allocation | HostArray:
    """A storage that an operator has resized gets a new one."""
    allocation = Allocation(storage.nbytes(), storage.device.type == "cpu")
    owner: Allocation | HostArray = vars(storage).setdefault("owner", allocation)  # A census may ask at the same time.
    if owner.nbytes != allocation.nbytes:
        owner = storage.owner = allocation
    return owner


def _operator(name: str) -> Callable[..., Any]:
    return lambda self, *other: getattr(self.xp, name)(self, *other)


def _operators(name: str) -> tuple[Callable[..., Any], ...]:
    """The plain one, the reflected one and the one in place."""
    return (
        _operator(name),
        lambda self, other: getattr(self.xp, name)(other, self),
        lambda self, other: getattr(self.xp, name)(self, other, out=self),
    )


class TorchArray(DeviceArray):
    def __init__(self, xp: Namespace, tensor: torch.Tensor, dtype: DType | None = None) -> None:
        self.xp = xp
        self.tensor = tensor
        self.dtype = DTYPE_OF[tensor.dtype] if dtype is None else dtype
        self.shape = tuple(tensor.shape)
        # Torch has one such object per buffer. Every array refers to it, so its reference count tells of views.
        self._storage = tensor.untyped_storage()

    def like(self, tensor: torch.Tensor) -> "TorchArray":
        """Another array of this dtype."""
        return TorchArray(self.xp, tensor, self.dtype)

    @property
    def owner(self) -> Allocation | HostArray:
        return owner_of_storage(self._storage)

    @property
    def is_exclusive(self) -> bool:
        is_whole = self.tensor.is_contiguous() and self._storage.nbytes() == self.nbytes
        return is_whole and count_references(getattr, self, "_storage") == _SOLE_REFERENCES

    def pieces(self, begin: int, end: int) -> Iterator[memoryview]:
        pieces: Iterator[memoryview] = self.xp.transfers.download(self.tensor, begin, end)
        return pieces

    def on_host(self) -> HostArray | None:
        tensor = self.tensor
        is_fixed = tensor.is_cpu and self.dtype == dtypes.UINT8 and not self._storage.resizable()
        return tensor.numpy() if is_fixed else None

    @property
    def mT(self) -> "TorchArray":
        return self.like(self.tensor.mT)

    def view(self, dtype: DType) -> "TorchArray":
        """The bytes of a row-major array as a vector of another dtype."""
        aligned = self.tensor.clone() if self.tensor.storage_offset() else self.tensor
        return TorchArray(self.xp, aligned.as_strided((self.size,), (1,)).view(STORED_AS[dtype]), dtype)

    def item(self) -> Any:
        return self.to_host().item()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    reshape = _operator("reshape")
    __getitem__, __setitem__ = _operator("subscript"), _operator("assign")
    __neg__, __invert__ = _operator("negative"), _operator("bitwise_invert")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __matmul__, __floordiv__ = _operator("matmul"), _operator("floor_divide")
    __lshift__, __rshift__ = _operator("bitwise_left_shift"), _operator("bitwise_right_shift")
    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")


# Torch keeps references of its own to the object for a buffer.
_SOLE_REFERENCES = count_references(getattr, TorchArray(None, torch.empty(1, device="cpu")), "_storage")


class Mirrored(TorchArray):
    """A small array from the host, which keeps its value there too, and is never written to.

    Many are shapes, offsets or indices. Reading those waits for no kernel, and one that is only read is never uploaded.
    """

    def __init__(self, xp: Namespace, array: HostArray) -> None:
        self.xp = xp
        self.dtype, self.shape = array.dtype, array.shape
        self._mirror = np.array(array, order="C")

    @functools.cached_property
    def tensor(self) -> torch.Tensor:
        try:
            tensor = self.xp.transfers.upload(self._mirror)
        except RuntimeError as error:
            raise typed(error, self.xp.device) from None
        self._storage = tensor.untyped_storage()
        self._storage.owner = self._mirror
        return tensor

    @property
    def owner(self) -> HostArray:
        return self._mirror

    @property
    def is_exclusive(self) -> bool:
        return False

    def pieces(self, begin: int, end: int) -> Iterator[memoryview]:
        return iter([self._mirror.reshape(-1).view(np.uint8)[begin:end].data] if begin < end else [])

    def to_host(self) -> HostArray:
        return self._mirror
