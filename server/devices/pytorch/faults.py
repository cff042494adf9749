"""Torch's failures as typed errors."""

import re

import torch

from teletensor.common.errors import Error, InternalError, ResourceExhaustedError

# Only the caching allocator raises `OutOfMemoryError`. These messages come from the driver, CUDA's libraries and the
# CPU.
_OUT_OF_MEMORY = re.compile(r"out of memory|ALLOC(ATION)?_FAILED|can't allocate memory|size calculation overflowed")
_WANTED = re.compile(r"[Tt]ried to allocate ([\d.]+ \w+)")


def typed(error: RuntimeError, device: torch.device) -> Error:
    if isinstance(error, Error):
        return error
    text = str(error)
    if isinstance(error, torch.OutOfMemoryError) or _OUT_OF_MEMORY.search(text):
        wanted = f" for another {match[1]}" if (match := _WANTED.search(text)) else ""
        return ResourceExhaustedError(
            f"{device} has no memory left{wanted}. Drop tensors you no longer need, or work on smaller parts"
        )
    remedy = ". If this repeats, restart the worker" if isinstance(error, torch.AcceleratorError) else ""
    first_line, _, _ = text.partition("\n")
    return InternalError(f"torch failed on {device}: {first_line}{remedy}")
