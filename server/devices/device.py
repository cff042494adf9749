"""The devices that a worker owns."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from teletensor.common.device_arrays import to_host
from teletensor.common.device_names import DeviceName
from teletensor.common.errors import FailedPreconditionError, InvalidArgumentError
from teletensor.common.ops.binding import BoundOp
from teletensor.common.ops.registry import Kernel, Namespace, Op
from teletensor.common.specs import TensorSpec
from teletensor.server.devices.numpy import NUMPY
from teletensor.server.devices.usage import DeviceMemory

_FLAG = re.compile(r"(?P<kind>cpu|torch:cpu|cuda|gpu)(?::(?P<number>\d{1,4}))?", re.ASCII)


class Accelerator(Protocol):
    """A device whose values are `DeviceArray`s, and whose kernels may return before their work has finished."""

    xp: Namespace
    description: str

    @property
    def breakage(self) -> str | None:
        """Why the device will never work again in this process, if that is so."""

    def adapt(self, kernel: Kernel, bound: BoundOp, count_host_op: Callable[[], None]) -> Kernel:
        """Wraps a kernel of `xp` so that it accepts inputs from any device and raises typed errors."""

    def host_bytes(self, op: Op, outputs: Sequence[TensorSpec]) -> int:
        """How much of the host's memory these results will take."""

    def memory(self) -> DeviceMemory | None: ...

    def empty_cache(self) -> None:
        """Gives the memory that is cached for reuse back to the system. It never fails."""

    def is_idle(self) -> bool:
        """Whether all that was launched has finished well. It does not wait."""

    def synchronize(self) -> None: ...


@dataclass(frozen=True, slots=True)
class Device:
    name: DeviceName
    xp: Namespace
    description: str
    accelerator: Accelerator | None = None

    def within(self, task: DeviceName) -> "Device":
        """This device under the full name that one session has for it."""
        return replace(self, name=self.name.over(task._replace(replica=0)))

    def take(self, array: Any) -> Any:
        """Moves an array to this device from wherever it is on the worker."""
        return self.xp.asarray(array) if self.accelerator else to_host(array)

    @property
    def breakage(self) -> str | None:
        return self.accelerator.breakage if self.accelerator else None

    def memory(self) -> DeviceMemory | None:
        """None if the device uses the host's memory, or has failed."""
        return self.accelerator.memory() if self.accelerator else None

    def synchronize(self) -> None:
        """Waits for the kernels that have been launched so far."""
        if self.accelerator:
            self.accelerator.synchronize()


def breakage_of(devices: Sequence[Device]) -> str:
    """Which devices are broken, and how. Empty if none is."""
    return "; ".join(f"{device.name.local_name} is broken ({device.breakage})" for device in devices if device.breakage)


def open_devices(flags: Sequence[str], *, tf32: bool = False) -> list[Device]:
    """One device per `--device` flag. CPUs are numbered in order, and a GPU keeps the number that CUDA has for it."""
    names: dict[DeviceName, str] = {}
    for flag in (flag.strip().lower() for flag in flags):
        names[_name_for(flag, list(names))] = flag
    if tf32 and all(name.kind == "CPU" for name in names):
        raise InvalidArgumentError("--tf32 is for GPUs, and this worker has none.")
    return [
        Device(name, NUMPY, f"NumPy {np.__version__}") if flag.startswith("cpu") else _through_torch(name, flag, tf32)
        for name, flag in names.items()
    ]


def _name_for(flag: str, taken: list[DeviceName]) -> DeviceName:
    match = _FLAG.fullmatch(flag)
    if match is None:
        raise InvalidArgumentError(f"{flag!r} is not a device. Give 'cpu', 'cuda:0' or 'torch:cpu'.")
    if match["kind"] in ("cuda", "gpu"):
        name = DeviceName(kind="GPU", number=int(match["number"] or 0))
        if name in taken:
            raise InvalidArgumentError(f"cuda:{name.number} is given twice.")
        return name
    number = sum(name.kind == "CPU" for name in taken)
    if int(match["number"] or number) != number:
        raise InvalidArgumentError(f"{flag!r} cannot be CPU {number}. Give {match['kind']!r}, once per CPU device.")
    return DeviceName(kind="CPU", number=number)


def _through_torch(name: DeviceName, flag: str, tf32: bool) -> Device:
    # Torch 2.13 would send some matrix products to Triton, which needs a C compiler and has only 32-bit offsets.
    os.environ.setdefault("TORCH_DISABLE_NATIVE_JIT", "1")
    try:
        from teletensor.server.devices.pytorch.accelerator import open_accelerator
    except (ImportError, OSError) as error:  # Torch raises OSError for a missing shared library.
        raise FailedPreconditionError(
            f"--device {flag} needs PyTorch, which cannot be imported ({error}). Install it with `pip install torch`."
        ) from None
    accelerator = open_accelerator(name.number if name.kind == "GPU" else None, tf32)
    return Device(name, accelerator.xp, accelerator.description, accelerator)
