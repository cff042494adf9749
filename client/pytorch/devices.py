"""Which of a session's devices "tele:N" is, and the issuing of ops to it."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any, TypeVar

import torch

from teletensor.client import session
from teletensor.client.clusters.local_cluster import LocalCluster
from teletensor.client.dispatch.handles import Device, Handle
from teletensor.client.session import EagerSession
from teletensor.client.support import callsite
from teletensor.client.tensor.open_sessions import AFTER_CLOSE, OPEN_SESSIONS, evaluator_for
from teletensor.client.transport.templates import Template
from teletensor.common import dtypes, errors
from teletensor.common.dtypes import HostArray
from teletensor.common.packed import OUTPUT_BITS

T = TypeVar("T")

NAME = "tele"

DEFAULT_INDEX = ContextVar("default_index", default=0)  # What "tele" without an index means.
ON_FIRST_USE: list[Callable[[], None]] = []  # Called when a session's device is first used.

_NO_OUTPUT: Any = SimpleNamespace(handle=None)
_in_use: dict[Device, "TeleDevice"] = {}


class LinAlgError(errors.LinAlgError, torch.linalg.LinAlgError):  # type: ignore[misc]
    """Programs catch torch's."""


class OutOfMemoryError(errors.ResourceExhaustedError, torch.OutOfMemoryError):  # type: ignore[misc]
    """Programs catch torch's."""


_AS_TORCH: dict[type, type[errors.Error]] = {
    errors.LinAlgError: LinAlgError,
    errors.ResourceExhaustedError: OutOfMemoryError,
}


class TeleDevice:
    """Get one with `device_at` or `device_for`."""

    def __init__(self, device: Device) -> None:
        self.dispatcher = evaluator_for(device).dispatcher
        device.link.check_runs_pytorch(device.name)
        self.device = device
        self.session: EagerSession = device.session
        self.torch_device = torch.device(NAME, self.session.devices.index(device))
        self._link, self._issuer = device.link, device.link.issuer
        self._buffer_type = device.types(dtypes.RESOURCE)[0]

    def __str__(self) -> str:
        return str(self.torch_device)

    def issue(self, template: Template, keys: Sequence[int], numbers: Sequence[Any], count: int) -> list[Handle]:
        """Returns the handles of the op's outputs."""
        link, issuer, kind, source = self._link, self._issuer, self._buffer_type, callsite.caller(3)
        while True:
            with issuer.lock:
                op_id = issuer.take_ids()
                key = op_id << OUTPUT_BITS
                handles = [Handle(key, kind, ())] if count == 1 else [Handle(key + n, kind, ()) for n in range(count)]
                if link.try_issue(template, (op_id, source, *keys, *numbers), _NO_OUTPUT, None):
                    break
            link.make_room()
        if not self.dispatcher.asynchronous:
            self.synchronize()
        return handles

    def put(self, array: HostArray) -> Handle:
        return _as_torch(self.dispatcher.put, array, self.device)

    def fetch(self, handle: Handle) -> HostArray:
        return _as_torch(self.dispatcher.fetch, handle)

    def synchronize(self) -> None:
        _as_torch(self.session.sync)


def current_session() -> EagerSession:
    return session.current_session(lambda: LocalCluster(devices=["torch:cpu"], pytorch=True))


def device_at(index: int | None) -> TeleDevice:
    devices, index = current_session().devices, DEFAULT_INDEX.get() if index is None else index
    if index >= len(devices):
        raise errors.OperatorError(f"There is no {NAME}:{index}: the session's last device is {len(devices) - 1}.")
    return device_for(devices[index])


def defaulting_to(device: torch.device, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Calls a function of torch's that makes a tensor on the default device, which for CUDA it sets beforehand."""
    token = DEFAULT_INDEX.set(DEFAULT_INDEX.get() if device.index is None else device.index)
    try:
        return function(*args, **kwargs)
    finally:
        DEFAULT_INDEX.reset(token)


def device_for(device: Device) -> TeleDevice:
    if (found := _in_use.get(device)) is None:
        found = _in_use.setdefault(device, TeleDevice(device))
        for action in ON_FIRST_USE:
            action()
    return found


def devices_in_use() -> list[TeleDevice]:
    return list(_in_use.values())


def _as_torch(function: Callable[..., T], *arguments: Any) -> T:
    try:
        return function(*arguments)
    except errors.Error as error:
        if (kind := _AS_TORCH.get(type(error))) is None:
            raise
        raise kind(*error.args) from None


def _forget_closed() -> None:
    for device in list(_in_use):
        if device.session not in OPEN_SESSIONS:
            _in_use.pop(device, None)


AFTER_CLOSE.append(_forget_closed)
