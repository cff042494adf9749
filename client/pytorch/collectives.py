"""The steps of collectives for `tele` tensors. All but the copies between workers are torch's own operators."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from teletensor.client.dispatch.handles import Device
from teletensor.client.pytorch import rules
from teletensor.client.pytorch.copies import moved_together
from teletensor.client.pytorch.devices import NAME, device_at, device_for
from teletensor.client.pytorch.mirrors import handle_of, is_tele
from teletensor.common.dtypes import DType
from teletensor.common.errors import InvalidArgumentError, InvalidTypeError
from teletensor.common.pytorch.values import NUMPY_DTYPES
from teletensor.common.specs import Shape

_OPERATORS: dict[np.ufunc, Callable[..., torch.Tensor]] = {
    np.add: torch.add,
    np.multiply: torch.mul,
    np.maximum: torch.maximum,
    np.minimum: torch.minimum,
}
_TORCH_DTYPES = {ours: theirs for theirs, ours in NUMPY_DTYPES.items()}


class _Move(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, devices: Sequence[Device], *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        context.origins = [handle_of(tensor).device for tensor in tensors]
        return tuple(moved_together(tensors, list(map(device_for, devices))))

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *_Move.apply(context.origins, *gradients)


class TeleTensors:
    def tensor(self, value: Any) -> torch.Tensor | None:
        return value if is_tele(value) and value.layout is torch.strided else None

    def is_local(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and not is_tele(value) and value.layout is torch.strided

    def upload(self, value: torch.Tensor, device: Device) -> torch.Tensor:
        return value.to(device_for(device).torch_device)

    def find_device(self, name: Any, near: Device | None) -> Device:
        if isinstance(name, Device):
            return device_for(name).device
        with contextlib.suppress(RuntimeError, TypeError):
            name = torch.device(NAME, name) if isinstance(name, int) else torch.device(name)
        if not (isinstance(name, torch.device) and name.type == NAME):
            raise InvalidArgumentError(f"torch's tensors go to devices such as '{NAME}:0', not {name!r:.80}")
        return device_at(name.index).device

    def device_of(self, x: torch.Tensor) -> Device:
        return handle_of(x).device

    def dtype_of(self, x: torch.Tensor) -> DType:
        if x.dtype not in NUMPY_DTYPES:
            raise InvalidTypeError(f"tensors of {x.dtype} cannot be reduced. Convert them first")
        return NUMPY_DTYPES[x.dtype]

    def has_gradient(self, x: torch.Tensor) -> bool:
        return bool(x.requires_grad)

    def on(self, device: Device) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def move(self, moves: Sequence[tuple[torch.Tensor, Device]]) -> list[torch.Tensor]:
        results = [x for x, _ in moves]
        if leaving := {at: device for at, (x, device) in enumerate(moves) if self.device_of(x) is not device}:
            copies = _Move.apply(list(leaving.values()), *[results[at] for at in leaving])
            for at, copy in zip(leaving, copies, strict=True):
                results[at] = copy
        return results

    def split(self, x: torch.Tensor, sizes: Sequence[int], axis: int) -> Sequence[torch.Tensor]:
        return list(x.split_with_sizes(sizes, axis))

    def unpack(self, flat: torch.Tensor, sizes: Sequence[int], shapes: Sequence[Shape]) -> list[torch.Tensor]:
        # Views would share a version counter, and autograd refuses writes to those that `split` makes.
        pieces = zip(torch.split_with_sizes_copy(flat, sizes), shapes, strict=True)
        return [piece if len(shape) == 1 else piece.view(shape) for piece, shape in pieces]

    def join(self, pieces: Sequence[torch.Tensor], axis: int) -> torch.Tensor:
        return torch.cat(list(pieces), axis)

    def combine(self, ufunc: np.ufunc, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return _OPERATORS[ufunc](x, y)

    def cast(self, x: torch.Tensor, dtype: DType) -> torch.Tensor:
        return x.to(_TORCH_DTYPES[dtype])

    def copy(self, x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    def like(self, result: torch.Tensor, given: torch.Tensor) -> torch.Tensor:
        """Fused optimizers pair the elements of a weight and its gradient by their places in memory."""
        if given.is_contiguous():
            return result.contiguous()
        order = sorted(range(given.ndim), key=rules.like(given).strides.__getitem__, reverse=True)
        return result.permute(order).contiguous().movedim(list(range(given.ndim)), order)
