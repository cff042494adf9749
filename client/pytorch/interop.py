"""Between a session's own tensors and torch's, on the worker."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from teletensor.client.ndarray.tensor import Tensor
from teletensor.client.pytorch.calls import call_helper
from teletensor.client.pytorch.copies import stand_in
from teletensor.client.pytorch.devices import NAME, device_at, device_for
from teletensor.client.pytorch.mirrors import device_of, is_tele
from teletensor.client.pytorch.plans import Array
from teletensor.client.state import checkpoints, containers
from teletensor.client.state.variable import Variable
from teletensor.client.tensor.interpreter import refuse_in_trace
from teletensor.client.tensor.open_sessions import evaluator_for
from teletensor.client.tensor.storage import Storage
from teletensor.client.tensor.tape import note_escape
from teletensor.common.errors import InvalidArgumentError, InvalidTypeError
from teletensor.common.pytorch.values import NUMPY_DTYPES, Layout


def from_tensor(tensor: Tensor | Variable) -> torch.Tensor:
    """A copy of a `tt.Tensor` or variable as a torch tensor on the same device. Gradients do not flow between them."""
    refuse_in_trace("make a torch tensor", "Convert the function's results instead")
    tensor = tensor.read_value() if isinstance(tensor, Variable) else tensor
    if not isinstance(tensor, Tensor):
        raise InvalidTypeError(f"from_tensor() takes a tt.Tensor, not a {type(tensor).__name__}.")
    note_escape(tensor.root, "hands PyTorch")
    dtype, shape, handle = getattr(torch, tensor.dtype.name), tensor.shape, tensor.snapshot().handle
    return stand_in(handle, dtype, shape, device_for(handle.device)).clone()


def to_tensor(tensor: torch.Tensor) -> Tensor:
    """A copy of a torch tensor on a `tele` device as a `tt.Tensor` there. Gradients do not flow between the two."""
    if not is_tele(tensor):
        raise InvalidTypeError(f"to_tensor() takes a torch tensor on a {NAME} device. For others, use session.put().")
    if tensor.dtype not in NUMPY_DTYPES:
        raise InvalidTypeError(f"A tt.Tensor cannot have the dtype {tensor.dtype}. Convert the tensor first.")
    handle = call_helper("export", Array(NUMPY_DTYPES[tensor.dtype], tuple(tensor.shape)), tensor, False, True)
    result: Tensor = evaluator_for(device_of(tensor).device).tensor(Storage.of(handle))
    return result


def load(
    path: str | os.PathLike[str],
    device: torch.device | str | int = NAME,
    *,
    names: Iterable[str] | None = None,
    dtype: Any = None,
    index: Any = None,
) -> Any:
    """Has a worker read a checkpoint in its `--data-dir` into a state dict, or an .npy file into a tensor.

    The other arguments are those of `tt.load`, and `dtype` may give torch's dtypes.
    """
    if (device := torch.device(device)).type != NAME:
        raise InvalidArgumentError(f"load() reads onto a {NAME} device, not {device}.")
    loaded = checkpoints.load(path, device_at(device.index).device, names=names, dtype=_as_numpy(dtype), index=index)
    if isinstance(loaded, Tensor):
        return _adopted(loaded)
    return {name: _adopted(loaded.pop(name)) for name in list(loaded)}


def attach(container: str, *, names: Iterable[str] | None = None) -> dict[str, torch.Tensor]:
    """The variables that `tt.attach` finds, as a state dict. Each tensor is a copy on its variable's device."""
    return {name: from_tensor(variable) for name, variable in containers.attach(container, names=names).items()}


def for_sharing(value: Any) -> Any:
    """A variable has to be a copy, since torch writes to its buffers in place."""
    if not isinstance(value, torch.Tensor):
        return value
    return to_tensor(value.detach()) if is_tele(value) else value.detach()


def _as_numpy(dtype: Any) -> Any:
    if isinstance(dtype, Mapping):
        return {name: _as_numpy(value) for name, value in dtype.items()}
    if callable(dtype) and not isinstance(dtype, type):
        return lambda name: _as_numpy(dtype(name))
    return NUMPY_DTYPES.get(dtype, dtype) if isinstance(dtype, torch.dtype) else dtype


def _adopted(tensor: Tensor) -> torch.Tensor:
    """Takes over the memory of a tensor that nothing else will use, where `from_tensor` would copy it."""
    layout = Layout.row_major(getattr(torch, tensor.dtype.name), tensor.shape)
    return call_helper("adopt", layout, tensor.snapshot().handle, layout.dtype, layout.shape)
