"""What one session's ops can see of their worker."""

import weakref
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import numpy as np

from teletensor.common.device_arrays import to_host
from teletensor.common.device_names import DeviceName, parse_device_name
from teletensor.common.dtypes import HostArray
from teletensor.common.errors import ResourceExhaustedError
from teletensor.common.ops.binding import BoundOp
from teletensor.common.ops.registry import Array, Kernel
from teletensor.common.ops.state import VariableCell
from teletensor.common.placement import DevicePlacementPolicy
from teletensor.common.specs import TensorSpec
from teletensor.server.devices.device import Accelerator, Device
from teletensor.server.memory.budget import TENSOR_OVERHEAD, Allowance, Memory
from teletensor.server.memory.meter import Meter
from teletensor.server.memory.quotas import Backlogs, Definitions, PlanCache
from teletensor.server.state.files.data_dir import DataDir
from teletensor.server.state.files.reading import Reader
from teletensor.server.state.files.writing import Writer
from teletensor.server.state.resources import ResourceName, Resources
from teletensor.server.state.staging import Presence, StagingArea

F = TypeVar("F", Reader, Writer)

MAX_SEEDED_STREAMS = 16384
MAX_OPEN_FILES = 256


@dataclass(slots=True, eq=False)
class SessionContext:
    task: DeviceName
    devices: Mapping[DeviceName, Device]
    policy: DevicePlacementPolicy
    memory: Memory
    resources: Resources
    warn: Callable[[str], None]
    data_dir: DataDir = field(default_factory=DataDir)
    runs_pytorch: bool = False
    presence: Presence = field(default_factory=Presence)
    generators: OrderedDict[Hashable, np.random.Generator] = field(default_factory=OrderedDict)
    files: weakref.WeakSet[Reader | Writer] = field(default_factory=weakref.WeakSet)
    plans: PlanCache = field(default_factory=PlanCache)
    backlogs: Backlogs = field(default_factory=Backlogs)
    host_ops: Counter[str] = field(default_factory=Counter)  # Only the executor writes. Others read a `dict` of it.
    counts: Counter[str] = field(default_factory=Counter)  # For the ledger.
    launched_on: set[Accelerator] = field(default_factory=set)
    held: Callable[[], Iterable[Any]] = tuple  # The values that the session's executor holds.
    definitions: Definitions = field(init=False)
    allowance: Allowance = field(init=False)
    meter: Meter = field(init=False)
    _accelerated: set[str] = field(init=False)

    def __post_init__(self) -> None:
        self.definitions = Definitions(self.memory)
        self.allowance = self.memory.allowance()
        self.meter = Meter(self.memory, self.allowance)
        self._accelerated = {str(name) for name, device in self.devices.items() if device.accelerator}

    @property
    def pytorch_devices(self) -> list[str]:
        return sorted(self._accelerated) if self.runs_pytorch else []

    def device(self, name: str) -> Device:
        return self.devices[parse_device_name(name).first_match(self.devices)]

    def adapt(self, kernel: Kernel, bound: BoundOp, device: Device, inputs: Sequence[TensorSpec]) -> Kernel:
        """Wraps a kernel so that it accepts inputs from other devices. A pure NumPy kernel is returned as it is."""
        if device.accelerator:
            self.launched_on.add(device.accelerator)
            return device.accelerator.adapt(kernel, bound, partial(self.host_ops.update, (bound.op.name,)))
        if any(spec.device in self._accelerated for spec in inputs):
            return lambda *values: kernel(*map(to_host, values))
        return kernel

    def place(self, array: HostArray, device: Device) -> Array:
        """Counts a value from a message against the budget, and converts it to the device's own array type."""
        self.memory.admit(array)
        if not device.accelerator:
            return array
        self.launched_on.add(device.accelerator)
        self.memory.admit(value := device.take(array))
        return value

    def empty_caches(self) -> None:
        """For a session that has ended, so that other processes can have the memory that it used on GPUs."""
        for accelerator in self.launched_on:
            accelerator.empty_cache()

    def allocate(self, spec: TensorSpec) -> HostArray:
        """An uninitialized array that counts against the worker's limit for as long as it or a view of it lives."""
        assert spec.shape is not None
        size = max(spec.nbytes, TENSOR_OVERHEAD)
        self.memory.claim(size)
        try:
            array = np.empty(spec.shape, spec.dtype)
        except BaseException:
            self.memory.release(size)
            raise
        self.memory.follow(array, size)
        return array


@dataclass(frozen=True, slots=True)
class OpState:
    """The `KernelState` of one op type on one device."""

    session: SessionContext
    device: Device
    op_type: str

    @property
    def client(self) -> Presence:
        return self.session.presence

    @property
    def capacity(self) -> int:
        own = self.device.memory()
        return own.total if own else self.session.memory.limit

    def generator(self, seed: int, seed2: int) -> np.random.Generator:
        streams = self.session.generators
        key = (self.op_type, self.device.name, seed, seed2)
        if key not in streams:
            if len(streams) >= MAX_SEEDED_STREAMS:
                streams.popitem(last=False)
            # One number, because NumPy would join a list's 32-bit words, and so confuse (2**32, 0) with (0, 1).
            streams[key] = np.random.default_rng((seed % 2**64 << 64 | seed2 % 2**64) or None)
        streams.move_to_end(key)
        return streams[key]

    def variable(self, container: str, shared_name: str) -> VariableCell:
        return self.session.resources.variable(self._name(container, shared_name))

    def staging_area(self, container: str, shared_name: str, capacity: int, memory_limit: int) -> StagingArea:
        area = self.session.resources.staging_area(self._name(container, shared_name))
        area.limit(capacity, memory_limit)
        return area

    def delete_staging_area(self, container: str, shared_name: str) -> None:
        self.session.resources.delete_staging_area(self._name(container, shared_name))

    def open_file(self, path: str, finds_model: bool = False) -> Reader:
        return self._file(lambda: Reader(self.session.data_dir, path, finds_model))

    def create_file(
        self, path: str, specs: Mapping[str, TensorSpec], format: str, metadata: Mapping[str, str]
    ) -> Writer:
        return self._file(lambda: Writer(self.session.data_dir, path, specs, format, metadata))

    def _file(self, open_it: Callable[[], F]) -> F:
        if len(self.session.files) >= MAX_OPEN_FILES:
            raise ResourceExhaustedError(f"this session has {MAX_OPEN_FILES} files open, which is the limit")
        self.session.files.add(file := open_it())
        return file

    def _name(self, container: str, shared_name: str) -> ResourceName:
        return ResourceName(self.device.name.local_name, container, shared_name)
