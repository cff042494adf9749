"""Random generators. A generator's state lies on the worker, and is an input of each op that draws from it.

So a seed gives the same numbers as it does on the worker's own device, and no other session disturbs them.
"""

import contextlib
import secrets
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import torch

from teletensor.client.dispatch.handles import Handle
from teletensor.client.pytorch.calls import ask_helper, call_helper
from teletensor.client.pytorch.devices import NAME, TeleDevice, device_at, device_for
from teletensor.client.pytorch.plans import HANDLE
from teletensor.client.tensor.open_sessions import AFTER_CLOSE, OPEN_SESSIONS
from teletensor.common.errors import OperatorError

# A kernel is given a generator as an object of the base class.
_BY_ADDRESS: "weakref.WeakValueDictionary[int, TeleGenerator]" = weakref.WeakValueDictionary()


class Snapshot(NamedTuple):
    """A generator's state that stays on the worker, and so costs no wait."""

    handle: Handle


class TeleGenerator(torch._C.Generator):  # type: ignore[misc]
    """What `torch.Generator("tele")` gives. Its base is a CPU generator, which only keeps the seed."""

    def __new__(cls, device: torch.device) -> Self:
        generator: Self = super().__new__(cls)
        return generator

    def __init__(self, device: torch.device) -> None:
        _BY_ADDRESS[self._cdata] = self
        self._device = device
        self._handle: Handle | None = None  # None until the first draw after seeding.

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._device,), (self.initial_seed(), self.get_state())

    def __setstate__(self, state: tuple[int, torch.Tensor]) -> None:
        self.manual_seed(state[0]).set_state(state[1])

    @property
    def device(self) -> torch.device:
        return self._device

    def manual_seed(self, seed: int) -> Self:
        super().manual_seed(seed)
        self._handle = None
        return self

    def seed(self) -> int:
        self.manual_seed(seed := secrets.randbits(63))
        return seed

    def get_state(self) -> torch.Tensor:
        return ask_helper("generator_state", self.snapshot().handle).cpu()

    def set_state(self, state: torch.Tensor | Snapshot) -> Self:
        if isinstance(state, Snapshot):
            self._handle = call_helper("copied_generator", HANDLE, state.handle)
        else:
            device = device_at(self._device.index)
            self._handle = call_helper("restored_generator", HANDLE, device, state.to(device.torch_device))
        return self

    def clone_state(self) -> "TeleGenerator":
        return TeleGenerator(self._device).manual_seed(self.initial_seed()).set_state(self.snapshot())

    @contextlib.contextmanager
    def rewound(self, snapshot: Snapshot) -> Iterator[None]:
        present = self.snapshot()
        self.set_state(snapshot)
        try:
            yield
        finally:
            self.set_state(present)

    def snapshot(self) -> Snapshot:
        device = device_for(self._handle.device) if self._handle else device_at(self._device.index)
        return Snapshot(call_helper("copied_generator", HANDLE, self.on(device)))

    def on(self, device: TeleDevice) -> Handle:
        """The state for an op on `device`. One that was lost with its worker starts again from the seed."""
        handle = self._handle
        if handle is None or handle.key < handle.device.link.first_key:
            handle = self._handle = call_helper("seeded_generator", HANDLE, device, self.initial_seed())
        if handle.device is not device.device:
            raise OperatorError(f"This generator has drawn on another device or session, so it cannot on {device}.")
        return handle


class _Defaults(dict[TeleDevice, TeleGenerator]):
    """Each device's generator. A device that is first used after `torch.manual_seed` starts from that seed too."""

    seed = secrets.randbits(63)

    def __missing__(self, device: TeleDevice) -> TeleGenerator:
        return self.setdefault(device, TeleGenerator(device.torch_device).manual_seed(self.seed))

    def seed_all(self, seed: int) -> None:
        self.seed = seed
        self.clear()

    def forget_closed(self) -> None:
        for device in [device for device in self.copy() if device.session not in OPEN_SESSIONS]:
            self.pop(device, None)


DEFAULTS = _Defaults()

AFTER_CLOSE.append(DEFAULTS.forget_closed)


def state_for(generator: Any, device: TeleDevice) -> Handle:
    if generator is None:
        return DEFAULTS[device].on(device)
    if (ours := _BY_ADDRESS.get(generator._cdata)) is None:
        raise OperatorError(f"Expected a '{NAME}' device type for generator but found '{generator.device.type}'")
    return ours.on(device)
