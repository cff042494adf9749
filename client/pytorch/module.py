"""`torch.tele`: what `torch.cuda` is to CUDA. Only the functions that need a device open a session."""

import contextlib
import secrets
import sys
import threading
import time
from collections.abc import Iterable
from typing import Any, NamedTuple, Self, TypeAlias

import torch

from teletensor.client.pytorch.calls import ask_helper
from teletensor.client.pytorch.devices import NAME, TeleDevice, current_session, device_at, devices_in_use
from teletensor.client.pytorch.generators import DEFAULTS, Snapshot
from teletensor.client.support import callsite
from teletensor.client.tensor.open_sessions import is_forked_from_session
from teletensor.common.errors import InvalidArgumentError

__all__ = [
    "Event",
    "Stream",
    "current_device",
    "current_stream",
    "default_stream",
    "device",
    "device_count",
    "device_of",
    "empty_cache",
    "get_device_capability",
    "get_device_name",
    "get_device_properties",
    "get_per_process_memory_fraction",
    "get_rng_state",
    "get_rng_state_all",
    "init",
    "initial_seed",
    "is_available",
    "is_bf16_supported",
    "is_initialized",
    "manual_seed",
    "manual_seed_all",
    "max_memory_allocated",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_reserved",
    "memory_stats",
    "memory_summary",
    "reset_peak_memory_stats",
    "seed",
    "seed_all",
    "set_device",
    "set_per_process_memory_fraction",
    "set_rng_state",
    "set_rng_state_all",
    "set_stream",
    "stream",
    "synchronize",
]

DeviceLike: TypeAlias = "torch.device | str | int | None"

# They save a generator's state only to restore it, and on CUDA that does not wait.
_RESTORERS = ("torch.utils.checkpoint", "torch.random")

_current = threading.local()
_initialized = True  # Activation checkpointing saves generators' states only if this is set.


class DeviceProperties(NamedTuple):
    """As CUDA's. For a CPU, `multi_processor_count` is the worker's number of threads, and a GPU's figures are 0."""

    name: str
    major: int
    minor: int
    total_memory: int
    torch_version: str
    multi_processor_count: int = 0
    max_threads_per_multi_processor: int = 0
    max_threads_per_block: int = 0
    regs_per_multiprocessor: int = 0
    warp_size: int = 0
    clock_rate: int = 0
    memory_clock_rate: int = 0
    memory_bus_width: int = 0
    L2_cache_size: int = 0
    shared_memory_per_block: int = 0
    shared_memory_per_block_optin: int = 0
    shared_memory_per_multiprocessor: int = 0
    is_integrated: int = 0
    is_multi_gpu_board: int = 0
    pci_bus_id: int = 0
    pci_device_id: int = 0
    pci_domain_id: int = 0
    gcnArchName: str = ""


class _Memory(NamedTuple):
    allocated: int
    peak_allocated: int
    reserved: int
    peak_reserved: int
    free: int
    total: int


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return bool(devices_in_use())


def init() -> None:
    current_session()


def device_count() -> int:
    """Zero in a forked process, such as a `DataLoader`'s worker, which cannot use its parent's session."""
    return 0 if is_forked_from_session() else len(current_session().devices)


def current_device() -> int:
    """The device that this module's functions default to. In `Tensor.to` and factories, "tele" is always "tele:0"."""
    return getattr(_current, "index", 0)


def set_device(device: DeviceLike) -> None:
    _current.index = _index_of(device)


class device:
    """A `with` block that sets the current device."""

    def __init__(self, device: DeviceLike) -> None:
        self.idx = _index_of(device)

    def __enter__(self) -> None:
        self._outer = current_device()
        set_device(self.idx)

    def __exit__(self, *_: object) -> None:
        set_device(self._outer)


class device_of(device):
    """Sets that of a tensor or storage. One that is not on a worker changes nothing."""

    def __init__(self, obj: torch.Tensor | torch.UntypedStorage) -> None:
        super().__init__(obj.device if obj.device.type == NAME else None)


def synchronize(device: DeviceLike = None) -> None:
    """Waits for all of the session's devices, and raises any failure that no read has reported."""
    _at(device).synchronize()


def get_device_properties(device: DeviceLike = None) -> DeviceProperties:
    name, major, minor, version, *others = ask_helper("describe", _at(device))
    known = {field: value for field, value in others if field in DeviceProperties._field_defaults}
    return DeviceProperties(name, major, minor, _memory(device).total, version, **known)


def get_device_name(device: DeviceLike = None) -> str:
    return get_device_properties(device).name


def get_device_capability(device: DeviceLike = None) -> tuple[int, int]:
    return get_device_properties(device)[1:3]


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return including_emulation or get_device_properties().major >= 8


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def manual_seed(seed: int) -> None:
    DEFAULTS[_at(None)].manual_seed(seed)


def manual_seed_all(seed: int) -> None:
    DEFAULTS.seed_all(int(seed))


def seed() -> None:
    DEFAULTS[_at(None)].seed()


