"""Which device an op runs on: device names, scopes, and the rule that follows the data."""

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Protocol, TypeAlias

from teletensor.client.dispatch.handles import Device
from teletensor.client.support.interrupts import popping, uninterrupted
from teletensor.client.transport.connection import Connection
from teletensor.common import dtypes
from teletensor.common.device_names import DeviceName, parse_device_name
from teletensor.common.errors import InvalidArgumentError, InvalidTypeError
from teletensor.common.specs import TensorSpec

DeviceLike: TypeAlias = Device | str

ANYWHERE = DeviceName()


@dataclass(slots=True, eq=False, repr=False)
class Scopes:
    """The device scopes that one thread or task is in.

    Attributes:
        outer: What leaving the innermost scope restores.
        names: What each session's scopes ask for, as spelled, so that an inner one can fill in what is left open.
        graph_name: The same for graphs. They belong to no session, so they see the innermost scope of any.
        session: The session of the innermost scope that has one.
    """

    outer: "Scopes | None"
    names: Mapping["Placer", DeviceName | None]
    graph_name: DeviceName
    session: object


_NO_SCOPES = Scopes(None, {}, ANYWHERE, None)
_NO_SCOPES.outer = _NO_SCOPES  # A generator may leave its scope on a thread that never entered it.
SCOPES: ContextVar[Scopes] = ContextVar("teletensor_scopes", default=_NO_SCOPES)


def device_name(device: DeviceLike | None) -> DeviceName:
    if isinstance(device, Device):
        return device.parsed_name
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
    """The one placement rule, for eager ops, traces and graphs.

    A worker that was absent adds its devices at the end. So a position or a partial name never changes its meaning.
    """

    def __init__(self, session: object, connection: Connection) -> None:
        self._session, self._connection = session, connection
        self._absent = list(connection.links)
        self._by_name: dict[DeviceName, Device] = {}
        self.first = self.devices[0]

    @property
    def devices(self) -> tuple[Device, ...]:
        if self._absent:
            self._admit_arrivals()
        return tuple(self._by_name.values())

    @property
    def scope(self) -> DeviceName | None:
        return SCOPES.get().names.get(self)

    def requested(self, device: DeviceLike | None) -> Device | None:
        """The device that the call and the scope together ask for, if any."""
        name = self.scope if device is None else self.in_scope(device)
        return None if name is None else self.find(name)

    def find(self, name: DeviceName) -> Device:
        return self._by_name.get(name) or self._first_match(name)

    def choose(self, inputs: Sequence[Placed], requested: Device | None) -> Device:
        """Where the op's resources are, else where it was asked to run, else where its largest input is."""
        homes = {given.device for given in inputs if given.spec.dtype is dtypes.RESOURCE}
        if len(homes) > 1:
            names = " and ".join(sorted(map(str, homes)))
            raise InvalidArgumentError(f"its resources must be on one device, but are on {names}")
        if homes:
            return homes.pop()
        return requested or (max(inputs, key=lambda given: given.spec.nbytes).device if inputs else self.first)

    def in_scope(self, device: DeviceLike) -> DeviceName | None:
        """A name, completed from the scope. None if the two together leave everything open."""
        if isinstance(device, Device):
            if device.session is not self.first.session:
                raise InvalidArgumentError(f"{device} belongs to another session. Use one of this session's devices.")
            return device.parsed_name
        name = device_name(device).inside(self.scope or ANYWHERE)
        return None if name == ANYWHERE else name

    def check_own(self, given: Placed) -> None:
        if given.device.session is not self.first.session:
            raise InvalidArgumentError(
                f"A {given.spec} tensor on {given.device} belongs to another session. Move it over with "
                "session.put(tensor.numpy())."
            )

    def _first_match(self, name: DeviceName) -> Device:
        if self._absent and not any(name.matches(device.parsed_name) for device in self.devices):
            task = DeviceName(job=name.job, task=name.task)
            if link := next((it for it in self._absent if task.matches(parse_device_name(it.task))), None):
                self._connection.await_arrival(link)
            self._admit_arrivals()
        return self._by_name[name.first_match(self._by_name)]

    def _admit_arrivals(self) -> None:
        if not any(link.stream.opened for link in self._absent):
            return
        with uninterrupted(), self._connection.issuer.lock:
            for link in self._absent:
                if opened := link.stream.opened:
                    self._connection.admit(link, opened)
                    names = map(parse_device_name, opened.devices)
                    # New containers, since other threads read them without the lock.
                    self._by_name = self._by_name | {name: Device(self._session, link, name) for name in names}
                    self._absent = [other for other in self._absent if other is not link]


class Scope:
    """A device scope of a session, or without a placer, of graphs. Threads and tasks may share one."""

    __slots__ = ("_device", "_placer")

    def __init__(self, placer: Placer | None, device: DeviceLike | None) -> None:
        self._placer = placer
        self._device = device

    def __enter__(self) -> Device | None:
        placer, device, outer, chosen = self._placer, self._device, SCOPES.get(), None
        if placer is None:
            graph_name = ANYWHERE if device is None else device_name(device).inside(outer.graph_name)
            inner = replace(outer, outer=outer, graph_name=graph_name)
        else:
            name = None if device is None else placer.in_scope(device)
            chosen = None if name is None else placer.find(name)
            inner = Scopes(outer, {**outer.names, placer: name}, name or ANYWHERE, placer.first.session)
        try:
            SCOPES.set(inner)
        except BaseException:  # From a signal handler, so `__exit__` will not be called.
            SCOPES.set(outer)
            raise
        return chosen

    __exit__ = staticmethod(popping(SCOPES, "outer"))
