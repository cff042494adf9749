"""A backward pass and some operators build their results by writes. `recover` must not bring back those stages."""

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

import torch

from teletensor.client.pytorch.devices import TeleDevice, devices_in_use
from teletensor.client.pytorch.mirrors import device_of, handle_of, is_tele
from teletensor.common.packed import key_of

T = TypeVar("T")

# Inside `building`, the buffers from these keys on are the function's own.
FIRST_KEYS: ContextVar[dict[TeleDevice, int] | None] = ContextVar("teletensor_scratch", default=None)


def building(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Calls a function whose writes to the tensors that it makes are not the user's."""
    outer = FIRST_KEYS.get()
    try:
        FIRST_KEYS.set(outer or {it: key_of(it.device.link.issuer.last_id + 1) for it in devices_in_use()})
        return function(*args, **kwargs)
    finally:
        FIRST_KEYS.set(outer)


def seal_own(written: Iterable[torch.Tensor], first_keys: dict[TeleDevice, int]) -> None:
    """Call it once the op that writes to these tensors has been issued."""
    for tensor in filter(is_tele, written):
        if handle_of(tensor).key >= first_keys.get(device := device_of(tensor), 0):
            tensor.untyped_storage().sealed_key = key_of(device.device.link.issuer.last_id)


# Torch takes these apart into a tensor with a value, and writes to it.
KERNELS: dict[str, Callable[..., Any]] = {
    name: partial(
        building, getattr(torch.ops.aten, name).default._op_dk, torch._C.DispatchKey.CompositeImplicitAutograd
    )
    for name in ("one_hot", "pad_sequence", "_pad_packed_sequence")
}
