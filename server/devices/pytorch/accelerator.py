"""Opens a device through torch, and adapts kernels to it."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from teletensor.common import dtypes
from teletensor.common.errors import FailedPreconditionError
from teletensor.common.ops.binding import BoundOp
from teletensor.common.ops.registry import Kernel, Op
from teletensor.common.specs import TensorSpec
from teletensor.server.devices.pytorch.arrays import TorchArray
from teletensor.server.devices.pytorch.faults import BROKEN, typed
from teletensor.server.devices.pytorch.namespace import TorchNamespace
from teletensor.server.devices.usage import DeviceMemory


class TorchAccelerator:
    def __init__(self, device: torch.device, hardware: str) -> None:
        self.xp: Any = TorchNamespace(device)
        self.description = f"{hardware} through torch {torch.__version__}"
        self._device = device

    @property
    def breakage(self) -> str | None:
        return BROKEN.get(self._device)

    def adapt(self, kernel: Kernel, bound: BoundOp, count_host_op: Callable[[], None]) -> Kernel:
        xp, host_use, overwrites = self.xp, self.xp.host_use, bound.op.overwrites
        draws_on_host = bound.op.is_random
        data_positions = [
            position
            for position, dtype in enumerate(bound.input_dtypes)
            if dtype is not dtypes.RESOURCE and position not in bound.const_positions
        ]

        def adapted(*given: Any) -> Any:
            inputs = list(given)
            host_use.used_host = draws_on_host
            try:
                for position in data_positions:
                    value = inputs[position]
                    if not (isinstance(value, TorchArray) and value.xp is xp):
                        is_target = overwrites and not position
                        inputs[position] = xp.asarray(value, copy=True, order="C") if is_target else xp.operand(value)
                result = kernel(*inputs)
            except RuntimeError as error:
                raise typed(error, self._device) from None
            if host_use.used_host:
                count_host_op()
            return result

        return adapted

    def host_bytes(self, op: Op, outputs: Sequence[TensorSpec]) -> int:
        """A view asks for nothing, so it runs however full the worker is. If it copies, that is counted later."""
        return 0 if self._device.type == "cuda" or op.is_view else sum(spec.nbytes for spec in outputs)

    def memory(self) -> DeviceMemory | None:
        if self._device.type != "cuda":
            return None
        try:
            free, total = torch.cuda.mem_get_info(self._device)
            cached = torch.cuda.memory_reserved(self._device) - torch.cuda.memory_allocated(self._device)
        except RuntimeError as error:
            typed(error, self._device)  # Notes whether the context is broken. Status and metrics must still answer.
            return None
        return DeviceMemory(total - free - cached, total, cached)

    def empty_cache(self) -> None:
        if self._device.type == "cuda":
            try:
                torch.cuda.empty_cache()
            except RuntimeError as error:
                typed(error, self._device)

    def is_idle(self) -> bool:
        try:
            return self._device.type != "cuda" or bool(torch.cuda.current_stream(self._device).query())
        except RuntimeError:  # `synchronize` will say what is wrong.
            return False

    def synchronize(self) -> None:
        try:
            self.xp.transfers.synchronize()
        except RuntimeError as error:
            raise typed(error, self._device) from None


def open_accelerator(gpu: int | None, tf32: bool) -> TorchAccelerator:
    """Opens the GPU with that number, or torch's CPU device if `gpu` is None."""
    _set_precision(tf32)
    if gpu is None:
        return TorchAccelerator(torch.device("cpu"), "CPU")
    _check_present(gpu)
    device = torch.device("cuda", gpu)
    try:
        accelerator = TorchAccelerator(device, torch.cuda.get_device_name(device))
        # A GPU that is full, taken, or too old for this build shows it only when something runs there.
        torch.ones(1, device=device).item()
        # Torch loads its linear algebra at the first use, and fails if two threads get there together.
        torch.linalg.inv_ex(torch.ones(1, 1, device=device))
    except RuntimeError as error:
        raise FailedPreconditionError(f"Cannot use {device}: {str(error).splitlines()[0]}") from None
    return accelerator


def _set_precision(tf32: bool) -> None:
    """By default cuDNN uses TF32, and cuBLAS may accumulate 16-bit floats in 16 bits."""
    products = torch.backends.cuda.matmul
    products.fp32_precision = torch.backends.cudnn.conv.fp32_precision = "tf32" if tf32 else "ieee"
    products.allow_fp16_reduced_precision_reduction = products.allow_bf16_reduced_precision_reduction = False


def _check_present(gpu: int) -> None:
    if not torch.backends.cuda.is_built():
        raise FailedPreconditionError(
            f"Cannot use cuda:{gpu}: torch {torch.__version__} was built without CUDA. Install a build that has it."
        )
    with warnings.catch_warnings(record=True) as caught:  # Torch reports a bad driver only by a warning.
        warnings.simplefilter("always")
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if gpu >= count:
        found = ", ".join(f"cuda:{number}" for number in range(count)) or "no GPU"
        causes = "".join(f" ({warning.message})" for warning in caught)
        raise FailedPreconditionError(
            f"Cannot use cuda:{gpu}: torch finds {found}{causes}. Check nvidia-smi and CUDA_VISIBLE_DEVICES."
        )
