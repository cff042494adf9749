"""What Dask's graphs need to know of workers: which are alive, how much room each has, and whose run a chunk is in."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from teletensor.client.dispatch.handles import Device
from teletensor.client.dispatch.placer import SCOPES
from teletensor.client.ndarray.tensor import Tensor
from teletensor.client.session import EagerSession, current_session
from teletensor.client.support.deadline import NEVER
from teletensor.client.tensor.open_sessions import evaluator_for
from teletensor.common.errors import InvalidArgumentError, InvalidTypeError
from teletensor.common.outages import CallFailed
from teletensor.protos.inspection_pb2 import StatusRequest
from teletensor.protos.inspection_pb2_grpc import InspectorStub


def chosen_devices(devices: Any = None) -> tuple[Device, ...]:
    """The devices that a user names, or all of the current session's."""
    if devices is None:
        return tuple(_default_session().devices)
    given = list(devices) if isinstance(devices, Iterable) and not isinstance(devices, str) else [devices]
    if not all(isinstance(it, Device | str) for it in given):
        raise InvalidTypeError(f"`devices` is a list of devices or their names, not {devices!r:.80}.")
    if not given:
        raise InvalidArgumentError("`devices` is empty. Leave it out to use all of the session's.")
    first = next((it for it in given if isinstance(it, Device)), None) or _default_session().devices[0]
    placer = evaluator_for(first).placer
    return tuple(dict.fromkeys(placer.requested(it) or placer.first for it in given))


def _default_session() -> EagerSession:
    scoped = SCOPES.get().session
    return scoped if isinstance(scoped, EagerSession) else current_session()


def living(devices: Iterable[Device]) -> list[Device]:
    """Each lost worker gets one quick try, in case it is back."""
    devices = list(devices)
    links = {link for link in {device.link for device in devices} if link.revived(NEVER).failure is None}
    return [device for device in devices if device.link in links]


def is_lost(tensor: Tensor) -> bool:
    link = tensor.device.link
    return link.stream.failure is not None or tensor.root.handle.key < link.first_key


def device_at(position: float, devices: Sequence[Device]) -> Device:
    """Cuts the positions from 0 to 1 into one run for each device."""
    return devices[int(position * len(devices))]


def position_of(index: Sequence[int], numblocks: Sequence[int]) -> float:
    """Where a chunk's middle lies among all chunks, in row-major order."""
    rank = 0
    for at, count in zip(index, numblocks, strict=True):
        rank = rank * count + at
    return (rank + 0.5) / math.prod(numblocks)


def free_bytes(device: Device) -> float:
    """Takes a round trip. It is infinite for a worker that cannot tell."""
    if not device.is_current:
        return math.inf
    stream = device.link.stream

    def ask(call: Any) -> Any:
        return call.run(lambda channel: InspectorStub(channel).Status.future(StatusRequest(), metadata=call.metadata))

    try:
        status = stream.call(stream.transport.channel, ask, NEVER)
    except CallFailed:
        return math.inf
    for own in status.devices:
        if device.name.endswith(own.name) and own.HasField("memory_total"):
            return float(own.memory_total - own.memory_used)
    return float(status.memory_limit - status.memory_used) / len(status.devices)
