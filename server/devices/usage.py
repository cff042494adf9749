"""How full a device's own memory is."""

from typing import NamedTuple


class DeviceMemory(NamedTuple):
    """In bytes. `used` includes other processes, and leaves out what is only `cached` for reuse."""

    used: int
    total: int
    cached: int
