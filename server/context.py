"""What one session's ops can see of their worker."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field

import numpy as np

from teletensor.common.device_names import DeviceName, parse_device_name
from teletensor.common.errors import ResourceExhaustedError
from teletensor.common.placement import DevicePlacementPolicy
from teletensor.common.specs import TensorSpec
from teletensor.server.devices import Device

MAX_SEEDED_STREAMS = 16384


@dataclass(frozen=True, slots=True)
class SessionContext:
    task: DeviceName
    devices: Mapping[DeviceName, Device]
    policy: DevicePlacementPolicy
    memory_bytes: int
    warn: Callable[[str], None]
    generators: OrderedDict[Hashable, np.random.Generator] = field(default_factory=OrderedDict)

    def device(self, name: str) -> Device:
        return self.devices[parse_device_name(name).first_match(self.devices)]

    def check_room(self, *specs: TensorSpec) -> None:
        needed = sum(spec.nbytes for spec in specs)
        if needed > self.memory_bytes:
            raise ResourceExhaustedError(
                f"{' and '.join(map(str, specs[:3]))} would take {needed / 2**30:,.1f} GiB, but the worker's machine "
                f"has {self.memory_bytes / 2**30:,.1f} GiB. Work on smaller parts"
            )


@dataclass(frozen=True, slots=True)
class OpState:
    """The `KernelState` of one op type on one device."""

    session: SessionContext
    device: Device
    op_type: str

    def generator(self, seed: int, seed2: int) -> np.random.Generator:
        streams = self.session.generators
        key = (self.op_type, self.device.name, seed, seed2)
        if key not in streams:
            if len(streams) >= MAX_SEEDED_STREAMS:
                streams.popitem(last=False)
            streams[key] = np.random.default_rng([seed % 2**64, seed2 % 2**64] if seed or seed2 else None)
        streams.move_to_end(key)
        return streams[key]
