"""Random generators. A generator's state lies on the worker, and is an input of each op that draws from it.

So a seed gives the same numbers as it does on the worker's own device, and no other session disturbs them. The client
keeps the last state that was seeded, saved or restored. Until the next draw, that needs no worker and no session.
"""

import contextlib
import copy
import secrets
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import torch

from teletensor.client.dispatch.handles import Handle
from teletensor.client.pytorch.calls import ask_helper, call_helper
from teletensor.client.pytorch.devices import NAME, TeleDevice, device_at
from teletensor.client.pytorch.mirrors import Blueprint
from teletensor.client.pytorch.plans import HANDLE
from teletensor.client.support import callsite
from teletensor.client.support.deadline import NEVER
from teletensor.client.tensor.open_sessions import AFTER_CLOSE, OPEN_SESSIONS
from teletensor.common.errors import InvalidTypeError, OperatorError
from teletensor.common.pytorch.values import Layout

_SEED_BYTES = 8  # The state of a CPU's generator and of a GPU's both begin with the seed.
_LOST = (
    "The generator of {} went with its worker or session, and goes on from a new seed. To repeat a run, restore a "
    "state that torch.tele.get_rng_state() or Generator.get_state() gave."
)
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
        self._handle: Handle | None = None  # None until the first draw after seeding or restoring.
        self._saved: torch.Tensor | None = None  # The last state that the client saw. None stands for the seed.
        self._has_moved_on = False  # Whether the worker's state may differ from that.

    def __reduce__(self) -> tuple[Any, ...]:
        state = self.get_state() if self._live_handle() else self._saved
        return type(self), (self._device,), (self.initial_seed(), state)

    def __setstate__(self, state: tuple[int, torch.Tensor | None]) -> None:
        self.manual_seed(state[0])
        self._saved = state[1]

    @property
    def device(self) -> torch.device:
        return self._device

    def manual_seed(self, seed: int) -> Self:
        super().manual_seed(seed)
        self._handle, self._saved, self._has_moved_on = None, None, False
        return self

    def seed(self) -> int:
        self.manual_seed(seed := secrets.randbits(63))
        return seed

    def get_state(self) -> torch.Tensor:
        if self._live_handle() or self._saved is None:
            self._saved, self._has_moved_on = ask_helper("generator_state", self.snapshot().handle).cpu(), False
        return self._saved.clone()

    def set_state(self, state: torch.Tensor | Snapshot) -> Self:
        if isinstance(state, Snapshot):
            self._handle, self._has_moved_on = call_helper("copied_generator", HANDLE, state.handle), True
            return self
        if not isinstance(state, torch.Tensor) or state.dtype != torch.uint8 or state.numel() < _SEED_BYTES:
            raise InvalidTypeError(f"A generator's state is the ByteTensor that get_state() gave, not {state!r:.80}.")
        saved = state.to("cpu", copy=True)
        self.manual_seed(int.from_bytes(saved.ravel()[:_SEED_BYTES].tolist(), "little"))
        self._saved = saved
        return self

    def clone_state(self) -> "TeleGenerator":
        if self._live_handle() is None:
            return copy.copy(self)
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
        handle = self._live_handle() or self._place_on(device_at(self._device.index))
        return Snapshot(call_helper("copied_generator", HANDLE, handle))

    def on(self, device: TeleDevice) -> Handle:
        """The state for an op that draws on `device`."""
        handle = self._live_handle()
        if handle is None or handle.device is not device.device:
            if handle is not None:
                self.get_state()  # It moves by way of the client.
            handle = self._place_on(device)
        self._has_moved_on = True
        return handle

    def _live_handle(self) -> Handle | None:
        """None if no worker has the state. The client's copy is then the one to go on from."""
        handle: Handle | None = self._handle
        if handle is None:
            return None
        link = handle.device.link
        if link.revived(NEVER).failure is None and handle.key >= link.first_key:
            return handle
        self._handle = None
        if self._has_moved_on:  # Going back to the seed would repeat numbers, such as dropout's masks.
            self.seed()
            callsite.warn(RuntimeWarning(_LOST.format(self._device)))
        return None

    def _place_on(self, device: TeleDevice) -> Handle:
        if (saved := self._saved) is None:
            handle: Handle = call_helper("seeded_generator", HANDLE, device, self.initial_seed())
        else:
            state = Blueprint(Layout.row_major(saved.dtype, saved.shape), device).tensor(device.put(saved.numpy()))
            handle = call_helper("restored_generator", HANDLE, device, state)
        self._handle = handle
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
