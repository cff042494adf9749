"""The variables and staging areas of a worker, which all its sessions share by name."""

import threading
import weakref
from collections.abc import Iterator
from typing import NamedTuple

from teletensor.common import codec
from teletensor.common.errors import InvalidArgumentError, ResourceExhaustedError
from teletensor.common.ops.registry import Array
from teletensor.common.ops.state import ANONYMOUS, Container, VariableCell
from teletensor.protos import worker_pb2 as pb
from teletensor.server.state.staging import StagingArea

MAX_NAMED = 100_000  # Of each kind.
MAX_NAME_LENGTH = 1024


class ResourceName(NamedTuple):
    device: str  # The part that all sessions agree on, such as "CPU:0".
    container: str
    shared_name: str

    def label(self, kind: str) -> str:
        if self.shared_name.startswith(ANONYMOUS):
            return f"the {kind}"
        return f"{kind} {self.shared_name!r:.80}" + (f" in container {self.container!r:.80}" if self.container else "")


class Resources:
    """The tables by name hold weak references. A resource that must outlive its handles is also in a `_kept` table."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._variables: weakref.WeakValueDictionary[ResourceName, VariableCell] = weakref.WeakValueDictionary()
        self._areas: weakref.WeakValueDictionary[ResourceName, StagingArea] = weakref.WeakValueDictionary()
        self._containers: weakref.WeakValueDictionary[str, Container] = weakref.WeakValueDictionary()
        self._kept_variables: set[VariableCell] = set()
        self._kept_areas: dict[ResourceName, StagingArea] = {}

    def variable(self, name: ResourceName) -> VariableCell:
        if name.shared_name.startswith(ANONYMOUS):
            return VariableCell(name.label("variable"))
        with self._lock:
            if name not in self._variables:
                _check_new(name, len(self._variables), "named variables")
            container = self._containers.setdefault(name.container, Container())
            cell = VariableCell(name.label("variable"), self._kept_variables, container)
            return self._variables.setdefault(name, cell)

    def staging_area(self, name: ResourceName) -> StagingArea:
        with self._lock:
            area = self._areas.get(name)
            if area is None:
                _check_new(name, len(self._areas), "staging areas")
                area = self._areas[name] = StagingArea(name.label("staging area"))
                if not name.shared_name.startswith(ANONYMOUS):
                    self._kept_areas[name] = area
            return area

    def delete_staging_area(self, name: ResourceName) -> None:
        with self._lock:
            area = self._areas.pop(name, None)
            self._kept_areas.pop(name, None)
        if area is not None:
            area.close()
            area.clear()

    def held(self) -> Iterator[Array]:
        yield from (cell.value for cell in self._kept_variables.copy())
        for area in self._live_areas():
            yield from area.held()

    def held_count(self) -> int:
        return len(self._kept_variables) + sum(area.held_count() for area in self._live_areas())

    def _live_areas(self) -> list[StagingArea]:
        with self._lock:
            return list(self._areas.values())

    def named(self) -> tuple[list[tuple[ResourceName, VariableCell]], list[tuple[ResourceName, StagingArea]]]:
        with self._lock:
            return list(self._variables.items()), list(self._kept_areas.items())

    def describe(self) -> list[pb.NamedResource]:
        variables, areas = self.named()
        described = []
        for name, cell in variables:
            with cell.lock:
                if cell.value is not None:
                    described.append(_named(name, cell.nbytes))
                    codec.write_header(described[-1].variable, cell.value.dtype, cell.value.shape)
                    described[-1].position = cell.position
                    described[-1].container_size = cell.container.size if cell.container else 0
        for name, area in areas:
            described.append(_named(name, area.nbytes))
            described[-1].staging_area.CopyFrom(pb.StagingAreaState(size=area.size(), closed=area.is_closed))
        return described


def _check_new(name: ResourceName, count: int, kind: str) -> None:
    if max(len(name.container), len(name.shared_name)) > MAX_NAME_LENGTH:
        raise InvalidArgumentError(f"the limit is {MAX_NAME_LENGTH:,} characters in a container or a shared_name")
    if count >= MAX_NAMED:
        raise ResourceExhaustedError(
            f"the worker has {MAX_NAMED:,} {kind}, which is the limit. Delete some with session.delete_resource"
        )


def _named(name: ResourceName, nbytes: int) -> pb.NamedResource:
    container, shared_name = (text.encode(errors="surrogateescape") for text in name[1:])
    return pb.NamedResource(device=name.device, container=container, shared_name=shared_name, bytes=nbytes)
