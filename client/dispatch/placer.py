"""Which device an op runs on: device names, scopes, and the rule that follows the data."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import NamedTuple, Protocol, TypeAlias

from teletensor.client.dispatch.handles import Device
from teletensor.common import dtypes
from teletensor.common.device_names import DeviceName, parse_device_name
from teletensor.common.errors import InvalidArgumentError, InvalidTypeError
from teletensor.common.specs import TensorSpec

DeviceLike: TypeAlias = Device | str

_ANYWHERE = DeviceName()
# A graph belongs to no session, so its ops see the innermost scope of any session or graph.
GRAPH_SCOPE: ContextVar[DeviceName] = ContextVar("teletensor_graph_device", default=_ANYWHERE)


def device_name(device: DeviceLike | None) -> DeviceName:
    if isinstance(device, Device):
        return device._name
    if device is None or isinstance(device, str):
        return parse_device_name(device or "")
    raise InvalidTypeError(
        f"A device is one of session.devices or a name like '/job:worker/task:1', not {device!r:.80}."
    )


class Placed(Protocol):
    @property
    def device(self) -> Device: ...

    @property
    def spec(self) -> TensorSpec: ...


class Placer:
    def __init__(self, devices: Sequence[Device]) -> None:
        self._devices = {device._name: device for device in devices}
        self.first = devices[0]
        # The name as the scopes spell it, so that an inner scope can fill in what an outer one left open.
        self.scope: ContextVar[DeviceName | None] = ContextVar("teletensor_device", default=None)

    def requested(self, device: DeviceLike | None) -> Device | None:
        """What the call and the scope together ask for, if anything."""
        name = self.scope.get() if device is None else self.in_scope(device)
        return None if name is None else self.find(name)

    def find(self, name: DeviceName) -> Device:
        return self._devices.get(name) or self._devices[name.first_match(self._devices)]

    def choose(self, inputs: Sequence[Placed], requested: Device | None) -> Device:
        homes = {handle.device for handle in inputs if handle.spec.dtype == dtypes.RESOURCE}
        if len(homes) > 1:
            names = " and ".join(sorted(map(str, homes)))
            raise InvalidArgumentError(f"its resources must be on one device, but are on {names}")
        if homes:
            return homes.pop()
        return requested or (max(inputs, key=lambda handle: handle.spec.nbytes).device if inputs else self.first)

    def in_scope(self, device: DeviceLike) -> DeviceName | None:
        """A name, completed from the scope. None if the two together leave everything open."""
        if isinstance(device, Device):
            if device.session is not self.first.session:
                raise InvalidArgumentError(f"{device} belongs to another session. Use one of this session's devices.")
            return device._name
        name = device_name(device).inside(self.scope.get() or _ANYWHERE)
        return None if name == _ANYWHERE else name


class Scope:
    """What `EagerSession.device` returns. Programs enter one per op, which is too often for a generator's cost."""

    __slots__ = ("_device", "_placer")

    def __init__(self, placer: Placer, device: DeviceLike | None) -> None:
        self._placer = placer
        self._device = device

    def __enter__(self) -> Device | None:
        placer = self._placer
        name = None if self._device is None else placer.in_scope(self._device)
        chosen = None if name is None else placer.find(name)
        entered = _Entered(placer, placer.scope.get(), GRAPH_SCOPE.get(), _ENTERED.get())
        try:
            _ENTERED.set(entered)
            placer.scope.set(name)
            GRAPH_SCOPE.set(name or _ANYWHERE)
        except KeyboardInterrupt:
            entered.undo()
            raise
        return chosen

    def __exit__(self, *_: object) -> None:
        entered = _ENTERED.get()
        assert entered is not None
        try:
            entered.undo()
        except KeyboardInterrupt:
            entered.undo()
            raise


class _Entered(NamedTuple):
    """What a scope replaced. It is kept per thread and task, since they may share one `Scope`."""

    placer: Placer
    name: DeviceName | None
    graph_name: DeviceName
    outer: "_Entered | None"

    def undo(self) -> None:
        self.placer.scope.set(self.name)
        GRAPH_SCOPE.set(self.graph_name)
        _ENTERED.set(self.outer)


_ENTERED: ContextVar[_Entered | None] = ContextVar("teletensor_entered", default=None)


def session_in_scope() -> object | None:
    entered = _ENTERED.get()
    return None if entered is None else entered.placer.first.session
