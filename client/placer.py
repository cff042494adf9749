"""Which device an op runs on: device names, scopes, and the rule that follows the data."""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import TypeAlias

from teletensor.client.handles import Device, Handle
from teletensor.common import dtypes
from teletensor.common.device_names import DeviceName, parse_device_name
from teletensor.common.errors import InvalidArgumentError, InvalidTypeError

DeviceLike: TypeAlias = Device | str


def device_name(device: DeviceLike | None) -> DeviceName:
    if isinstance(device, Device):
        return device._name
    if device is None or isinstance(device, str):
        return parse_device_name(device or "")
    raise InvalidTypeError(
        f"A device is one of session.devices or a name like '/job:worker/task:1', not {device!r:.80}."
    )


class Placer:
    def __init__(self, devices: Sequence[Device]) -> None:
        self._devices = {device._name: device for device in devices}
        self.first = devices[0]
        # The name as the scopes spell it, so that an inner scope can fill in what an outer one left open.
        self.scope: ContextVar[DeviceName | None] = ContextVar("teletensor_device", default=None)

    @contextlib.contextmanager
    def scoped(self, device: DeviceLike | None) -> Iterator[Device | None]:
        name = None if device is None else self._in_scope(device)
        chosen = self.find(name) if name and any(field is not None for field in name) else None
        token = self.scope.set(name if chosen else None)
        try:
            yield chosen
        finally:
            self.scope.reset(token)

    def requested(self, device: DeviceLike | None) -> Device | None:
        """What the call and the scope together ask for, if anything."""
        if isinstance(device, Device) and self._devices.get(device._name) is device:
            return device
        name = self._in_scope(device) if device is not None else self.scope.get()
        return None if name is None or name == DeviceName() else self.find(name)

    def find(self, name: DeviceName) -> Device:
        return self._devices.get(name) or self._devices[name.first_match(self._devices)]

    def choose(self, inputs: Sequence[Handle], requested: Device | None) -> Device:
        homes = {handle.device for handle in inputs if handle.spec.dtype == dtypes.RESOURCE}
        if len(homes) > 1:
            names = " and ".join(sorted(map(str, homes)))
            raise InvalidArgumentError(f"its resources must be on one device, but are on {names}")
        if homes:
            return homes.pop()
        return requested or (max(inputs, key=lambda handle: handle.spec.nbytes).device if inputs else self.first)

    def _in_scope(self, device: DeviceLike) -> DeviceName:
        if isinstance(device, Device) and device.session is not self.first.session:
            raise InvalidArgumentError(f"{device} belongs to another session. Use one of this session's devices.")
        name, outer = device_name(device), self.scope.get()
        return name if outer is None else name.over(outer)
