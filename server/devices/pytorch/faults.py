"""Torch's failures as typed errors."""

import re

import torch

from teletensor.common import errors
from teletensor.common.errors import Error, InternalError, ResourceExhaustedError

# Only the caching allocator raises `OutOfMemoryError`. These messages come from the driver, CUDA's libraries and the
# CPU.
_OUT_OF_MEMORY = re.compile(r"out of memory|ALLOC(ATION)?_FAILED|can't allocate memory|size calculation overflowed")
_WANTED = re.compile(r"[Tt]ried to allocate ([\d.]+ \w+)")

_OPERATOR_ERRORS: dict[type[Exception], type[Error]] = {
    torch.linalg.LinAlgError: errors.LinAlgError,
    NotImplementedError: errors.UnimplementedError,
    IndexError: errors.OutOfRangeError,
    TypeError: errors.InvalidTypeError,
    Exception: errors.OperatorError,
}

# The devices whose CUDA context has failed for good, and why. Only a new process can use them again.
BROKEN: dict[torch.device, str] = {}


def operator_error(error: Exception, device: torch.device) -> Error:
    """For one of PyTorch's own operators, whose errors are about its arguments unless the device has failed."""
    if isinstance(error, Error):
        return error
    if isinstance(error, torch.AcceleratorError | torch.OutOfMemoryError) or _OUT_OF_MEMORY.search(str(error)):
        return typed(error, device)
    if device.type == "cuda" and _is_broken(device):  # CUDA's libraries report a broken context in their own words.
        return typed(error, device)
    kind = next(ours for theirs, ours in _OPERATOR_ERRORS.items() if isinstance(error, theirs))
    return kind(" ".join(str(error).split()))


def typed(error: Exception, device: torch.device) -> Error:
    if isinstance(error, Error):
        return error
    text = str(error)
    if isinstance(error, torch.OutOfMemoryError) or _OUT_OF_MEMORY.search(text):
        wanted = f" for another {match[1]}" if (match := _WANTED.search(text)) else ""
        return ResourceExhaustedError(
            f"{device} has no memory left{wanted}. Drop tensors you no longer need, or work on smaller parts"
        )
    remedy = ". If this repeats, restart the worker" if isinstance(error, torch.AcceleratorError) else ""
    if (remedy or device.type == "cuda") and _is_broken(device):
        remedy = ". Its CUDA context is broken, so the worker exits, to be restarted"
    first_line, _, _ = text.partition("\n")
    return InternalError(f"torch failed on {device}: {first_line}{remedy}")


def _is_broken(device: torch.device) -> bool:
    """After a failed assertion or an illegal access in a kernel, every later call to CUDA fails."""
    try:
        torch.get_device_module(device).synchronize(device)
    except RuntimeError as error:
        BROKEN.setdefault(device, str(error).partition("\n")[0])
    return device in BROKEN
