"""The few steps that collectives are made of, and how the session's own tensors take them."""

import contextlib
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from teletensor.client.arrays.arguments import placed
from teletensor.client.arrays.calls import call, call_all, elementwise
from teletensor.client.dispatch.handles import Device
from teletensor.client.ndarray.tensor import Tensor
from teletensor.client.state.variable import Variable
from teletensor.client.tensor.open_sessions import evaluator_for
from teletensor.client.tensor.tape import is_marked
from teletensor.common import dtypes
from teletensor.common.dtypes import DType
from teletensor.common.specs import Shape


class Backend(Protocol):
    """One library's tensors. Each step runs where its input lies, and has a gradient."""

    def tensor(self, value: Any) -> Any:
        """The tensor on a worker that `value` stands for, or None."""

    def is_local(self, value: Any) -> bool:
        """Whether `value` is one of the library's arrays on the client."""

    def upload(self, value: Any, device: Device) -> Any: ...

    def find_device(self, name: Any, near: Device | None) -> Device:
        """The device that a user means. `near` is another of the same session, if one is known."""

    def device_of(self, x: Any) -> Device: ...

    def dtype_of(self, x: Any) -> DType: ...

    def has_gradient(self, x: Any) -> bool: ...

    def on(self, device: Device) -> contextlib.AbstractContextManager[Any]:
        """Keeps the user's device scope from moving the steps."""

    def move(self, moves: Sequence[tuple[Any, Device]]) -> list[Any]:
        """Each tensor on its new device. The copies travel at the same time."""

    def split(self, x: Any, sizes: Sequence[int], axis: int) -> Sequence[Any]:
        """The pieces may be views."""

    def unpack(self, flat: Any, sizes: Sequence[int], shapes: Sequence[Shape]) -> list[Any]:
        """Consecutive pieces of a vector. A write to one concerns no other."""

    def join(self, pieces: Sequence[Any], axis: int) -> Any:
        """A new tensor, even of one piece."""

    def combine(self, ufunc: np.ufunc, x: Any, y: Any) -> Any: ...

    def cast(self, x: Any, dtype: DType) -> Any: ...

    def copy(self, x: Any) -> Any: ...

    def like(self, result: Any, given: Any) -> Any:
        """`result` as users get it in return for `given`."""


class OwnTensors:
    def tensor(self, value: Any) -> Tensor | None:
        if isinstance(value, Variable):
            with placed(value.device):
                return value.read_value()
        return value if isinstance(value, Tensor) and value.dtype is not dtypes.RESOURCE else None

    def is_local(self, value: Any) -> bool:
        return isinstance(value, np.ndarray | np.generic | int | float | complex)

    def upload(self, value: Any, device: Device) -> Any:
        return evaluator_for(device).put(value, device)

    def find_device(self, name: Any, near: Device | None) -> Device:
        device = evaluator_for(near or name).placer.requested(name)
        assert device is not None
        return device

    def device_of(self, x: Tensor) -> Device:
        return x.device

    def dtype_of(self, x: Tensor) -> DType:
        return x.dtype

    def has_gradient(self, x: Tensor) -> bool:
        return is_marked(x.root)

    def on(self, device: Device) -> contextlib.AbstractContextManager[Any]:
        return placed(device)

    def move(self, moves: Sequence[tuple[Tensor, Device]]) -> list[Tensor]:
        return [x.to_device(device) for x, device in moves]

    def split(self, x: Tensor, sizes: Sequence[int], axis: int) -> list[Tensor]:
        return call_all("SplitV", x, tuple(sizes), np.int32(axis), num_split=len(sizes))

    def unpack(self, flat: Tensor, sizes: Sequence[int], shapes: Sequence[Shape]) -> list[Tensor]:
        pieces = zip(self.split(flat, sizes, 0), shapes, strict=True)
        return [piece if len(shape) == 1 else piece.reshape(shape) for piece, shape in pieces]

    def join(self, pieces: Sequence[Tensor], axis: int) -> Tensor:
        return pieces[0].copy() if len(pieces) == 1 else call("ConcatV2", list(pieces), np.int32(axis))

    def combine(self, ufunc: np.ufunc, x: Tensor, y: Tensor) -> Any:
        return elementwise(ufunc, x, y)

    def cast(self, x: Tensor, dtype: DType) -> Any:
        return x.astype(dtype, copy=False)

    def copy(self, x: Tensor) -> Tensor:
        return x.copy()

    def like(self, result: Tensor, given: Tensor) -> Any:
        return result[()] if not given.shape and given.settled_as_scalar() else result


BACKENDS: list[Backend] = [OwnTensors()]  # `teletensor.torch` adds its own.
