"""What replaces `torch.Stream` and `torch.Event`, so that for this device they give those of `torch.tele`."""

from typing import Any

import torch

from teletensor.client.pytorch import module
from teletensor.client.pytorch.devices import NAME


class _StandIn(type):
    """For a class that replaces one of torch's. Instances of its `original` count as its own."""

    original: type

    def __instancecheck__(cls, instance: Any) -> bool:
        return cls.__subclasscheck__(type(instance))

    def __subclasscheck__(cls, other: type) -> bool:
        return issubclass(other, cls.original) if "original" in vars(cls) else super().__subclasscheck__(other)


def _means_tele(device: Any) -> bool:
    return device is None or isinstance(device, int) or torch.device(device).type == NAME


class Stream(torch._C.Stream, metaclass=_StandIn):  # type: ignore[misc]
    """Torch's own would neither wait for the worker nor know any device but the first."""

    original = torch._C.Stream

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        is_by_id = len(args) > 1 or "stream_id" in kwargs
        if cls is Stream and not is_by_id and _means_tele(args[0] if args else kwargs.get("device")):
            return module.Stream(*args, **kwargs)
        return torch._C.Stream.__new__(cls, *args, **kwargs)


class Event(torch._C.Event, metaclass=_StandIn):  # type: ignore[misc]
    """As for `Stream`."""

    original = torch._C.Event

    def __new__(cls, device: Any = None, **options: Any) -> Any:
        if cls is Event and _means_tele(device):
            return module.Event(**options)
        return torch._C.Event.__new__(cls, device, **options)
