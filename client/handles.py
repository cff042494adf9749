"""Devices, and handles to the immutable values on them."""

import weakref
from typing import Any

from teletensor.client.link import Link
from teletensor.common import codec
from teletensor.common.device_names import DeviceName
from teletensor.common.dtypes import HostArray
from teletensor.common.packed import split_key
from teletensor.common.specs import TensorSpec
from teletensor.protos.tensor_pb2 import RemoteTensorHandle


class Device:
    """One device of one worker in one session. `str()` gives its full name."""

    __slots__ = ("_link", "_name", "name", "session")

    def __init__(self, session: Any, link: Link, name: DeviceName) -> None:
        self.session = session
        self.name = str(name)
        self._name = name
        self._link = link

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"<Device {self.name} at {self._link.address}>"


class Handle:
    """Owns one value on a worker, and releases it when dropped.

    Attributes:
        constant: The value, if it is small and came from the client, for shape inference.
        copies: Its copies on other devices. Those that an op needed live as long as this handle, so that the value
            crosses once. Those that the user asked for are weak, so that dropping them frees them.
    """

    __slots__ = ("__weakref__", "constant", "copies", "device", "key", "spec")

    def __init__(self, device: Device, key: int, spec: TensorSpec) -> None:
        self.device = device
        self.key = key
        self.spec = spec
        self.constant: HostArray | None = None
        self.copies: dict[Device, Handle | weakref.ref[Handle]] | None = None

    def __del__(self) -> None:
        try:  # noqa: SIM105 - This runs once per op, and `suppress` costs a microsecond.
            self.device._link.release(self.key)
        except AttributeError:
            pass  # Ctrl-C cut `__init__` short.

    def copy_on(self, device: Device) -> "Handle | None":
        copy = self.copies.get(device) if self.copies else None
        return copy() if isinstance(copy, weakref.ref) else copy

    def to_proto(self) -> RemoteTensorHandle:
        op_id, output_num = split_key(self.key)
        name, dtype = self.device.name, codec.encode_dtype(self.spec.dtype)
        return RemoteTensorHandle(op_id=op_id, output_num=output_num, device=name, op_device=name, dtype=dtype)
