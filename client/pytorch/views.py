"""Kernels that only make or change layouts. They run on the client, mostly as the CPU's, which touch no data."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from teletensor.client.pytorch.calls import call_helper
from teletensor.client.pytorch.mirrors import new_storage
from teletensor.common.pytorch.values import Layout


def as_on_cpu(name: str, key: str = "CPU") -> Callable[..., Any]:
    keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key))
    return partial(torch.library.get_kernel(f"aten::{name}", key).call_boxed, keys)


_set_on_cpu = as_on_cpu("set_.source_Storage_storage_offset")


def lay_out(tensor: torch.Tensor, shape: Sequence[int], strides: Sequence[int]) -> torch.Tensor:
    return _set(tensor, tensor.untyped_storage(), tensor.storage_offset(), shape, strides)


def _set(
    tensor: torch.Tensor, storage: torch.UntypedStorage, offset: int, shape: Sequence[int], strides: Sequence[int] = ()
) -> torch.Tensor:
    layout = Layout(tensor.dtype, tuple(shape), tuple(strides)) if strides else Layout.row_major(tensor.dtype, shape)
    nbytes = layout.nbytes and layout.nbytes + offset * tensor.itemsize
    if nbytes > storage.nbytes() and hasattr(storage, "handle"):
        storage = _grown(storage, nbytes)
    return _set_on_cpu(tensor, storage, offset, layout.shape, layout.strides)


def _grown(storage: torch.UntypedStorage, nbytes: int) -> torch.UntypedStorage:
    call_helper("grow", None, storage.handle, nbytes)
    larger = new_storage(storage.handle, storage.device, nbytes)
    if not hasattr(storage, "_swap_data_ptr_"):  # Torch 2.11. The handle is the same, so earlier views still alias.
        return larger
    storage._swap_data_ptr_(new_storage(storage.handle, storage.device, 0))  # Unequal sizes need one to be zero.
    storage._swap_data_ptr_(larger)
    return storage


def _set_to_storage(tensor: torch.Tensor, storage: torch.UntypedStorage) -> torch.Tensor:
    return _set(tensor, storage, 0, [storage.nbytes() // tensor.itemsize])


def _set_to_tensor(tensor: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    return _set(tensor, source.untyped_storage(), source.storage_offset(), source.shape, source.stride())


def _resize(tensor: torch.Tensor, shape: Sequence[int], memory_format: Any = None) -> torch.Tensor:
    if memory_format is None and tensor.shape == tuple(shape):
        return tensor
    return lay_out(tensor, shape, torch.empty(shape, device="meta", memory_format=memory_format).stride())


def can_share_identity(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    """Lets `Module.to` keep its parameters, as it does for CUDA. Optimizers and tied weights rely on that."""
    is_dense = tensor.layout is other.layout is torch.strided and not (tensor.is_quantized or other.is_quantized)
    is_plain = not any(torch._C._dispatch_keys(it).has(torch._C.DispatchKey.Python) for it in (tensor, other))
    return is_dense and is_plain and not (tensor.is_meta or other.is_meta or tensor.is_nested or other.is_nested)


KERNELS: dict[str, Callable[..., Any]] = {
    **{
        name: as_on_cpu(name)
        for name in ("view", "as_strided", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "is_set_to")
    },
    "set_": lambda tensor: _set_to_tensor(tensor, tensor.new_empty(0)),
    "set_.source_Storage": _set_to_storage,
    "set_.source_Storage_storage_offset": _set,
    "set_.source_Tensor": _set_to_tensor,
    "resize_": _resize,
    "record_stream": lambda tensor, stream: None,
}