def seed_all() -> None:
    manual_seed_all(secrets.randbits(63))


def initial_seed() -> int:
    return int(DEFAULTS[_at(None)].initial_seed())


def get_rng_state(device: DeviceLike = None) -> torch.Tensor | Snapshot:
    generator = DEFAULTS[_at(device)]
    return generator.snapshot() if sys._getframe(1).f_globals["__name__"] in _RESTORERS else generator.get_state()


def set_rng_state(new_state: torch.Tensor | Snapshot, device: DeviceLike = None) -> None:
    DEFAULTS[_at(device)].set_state(new_state)


def get_rng_state_all() -> list[torch.Tensor]:
    return list(map(get_rng_state, range(device_count())))


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


def memory_allocated(device: DeviceLike = None) -> int:
    """The bytes of this session's buffers on the device."""
    return _memory(device).allocated


def max_memory_allocated(device: DeviceLike = None) -> int:
    """On a GPU, the peak of all sessions together. A CPU keeps no peak, and gives the present figure."""
    return _memory(device).peak_allocated


def memory_reserved(device: DeviceLike = None) -> int:
    """What the worker holds for all its sessions."""
    return _memory(device).reserved


def max_memory_reserved(device: DeviceLike = None) -> int:
    return _memory(device).peak_reserved


def memory_stats(device: DeviceLike = None) -> dict[str, int]:
    names = [f"{kind}_bytes.all.{when}" for kind in ("allocated", "reserved") for when in ("current", "peak")]
    return dict(zip(names, _memory(device), strict=False))


def mem_get_info(device: DeviceLike = None) -> tuple[int, int]:
    """The free and total bytes of a GPU, or of the worker's `--memory-limit` for a CPU."""
    return _memory(device)[-2:]


def memory_summary(device: DeviceLike = None, abbreviated: bool = False) -> str:
    figures = _memory(device)._asdict()
    rows = [f"{name.replace('_', ' '):<16}{nbytes / 2**20:>14,.1f} MiB" for name, nbytes in figures.items()]
    return "\n".join([f"Memory of device {_index_of(device)}", *rows])


def get_per_process_memory_fraction(device: DeviceLike = None) -> float:
    return 1.0


def set_per_process_memory_fraction(fraction: float, device: DeviceLike = None) -> None:
    if not 0 <= fraction <= 1:
        raise InvalidArgumentError(f"A fraction of memory is between 0 and 1, not {fraction}.")
    if fraction < 1:
        callsite.warn(UserWarning("set_per_process_memory_fraction has no effect: sessions share a worker's memory."))


def reset_peak_memory_stats(device: DeviceLike = None) -> None:
    ask_helper("reset_peaks", _at(device))


def empty_cache() -> None:
    """Does nothing: the cache is the worker's, and all its sessions share it."""


class Stream(torch._C.Stream):  # type: ignore[misc]
    """A device runs its ops in the order of their issue, which satisfies any order that streams could ask for."""

    def __new__(cls, device: DeviceLike = None, priority: int = 0) -> Any:
        kind = int(torch._C._autograd.DeviceType.PrivateUse1)
        return super().__new__(cls, stream_id=0, device_index=_index_of(device), device_type=kind)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def wait_stream(self, stream: "Stream") -> None:
        pass

    def wait_event(self, event: "Event") -> None:
        pass

    def record_event(self, event: "Event | None" = None) -> "Event":
        (event := event or Event()).record(self)
        return event

    def synchronize(self) -> None:
        synchronize(self.device)

    def query(self) -> bool:
        self.synchronize()
        return True


class Event(torch._C.Event):  # type: ignore[misc]
    """With `enable_timing`, `record` waits for the device, and so times include a round trip."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return super().__new__(cls, NAME)

    def __init__(self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False) -> None:
        self._is_timed = enable_timing
        self._seconds: float | None = None

    def record(self, stream: Stream | None = None) -> None:
        if self._is_timed:
            synchronize()
            self._seconds = time.perf_counter()

    def wait(self, stream: Stream | None = None) -> None:
        pass

    def synchronize(self) -> None:
        synchronize()

    def query(self) -> bool:
        synchronize()
        return True

    def elapsed_time(self, end_event: "Event") -> float:
        """In milliseconds."""
        if self._seconds is None or end_event._seconds is None:
            raise InvalidArgumentError("Both events must be made with enable_timing=True, and be recorded.")
        return 1000 * (end_event._seconds - self._seconds)


current_stream = default_stream = Stream


def stream(stream: Stream | None) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext()


def set_stream(stream: Stream) -> None:
    pass


def _is_in_bad_fork() -> bool:
    return False


def _index_of(device: DeviceLike) -> int:
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return current_device() if index is None or index < 0 else index


def _at(device: DeviceLike) -> TeleDevice:
    return device_at(_index_of(device))


def _memory(device: DeviceLike) -> _Memory:
    return _Memory(*ask_helper("memory", _at(device)))
