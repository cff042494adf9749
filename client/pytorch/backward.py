"""A backward pass builds its gradients by writes. `recover` must not bring back their zeros or partial sums."""

import contextlib
from collections.abc import Iterable, Iterator
from contextvars import ContextVar

import torch

from teletensor.client.pytorch.devices import TeleDevice, devices_in_use
from teletensor.client.pytorch.mirrors import device_of, handle_of, is_tele
from teletensor.common.packed import key_of

# During a backward pass, the buffers from these keys on are its own.
FIRST_KEYS: ContextVar[dict[TeleDevice, int] | None] = ContextVar("teletensor_backward", default=None)


@contextlib.contextmanager
def backward_pass() -> Iterator[None]:
    """One that runs inside another, as for a checkpoint, is a part of that."""
    outer = FIRST_KEYS.get()
    try:
        FIRST_KEYS.set(outer or {it: key_of(it.device.link.issuer.last_id + 1) for it in devices_in_use()})
        yield
    finally:
        FIRST_KEYS.set(outer)


def seal_own(written: Iterable[torch.Tensor], first_keys: dict[TeleDevice, int]) -> None:
    """Call it once the op that writes to these tensors has been issued."""
    for tensor in filter(is_tele, written):
        if handle_of(tensor).key >= first_keys.get(device := device_of(tensor), 0):
            tensor.untyped_storage().sealed_key = key_of(device.device.link.issuer.last_id)
